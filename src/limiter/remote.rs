//! A limiter's side of a backend that answers later and may fail.

use std::time::Duration;

use futures_util::future::join_all;

use super::fallback::Fallback;
use super::observer::Observer;
use crate::backend::MemoryCounters;
use crate::backend::remote::answer::{is_refused, refund};
use crate::backend::remote::{Answers, RemoteCounters, Taking};
use crate::clock::{self, Micros};
use crate::counter::{self, Check, Origin, Status, Statuses};
use crate::error::Error;
use crate::limit::OnFailure;

#[derive(Debug)]
pub(super) struct Remote {
    pub(super) counters: RemoteCounters,
    on_failure: OnFailure,
    repeat_denials_for: Micros,
}

impl Remote {
    pub(super) fn new(
        counters: RemoteCounters,
        on_failure: OnFailure,
        cache_for: Duration,
    ) -> Self {
        Self { counters, on_failure, repeat_denials_for: clock::micros(cache_for) }
    }

    /// Adds the statuses and returns true, if the same checks were denied a moment ago.
    pub(super) fn recall(&self, checks: &[Check<'_>], statuses: &mut Statuses) -> bool {
        self.repeat_denials_for > 0
            && self.counters.recall(checks, self.repeat_denials_for, statuses)
    }

    /// Asks the backend, and the failure policy for whatever that does not answer.
    pub(super) async fn decide(
        &self,
        checks: &[Check<'_>],
        memory: &MemoryCounters,
        observer: &Observer,
    ) -> Statuses {
        if checks.iter().any(|check| check.quota().is_in_flight()) {
            return Box::pin(self.decide_in_flight(checks, memory, observer)).await;
        }
        let answers = observer.time_backend(self.counters.decide(checks)).await;
        self.complete(checks, &answers, memory).await
    }

    /// Whoever admits units in flight, both the lease and the fallback count them, so that neither an
    /// outage nor its end forgets a request that is running.
    async fn decide_in_flight(
        &self,
        checks: &[Check<'_>],
        memory: &MemoryCounters,
        observer: &Observer,
    ) -> Statuses {
        let taking = Taking::new(&self.counters, checks);
        let answers = observer.time_backend(self.counters.decide(&taking.checks())).await;
        let mut statuses = self.complete(checks, &answers, memory).await;
        taking.decided(&answers, &mut statuses);
        if counter::admits(&statuses) {
            for (check, status) in checks.iter().zip(&mut statuses) {
                if check.holds() > 0 && status.fits && status.origin != Origin::Fallback {
                    let mut usage = status.in_flight();
                    usage.grant.generation = memory.hold(check.counter(), check.holds());
                    status.answer_in_flight(true, usage);
                }
            }
        }
        statuses
    }

    async fn complete(
        &self,
        checks: &[Check<'_>],
        answers: &Answers,
        memory: &MemoryCounters,
    ) -> Statuses {
        if answers.iter().all(Result::is_ok) {
            return answers.iter().flatten().copied().collect();
        }
        let fallback = Fallback { default: self.on_failure, memory, remote: &self.counters };
        let mut statuses = fallback.complete(checks, answers);
        if !counter::admits(&statuses) && !is_refused(answers) {
            Box::pin(self.give_back(checks, answers, &mut statuses)).await;
        }
        statuses
    }

    /// Refunds what healthy shards took for a request that the policy then refused.
    async fn give_back(&self, checks: &[Check<'_>], answers: &Answers, statuses: &mut [Status]) {
        let mut refunds = Vec::new();
        for ((&check, answer), status) in checks.iter().zip(answers).zip(statuses) {
            if let Some(refund) = refund(check, answer) {
                let refunded = self.counters.settle(refund);
                refunds.push(async { *status = refunded.await.unwrap_or(*status) });
            }
        }
        join_all(refunds).await;
    }

    /// Queues a refund or an unconditional charge at once. The future only waits for it.
    pub(super) fn settle(
        &self,
        check: Check<'_>,
    ) -> impl Future<Output = Result<(), Error>> + Send + Sync + use<> {
        let settled = self.counters.settle(check);
        async { Ok(settled.await.map(drop)?) }
    }

    /// The backend's own answer to a peek, or the reason why there is none.
    pub(super) async fn read(&self, peek: Check<'_>) -> Result<Status, Error> {
        // A counter in flight is read with this process's lease, so that its latest releases show.
        let checks = [peek];
        let taking = Taking::new(&self.counters, &checks);
        Ok(self.counters.decide(&taking.checks()).await.remove(0)?)
    }

    /// Carries out a check for which no policy can stand in.
    pub(super) async fn write(&self, check: Check<'_>) -> Result<(), Error> {
        Ok(self.counters.decide(&[check]).await.remove(0).map(drop)?)
    }
}
