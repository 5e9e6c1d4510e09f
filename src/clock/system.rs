//! This machine's clock, read cheaply, and in a form that never steps back.

use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use super::{Micros, Times, since_epoch};

/// The processor's counter only bridges this long between readings of the wall clock, so it cannot drift.
const BRIDGED: Micros = 1_000;
/// While it is ahead of the wall clock, the steady clock loses one part in this many.
const SLOWING: u64 = 64;
/// A rate is the microseconds in this many ticks of the processor's counter.
const TICKS_PER_RATE: u64 = 1 << 40;

static TICKER: LazyLock<Ticker> = LazyLock::new(Ticker::new);
static FLOOR: Floor = Floor(AtomicU64::new(0));
/// See [`steady_lead`].
static LEAD: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static ANCHOR: Cell<Option<Anchor>> = const { Cell::new(None) };
}

/// The processor's counter, which is read in a third of the time that the wall clock takes.
struct Ticker {
    counter: quanta::Clock,
    rate: u64,
    /// [`BRIDGED`] in ticks.
    bridged_ticks: u64,
    /// The zero of the monotonic clock.
    started: Instant,
}

impl Ticker {
    fn new() -> Self {
        let counter = quanta::Clock::new();
        let rate = (counter.delta_as_nanos(0, TICKS_PER_RATE) / 1_000).max(1);
        let bridged_ticks = BRIDGED * TICKS_PER_RATE / rate;
        Self { counter, rate, bridged_ticks, started: Instant::now() }
    }
}

/// A reading of the counter, and of both clocks just before it.
#[derive(Clone, Copy)]
struct Anchor {
    ticker: &'static Ticker,
    ticks: u64,
    steady: Micros,
    /// How far the steady clock is ahead of the wall clock.
    lead: Micros,
    /// The ticker's rate, slowed if the steady clock is ahead.
    rate: u64,
}

/// Tells the time from this thread's anchor, and the ticks since.
#[inline]
pub(super) fn read() -> Times {
    let times = |anchor: Anchor, ticks: u64| {
        let steady = anchor.steady + ticks * anchor.rate / TICKS_PER_RATE;
        Times { steady, wall: steady - anchor.lead }
    };
    if let Some(anchor) = ANCHOR.get()
        && let ticks = anchor.ticker.counter.raw().wrapping_sub(anchor.ticks)
        && ticks < anchor.ticker.bridged_ticks
    {
        return times(anchor, ticks);
    }
    times(new_anchor(), 0)
}

/// How far the steady clock is ahead of the wall clock.
#[inline]
pub(crate) fn steady_lead() -> Micros {
    LEAD.load(Relaxed)
}

/// At modest rates nearly every check comes here with a shard locked, so it takes no lock. If the
/// thread is paused between any two readings, the anchor is behind and never ahead.
#[cold]
fn new_anchor() -> Anchor {
    let (ticker, began) = (&*TICKER, TICKER.counter.raw());
    let (wall_nanos, steady_nanos) =
        FLOOR.follow(|| since_epoch(SystemTime::now()) * 1_000, || ticker.started.elapsed());
    let (steady, lead) = (steady_nanos / 1_000, (steady_nanos - wall_nanos) / 1_000);
    LEAD.store(lead, Relaxed);
    let rate = ticker.rate - if lead > 0 { ticker.rate / SLOWING } else { 0 };
    let anchor = Anchor { ticker, ticks: ticker.counter.raw(), steady, lead, rate };
    // One that is far behind serves only this reading, or later ones would spend a lot that has died.
    ANCHOR.set((anchor.ticks.wrapping_sub(began) < ticker.bridged_ticks).then_some(anchor));
    anchor
}

/// The least that the steady clock may show: the monotonic clock, slowed, plus this many nanoseconds.
/// Each reading of the wall clock can only raise it.
struct Floor(AtomicU64);

impl Floor {
    /// Reads the wall clock, and returns that time and the steady one. They are the same unless the
    /// wall clock has fallen behind.
    fn follow(&self, wall: impl FnOnce() -> u64, monotonic: impl Fn() -> Duration) -> (u64, u64) {
        let slowed = |time: Duration| time.as_nanos() as u64 - time.as_nanos() as u64 / SLOWING;
        let (before, wall, after) = (slowed(monotonic()), wall(), slowed(monotonic()));
        // The wall clock is read in whole microseconds, which must not pass for a step back.
        let offset = self.0.fetch_max(wall.saturating_sub(after + 1_000), Relaxed);
        (wall, wall.max(before + offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    /// The steady clock's reading each second, after the wall clock has stepped by `step` seconds.
    fn readings(step: i64) -> impl Iterator<Item = (u64, u64)> {
        let start = 1_900_000_000 * SECOND;
        let stepped = start.saturating_add_signed(step * SECOND as i64);
        let floor = Floor(AtomicU64::new(0));
        floor.follow(|| start, || Duration::ZERO);
        (1..).map(move |second| {
            let (wall, elapsed) = (stepped + second * SECOND, Duration::from_secs(second));
            (floor.follow(|| wall, || elapsed).1, wall)
        })
    }

    #[test]
    fn it_follows_a_step_forward_at_once_and_meets_a_step_back_slowly() {
        let seconds_apart = |step| readings(step).position(|(steady, wall)| steady == wall);
        assert_eq!([0, 3_600].map(seconds_apart), [Some(0); 2]);
        assert!((63 * 3_600..64 * 3_600).contains(&seconds_apart(-3_600).unwrap()));
    }

    #[test]
    fn a_thread_that_is_paused_while_it_reads_holds_up_no_other_and_moves_no_time() {
        static FLOOR: Floor = Floor(AtomicU64::new(0));
        static SECONDS: AtomicU64 = AtomicU64::new(0);
        let wall = || (1_900_000_000 + SECONDS.load(Relaxed)) * SECOND;
        let monotonic = || Duration::from_secs(SECONDS.load(Relaxed));
        let another_thread_reads_the_right_time = || {
            let (send, read) = std::sync::mpsc::channel();
            std::thread::spawn(move || send.send(FLOOR.follow(wall, monotonic)));
            assert_eq!(read.recv_timeout(Duration::from_secs(60)), Ok((wall(), wall())));
        };
        let pause = || {
            SECONDS.fetch_add(100, Relaxed);
            another_thread_reads_the_right_time();
        };
        let (read, steady) = FLOOR.follow(|| (pause(), wall(), pause()).1, monotonic);
        assert_eq!(steady, read);
        another_thread_reads_the_right_time();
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
