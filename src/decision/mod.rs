//! What the limiter answers.

mod denial;
mod outcome;
mod reading;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub use denial::Denial;
pub use outcome::Outcome;
pub(crate) use reading::{Origin, Reading, Ticket, Verdict};
use smallvec::SmallVec;

use crate::clock::Micros;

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
    /// Whether every enforced limit admitted the request.
    #[inline]
    pub fn is_admitted(&self) -> bool {
        admits(&self.outcomes)
    }

    /// How long until the same request would be admitted, if nothing else is charged meanwhile.
    ///
    /// `None` if it was admitted, or if it never can be because it costs more than a limit holds.
    pub fn retry_after(&self) -> Option<Duration> {
        self.verdict().wait().map(Duration::from_micros)
    }

    /// The fewest units left under any enforced limit. `None` if no such limit was counted.
    pub fn remaining(&self) -> Option<u64> {
        self.outcomes.iter().filter(|outcome| outcome.is_shown()).map(Outcome::remaining).min()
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
        let refusals = self.outcomes.iter().filter(|outcome| outcome.refuses());
        refusals.map(|outcome| outcome.reading.verdict).max().unwrap_or(Verdict::Fits)
    }
}

#[inline]
pub(crate) fn admits(outcomes: &[Outcome]) -> bool {
    !outcomes.iter().any(Outcome::refuses)
}
