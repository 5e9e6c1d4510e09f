//! What the limiter answers.

mod denial;
mod outcome;
mod verdict;

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub use denial::Denial;
pub use outcome::Outcome;
pub use verdict::Verdict;

use crate::clock::Micros;
use crate::counter::{self, Check, Status};
use crate::identity::Key;
use crate::identity::Name;

/// Whether a request may go ahead, with an [`Outcome`] for each of its limits.
///
/// ```
/// use std::time::Duration;
/// use tower_quota::{Limit, Limiter, ManualClock, MemoryBackend, Quota};
///
/// let limiter = Limiter::new(MemoryBackend::new().clock(ManualClock::new()));
/// let exports = Limit::new("exports", Quota::per_minute(1))?;
///
/// assert!(limiter.check_sync(&exports, "ada")?.is_admitted());
///
/// let second = limiter.check_sync(&exports, "ada")?;
/// assert_eq!(second.retry_after(), Some(Duration::from_secs(60)));
/// assert_eq!(second.outcomes()[0].used(), 1);
/// # Ok::<(), tower_quota::Error>(())
/// ```
///
/// # In a handler
///
/// A handler that makes its own decision, as after reading the body, can have the enclosing layer
/// put it in the quota headers. In axum, return `(decision, response)`. Elsewhere, insert it into the
/// response's extensions.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "a decision limits nothing until it is acted on"]
pub struct Decision {
    outcomes: Outcomes,
    at: Micros,
    waited: Micros,
}

/// A lone outcome needs no allocation. `Any` never holds just one, so that equal lists are equal.
#[derive(Clone, PartialEq, Eq)]
enum Outcomes {
    One(Outcome),
    Any(Vec<Outcome>),
}

impl fmt::Debug for Outcomes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_slice().fmt(f)
    }
}

impl Outcomes {
    #[inline]
    fn as_slice(&self) -> &[Outcome] {
        match self {
            Self::One(outcome) => std::slice::from_ref(outcome),
            Self::Any(outcomes) => outcomes,
        }
    }
}

impl Decision {
    /// The decision on one check or more.
    pub(crate) fn new(checks: &[Check<'_>], statuses: &[Status], waited: Micros) -> Self {
        let at = statuses.iter().map(|status| status.now).max().unwrap_or_default();
        let outcome = |(check, &status): (&Check<'_>, _)| Outcome {
            name: check.limit.name.clone(),
            key: check.key.framed().clone(),
            status,
        };
        let outcomes = match (checks, statuses) {
            ([check], [status]) => Outcomes::One(outcome((check, status))),
            _ => Outcomes::Any(checks.iter().zip(statuses).map(outcome).collect()),
        };
        Self { outcomes, at, waited }
    }

    /// The decision on a request that no limit applies to.
    pub(crate) fn empty(at: Micros) -> Self {
        Self { outcomes: Outcomes::Any(Vec::new()), at, waited: 0 }
    }

    /// Takes the key, which saves cloning it.
    #[inline]
    pub(crate) fn of_one(name: Name, key: Key, status: Status) -> Self {
        let outcome = Outcome { name, key: key.into_framed(), status };
        Self { outcomes: Outcomes::One(outcome), at: status.now, waited: 0 }
    }

    /// Whether every enforced limit admitted the request.
    #[inline]
    pub fn is_admitted(&self) -> bool {
        match &self.outcomes {
            Outcomes::One(outcome) => !outcome.status.refuses(),
            Outcomes::Any(_) => !self.statuses().any(Status::refuses),
        }
    }

    /// Whether the request may go ahead, and if not, whether waiting would help.
    pub fn verdict(&self) -> Verdict {
        Verdict::of(self.worst())
    }

    /// How long until the same request would be admitted, if nothing else is charged meanwhile.
    ///
    /// `None` if it was admitted, or if it never can be because it costs more than a limit holds.
    /// [`verdict`](Self::verdict) tells those apart.
    pub fn retry_after(&self) -> Option<Duration> {
        self.worst().wait().map(Duration::from_micros)
    }

    /// The fewest units left under any enforced limit. `None` if no such limit was counted.
    ///
    /// ```
    /// use tower_quota::{Charge, Limit, Limiter, MemoryBackend, Quota};
    ///
    /// let limiter = Limiter::new(MemoryBackend::new());
    /// let hourly = Limit::new("hourly", Quota::per_hour(10))?;
    /// let daily = Limit::new("daily", Quota::per_day(100))?;
    ///
    /// let decision = limiter.check_all_sync([Charge::new(&hourly, "ada"), Charge::new(&daily, "ada")])?;
    /// assert_eq!(decision.remaining(), Some(9));
    /// assert_eq!(decision.outcome("daily").unwrap().remaining(), 99);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn remaining(&self) -> Option<u64> {
        self.statuses().filter(|status| status.is_binding()).map(Status::remaining).min()
    }

    /// Whether a [failure policy](crate::OnFailure) decided for any limit, in place of the backend.
    pub fn is_fallback(&self) -> bool {
        self.outcomes().iter().any(Outcome::is_fallback)
    }

    /// When it was made, by the backend's clock. Waits count from here.
    pub fn time(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_micros(self.at)
    }

    /// How long the request [waited for room](crate::Limiter::acquire) before this. Zero if it was
    /// decided at once, however long the backend took.
    pub fn waited(&self) -> Duration {
        Duration::from_micros(self.waited)
    }

    /// What each limit said, in the order of the charges or rules.
    #[inline]
    pub fn outcomes(&self) -> &[Outcome] {
        self.outcomes.as_slice()
    }

    /// What the first limit of this name said.
    pub fn outcome(&self, name: &str) -> Option<&Outcome> {
        self.outcomes().iter().find(|outcome| outcome.name() == name)
    }

    /// The decision if it admits, so that `?` can stop a handler.
    ///
    /// # Errors
    ///
    /// A [`Denial`], which converts to the response that the layer would send.
    ///
    /// # Example
    ///
    /// ```
    /// use tower_quota::{Denial, Limit, Limiter, MemoryBackend, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// async fn export(limiter: &Limiter, exports: &Limit) -> Result<&'static str, Denial> {
    ///     limiter.check(exports, "ada").await.into_result()?;
    ///     Ok("Exported")
    /// }
    ///
    /// let limiter = Limiter::new(MemoryBackend::new());
    /// let exports = Limit::new("exports", Quota::per_day(1))?;
    /// assert_eq!(export(&limiter, &exports).await?, "Exported");
    /// let denial = export(&limiter, &exports).await.unwrap_err();
    /// assert_eq!(axum::response::IntoResponse::into_response(denial).status(), 429);
    /// # Ok(())
    /// # }
    /// ```
    pub fn into_result(self) -> Result<Self, Denial> {
        if self.is_admitted() { Ok(self) } else { Err(Denial::new(self)) }
    }

    /// Each limit's name and status.
    pub(crate) fn named(&self) -> impl Iterator<Item = (&Name, &Status)> + Clone {
        self.outcomes().iter().map(|outcome| (&outcome.name, &outcome.status))
    }

    pub(crate) fn worst(&self) -> counter::Verdict {
        let refusals = self.statuses().filter(|status| status.refuses());
        refusals.map(Status::verdict).max().unwrap_or(counter::Verdict::Fits)
    }

    #[inline]
    fn statuses(&self) -> impl Iterator<Item = &Status> {
        self.outcomes().iter().map(|outcome| &outcome.status)
    }
}
