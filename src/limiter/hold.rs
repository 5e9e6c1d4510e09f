//! Holding units in flight.

use std::{fmt, slice, sync::Arc};

use smallvec::SmallVec;

use super::Limiter;
use crate::counter::{Check, Grant, Op, Status};
use crate::decision::{Decision, Denial};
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
    slots: SmallVec<[HeldUnits; 1]>,
}

struct HeldUnits {
    counter: Fingerprint,
    units: u64,
    grant: Grant,
}

impl Hold {
    /// Takes over what an admitted request holds, if anything. It must follow the decision at once,
    /// before any await or hook, since nothing else would release the units.
    #[inline]
    pub(crate) fn new(
        limiter: &Limiter,
        checks: &[Check<'_>],
        statuses: &[Status],
    ) -> Option<Self> {
        let mut slots = SmallVec::new();
        for (check, status) in checks.iter().zip(statuses) {
            if check.holds() > 0 && status.fits {
                let grant = status.in_flight().grant;
                slots.push(HeldUnits { counter: check.counter(), units: check.holds(), grant });
            }
        }
        let held = |slots| Arc::new(Held { limiter: limiter.clone(), slots });
        (!slots.is_empty()).then(|| Self(Some(held(slots))))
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
        for &HeldUnits { counter, units, grant } in &self.slots {
            shared.memory.release(counter, units, grant.generation);
            if let Some(remote) = &shared.remote {
                remote.counters.release(counter, units, grant);
            }
            shared.queues.wake(counter);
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
        let check = Check::new(limit, &key, 1, Op::admit(1, false));
        if let Some(hold) = self.hold_if_free(&check) {
            return Ok(hold);
        }
        let checks = slice::from_ref(&check);
        let status = match self.memory_backend() {
            Some(memory) => memory.run_one(&check),
            None => Box::pin(self.ask(checks)).await[0],
        };
        let statuses = slice::from_ref(&status);
        let hold = Hold::new(self, checks, statuses);
        self.observe(checks, statuses, 0);
        if status.refuses() {
            return Err(Denial::new(Decision::new(checks, statuses, 0)));
        }
        Ok(hold.unwrap_or(Hold(None)))
    }

    /// The usual case in memory, which needs a status only if someone watches.
    #[inline]
    fn hold_if_free(&self, check: &Check<'_>) -> Option<Hold> {
        let memory = self.memory_backend().filter(|_| check.quota().is_in_flight())?;
        let counter = check.counter();
        let usage = memory.hold_if_free(counter, check.quota().capacity)?;
        let slots = [HeldUnits { counter, units: 1, grant: usage.grant }].into();
        let hold = Hold(Some(Arc::new(Held { limiter: self.clone(), slots })));
        if cfg!(feature = "metrics") || self.0.observer.is_read(true) {
            self.observe(&[*check], &[memory.status_of_hold(check, usage)], 0);
        }
        Some(hold)
    }
}
