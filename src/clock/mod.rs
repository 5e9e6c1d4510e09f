//! Where the time comes from.

mod manual;
mod system;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub use manual::ManualClock;
pub(crate) use system::steady_lead;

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
pub struct Clock {
    manual: Option<ManualClock>,
}

impl Clock {
    /// This machine's wall clock.
    ///
    /// For the memory backend it never steps back. If the wall clock does, it runs slow by one part
    /// in 64 until the two meet again.
    ///
    /// The first limiter on it takes up to 200 ms to build, while the processor's counter is measured.
    pub fn system() -> Self {
        Self { manual: None }
    }

    /// The time that other machines should agree with.
    #[inline]
    pub(crate) fn now(&self) -> Micros {
        self.manual.as_ref().map_or_else(system::wall_now, ManualClock::micros)
    }

    /// The time for what only this process counts. On the system's clock it never steps back.
    #[inline]
    pub(crate) fn steady_now(&self) -> Micros {
        match &self.manual {
            None => system::steady_now(),
            Some(clock) => clock.micros(),
        }
    }

    /// Sleeps until the [steady time](Self::steady_now) is `until`, or on the system's clock about that.
    pub(crate) async fn sleep_until(&self, until: Micros) {
        match (&self.manual, until.saturating_sub(self.steady_now())) {
            (Some(clock), _) => clock.sleep_until(until).await,
            (None, 0) => {}
            (None, left) => tokio::time::sleep(Duration::from_micros(left)).await,
        }
    }

    #[inline]
    pub(crate) fn is_system(&self) -> bool {
        self.manual.is_none()
    }

    /// How much longer than its use a value is kept, since its backend expires it by its own clock.
    /// Replicas' clocks differ a little, and a manual one stands still while a test runs.
    pub(crate) fn expiry_margin(&self) -> Micros {
        if self.manual.is_some() { 10 * MINUTE } else { SECOND }
    }
}

impl From<ManualClock> for Clock {
    fn from(clock: ManualClock) -> Self {
        Self { manual: Some(clock) }
    }
}
