//! Where the time comes from.

mod manual;
#[cfg(test)]
mod simulated;
mod system;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub use manual::ManualClock;
#[cfg(test)]
pub(crate) use simulated::SimulatedClock;
pub(crate) use system::steady_lead;

/// A reading of the monotonic clock, for deadlines. The simulation moves Tokio's at will. Outside it, an
/// application's test may have paused that one on the caller's thread, and not on the backends' thread.
#[cfg(not(test))]
pub(crate) type Instant = std::time::Instant;
#[cfg(test)]
pub(crate) type Instant = tokio::time::Instant;

pub(crate) fn for_timer(instant: impl Into<tokio::time::Instant>) -> tokio::time::Instant {
    instant.into()
}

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

pub(crate) fn since_epoch(time: SystemTime) -> Micros {
    let elapsed = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    elapsed.as_micros().min(LATEST.into()) as Micros
}

/// The time that a backend decides by: the system's, or a [`ManualClock`].
#[derive(Clone, Debug)]
pub struct Clock(Source);

#[derive(Clone, Debug)]
enum Source {
    System,
    Manual(ManualClock),
    #[cfg(test)]
    Simulated(SimulatedClock),
}

impl Clock {
    /// This machine's wall clock.
    ///
    /// For the memory backend it never steps back. If the wall clock does, it runs slow by one part
    /// in 64 until the two meet again.
    ///
    /// The first limiter on it takes up to 200 ms to build, while the processor's counter is measured.
    pub fn system() -> Self {
        Self(Source::System)
    }

    /// The time that other machines should agree with.
    #[inline]
    pub(crate) fn now(&self) -> Micros {
        self.read().wall
    }

    /// The time for what only this process counts. On the system's clock it never steps back.
    #[inline]
    pub(crate) fn steady_now(&self) -> Micros {
        self.read().steady
    }

    #[inline]
    pub(crate) fn read(&self) -> Times {
        match &self.0 {
            Source::System => system::read(),
            Source::Manual(clock) => Times::both(clock.micros()),
            #[cfg(test)]
            Source::Simulated(clock) => {
                Times { steady: clock.steady_now(), wall: clock.wall_now() }
            }
        }
    }

    /// Sleeps until the [steady time](Self::steady_now) is `until`, or on the system's clock about that.
    pub(crate) async fn sleep_until(&self, until: Micros) {
        match (&self.0, until.saturating_sub(self.steady_now())) {
            (Source::Manual(clock), _) => clock.sleep_until(until).await,
            (_, 0) => {}
            (_, left) => tokio::time::sleep(Duration::from_micros(left)).await,
        }
    }

    #[inline]
    pub(crate) fn is_system(&self) -> bool {
        matches!(self.0, Source::System)
    }

    /// How much longer than its use a value is kept, since its backend expires it by its own clock.
    /// Replicas' clocks differ a little, and a manual one stands still while a test runs.
    pub(crate) fn expiry_margin(&self) -> Micros {
        if self.is_system() { SECOND } else { 10 * MINUTE }
    }
}

/// One instant, by the [steady clock](Clock::steady_now) and by the [wall clock](Clock::now).
#[derive(Clone, Copy)]
pub(crate) struct Times {
    pub(crate) steady: Micros,
    pub(crate) wall: Micros,
}

impl Times {
    #[inline]
    pub(crate) fn both(now: Micros) -> Self {
        Self { steady: now, wall: now }
    }
}

impl From<ManualClock> for Clock {
    fn from(clock: ManualClock) -> Self {
        Self(Source::Manual(clock))
    }
}

#[cfg(test)]
impl From<SimulatedClock> for Clock {
    fn from(clock: SimulatedClock) -> Self {
        Self(Source::Simulated(clock))
    }
}
