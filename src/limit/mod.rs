//! A named quota with its options, and what one call asks of it.

mod allowance;
mod charge;
mod on_failure;
mod plans;
mod prefetch;

use std::{num::NonZeroU32, time::Duration};

pub use allowance::Allowance;
pub use charge::Charge;
pub use on_failure::OnFailure;
pub(crate) use on_failure::Policy;
use plans::Basis;
pub(crate) use plans::Forgiveness;
pub(crate) use prefetch::{Obstacle, Terms};

use crate::clock::{self, DAY, MILLISECOND, Micros};
use crate::error::Error;
use crate::identity::{Fingerprint, Name};
use crate::quota::{MAX_PERIOD, Quota};

/// The most rules in a layer, and the most charges in one atomic call.
pub(crate) const MAX_LIMITS: usize = 64;

/// A name, a [`Quota`] and its options.
///
/// A counter is named by its limit's name, algorithm and period, and by a [`Key`](crate::Key).
/// Layers and direct calls share the counters of equal name if they use one limiter, or one shared
/// backend and prefix. The quota's amount, its burst, and a calendar's zone and anchor are not part
/// of it, so a change of plan keeps what was used.
///
/// ```
/// use tower_quota::{Limit, Limiter, MemoryBackend, Quota};
///
/// let limiter = Limiter::new(MemoryBackend::new());
/// let free = Limit::new("daily", Quota::per_day(1))?;
/// let paid = free.clone().with_quota(Quota::per_day(100));
///
/// assert_eq!(limiter.check_sync(&free, "ada")?.remaining(), Some(0));
/// assert_eq!(limiter.check_sync(&paid, "ada")?.remaining(), Some(98));
/// # Ok::<(), tower_quota::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limit {
    pub(crate) name: Name,
    pub(crate) quota: Quota,
    /// Of the name, algorithm and period, so that a check hashes only its key.
    pub(crate) fingerprint: Fingerprint,
    pub(crate) basis: Basis,
    pub(crate) forgiveness: Forgiveness,
    pub(crate) lockout: Micros,
    pub(crate) shadow: bool,
    pub(crate) is_hidden: bool,
    pub(crate) on_failure: Option<OnFailure>,
    pub(crate) in_flight_wait_millis: Option<NonZeroU32>,
    /// The lifetime of a lot, or 0.
    pub(crate) prefetch_millis: u16,
}

impl Limit {
    /// A limit with no lockout, under the limiter's failure policy.
    ///
    /// # Errors
    ///
    /// Unless the name is 1 to 64 ASCII letters, digits, `-`, `_` or `.`.
    pub fn new(name: impl AsRef<str>, quota: Quota) -> Result<Self, Error> {
        let name = Name::new(name.as_ref())?;
        let fingerprint = fingerprint(&name, &quota);
        Ok(Self {
            name,
            quota,
            fingerprint,
            basis: Basis::Code,
            forgiveness: Forgiveness::NONE,
            lockout: 0,
            shadow: false,
            is_hidden: false,
            on_failure: None,
            in_flight_wait_millis: None,
            prefetch_millis: 0,
        })
    }

    /// The same limit under another quota, such as one customer's plan.
    ///
    /// It counts on the same counters, and so keeps what a key has used, if the algorithm and the
    /// period are the same. Like a rule's plans, it beats the quota in [`Settings`](crate::Settings), and
    /// gives way to a key's override.
    ///
    /// ```
    /// # use tower_quota::{Limit, Limiter, MemoryBackend, Quota};
    /// # let limiter = Limiter::new(MemoryBackend::new());
    /// let hourly = Limit::new("hourly", Quota::per_hour(100))?;
    /// let paid = hourly.with_quota(Quota::per_hour(5_000));
    ///
    /// assert_eq!(limiter.check_sync(&paid, "ada")?.remaining(), Some(4_999));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    #[inline]
    pub fn with_quota(mut self, quota: Quota) -> Self {
        self.set_quota(quota);
        self
    }

    #[inline]
    pub(crate) fn set_quota(&mut self, quota: Quota) {
        if !quota.counts_with(&self.quota) {
            self.fingerprint = fingerprint(&self.name, &quota);
        }
        (self.quota, self.basis) = (quota, Basis::Plan);
    }

    /// Refuses a key for `duration` (366 days at most) from its first denial. Denials meanwhile do
    /// not extend it.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_quota::{Limit, Limiter, ManualClock, MemoryBackend, Quota};
    /// # let clock = ManualClock::new();
    /// # let limiter = Limiter::new(MemoryBackend::new().clock(clock.clone()));
    /// let logins = Limit::new("logins", Quota::per_minute(1))?.lockout(Duration::from_secs(900));
    ///
    /// assert!(limiter.check_sync(&logins, "ada")?.is_admitted());
    /// assert!(!limiter.check_sync(&logins, "ada")?.is_admitted());
    /// clock.advance(Duration::from_secs(600));
    /// assert_eq!(limiter.check_sync(&logins, "ada")?.retry_after(), Some(Duration::from_secs(300)));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn lockout(mut self, duration: Duration) -> Self {
        self.lockout = clock::micros(duration).min(MAX_PERIOD);
        self
    }

    /// The wait that a denial under a quota [in flight](Quota::in_flight) gives, in place of 1 second.
    ///
    /// Nobody knows when a running request will end, so choose about the time that a request takes.
    /// It is rounded up to whole milliseconds, and kept from 1 ms to a day. Other quotas know their
    /// waits, and ignore it.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_quota::{Charge, Limit, Limiter, MemoryBackend, Quota};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let (limiter, wait) = (Limiter::new(MemoryBackend::new()), Duration::from_secs(20));
    /// let exports = Limit::new("exports", Quota::in_flight(1))?.in_flight_retry_after(wait);
    ///
    /// let _running = limiter.reserve([Charge::new(&exports, "ada")]).await?;
    /// assert_eq!(limiter.peek(&exports, "ada").await.retry_after(), Some(wait));
    /// # Ok(())
    /// # }
    /// ```
    #[must_use]
    pub fn in_flight_retry_after(mut self, wait: Duration) -> Self {
        let millis = clock::micros(wait).clamp(MILLISECOND, DAY).div_ceil(MILLISECOND);
        self.in_flight_wait_millis = NonZeroU32::new(millis as u32);
        self
    }

    /// Counts and reports, but never refuses and never appears in headers.
    ///
    /// Use it to see whom a new limit would refuse, in the metrics or in a
    /// [hook](crate::LimiterBuilder::on_decision), before it refuses anyone.
    ///
    /// ```
    /// # use tower_quota::{Limit, Limiter, MemoryBackend, Quota};
    /// # let limiter = Limiter::new(MemoryBackend::new());
    /// let trial = Limit::new("trial", Quota::per_hour(0))?.shadow();
    ///
    /// let decision = limiter.check_sync(&trial, "ada")?;
    /// assert!(decision.is_admitted() && decision.outcomes()[0].is_denied());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn shadow(mut self) -> Self {
        self.shadow = true;
        self
    }

    /// Keeps this limit out of the quota headers. It still refuses, with a true `Retry-After`.
    #[must_use]
    pub fn without_headers(mut self) -> Self {
        self.is_hidden = true;
        self
    }

    /// Overrides the limiter's policy for when the backend fails.
    ///
    /// ```
    /// # use tower_quota::test_util::FaultyBackend;
    /// # use tower_quota::{Limit, Limiter, MemoryBackend, OnFailure, Quota, Verdict};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let backend = FaultyBackend::new(MemoryBackend::new());
    /// # let limiter = Limiter::new(backend.clone());
    /// let payouts = Limit::new("payouts", Quota::per_day(3))?.on_failure(OnFailure::reject());
    ///
    /// backend.fail();
    /// assert_eq!(limiter.check(&payouts, "ada").await.verdict(), Verdict::Unavailable);
    /// # Ok(())
    /// # }
    /// ```
    #[must_use]
    pub fn on_failure(mut self, policy: OnFailure) -> Self {
        self.on_failure = Some(policy);
        self
    }

    /// The name.
    pub fn name(&self) -> &str {
        self.name.as_str()
    }

    /// The quota.
    pub fn quota(&self) -> Quota {
        self.quota
    }
}

fn fingerprint(name: &Name, quota: &Quota) -> Fingerprint {
    let name = Fingerprint::default().and(name.as_str().as_bytes());
    name.and(quota.algorithm.name().as_bytes()).and(&quota.period.to_le_bytes()).with_name(name)
}
