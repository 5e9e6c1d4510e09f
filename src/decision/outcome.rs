//! One limit's part in a decision.

use std::{fmt, time::Duration};

use super::{Origin, Reading, Verdict};
use crate::identity::{Fingerprint, Key, KeyId, Name};
use crate::limit::{Demand, Limit, OnFailure};
use crate::quota::Quota;

/// What one limit said about a request, and how its counter stood afterwards.
#[derive(Clone, PartialEq, Eq)]
pub struct Outcome {
    pub(crate) name: Name,
    pub(crate) key: Key,
    pub(crate) counter: Fingerprint,
    pub(crate) cost: u64,
    pub(crate) on_failure: Option<OnFailure>,
    pub(crate) demand: Demand,
    /// Filled in by whichever store decides.
    pub(crate) reading: Reading,
}

impl Outcome {
    #[inline(always)]
    pub(crate) fn new(
        limit: &Limit,
        key: Key,
        counter: Fingerprint,
        cost: u64,
        demand: Demand,
        reading: Reading,
    ) -> Self {
        Self {
            name: limit.name.clone(),
            key,
            counter,
            cost,
            on_failure: limit.on_failure,
            demand,
            reading,
        }
    }

    /// An outcome that no store has filled in yet.
    #[inline(always)]
    pub(crate) fn pending(limit: &Limit, key: Key, cost: u64, afterwards: bool) -> Self {
        let counter = limit.counter(&key);
        Self::new(limit, key, counter, cost, limit.demand(cost, afterwards), Reading::default())
    }

    /// An outcome whose key, counter and cost are yet to be put in.
    #[inline(always)]
    pub(crate) fn keyless(limit: &Limit) -> Self {
        Self::new(
            limit,
            Key::missing(),
            limit.fingerprint,
            1,
            limit.demand(1, false),
            Reading::default(),
        )
    }

    /// The limit's name.
    pub fn name(&self) -> &str {
        self.name.as_str()
    }

    /// The quota that applied: the request's own, or in a local fallback this replica's share.
    pub fn quota(&self) -> Quota {
        self.demand.quota
    }

    /// A loggable name for the key.
    pub fn key_id(&self) -> KeyId {
        self.key.id()
    }

    /// The units that were asked for.
    pub fn cost(&self) -> u64 {
        self.cost
    }

    /// The units in use, rounded up. Debt or a lowered plan can take it past the limit.
    pub fn used(&self) -> u64 {
        self.reading.used
    }

    /// The whole units that could be used now. 0 during a lockout.
    #[inline]
    pub fn remaining(&self) -> u64 {
        match self.reading.locked_for {
            0 => self.demand.quota.capacity.saturating_sub(self.reading.used),
            _ => 0,
        }
    }

    /// How long until the quota is whole again.
    pub fn reset_after(&self) -> Duration {
        Duration::from_micros(self.reading.reset_after)
    }

    /// Whether this limit denied the request or, for a shadow limit, would have.
    #[inline]
    pub fn is_denied(&self) -> bool {
        self.reading.verdict != Verdict::Fits
    }

    /// How long until this limit would admit the cost. `None` if it does now, or never will.
    pub fn retry_after(&self) -> Option<Duration> {
        self.reading.verdict.wait().map(Duration::from_micros)
    }

    /// How much longer the key is locked out, if it is.
    pub fn locked_for(&self) -> Option<Duration> {
        (self.reading.locked_for > 0).then(|| Duration::from_micros(self.reading.locked_for))
    }

    /// Whether the limit is a [shadow](crate::Limit::shadow).
    pub fn is_shadow(&self) -> bool {
        self.demand.shadow
    }

    /// Whether a [failure policy](crate::OnFailure) decided, in place of the backend. Unless that
    /// policy is `local`, nothing was counted and the counter reads as unused.
    pub fn is_fallback(&self) -> bool {
        self.reading.origin != Origin::Backend
    }

    #[inline]
    pub(crate) fn refuses(&self) -> bool {
        self.is_denied() && !self.demand.shadow
    }

    /// Whether a client is told its numbers.
    #[inline]
    pub(crate) fn is_shown(&self) -> bool {
        !self.demand.shadow && self.reading.origin != Origin::Uncounted
    }
}

impl fmt::Debug for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outcome")
            .field("name", &self.name())
            .field("quota", &self.quota())
            .field("key_id", &self.key_id())
            .field("cost", &self.cost())
            .field("used", &self.used())
            .field("remaining", &self.remaining())
            .field("reset_after", &self.reset_after())
            .field("is_denied", &self.is_denied())
            .field("retry_after", &self.retry_after())
            .field("locked_for", &self.locked_for())
            .field("is_shadow", &self.is_shadow())
            .field("is_fallback", &self.is_fallback())
            .finish()
    }
}
