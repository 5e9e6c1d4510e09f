//! A clock for tests.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::sync::Notify;

use super::{DAY, LATEST, Micros, micros, since_epoch};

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
pub struct ManualClock(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    now: AtomicU64,
    moved: Notify,
}

impl ManualClock {
    /// A clock that stands at midnight UTC on 1 January 2030, where every aligned window that
    /// divides a day begins.
    pub fn new() -> Self {
        Self(Arc::new(Shared { now: AtomicU64::new(21_915 * DAY), moved: Notify::new() }))
    }

    /// The time it shows.
    pub fn now(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_micros(self.0.now.load(SeqCst))
    }

    #[inline]
    pub(super) fn micros(&self) -> Micros {
        self.0.now.load(SeqCst)
    }

    pub(super) async fn sleep_until(&self, until: Micros) {
        loop {
            // Made before the time is read, so that it hears of any later move.
            let moved = self.0.moved.notified();
            if self.micros() >= until {
                return;
            }
            moved.await;
        }
    }

    /// Moves it forward, and wakes the requests whose wait that ends.
    pub fn advance(&self, by: Duration) {
        let later = |now: Micros| Some(now.saturating_add(micros(by)).min(LATEST));
        let _always_updated = self.0.now.fetch_update(SeqCst, SeqCst, later);
        self.0.moved.notify_waiters();
    }

    /// Moves it to any time from 1970 to 2112, forward or back.
    pub fn set(&self, time: SystemTime) {
        self.0.now.store(since_epoch(time), SeqCst);
        self.0.moved.notify_waiters();
    }
}

impl Default for ManualClock {
    fn default() -> Self {
        Self::new()
    }
}
