//! How fast this process has lately been using a counter.

use crate::clock::Micros;
use crate::counter::{Check, Op};

/// A key is busy from this many requests in a lifetime. A lot costs a call, and giving back its rest
/// another, so with fewer it would save nothing.
const BUSY_REQUESTS: u64 = 5;
/// A lot is at most this many times the demand that it is sized by, so a short burst takes a small one.
const MOST_GROWTH: u64 = 8;

/// The requests that were admitted since an instant.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Demand {
    since: Micros,
    requests: u64,
    units: u64,
}

impl Demand {
    pub(super) fn starting(since: Micros) -> Self {
        Self { since, ..Self::default() }
    }

    /// A check that takes nothing yet still needs a unit to be there.
    #[inline]
    pub(super) fn add(&mut self, check: &Check<'_>) {
        if let Op::Take { take, .. } = check.op {
            self.requests += 1;
            self.units = self.units.saturating_add(take.max(1));
        }
    }

    /// For a request that was not admitted after all.
    pub(super) fn remove(&mut self, check: &Check<'_>) {
        if let Op::Take { take, .. } = check.op {
            self.requests = self.requests.saturating_sub(1);
            self.units = self.units.saturating_sub(take.max(1));
        }
    }

    /// Keeps the rate, and halves its weight against the requests to come.
    pub(super) fn fade(&mut self, now: Micros) {
        let since = self.since + self.age(now) / 2;
        *self = Self { since, requests: self.requests / 2, units: self.units / 2 };
    }

    pub(super) fn age(&self, now: Micros) -> Micros {
        now.saturating_sub(self.since)
    }

    /// Whether there have been enough requests to tell that a key is busy.
    pub(super) fn is_telling(&self) -> bool {
        self.requests >= BUSY_REQUESTS
    }

    pub(super) fn is_busy(&self, lifetime: Micros, now: Micros) -> bool {
        self.requests.saturating_mul(lifetime) > self.age(now).saturating_mul(BUSY_REQUESTS)
    }

    pub(super) fn mean_cost(&self) -> u64 {
        self.units.div_ceil(self.requests.max(1)).max(1)
    }

    /// The units that will be wanted in `time`.
    pub(super) fn expected_in(&self, time: Micros, now: Micros) -> u64 {
        let units = u128::from(self.units) * u128::from(time) / u128::from(self.age(now).max(1));
        units.min(self.units.saturating_mul(MOST_GROWTH).into()) as u64
    }
}
