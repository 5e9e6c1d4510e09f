//! Holding units in flight.

use std::{fmt, sync::Arc};

use smallvec::SmallVec;

use super::Limiter;
use crate::counter::{Check, Grant, Status};
use crate::decision::Denial;
use crate::identity::{Fingerprint, Key};
use crate::limit::Limit;

/// Keeps a request's units [in flight](crate::Quota::in_flight) until its last clone is dropped.
/// Dropping never waits, and needs no runtime.
///
/// [`Limiter::hold`] returns one. A layer keeps one until the response's body ends, and puts a clone
/// in the request's extensions, for a handler whose work outlasts the response, as a WebSocket's does.
/// That clone holds the units of layers further out too.
#[derive(Clone)]
#[must_use = "dropping a hold releases its units"]
pub struct Hold(
    #[allow(dead_code, reason = "it is kept to be dropped")] Option<Arc<dyn Send + Sync>>,
);

struct Held {
    limiter: Limiter,
    counters: SmallVec<[HeldUnits; 1]>,
}

struct HeldUnits {
    counter: Fingerprint,
    units: u64,
    grant: Grant,
}

impl Hold {
    /// Takes over what an admitted request holds, if anything.
    pub(super) fn new(
        limiter: &Limiter,
        checks: &[Check<'_>],
        statuses: &[Status],
    ) -> Option<Self> {
        let mut counters = SmallVec::new();
        for (check, status) in checks.iter().zip(statuses) {
            if check.holds() > 0 && status.fits {
                let grant = status.in_flight().grant;
                counters.push(HeldUnits { counter: check.counter(), units: check.holds(), grant });
            }
        }
        let held = |counters| Arc::new(Held { limiter: limiter.clone(), counters });
        (!counters.is_empty()).then(|| Self(Some(held(counters))))
    }

    /// A hold on the units of both.
    pub(crate) fn and(self, other: Option<Self>) -> Self {
        match other {
            Some(other) => Self(Some(Arc::new([self, other]))),
            None => self,
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let shared = &*self.limiter.0;
        for &HeldUnits { counter, units, grant } in &self.counters {
            shared.memory.release(counter, units, grant.generation);
            if let Some(remote) = &shared.remote {
                remote.counters.release(counter, units, grant);
            }
        }
    }
}

// A hold is only ever dropped, so a panic cannot leave it half-changed.
impl std::panic::UnwindSafe for Hold {}
impl std::panic::RefUnwindSafe for Hold {}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hold").finish_non_exhaustive()
    }
}

impl Limiter {
    /// Takes one unit of a quota [in flight](crate::Quota::in_flight), until the [`Hold`] is dropped.
    /// Under a rate it charges one unit, and the hold has nothing to release.
    ///
    /// For a cost, several limits or a wait, keep the [`Admission`](crate::Admission) of
    /// [`reserve`](Self::reserve) or [`acquire`](Self::acquire) instead.
    ///
    /// ```
    /// use tower_quota::{Limit, Limiter, MemoryBackend, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let limiter = Limiter::new(MemoryBackend::new());
    /// let exports = Limit::new("exports", Quota::in_flight(1))?;
    ///
    /// let running = limiter.hold(&exports, "ada").await?;
    /// assert!(limiter.hold(&exports, "ada").await.is_err());
    /// drop(running);
    /// assert!(limiter.hold(&exports, "ada").await.is_ok());
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// If the request is denied.
    ///
    /// # Cancelling
    ///
    /// Releases a unit in flight that it turns out to have taken.
    pub async fn hold(&self, limit: &Limit, key: impl Into<Key>) -> Result<Hold, Denial> {
        let key = key.into();
        let Some(limit) = self.tuned(limit, &key) else {
            return self.conclude(&[], &[], 0).map(|_| Hold(None));
        };
        let checks = [Check::one_unit(&limit, &key)];
        let status = match self.is_in_memory() {
            true => self.0.memory.run_one(&checks[0]),
            false => Box::pin(self.ask(&checks)).await[0],
        };
        Ok(self.conclude(&checks, &[status], 0)?.unwrap_or(Hold(None)))
    }
}
