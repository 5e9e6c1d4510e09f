//! This machine's clock, read cheaply, and in a form that never steps back.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use super::{Micros, since_epoch};

/// The processor's counter, which is read in a third of the time that the wall clock takes.
static TICKER: LazyLock<quanta::Clock> = LazyLock::new(quanta::Clock::new);
/// The counter only bridges this long between readings of the wall clock, so it cannot drift.
const BRIDGED_NANOS: u64 = 1_000_000;
/// While it is ahead of the wall clock, the steady clock loses one part in this many.
const SLOWING: u64 = 64;

static STEADY: Mutex<Option<Steady>> = Mutex::new(None);
static LEAD: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static ANCHOR: Cell<Option<Anchor>> = const { Cell::new(None) };
}

/// A reading of the counter, and of both clocks just before it.
#[derive(Clone, Copy)]
struct Anchor {
    ticker: &'static quanta::Clock,
    ticks: u64,
    wall_nanos: u64,
    steady_nanos: u64,
}

#[inline]
pub(super) fn wall_now() -> Micros {
    let (anchor, elapsed) = anchor();
    (anchor.wall_nanos + elapsed) / 1_000
}

#[inline(always)]
pub(super) fn steady_now() -> Micros {
    let (anchor, elapsed) = anchor();
    let lost = if anchor.steady_nanos > anchor.wall_nanos { elapsed / SLOWING } else { 0 };
    (anchor.steady_nanos + elapsed - lost) / 1_000
}

/// How far the steady clock is ahead of the wall clock.
#[inline]
pub(crate) fn steady_lead() -> Micros {
    LEAD.load(Relaxed)
}

/// This thread's anchor, and the nanoseconds since.
#[inline(always)]
fn anchor() -> (Anchor, u64) {
    if let Some(anchor) = ANCHOR.get()
        && let ticks = anchor.ticker.raw()
        && ticks >= anchor.ticks
        && let elapsed @ ..BRIDGED_NANOS = anchor.ticker.delta_as_nanos(anchor.ticks, ticks)
    {
        return (anchor, elapsed);
    }
    (new_anchor(), 0)
}

/// If the thread is paused between any two readings, the anchor is behind and never ahead.
#[cold]
fn new_anchor() -> Anchor {
    let ticker = &*TICKER;
    let mut steady = STEADY.lock().unwrap_or_else(PoisonError::into_inner);
    let before = Instant::now();
    let wall_nanos = since_epoch(SystemTime::now()) * 1_000;
    let steady_nanos = steady.map_or(wall_nanos, |last| {
        follow(last.nanos, before.saturating_duration_since(last.read_by), wall_nanos)
    });
    *steady = Some(Steady { nanos: steady_nanos, read_by: Instant::now() });
    LEAD.store((steady_nanos - wall_nanos) / 1_000, Relaxed);
    drop(steady);
    let anchor = Anchor { ticker, ticks: ticker.raw(), wall_nanos, steady_nanos };
    ANCHOR.set(Some(anchor));
    anchor
}

/// The steady clock's last reading.
#[derive(Clone, Copy)]
struct Steady {
    nanos: u64,
    read_by: Instant,
}

/// The steady time, `elapsed` after it was `last`: the wall clock's, unless that has fallen behind.
fn follow(last: u64, elapsed: Duration, wall: u64) -> u64 {
    let elapsed = elapsed.as_nanos() as u64;
    // The wall clock is read in whole microseconds, which must not pass for a step back.
    let at_least = (last + elapsed - elapsed / SLOWING).saturating_sub(1_000).max(last);
    wall.max(at_least)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    /// The steady clock's reading each second, after the wall clock has stepped by `step` seconds.
    fn readings(step: i64) -> impl Iterator<Item = (u64, u64)> {
        let start = 1_900_000_000 * SECOND;
        let stepped = start.saturating_add_signed(step * SECOND as i64);
        (1..).scan(start, move |steady, second| {
            let wall = stepped + second * SECOND;
            *steady = follow(*steady, Duration::from_secs(1), wall);
            Some((*steady, wall))
        })
    }

    #[test]
    fn it_follows_a_step_forward_at_once_and_meets_a_step_back_slowly() {
        let seconds_apart = |step| readings(step).position(|(steady, wall)| steady == wall);
        assert_eq!([0, 3_600].map(seconds_apart), [Some(0); 2]);
        assert!((63 * 3_600..64 * 3_600).contains(&seconds_apart(-3_600).unwrap()));
    }

    /// Quotas refill by the time that passes, so this is all that a client can notice.
    #[test]
    fn after_a_step_back_each_second_is_nearly_a_second_and_never_more() {
        let steady: Vec<_> = readings(-3_600).take(250_000).map(|(steady, _)| steady).collect();
        let is_nearly_a_second =
            |pair: &[u64]| (SECOND * 98 / 100..=SECOND).contains(&(pair[1] - pair[0]));
        assert!(steady.windows(2).all(is_nearly_a_second));
    }
}
