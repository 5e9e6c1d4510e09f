//! Units that the fallback has admitted, as the backend would still hold them had it been charged at the time.

use crate::clock::Micros;
use crate::counter::{Check, Status};
use crate::quota::Algorithm;

/// They shrink as a bucket refills, and end with their window.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fading {
    /// As they stood when they last changed.
    pub(super) units: u64,
    /// From then on none is left.
    pub(super) ends: Micros,
    algorithm: Algorithm,
    period: Micros,
    /// This replica's share of the limit, by which a bucket refills.
    pub(super) share: u64,
}

impl Fading {
    /// The `earlier` units, and what the check took from the fallback, whose counter then stood as `local`.
    pub(super) fn new(earlier: u64, check: &Check<'_>, local: &Status) -> Self {
        let (quota, now) = (check.quota(), local.now);
        let (units, ends) = match (earlier.saturating_add(check.op.take()), local.window()) {
            // A calendar may be counted in a bucket here, which knows nothing of its window.
            (units, None) if quota.is_calendar() => (units, quota.window_at(now).end),
            (units, _) if quota.algorithm == Algorithm::SlidingLog => {
                (units.min(local.used()), now + quota.period)
            }
            (units, _) => (units, now + local.reset_after()),
        };
        let (algorithm, period, share) = (quota.algorithm, quota.period, local.quota.limit);
        Self { units, ends, algorithm, period, share }
    }

    pub(super) fn left_at(&self, now: Micros) -> u64 {
        let in_time_left = |each_period: u64| {
            let units = u128::from(self.ends.saturating_sub(now)) * u128::from(each_period);
            u64::try_from(units.div_ceil(self.period.into())).unwrap_or(u64::MAX)
        };
        match self.algorithm {
            _ if now >= self.ends => 0,
            Algorithm::TokenBucket => self.units.min(in_time_left(self.share)),
            // Units fade through the period after their own.
            Algorithm::SlidingWindow => self.units.min(in_time_left(self.units)),
            _ => self.units,
        }
    }
}
