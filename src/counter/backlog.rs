//! How long a counter takes to admit a queue of requests, one after another.
//!
//! Each estimate supposes that any unit can be admitted as soon as there is room for it. So it is
//! exact for equal costs that divide the quota, and otherwise errs towards letting a request wait.

use super::usage::{product, quotient};
use super::{Context, Summary, Usage};
use crate::clock::Micros;
use crate::quota::{Algorithm, Quota};

/// The part of `units` that is left once as many whole quotas as possible are taken off.
pub(crate) fn remainder(units: u64, quota: &Quota) -> u64 {
    units.saturating_sub(1) % quota.capacity.max(1) + 1
}

impl Summary {
    /// When the last of `units` would be admitted. A log's summary must be of their [`remainder`].
    pub(super) fn clears(&self, units: u64, context: Context<'_>) -> Micros {
        let Context { quota: &Quota { capacity, period, algorithm, .. }, at, .. } = context;
        let has_room_for = |units: u64| match self.is_within(capacity - units, context) {
            true => at,
            false => self.falls_to(capacity - units, context),
        };
        let next_window = at - at % period + period;
        match *self {
            Self::TokenBucket(bucket) => bucket.admits_by(units, context),
            Self::FixedWindow(window) => {
                match units.checked_sub(room(window.used(context), capacity)) {
                    None | Some(0) => at,
                    Some(left) => {
                        let end = match algorithm {
                            _ if at < window.end => window.end,
                            Algorithm::AlignedWindow => next_window,
                            _ => at + period,
                        };
                        end.saturating_add(((left - 1) / capacity).saturating_mul(period))
                    }
                }
            }
            Self::Calendar(calendar) => {
                match units.checked_sub(room(calendar.used(context), capacity)) {
                    None | Some(0) => at,
                    Some(left) => later_end(
                        calendar.current(context).end,
                        (left - 1) / capacity,
                        context.quota,
                    ),
                }
            }
            // Once a window is full, each later one admits a quota evenly as the last one fades.
            Self::SlidingWindow(window) => {
                match units.checked_sub(room(window.rolled(context).current, capacity)) {
                    None | Some(0) => has_room_for(units),
                    Some(left) => {
                        next_window.saturating_add(quotient(product(left - 1, period), capacity))
                    }
                }
            }
            Self::InFlight(held) if units > capacity => held.falls_to(0, context),
            Self::InFlight(_) => has_room_for(units),
            // Each unit follows the one a quota before it by a period.
            Self::SlidingLog(_) => {
                let periods = (units - 1) / capacity;
                let first = has_room_for(remainder(units, context.quota));
                first.saturating_add(periods.saturating_mul(period))
            }
        }
    }
}

/// How long `units` take, starting from a quota that is whole.
pub(super) fn time_from_whole(units: u64, quota: &Quota) -> Micros {
    match quota.algorithm {
        Algorithm::TokenBucket => {
            quotient(product(units.saturating_sub(quota.capacity), quota.period), quota.limit)
        }
        // Where the first window ends is not known, so it counts as nothing.
        _ => ((units - 1) / quota.capacity).saturating_sub(1).saturating_mul(quota.period),
    }
}

/// The end of the calendar's window that comes `windows` after the one that ends at `end`.
fn later_end(end: Micros, windows: u64, quota: &Quota) -> Micros {
    /// Past these the mean length will do, so that a long queue costs no more than a short one.
    const EXACT_WINDOWS: u64 = 12;

    let exact = windows.min(EXACT_WINDOWS);
    let end = (0..exact).fold(end, |end, _| quota.window_at(end).end);
    end.saturating_add((windows - exact).saturating_mul(quota.period))
}

fn room(used: u64, capacity: u64) -> u64 {
    capacity.saturating_sub(used)
}
