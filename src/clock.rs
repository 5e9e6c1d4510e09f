//! Where the time comes from.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Whole microseconds: a length of time, or an instant counted from the Unix epoch.
pub(crate) type Micros = u64;

pub(crate) const MILLISECOND: Micros = 1_000;
pub(crate) const SECOND: Micros = 1_000 * MILLISECOND;
pub(crate) const MINUTE: Micros = 60 * SECOND;
pub(crate) const HOUR: Micros = 60 * MINUTE;
pub(crate) const DAY: Micros = 24 * HOUR;

/// In the year 2112. An instant plus the longest wait then stays below 2^53, where Lua is exact.
const LATEST: Micros = 4_500_000_000_000_000;

/// Rounds up, so that a period or a lockout is never shorter than was asked.
pub(crate) fn micros(duration: Duration) -> Micros {
    Micros::try_from(duration.as_nanos().div_ceil(1_000)).unwrap_or(Micros::MAX)
}

fn since_epoch(time: SystemTime) -> Micros {
    let elapsed = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    elapsed.as_micros().min(LATEST.into()) as Micros
}

/// The processor's counter, which is read in a third of the time that the wall clock takes.
static TICKER: LazyLock<quanta::Clock> = LazyLock::new(quanta::Clock::new);
/// The counter only bridges this long between readings of the wall clock, so it cannot drift.
const BRIDGED_NANOS: u64 = 1_000_000;

thread_local! {
    /// A reading of the counter, and the wall clock's nanoseconds just before it.
    static ANCHOR: Cell<Option<(u64, u64)>> = const { Cell::new(None) };
}

#[inline(always)]
fn system_now() -> Micros {
    let ticks = TICKER.raw();
    if let Some((anchor_ticks, anchor_nanos)) = ANCHOR.get()
        && ticks >= anchor_ticks
        && let elapsed @ ..BRIDGED_NANOS = TICKER.delta_as_nanos(anchor_ticks, ticks)
    {
        return (anchor_nanos + elapsed) / 1_000;
    }
    read_wall_clock()
}

/// If the thread is paused between the two readings, the anchor is behind and never ahead.
#[cold]
fn read_wall_clock() -> Micros {
    let now = since_epoch(SystemTime::now());
    ANCHOR.set(Some((TICKER.raw(), now * 1_000)));
    now
}

/// The time that a backend decides by: the system's, or a [`ManualClock`].
#[derive(Clone, Debug)]
pub struct Clock {
    manual: Option<ManualClock>,
}

impl Clock {
    /// This machine's wall clock.
    ///
    /// The first limiter on it takes up to 200 ms to build, while the processor's counter is measured.
    pub fn system() -> Self {
        Self { manual: None }
    }

    #[inline]
    pub(crate) fn now(&self) -> Micros {
        match &self.manual {
            None => system_now(),
            Some(clock) => clock.0.load(SeqCst),
        }
    }

    /// How much longer than its use a Redis key is kept, since Redis expires it by its own clock.
    /// Replicas' clocks differ a little, and a manual one stands still while a test runs.
    #[cfg(feature = "redis")]
    pub(crate) fn expiry_margin(&self) -> Micros {
        if self.manual.is_some() { 10 * MINUTE } else { SECOND }
    }
}

impl From<ManualClock> for Clock {
    fn from(clock: ManualClock) -> Self {
        Self { manual: Some(clock) }
    }
}

/// A clock that moves only when told to, for testing limits without sleeping. Clones share it.
///
/// ```
/// use std::time::Duration;
/// use tower_quota::{Limit, Limiter, ManualClock, MemoryBackend, Quota};
///
/// let clock = ManualClock::new();
/// let limiter = Limiter::new(MemoryBackend::new().clock(clock.clone()));
/// let hourly = Limit::new("hourly", Quota::per_hour(1))?;
///
/// assert!(limiter.check_sync(&hourly, "ada")?.is_admitted());
/// assert!(!limiter.check_sync(&hourly, "ada")?.is_admitted());
/// clock.advance(Duration::from_secs(3600));
/// assert!(limiter.check_sync(&hourly, "ada")?.is_admitted());
/// # Ok::<(), tower_quota::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ManualClock(Arc<AtomicU64>);

impl ManualClock {
    /// A clock that stands at midnight UTC on 1 January 2030, where every aligned window that
    /// divides a day begins.
    pub fn new() -> Self {
        Self(Arc::new(AtomicU64::new(21_915 * DAY)))
    }

    /// The time it shows.
    pub fn now(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_micros(self.0.load(SeqCst))
    }

    /// Moves it forward.
    pub fn advance(&self, by: Duration) {
        let later = |now: Micros| Some(now.saturating_add(micros(by)).min(LATEST));
        let _always_updated = self.0.fetch_update(SeqCst, SeqCst, later);
    }

    /// Moves it to any time from 1970 to 2112, forward or back.
    pub fn set(&self, time: SystemTime) {
        self.0.store(since_epoch(time), SeqCst);
    }
}

impl Default for ManualClock {
    fn default() -> Self {
        Self::new()
    }
}
