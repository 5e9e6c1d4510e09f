//! A limiter's side of a backend that answers later and may fail.

mod prefetch;

use std::sync::Weak;
use std::time::Duration;

use futures_util::FutureExt;
use prefetch::Reported;

use super::Shared;
use super::fallback::Fallback;
use super::observer::Observer;
use crate::backend::MemoryCounters;
use crate::backend::remote::answer::{is_refused, refund};
use crate::backend::remote::{Answer, Answers, Asker, LeasedChecks, RemoteCounters};
use crate::clock::{self, Micros};
use crate::counter::{self, Check, Origin, Status, Statuses};
use crate::error::Error;
use crate::limit::OnFailure;

#[derive(Debug)]
pub(super) struct Remote {
    pub(super) counters: RemoteCounters,
    on_failure: OnFailure,
    repeat_denials_for: Micros,
    /// For the answers that no request waits for.
    limiter: Weak<Shared>,
    obstacles: Reported,
}

impl Remote {
    pub(super) fn new(
        counters: RemoteCounters,
        on_failure: OnFailure,
        cache_for: Duration,
        limiter: Weak<Shared>,
    ) -> Self {
        let (repeat_denials_for, obstacles) = (clock::micros(cache_for), Reported::default());
        Self { counters, on_failure, repeat_denials_for, limiter, obstacles }
    }

    pub(super) fn fallback<'a>(&'a self, memory: &'a MemoryCounters) -> Fallback<'a> {
        Fallback { default: self.on_failure, memory, remote: &self.counters }
    }

    /// Adds the statuses and returns true, if what this process knows is enough to answer the checks.
    pub(super) fn recall(&self, checks: &[Check<'_>], statuses: &mut Statuses) -> bool {
        match any_is_to_prefetch(checks) {
            true => self.recall_with_lots(checks, statuses),
            false => self.recall_denial(checks, statuses),
        }
    }

    /// The same, if the checks were denied a moment ago.
    fn recall_denial(&self, checks: &[Check<'_>], statuses: &mut Statuses) -> bool {
        self.repeat_denials_for > 0
            && self.counters.recall(checks, self.repeat_denials_for, statuses)
    }

    /// Spends what lots can serve, and [asks](Self::ask) for the rest.
    pub(super) fn decide(
        &self,
        checks: &[Check<'_>],
        asker: Asker,
        puts_off: impl FnOnce(&[Answer]) -> bool,
        memory: &MemoryCounters,
        observer: &Observer,
    ) -> impl Future<Output = Statuses> {
        match any_is_to_prefetch(checks) {
            // The box keeps the future of other limits small.
            true => Box::pin(self.decide_with_lots(checks, asker, puts_off, memory, observer))
                .left_future(),
            false => self.ask(checks, asker, puts_off, memory, observer).right_future(),
        }
    }

    /// Asks the backend, and the failure policy for whatever that does not answer.
    ///
    /// If an answer is missing, `puts_off` may keep the policy out. The request is then refused.
    async fn ask(
        &self,
        checks: &[Check<'_>],
        asker: Asker,
        puts_off: impl FnOnce(&[Answer]) -> bool,
        memory: &MemoryCounters,
        observer: &Observer,
    ) -> Statuses {
        let is_in_flight = checks.iter().any(|check| check.quota().is_in_flight());
        let leased = is_in_flight.then(|| LeasedChecks::new(&self.counters, checks));
        let with_leases = leased.as_ref().map(LeasedChecks::checks);
        let is_turn = asker.turn.is_some();
        let number = self.counters.answer_order().number_a_question();
        let asked = self.counters.decide(with_leases.as_deref().unwrap_or(checks), asker);
        let answers = observer.time_backend(asked).await;
        drop(with_leases);

        let mut statuses: Statuses = answers.iter().flatten().copied().collect();
        let fallback = self.fallback(memory);
        if statuses.len() < checks.len() {
            let is_put_off = puts_off(&answers);
            self.counters.monitor().request_unanswered(&answers, is_turn && is_put_off);
            statuses = match is_put_off {
                true => fallback.refuse(checks, &answers),
                false => fallback.complete(checks, &answers),
            };
            if !counter::admits(&statuses) && !is_refused(&answers) {
                self.give_back(checks, &answers, &mut statuses);
            }
        }
        fallback.remember(checks, &statuses, number);
        if let Some(leased) = leased {
            leased.decided(&answers, &mut statuses);
            hold_in_fallback(checks, &mut statuses, memory);
        }
        statuses
    }

    /// Refunds what healthy shards took for a request that was refused all the same. It does not wait,
    /// since the request's deadline may have passed.
    fn give_back(&self, checks: &[Check<'_>], answers: &Answers, statuses: &mut [Status]) {
        for ((&check, answer), status) in checks.iter().zip(answers).zip(statuses) {
            if let Some(refund) = refund(check, answer) {
                drop(self.counters.settle(refund));
                status.undo(&refund);
            }
        }
    }

    /// Queues a refund or an unconditional charge at once. The future only waits for it.
    pub(super) fn settle(
        &self,
        check: Check<'_>,
    ) -> impl Future<Output = Result<(), Error>> + Send + Sync + use<> {
        let is_settled = check.limit.is_to_prefetch() && self.counters.settle_in_lot(&check);
        let settling = (!is_settled).then(|| self.counters.settle(check));
        async {
            let Some(settling) = settling else { return Ok(()) };
            Ok(settling.await.map(drop)?)
        }
    }

    /// The backend's own answer to a peek, or the reason why there is none.
    pub(super) async fn read(&self, peek: Check<'_>) -> Result<Status, Error> {
        // A counter in flight is read with this process's lease, so that its latest releases show.
        let checks = [peek];
        let leased = LeasedChecks::new(&self.counters, &checks);
        Ok(self.counters.decide(&leased.checks(), Asker::default()).await.remove(0)?)
    }

    /// Carries out a check for which no policy can stand in.
    pub(super) async fn write(&self, check: Check<'_>) -> Result<(), Error> {
        self.counters.give_up_lots(check.counter());
        let answer = self.counters.decide(&[check], Asker::default()).await.remove(0);
        // A lot may have been charged meanwhile, just ahead of the write.
        self.counters.give_up_lots(check.counter());
        Ok(answer.map(drop)?)
    }
}

#[inline]
fn any_is_to_prefetch(checks: &[Check<'_>]) -> bool {
    checks.iter().any(|check| check.limit.is_to_prefetch())
}

/// The fallback counts units in flight that the backend has admitted, as the lease does those that the
/// fallback has. So neither an outage nor its end forgets a request that is running.
fn hold_in_fallback(checks: &[Check<'_>], statuses: &mut [Status], memory: &MemoryCounters) {
    if !counter::admits(statuses) {
        return;
    }
    for (check, status) in checks.iter().zip(statuses) {
        if check.holds() > 0 && status.fits && status.origin != Origin::Fallback {
            let mut usage = status.in_flight();
            usage.grant.generation = memory.hold(check.counter(), check.holds());
            status.answer_in_flight(true, usage);
        }
    }
}
