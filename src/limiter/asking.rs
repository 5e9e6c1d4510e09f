//! The one way that checks take: local knowledge, the backend, the fallback, the observers.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::{Admission, Hold, Limiter};
use crate::backend::remote::Asker;
use crate::clock::Micros;
use crate::counter::{self, Check, Status, Statuses};
use crate::decision::{Decision, Denial};
use crate::error::Error;
use crate::limit::MAX_LIMITS;

/// Checks that only a remote backend can answer.
pub(crate) struct NeedsBackend(());

impl Limiter {
    /// Judges the checks together, applies them, and returns a status for each.
    pub(crate) fn ask(&self, checks: &[Check<'_>]) -> impl Future<Output = Statuses> {
        self.ask_and(checks, std::mem::take)
    }

    /// The same, where `read` has the statuses as they lie, which saves copying them.
    #[inline]
    pub(super) async fn ask_and<T>(
        &self,
        checks: &[Check<'_>],
        read: impl FnOnce(&mut Statuses) -> T,
    ) -> T {
        // The block and the box keep the future of a check in memory small.
        let needs_backend = {
            let mut statuses = Statuses::new();
            let Some(needs_backend) = self.start(checks, &mut statuses) else {
                return read(&mut statuses);
            };
            needs_backend
        };
        read(&mut Box::pin(self.finish(checks, needs_backend)).await)
    }

    /// Answers from what this process knows: the memory backend, or a remote one's lots and recent denials.
    /// If that is not enough, it leaves `statuses` empty and returns what [`Self::finish`] needs.
    #[inline]
    pub(crate) fn start(
        &self,
        checks: &[Check<'_>],
        statuses: &mut Statuses,
    ) -> Option<NeedsBackend> {
        match &self.0.remote {
            _ if !(1..=MAX_LIMITS).contains(&checks.len()) => self.refuse_all(checks, statuses),
            None => self.0.memory.run(checks, statuses),
            Some(remote) => return (!remote.recall(checks, statuses)).then_some(NeedsBackend(())),
        }
        None
    }

    /// Whether the backend is the memory backend, which answers at once.
    #[inline]
    pub(crate) fn is_in_memory(&self) -> bool {
        self.0.remote.is_none()
    }

    /// Whether a request that may wait must queue without asking, so as to pass nobody.
    #[inline]
    pub(crate) fn has_waiters_ahead(&self, checks: &[Check<'_>]) -> bool {
        self.0.queues.len() > 0 && self.0.queues.has_any_for(checks)
    }

    /// Asks the remote backend, and the failure policy for whatever that does not answer.
    pub(crate) async fn finish(&self, checks: &[Check<'_>], _: NeedsBackend) -> Statuses {
        let remote =
            self.0.remote.as_ref().expect("only a remote backend leaves checks unanswered");
        remote.decide(checks, Asker::default(), |_| false, &self.0.memory, &self.0.observer).await
    }

    /// Makes the decision, and tells the metrics, the log and the hooks of it.
    #[inline]
    pub(super) fn observed(
        &self,
        checks: &[Check<'_>],
        statuses: &[Status],
        waited: Micros,
    ) -> Decision {
        let decision = self.decision(checks, statuses, waited);
        self.0.observer.decided(checks, statuses, || &decision);
        decision
    }

    /// Ends every request that can hold units: tells the observers, and returns what it holds or its
    /// denial.
    #[inline(always)]
    pub(crate) fn conclude(
        &self,
        checks: &[Check<'_>],
        statuses: &[Status],
        waited: Micros,
    ) -> Result<Option<Hold>, Denial> {
        if !counter::admits(statuses) {
            return Err(self.denial(checks, statuses, waited));
        }
        // Before any hook runs, since nothing else would release the units if one panicked.
        let has_holds = checks.iter().any(|check| check.quota().is_in_flight());
        let hold = if has_holds { Hold::new(self, checks, statuses) } else { None };
        self.0.observer.decided(checks, statuses, || self.decision(checks, statuses, waited));
        Ok(hold)
    }

    fn denial(&self, checks: &[Check<'_>], statuses: &[Status], waited: Micros) -> Denial {
        Denial::new(self.observed(checks, statuses, waited))
    }

    /// [Concludes](Self::conclude) a request, and issues its receipts.
    pub(super) fn admission(
        &self,
        checks: &[Check<'_>],
        statuses: &[Status],
        waited: Micros,
    ) -> Result<Admission, Denial> {
        let hold = self.conclude(checks, statuses, waited)?;
        Ok(Admission::new(self, checks, statuses, waited, hold))
    }

    /// Resets or pauses a counter, on the backend and in the fallback.
    pub(super) async fn write(&self, check: Check<'_>) -> Result<(), Error> {
        match &self.0.remote {
            Some(remote) => {
                remote.fallback(&self.0.memory).write(&check);
                remote.write(check).await
            }
            None => {
                self.0.memory.run_one(&check);
                Ok(())
            }
        }
    }

    /// The time that an upstream's dates are compared with.
    pub(crate) fn now(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_micros(self.0.memory.clock().now())
    }

    pub(super) fn decision(
        &self,
        checks: &[Check<'_>],
        statuses: &[Status],
        waited: Micros,
    ) -> Decision {
        match checks {
            [] => Decision::empty(self.0.memory.clock().now()),
            _ => Decision::new(checks, statuses, waited),
        }
    }

    #[cold]
    fn refuse_all(&self, checks: &[Check<'_>], statuses: &mut Statuses) {
        if !checks.is_empty() {
            let charges = checks.len();
            tracing::warn!(target: "tower_quota", charges, "denied a call of more than {MAX_LIMITS} charges");
        }
        let now = self.0.memory.clock().now();
        statuses.extend(checks.iter().map(|check| Status::never(check, now)));
    }
}
