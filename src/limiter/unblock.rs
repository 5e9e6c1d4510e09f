//! Letting one customer back in.

use std::fmt;

use super::Limiter;
use crate::decision::Outcome;
use crate::error::Error;
use crate::limit::Limit;

/// What [`Limiter::unblock`] did about one limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Unblocked {
    /// It refused the key, and has been reset.
    Reset,
    /// The key has used nothing of it. If that goes for every limit, the key is probably not the customer's,
    /// as when it is the text "7" and the rule counts the number 7.
    NothingFound,
    /// The key has used some of it, but it refuses nothing.
    NotRefusing,
    /// It refuses the key, but is a calendar that was not named.
    CalendarKept,
    /// It would refuse the key even after a reset: the key is banned, or the cost is more than it holds.
    NeverFits,
}

impl Limiter {
    /// [Resets](Self::reset) only the limits that refuse, and says what it did about each, by name. It resets a
    /// calendar quota, which may be what a customer is billed by, only if `calendars` names it.
    ///
    /// The outcomes come from [`explain`](crate::RateLimitLayer::explain) or [`peek_all`](Self::peek_all).
    /// Leave out any whose counter the customer shares with others. Other replicas see a reset within the
    /// [denial cache](crate::LimiterBuilder::denial_cache)'s time.
    ///
    /// # Errors
    ///
    /// If the failure policy made an outcome, and then nothing is reset. Also if the backend fails. Then, or if
    /// it is cancelled, some limits may be reset and others not.
    ///
    /// # Example
    ///
    /// ```
    /// use tower_quota::{Charge, Limit, Limiter, MemoryBackend, Quota, Unblocked};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower_quota::Error> {
    /// let limiter = Limiter::new(MemoryBackend::new());
    /// let hourly = Limit::new("hourly", Quota::per_hour(5))?;
    /// limiter.charge(&hourly, 7, 5).await;
    ///
    /// let mistaken = limiter.peek(&hourly, "7").await;
    /// assert_eq!(limiter.unblock(mistaken.outcomes(), &[]).await?, [("hourly", Unblocked::NothingFound)]);
    /// let refused = limiter.peek(&hourly, 7).await;
    /// assert_eq!(limiter.unblock(refused.outcomes(), &[]).await?, [("hourly", Unblocked::Reset)]);
    /// assert!(limiter.check(&hourly, 7).await.is_admitted());
    /// # Ok(())
    /// # }
    /// ```
    pub async fn unblock<'a>(
        &self,
        outcomes: impl IntoIterator<Item = &'a Outcome>,
        calendars: &[&str],
    ) -> Result<Vec<(&'a str, Unblocked)>, Error> {
        let outcomes = Vec::from_iter(outcomes);
        if let Some(name) = outcomes.iter().find(|it| it.is_fallback()).map(|it| it.name()) {
            return Err(Error::unavailable(format!(
                "the backend did not say how {name} stands, so nothing was reset; try again when it is back"
            )));
        }
        let mut done = Vec::new();
        for outcome in outcomes {
            let unblocked = Unblocked::of(outcome, calendars);
            if unblocked == Unblocked::Reset {
                // An outcome's quota is the one that counted, so the settings have had their say.
                let limit = Limit::new(outcome.name(), outcome.quota())?;
                self.reset_counter(&limit, &outcome.key()).await?;
                let (limit, key_id) = (outcome.name(), outcome.key_id());
                tracing::info!(target: "tower_quota", limit, %key_id, used = outcome.used(), "unblocked");
            }
            done.push((outcome.name(), unblocked));
        }
        Ok(done)
    }
}

impl Unblocked {
    fn of(outcome: &Outcome, calendars: &[&str]) -> Self {
        let is_named = calendars.iter().any(|it| it.trim().eq_ignore_ascii_case(outcome.name()));
        match &outcome.status {
            status if status.refuses() && status.never_fits() => Self::NeverFits,
            status if status.refuses() && status.quota.is_calendar() && !is_named => {
                Self::CalendarKept
            }
            status if status.refuses() => Self::Reset,
            status if status.used() == 0 && status.locked_for() == 0 => Self::NothingFound,
            _ => Self::NotRefusing,
        }
    }
}

impl fmt::Display for Unblocked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Reset => "reset",
            Self::NothingFound => "nothing found",
            Self::NotRefusing => "not refusing",
            Self::CalendarKept => "refusing, but a calendar is reset only by name",
            Self::NeverFits => "refusing, and a reset would not help",
        })
    }
}
