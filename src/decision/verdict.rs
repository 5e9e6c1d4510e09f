//! The four things that a limiter can say.

use std::time::Duration;

use crate::counter;

/// Whether a request may go ahead, and if not, whether waiting would help.
///
/// ```
/// use std::time::Duration;
/// use tower_quota::{Charge, Limit, Limiter, ManualClock, MemoryBackend, Quota, Verdict};
///
/// let limiter = Limiter::new(MemoryBackend::new().clock(ManualClock::new()));
/// let limit = Limit::new("exports", Quota::per_minute(2))?;
/// let ask = |cost| limiter.check_all_sync([Charge::new(&limit, "ada").cost(cost)]);
///
/// assert_eq!(ask(2)?.verdict(), Verdict::Admitted);
/// assert_eq!(ask(1)?.verdict(), Verdict::RetryAfter(Duration::from_secs(30)));
/// assert_eq!(ask(3)?.verdict(), Verdict::Never);
/// # Ok::<(), tower_quota::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Verdict {
    /// It may go ahead.
    Admitted,
    /// It would be admitted after this long, if nothing else were charged meanwhile.
    RetryAfter(Duration),
    /// It costs more than a limit ever holds.
    Never,
    /// The backend failed, and the [failure policy](crate::OnFailure) refused.
    Unavailable,
}

impl Verdict {
    pub(super) fn of(verdict: counter::Verdict) -> Self {
        match verdict {
            counter::Verdict::Fits => Self::Admitted,
            counter::Verdict::Wait(wait) => Self::RetryAfter(Duration::from_micros(wait)),
            counter::Verdict::Never => Self::Never,
            counter::Verdict::Unavailable => Self::Unavailable,
        }
    }
}
