//! A refusal, as an error.

use std::panic::AssertUnwindSafe;
use std::{error::Error, fmt, sync::Arc, time::Duration};

use super::{Decision, Outcome};

/// A [`Decision`] that refused, as an error.
///
/// It converts to what the layer would have sent: an `http::Response`, an axum response (feature
/// `axum`) or a `tonic::Status` (feature `tonic`). A layer that such a response passes through gives
/// it that layer's own headers and body.
///
/// ```
/// use tower_quota::{Denial, Limit, Limiter, MemoryBackend, Quota};
///
/// let limiter = Limiter::new(MemoryBackend::new());
/// let closed = Limit::new("closed", Quota::per_hour(0))?;
///
/// let denial: Denial = limiter.check_sync(&closed, "ada")?.into_result().unwrap_err();
/// assert_eq!(denial.retry_after(), None);
/// assert_eq!(http::Response::<String>::from(denial).status(), 429);
/// # Ok::<(), tower_quota::Error>(())
/// ```
#[derive(Clone)]
pub struct Denial(Box<Inner>);

#[derive(Clone)]
struct Inner {
    decision: Decision,
    /// The same refusal in another library's terms. It is only ever read.
    source: Option<Arc<AssertUnwindSafe<Box<dyn Error + Send + Sync>>>>,
}

impl Denial {
    pub(crate) fn new(decision: Decision) -> Self {
        Self(Box::new(Inner { decision, source: None }))
    }

    #[cfg(feature = "tonic")]
    pub(crate) fn with_source(mut self, source: Box<dyn Error + Send + Sync>) -> Self {
        self.0.source = Some(Arc::new(AssertUnwindSafe(source)));
        self
    }

    /// The decision, with every limit's outcome.
    pub fn decision(&self) -> &Decision {
        &self.0.decision
    }

    /// The outcomes of the enforced limits that refused.
    ///
    /// ```
    /// use tower_quota::{Charge, Limit, Limiter, MemoryBackend, Quota};
    ///
    /// let limiter = Limiter::new(MemoryBackend::new());
    /// let hourly = Limit::new("hourly", Quota::per_hour(10))?;
    /// let daily = Limit::new("daily", Quota::per_day(100))?;
    ///
    /// let charges = [&hourly, &daily].map(|limit| Charge::new(limit, "ada").cost(50));
    /// let denial = limiter.check_all_sync(charges)?.into_result().unwrap_err();
    /// assert!(denial.violations().map(|outcome| outcome.name()).eq(["hourly"]));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn violations(&self) -> impl Iterator<Item = &Outcome> {
        self.decision().outcomes().iter().filter(|outcome| outcome.status.refuses())
    }

    /// How long to wait. `None` means that the request can never be admitted.
    pub fn retry_after(&self) -> Option<Duration> {
        self.decision().retry_after()
    }

    /// Whether the cause is a failed backend and not the client: 503 in place of 429.
    pub fn is_unavailable(&self) -> bool {
        self.violations().any(|outcome| outcome.status.is_unavailable())
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_unavailable() {
            return f.write_str("the rate limiter is unavailable");
        }
        let mut separator = match self.violations().any(|outcome| outcome.status.never_fits()) {
            true => "the request costs more than its quota ever allows: ",
            false => "quota exceeded: ",
        };
        for outcome in self.violations() {
            f.write_str(separator)?;
            f.write_str(outcome.name())?;
            separator = ", ";
        }
        Ok(())
    }
}

impl fmt::Debug for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Denial").field(self.decision()).finish()
    }
}

impl PartialEq for Denial {
    fn eq(&self, other: &Self) -> bool {
        self.decision() == other.decision()
    }
}

impl Eq for Denial {}

impl Error for Denial {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.0.source.as_ref()?.0)
    }
}
