//! What a caller is told under a limit that prefetches.

use super::usage::product;
use super::{Check, Status, Summary};
use crate::clock::Micros;
use crate::quota::{Algorithm, Quota};

impl Status {
    /// Restates an answer that was given under a smaller burst than `quota` has. The part that is held back
    /// then counts as used, so what remains and every wait stay as they are.
    pub(crate) fn restate(&mut self, quota: &Quota) {
        // Under the whole burst, such a cost would seem to fit in time.
        let never_fits = self.never_fits();
        if let (Summary::TokenBucket(bucket), false) = (&mut self.counter.usage, never_fits) {
            bucket.level += product(quota.capacity - self.quota.capacity, quota.period);
            self.quota = *quota;
        }
    }

    /// How much longer a charge made now counts in the window that it was made in. A bucket has no windows.
    pub(crate) fn window_lasts(&self) -> Micros {
        let (context, period) = (self.counter.context(&self.quota, self.now), self.quota.period);
        match self.counter.usage {
            Summary::TokenBucket(_) => Micros::MAX,
            Summary::Calendar(calendar) => calendar.current(context).end.saturating_sub(context.at),
            Summary::FixedWindow(window) if context.at < window.end => window.end - context.at,
            _ if self.quota.algorithm == Algorithm::FixedWindow => period,
            _ => period - context.at % period,
        }
    }

    /// The answer to a check that is served from a lot, where this answered the lot's charge `elapsed` ago.
    ///
    /// It has the lot's ticket, and does not count the lot's `unspent` units as used.
    #[inline]
    pub(crate) fn of_spending(
        &self,
        check: &Check<'_>,
        unspent: u64,
        held_back: u64,
        elapsed: Micros,
    ) -> Self {
        let (mut counter, now) = (self.counter, self.now + elapsed);
        // Refunds of charges that were made at the same instant can leave more in a lot than it had.
        let spend = |used: &mut u64| *used = used.saturating_sub(unspent).max(check.op.take());
        match &mut counter.usage {
            Summary::TokenBucket(bucket) => {
                // However much has refilled since the charge, what this check takes has not.
                let refilled = product(now.saturating_sub(counter.written), self.quota.limit);
                let least = product(check.op.take() + held_back, self.quota.period) + refilled;
                let level = bucket.level.saturating_sub(product(unspent, self.quota.period));
                bucket.level = level.max(least);
            }
            Summary::FixedWindow(window) => spend(&mut window.used),
            Summary::Calendar(window) => spend(&mut window.used),
            Summary::SlidingWindow(window) => spend(&mut window.current),
            Summary::SlidingLog(_) | Summary::InFlight(_) => {}
        }
        Self::new(check, true, counter, now)
    }
}
