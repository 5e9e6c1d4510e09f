//! What the limiter answers.

mod denial;
mod outcome;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub use denial::Denial;
pub use outcome::Outcome;
use smallvec::SmallVec;

use crate::clock::Micros;
use crate::counter::{Check, Status, Verdict};
use crate::identity::Key;
use crate::limit::Limit;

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
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "a decision limits nothing until it is acted on"]
pub struct Decision {
    pub(crate) outcomes: SmallVec<[Outcome; 1]>,
    pub(crate) at: Micros,
}

impl Decision {
    /// The decision on one check or more.
    pub(crate) fn new(checks: &[Check<'_>], statuses: &[Status]) -> Self {
        let at = statuses.iter().map(|status| status.now).max().unwrap_or_default();
        let outcome = |(check, &status): (&Check<'_>, _)| Outcome {
            name: check.limit.name.clone(),
            key: check.key.framed().clone(),
            status,
        };
        Self { outcomes: checks.iter().zip(statuses).map(outcome).collect(), at }
    }

    /// The decision on a request that no limit applies to.
    pub(crate) fn empty(at: Micros) -> Self {
        Self { outcomes: SmallVec::new(), at }
    }

    /// Takes the key, which saves copying it.
    #[inline(always)]
    pub(crate) fn of_one(limit: &Limit, key: Key, status: Status) -> Self {
        let outcome = Outcome { name: limit.name.clone(), key: key.into_framed(), status };
        Self { outcomes: SmallVec::from_const([outcome]), at: status.now }
    }

    /// Whether every enforced limit admitted the request.
    #[inline]
    pub fn is_admitted(&self) -> bool {
        !self.statuses().any(Status::refuses)
    }

    /// How long until the same request would be admitted, if nothing else is charged meanwhile.
    ///
    /// `None` if it was admitted, or if it never can be because it costs more than a limit holds.
    pub fn retry_after(&self) -> Option<Duration> {
        self.verdict().wait().map(Duration::from_micros)
    }

    /// The fewest units left under any enforced limit. `None` if no such limit was counted.
    pub fn remaining(&self) -> Option<u64> {
        self.statuses().filter(|status| status.is_shown()).map(Status::remaining).min()
    }

    /// Whether a [failure policy](crate::OnFailure) decided for any limit, in place of the backend.
    pub fn is_fallback(&self) -> bool {
        self.outcomes.iter().any(Outcome::is_fallback)
    }

    /// When it was made, by the backend's clock. Waits count from here.
    pub fn time(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_micros(self.at)
    }

    /// What each limit said, in the order of the charges or rules.
    pub fn outcomes(&self) -> &[Outcome] {
        &self.outcomes
    }

    /// What the first limit of this name said.
    pub fn outcome(&self, name: &str) -> Option<&Outcome> {
        self.outcomes.iter().find(|outcome| outcome.name() == name)
    }

    /// The decision if it admits, so that `?` can stop a handler.
    ///
    /// # Errors
    ///
    /// A [`Denial`], which converts to the response that the layer would send.
    pub fn into_result(self) -> Result<Self, Denial> {
        if self.is_admitted() { Ok(self) } else { Err(Denial::new(self)) }
    }

    pub(crate) fn verdict(&self) -> Verdict {
        let refusals = self.statuses().filter(|status| status.refuses());
        refusals.map(Status::verdict).max().unwrap_or(Verdict::Fits)
    }

    #[inline]
    fn statuses(&self) -> impl Iterator<Item = &Status> {
        self.outcomes.iter().map(|outcome| &outcome.status)
    }
}
