//! A counter as the bytes of stored format 1, which docs/operations.md describes.

use bytes::Buf;

use super::sliding_log::LogSummary;
use super::{CalendarWindow, Counter, FixedWindow, InFlight, SlidingWindow, Summary, TokenBucket};
use crate::quota::{Algorithm, MAX_USED, Quota, Window};

/// Numbers are stored as doubles. The sum of two below this is still exact.
pub(crate) const EXACT: u64 = 1 << 52;

/// Reads a stored value or, for a log or a quota in flight, the script's summary. `None` if it could not be real.
pub(crate) fn read_counter(bytes: &mut &[u8], quota: &Quota) -> Option<Counter<Summary>> {
    let generation = bytes.try_get_u32_le().ok()?;
    let written = read_number(bytes, EXACT)?;
    let locked_until = read_number(bytes, 2 * EXACT)?;
    Some(Counter { generation, written, locked_until, usage: read_usage(bytes, quota)? })
}

fn read_usage(bytes: &mut &[u8], quota: &Quota) -> Option<Summary> {
    let mut next = |at_most| read_number(bytes, at_most);
    Some(match quota.algorithm {
        Algorithm::TokenBucket => {
            let (units, fraction) = (next(MAX_USED)?, next(quota.period - 1)?);
            let level = u128::from(units) * u128::from(quota.period) + u128::from(fraction);
            let limit = next(MAX_USED).filter(|&limit| limit > 0 || level == 0)?;
            Summary::TokenBucket(TokenBucket { level, limit, total: next(EXACT)? })
        }
        Algorithm::FixedWindow | Algorithm::AlignedWindow => {
            Summary::FixedWindow(FixedWindow { end: next(2 * EXACT)?, used: next(MAX_USED)? })
        }
        Algorithm::SlidingWindow => Summary::SlidingWindow(SlidingWindow {
            previous: next(MAX_USED)?,
            current: next(MAX_USED)?,
        }),
        Algorithm::SlidingLog => {
            let (used, newest) = (next(EXACT)?, next(EXACT)?);
            let (blocking, left) = (next(EXACT)?, next(used)?);
            Summary::SlidingLog(LogSummary { used, newest, blocking, left })
        }
        Algorithm::Calendar => {
            let start = next(EXACT)?;
            let end = next(2 * EXACT).filter(|&end| end >= start)?;
            Summary::Calendar(CalendarWindow {
                window: Window { start, end },
                used: next(MAX_USED)?,
            })
        }
        Algorithm::InFlight => {
            let (used, has_taken, was_reset) = (next(MAX_USED)?, next(1)? == 1, next(1)? == 1);
            Summary::InFlight(InFlight { used, has_taken, was_reset, ..InFlight::default() })
        }
    })
}

/// A double that holds a whole number.
pub(crate) fn read_number(bytes: &mut &[u8], at_most: u64) -> Option<u64> {
    let double = bytes.try_get_f64_le().ok()?;
    let whole = double as u64;
    (whole as f64 == double && whole <= at_most).then_some(whole)
}
