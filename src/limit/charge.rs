//! One limit, one key and a cost.

use super::Limit;
use crate::clock::Micros;
use crate::identity::Key;
use crate::quota::Quota;

/// A cost to put on one key's counter of one limit.
///
/// ```
/// use tower_quota::{Charge, Limit, Limiter, MemoryBackend, Quota};
///
/// let limiter = Limiter::new(MemoryBackend::new());
/// let tokens = Limit::new("tokens", Quota::per_day(1_000))?;
///
/// let decision = limiter.check_all_sync([Charge::new(&tokens, "ada").cost(300)])?;
/// assert_eq!(decision.remaining(), Some(700));
/// # Ok::<(), tower_quota::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Charge {
    pub(crate) limit: Limit,
    pub(crate) key: Key,
    pub(crate) cost: u64,
    pub(crate) afterwards: bool,
}

impl Charge {
    /// A charge of one unit.
    #[inline]
    pub fn new(limit: &Limit, key: impl Into<Key>) -> Self {
        Self { limit: limit.clone(), key: key.into(), cost: 1, afterwards: false }
    }

    /// Sets the cost. Cost 0 only reads: it is always admitted and has no receipt.
    #[must_use]
    pub fn cost(mut self, cost: u64) -> Self {
        self.cost = cost;
        self
    }

    /// Refuses only when nothing remains, and takes nothing yet. The
    /// [`Receipt`](crate::Receipt) from [`Limiter::reserve`](crate::Limiter::reserve) makes the
    /// charge when it is settled or dropped, so concurrent calls can overshoot the limit.
    #[must_use]
    pub fn afterwards(mut self) -> Self {
        self.afterwards = true;
        self
    }
}

/// What a backend is asked to do to one counter.
///
/// A check needs and takes its cost, a peek only needs it, and an unconditional charge only takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Demand {
    pub(crate) quota: Quota,
    /// The units that must be free. 0 always fits, even in a lockout.
    pub(crate) need: u64,
    /// The units to take if this fits, and so does every enforced demand beside it.
    pub(crate) take: u64,
    /// The lockout to start if this does not fit.
    pub(crate) lockout: Micros,
    pub(crate) shadow: bool,
    pub(crate) is_peek: bool,
}

impl Demand {
    pub(crate) fn peek(self) -> Self {
        Self { take: 0, lockout: 0, is_peek: true, ..self }
    }

    /// An enforced demand with no lockout.
    #[cfg(feature = "redis")]
    pub(crate) fn plain(quota: Quota, need: u64, take: u64) -> Self {
        Self { quota, need, take, lockout: 0, shadow: false, is_peek: false }
    }

    pub(crate) fn unconditional(self, units: u64) -> Self {
        Self { need: 0, take: units, ..self }
    }
}
