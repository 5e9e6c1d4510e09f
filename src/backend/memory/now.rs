//! Which clock a counter goes by.

use crate::clock::{DAY, Micros, Times};
use crate::quota::{Algorithm, Quota};

/// The time of one request.
///
/// Most counters go by the steady clock, so that a step back of the wall clock freezes no refill. But after
/// such a step the steady clock is ahead for a long time, and a day must still end at midnight.
#[derive(Clone, Copy)]
pub(super) struct Now(pub(super) Times);

impl Now {
    #[inline]
    pub(super) fn under(self, quota: &Quota) -> Micros {
        let ends_at_midnight = quota.is_calendar()
            || (quota.algorithm == Algorithm::AlignedWindow && quota.period >= DAY);
        if ends_at_midnight { self.0.wall } else { self.0.steady }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::MemoryCounters;
    use crate::clock::{DAY, HOUR, SimulatedClock};
    use crate::counter::Check;
    use crate::limit::Limit;

    #[tokio::test(start_paused = true)]
    async fn a_day_ends_at_midnight_after_a_fast_wall_clock_is_corrected() {
        for text in ["1/day calendar", "1/day aligned-window"] {
            // It is 10:00, and the steady clock is left at 18:00.
            let clock = SimulatedClock::new(20_000 * DAY + 18 * HOUR, |_| -8 * HOUR as i64);
            let counters = MemoryCounters::new(1_000, 1_000, clock.into());
            let limit = Limit::new("daily", text.parse().unwrap()).unwrap();
            let check = |key: u32| counters.run_one(&Check::one_unit(&limit, &key.into()));
            assert_eq!(check(0).reset_after(), 14 * HOUR);

            // New keys sweep the table, which must not take the day for ended.
            tokio::time::advance(Duration::from_secs(13 * 3_600)).await;
            assert!((1..900).all(|key| check(key).fits));
            assert_eq!(check(0).verdict().wait(), Some(HOUR));
            tokio::time::advance(Duration::from_secs(3_600)).await;
            assert!(check(0).fits);
        }
    }
}
