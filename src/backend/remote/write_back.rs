//! Charges the backend with the [debts](super::debts) of an outage.
//!
//! They go a round at a time, behind new requests. A debt that was never sent is kept, and one that
//! may have run is never sent again.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures_util::future::{FutureExt, join_all};
use tokio::sync::oneshot;

use super::debts::{Debt, Debts};
use super::monitor::PendingGauge;
use super::pipeline::restarting;
use super::{Asker, Failure, RemoteCounters};
use crate::counter::{Check, Op, Status};
use crate::error::Error;

/// After a round in which nothing landed.
const RETRY_AFTER: Duration = Duration::from_millis(50);
const LEAST_ROUND: usize = 64;

#[derive(Debug, Default)]
pub(super) struct SharedDebts {
    debts: Mutex<Debts>,
    /// While it is false, no request need take the lock.
    has_any: AtomicBool,
    has_unconfirmed: AtomicBool,
}

impl SharedDebts {
    fn with<T>(&self, change: impl FnOnce(&mut Debts) -> T) -> T {
        let mut debts = self.debts.lock().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut debts);
        // In this order, so that a reader of the other order misses no debt that has just been sent.
        self.has_unconfirmed.store(debts.has_unconfirmed(), SeqCst);
        self.has_any.store(debts.len() > 0, SeqCst);
        result
    }

    pub(super) fn len(&self) -> usize {
        if self.has_any.load(SeqCst) { self.with(|debts| debts.len()) } else { 0 }
    }
}

/// How a round went.
#[derive(Default)]
struct Round {
    /// The debts that have landed or been lost.
    ended: usize,
    kept: Option<Failure>,
}

impl RemoteCounters {
    /// Notes what the check took from the fallback, whose counter then stood as `local`. At most `most`
    /// counters have a debt, and for any other it returns false.
    pub(crate) fn owe(&self, check: &Check<'_>, local: &Status, most: usize) -> bool {
        let is_noted = self.debts().with(|debts| debts.add(check, local, most));
        if !is_noted {
            let error =
                Error::unavailable(format!("{most} counters wait to be carried over already"));
            self.monitor().settlements_lost(1, error);
        }
        self.see_to_debts();
        is_noted
    }

    /// Starts the task that sends them. A backend that answers at once has no timers for it, and is
    /// charged as it recovers.
    fn see_to_debts(&self) {
        let was_attended = |debts: &mut Debts| std::mem::replace(&mut debts.is_attended, true);
        if self.0.lease().is_some() && !self.debts().with(was_attended) {
            let this = self.clone();
            self.0.spawn(async move { restarting(|| this.attend_to_debts()).await }.boxed());
        }
    }

    /// Takes back what [`Self::owe`] noted. `refund` has the ticket that the fallback gave.
    pub(crate) fn owe_less(&self, refund: &Check<'_>) {
        let Op::Refund { units, ticket } = refund.op else { return };
        let now = self.clock().steady_now();
        if let Some(op) = self.debts().with(|it| it.refund(refund.counter(), ticket.at, units, now))
        {
            drop(self.settle(refund.with_op(op)));
        }
    }

    /// Like [`Self::owe`], for a check whose own call may have run, and so must not be charged again.
    pub(crate) fn may_owe(&self, check: &Check<'_>, local: &Status) {
        self.debts().with(|debts| debts.add_unconfirmed(check, local));
    }

    /// For a counter that is being reset.
    pub(crate) fn forget_unconfirmed(&self, check: &Check<'_>) {
        let now = self.clock().steady_now();
        self.debts().with(|debts| debts.drop_unconfirmed(check.counter(), u64::MAX, now));
    }

    /// What the fallback has admitted on the check's counter, and the backend may not count yet.
    pub(crate) fn unheard(&self, check: &Check<'_>) -> u64 {
        let debts = self.debts();
        let unheard = || debts.with(|it| it.unheard(check.counter(), self.clock().steady_now()));
        let has_any = debts.has_any.load(SeqCst) || debts.has_unconfirmed.load(SeqCst);
        if has_any { unheard() } else { 0 }
    }

    /// Sends the debts of these counters at once, so that the request that follows is judged with them.
    pub(super) fn write_back_before(&self, checks: &[Check<'_>]) {
        if !self.debts().has_any.load(SeqCst)
            || self.0.outage().is_some()
            || self.monitor().is_overloaded()
        {
            return;
        }
        let now = self.clock().steady_now();
        for check in checks {
            if let Some(debt) = self.debts().with(|debts| debts.take(check.counter(), now)) {
                self.0.spawn(self.send_debt(debt, None).map(drop).boxed());
            }
        }
    }

    /// Sends as many debts as there are now, for as long as some of each round land.
    pub(crate) async fn write_back(&self) -> Result<(), Error> {
        let mut left = self.debts().len();
        while left > 0 && self.debts().len() > 0 {
            match self.round().await {
                Round { ended: 0, kept: Some(failure) } => return Err(failure.into()),
                Round { ended, .. } => left = left.saturating_sub(ended.max(1)),
            }
        }
        Ok(())
    }

    /// Ends when no debt is left. Until then it keeps the backend's connections open.
    async fn attend_to_debts(&self) {
        let mut gauge = PendingGauge::new(self.monitor());
        loop {
            let pending = self.debts().with(|debts| {
                debts.is_attended = debts.len() > 0;
                debts.len()
            });
            gauge.show(pending);
            if pending == 0 {
                return;
            }
            let Round { ended: 0, kept } = self.round().await else { continue };
            // With the last limiter gone, nobody is left to care whether the backend ever returns.
            if let (Some(Failure::OutOfUse(error)), 1) = (kept, Arc::strong_count(&self.0)) {
                let lost = self.debts().with(|debts| std::mem::take(debts).len());
                return self.monitor().settlements_lost(lost as u64, error);
            }
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }

    /// It runs as a task, so that no debt goes astray if its caller leaves.
    async fn round(&self) -> Round {
        let (size, now) =
            ((self.useful_concurrency() / 2).max(LEAST_ROUND), self.clock().steady_now());
        let debts: Vec<_> =
            self.debts().with(|it| std::iter::from_fn(|| it.next(now)).take(size).collect());
        let turn = Arc::new(());
        let sent = join_all(debts.into_iter().map(|debt| self.send_debt(debt, Some(turn.clone()))));
        let (report, round) = oneshot::channel();
        let tally = |kept: Vec<Option<Failure>>| {
            let ended = kept.iter().filter(|failure| failure.is_none()).count();
            drop(report.send(Round { ended, kept: kept.into_iter().flatten().next() }));
        };
        self.0.spawn(sent.map(tally).boxed());
        round.await.unwrap_or_default()
    }

    /// Queues the debt at once. The future gives the failure for which it was kept, if it was.
    fn send_debt(
        &self,
        debt: Box<Debt>,
        turn: Option<Arc<()>>,
    ) -> impl Future<Output = Option<Failure>> + use<> {
        let (charge, records) = (debt.charge(), self.0.records());
        records.denials.outdate(charge.counter());
        // Behind the requests of an overload it might never land, and the backend would admit its whole
        // quota as well. A settlement is never shed.
        let is_settlement = debt.is_large() && self.monitor().is_overloaded();
        let pending = match is_settlement {
            true => self.0.settle(charge).left_future(),
            false => self.0.decide(&[charge], Asker { asks_again: true, turn }).right_future(),
        };
        let (this, unflushed) = (self.clone(), records.unflushed.guard());
        async move {
            let _until_it_has_ended = unflushed;
            let answer = pending.await.ok().and_then(|mut one| one.pop());
            match answer.unwrap_or_else(|| Err(Failure::unanswered())) {
                Ok(status) => this.note_payment(&debt, &status),
                // The queue of settlements has kept it, or counted it as lost.
                Err(_) if is_settlement => {}
                Err(failure) if failure.may_have_run() => {
                    this.monitor().settlements_lost(1, failure.into())
                }
                Err(failure) => {
                    this.debts().with(|debts| debts.put_back(debt, this.clock().steady_now()));
                    this.see_to_debts();
                    return Some(failure);
                }
            }
            None
        }
    }

    fn note_payment(&self, debt: &Debt, status: &Status) {
        let (charge, now) = (debt.charge(), self.clock().steady_now());
        self.answer_order().overtake_all(charge.counter());
        if let Some(refund) = self.debts().with(|debts| debts.paid(debt, status.ticket(), now)) {
            drop(self.settle(charge.with_op(refund)));
        }
    }

    fn debts(&self) -> &SharedDebts {
        &self.0.records().debts
    }
}
