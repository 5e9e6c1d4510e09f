//! One limit's part in a decision.

use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{fmt, ops::Range};

use super::Verdict;
use crate::counter::{Origin, Status};
use crate::identity::{Framed, Key, KeyId, Name};
use crate::quota::Quota;

/// What one limit said about a request, and how its counter stood afterwards.
///
/// ```
/// use std::time::Duration;
/// use tower_quota::{Charge, Limit, Limiter, ManualClock, MemoryBackend, Quota};
///
/// let limiter = Limiter::new(MemoryBackend::new().clock(ManualClock::new()));
/// let tokens = Limit::new("tokens", Quota::per_minute(60))?;
///
/// let decision = limiter.check_all_sync([Charge::new(&tokens, "ada").cost(20)])?;
/// let outcome = decision.outcome("tokens").unwrap();
/// assert_eq!((outcome.used(), outcome.remaining()), (20, 40));
/// assert_eq!(outcome.reset_after(), Duration::from_secs(20));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Outcome {
    pub(crate) name: Name,
    pub(crate) key: Framed,
    pub(crate) status: Status,
}

impl Outcome {
    /// The limit's name.
    pub fn name(&self) -> &str {
        self.name.as_str()
    }

    /// The quota that applied: the request's own, or in a local fallback this replica's share.
    pub fn quota(&self) -> Quota {
        self.status.quota
    }

    /// The key, which may be a secret. [`Key::reveal`] gives its text.
    pub fn key(&self) -> Key {
        Key::of_framed(self.key.clone())
    }

    /// A loggable name for the key.
    pub fn key_id(&self) -> KeyId {
        self.key.id()
    }

    /// The units that were asked for.
    pub fn cost(&self) -> u64 {
        self.status.cost
    }

    /// The units in use, rounded up. Debt or a lowered plan can take it past the limit.
    pub fn used(&self) -> u64 {
        self.status.used()
    }

    /// The whole units that could be used now. 0 during a lockout.
    #[inline]
    pub fn remaining(&self) -> u64 {
        self.status.remaining()
    }

    /// How long until the quota is whole again. For a calendar quota, that is the end of its
    /// [`period`](Self::period) even if nothing is used.
    pub fn reset_after(&self) -> Duration {
        Duration::from_micros(self.status.reset_after())
    }

    /// The start and the end of a calendar quota's present window, such as this billing month, also
    /// for a key that has used nothing. `None` under any other [`quota`](Self::quota), which
    /// includes a local fallback's.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_quota::{Limit, Limiter, ManualClock, MemoryBackend, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower_quota::Error> {
    /// let clock = ManualClock::new();
    /// let limiter = Limiter::new(MemoryBackend::new().clock(clock.clone()));
    /// let usage = limiter.usage(&Limit::new("calls", Quota::per_month(100))?, "ada").await?;
    ///
    /// let january = clock.now()..clock.now() + Duration::from_secs(31 * 86_400);
    /// assert_eq!((usage.remaining(), usage.period()), (100, Some(january)));
    /// # Ok(())
    /// # }
    /// ```
    pub fn period(&self) -> Option<Range<SystemTime>> {
        let time = |instant| UNIX_EPOCH + Duration::from_micros(instant);
        self.status.window().map(|window| time(window.start)..time(window.end))
    }

    /// Whether this limit denied the request or, for a shadow limit, would have.
    #[inline]
    pub fn is_denied(&self) -> bool {
        !self.status.fits
    }

    /// What this limit alone says or, for a shadow limit, would say.
    pub fn verdict(&self) -> Verdict {
        Verdict::of(self.status.verdict())
    }

    /// How long until this limit would admit the cost. `None` if it does now, or never will.
    pub fn retry_after(&self) -> Option<Duration> {
        self.status.verdict().wait().map(Duration::from_micros)
    }

    /// How much longer the key is locked out or [paused](crate::Limiter::pause), if it is.
    pub fn locked_for(&self) -> Option<Duration> {
        Some(Duration::from_micros(self.status.locked_for())).filter(|time| !time.is_zero())
    }

    /// Whether the limit is a [shadow](crate::Limit::shadow).
    pub fn is_shadow(&self) -> bool {
        self.status.is_shadow
    }

    /// Whether a [failure policy](crate::OnFailure) decided, in place of the backend. Unless that
    /// policy is `local`, nothing was counted and the counter reads as unused.
    pub fn is_fallback(&self) -> bool {
        self.status.origin != Origin::Backend
    }
}

impl fmt::Debug for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outcome")
            .field("name", &self.name())
            .field("quota", &self.quota())
            .field("key_id", &self.key_id())
            .field("cost", &self.cost())
            .field("used", &self.used())
            .field("remaining", &self.remaining())
            .field("reset_after", &self.reset_after())
            .field("is_denied", &self.is_denied())
            .field("retry_after", &self.retry_after())
            .field("locked_for", &self.locked_for())
            .field("is_shadow", &self.is_shadow())
            .field("is_fallback", &self.is_fallback())
            .finish()
    }
}
