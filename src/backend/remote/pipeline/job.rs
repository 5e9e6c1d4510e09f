//! A request on its way through the pipeline, and who is told of its end.

use std::time::Duration;

use tokio::sync::oneshot;

use super::driver::Request;
use crate::backend::remote::flush::FlushGuard;
use crate::backend::remote::{Answers, Asker, Failure, Pending, Records, answer};
use crate::clock::{self, Instant};
use crate::counter::{Check, Checks, Op, OwnedCheck};

pub(super) struct Job {
    pub(super) request: Request,
    pub(super) caller: Caller,
}

pub(super) struct Caller {
    pub(super) submitted: Instant,
    /// Up to when a charge has been [aged](Job::age).
    aged: Instant,
    pub(super) kind: JobKind,
    pub(super) asker: Asker,
    checks: usize,
    /// `None` once the caller has been told.
    sender: Option<oneshot::Sender<Answers>>,
    flush_guard: Option<FlushGuard>,
}

#[derive(Clone, Copy)]
pub(super) enum JobKind {
    Decision,
    /// The decision of a waiter whose turn it is.
    Turn,
    Settlement {
        /// How many were merged into this one, itself included.
        count: u64,
        /// Whether cached denials of the counter become stale. They do not if this only undoes a part of a
        /// denied request.
        voids_denials: bool,
    },
}

impl Job {
    /// Its deadline counts from `submitted`.
    pub(super) fn decision(
        checks: &[Check<'_>],
        asker: Asker,
        submitted: Instant,
        records: &Records,
    ) -> (Self, Pending) {
        let outlives_its_caller = |check: &Check<'_>| check.wants_receipt || check.op.is_charge();
        let guard = checks.iter().any(outlives_its_caller).then(|| records.unflushed.guard());
        let kind = if asker.turn.is_some() { JobKind::Turn } else { JobKind::Decision };
        Self::new(checks, kind, asker, submitted, guard)
    }

    pub(super) fn settlement(
        check: Check<'_>,
        voids_denials: bool,
        guard: Option<FlushGuard>,
    ) -> (Self, Pending) {
        // A lease that fails is sent again, and so is not lost.
        let count = u64::from(check.op != Op::Renew);
        Self::new(
            &[check],
            JobKind::Settlement { count, voids_denials },
            Asker::default(),
            Instant::now(),
            guard,
        )
    }

    fn new(
        checks: &[Check<'_>],
        kind: JobKind,
        asker: Asker,
        submitted: Instant,
        flush_guard: Option<FlushGuard>,
    ) -> (Self, Pending) {
        let (sender, pending) = oneshot::channel();
        let request = checks.iter().map(|check| check.into_owned()).collect();
        let (checks, sender) = (checks.len(), Some(sender));
        (
            Self {
                request,
                caller: Caller {
                    submitted,
                    aged: submitted,
                    kind,
                    asker,
                    checks,
                    sender,
                    flush_guard,
                },
            },
            pending,
        )
    }

    pub(super) fn checks(&self) -> Checks<'_> {
        self.request.iter().map(OwnedCheck::as_check).collect()
    }

    /// Whether it is one unconditional charge.
    pub(super) fn is_charge(&self) -> bool {
        matches!(&self.request[..], [check] if check.op.is_charge())
    }

    fn is_kept_if_unsent(&self) -> bool {
        self.is_charge() && !self.caller.asker.asks_again
    }

    /// Whether its caller has left, and it need not be sent.
    pub(super) fn is_withdrawn(&self) -> bool {
        self.caller.has_left() && !self.is_charge()
    }

    /// Ends a job that was sent. If its caller has left, or has stopped waiting in order to ask again,
    /// this returns the refunds of what the job charged.
    #[must_use]
    pub(super) fn finish(mut self, answers: Answers, records: &Records) -> Vec<Job> {
        let settlements = match self.caller.kind {
            JobKind::Settlement { count, .. } => count,
            _ => self.is_kept_if_unsent().into(),
        };
        match &answers[..] {
            [Err(failure @ Failure::Unreachable(_))] => {
                return self.refuse(failure, records).into_iter().collect();
            }
            [Err(failure)] => records.monitor.settlements_lost(settlements, failure.clone().into()),
            _ => {}
        }
        // A check may have overtaken the settlement, and been denied.
        if let JobKind::Settlement { voids_denials: true, .. } = self.caller.kind {
            records.denials.wrote(&self.request[0].as_check());
        }
        records.listeners.ran(&self.request[0].as_check());
        let unread = match self.caller.sender.take() {
            Some(sender) => sender.send(answers).err(),
            None => self.caller.asker.asks_again.then_some(answers),
        };
        let Some(answers) = unread else { return Vec::new() };
        let refunds = answer::refunds_if_cancelled(&self.checks(), &answers).into_iter();
        refunds.map(|refund| self.followed_by(refund)).collect()
    }

    /// Ends a job that was never sent. An unconditional charge is returned as a settlement, to be sent
    /// when the backend can take it. It is not returned if the queue of settlements is what refused it.
    #[must_use]
    pub(super) fn refuse(mut self, failure: &Failure, records: &Records) -> Option<Job> {
        let kept = match self.caller.kind {
            JobKind::Settlement { .. }
                if self.is_charge() && matches!(failure, Failure::Unreachable(_)) =>
            {
                self.caller.fail(failure);
                return Some(self);
            }
            JobKind::Settlement { count, .. } => {
                records.monitor.settlements_lost(count, failure.clone().into());
                None
            }
            _ if self.is_kept_if_unsent() => Some(self.followed_by(self.request[0].as_check())),
            _ => None,
        };
        self.caller.fail(failure);
        kept
    }

    /// Tells the caller that its charge has not landed, and keeps the charge until the outage ends. No
    /// flush waits for a parked charge.
    pub(super) fn park(&mut self, failure: &Failure) {
        self.caller.fail(failure);
        self.caller.flush_guard = None;
    }

    pub(super) fn unpark(&mut self, records: &Records) {
        self.age();
        self.caller.flush_guard = Some(records.unflushed.guard());
    }

    /// Takes a period's limit off a charge for each whole period that it has waited, as the backend would have.
    /// Otherwise all the charges of a long outage would land as one, and shut out a key that had kept to its
    /// rate. A calendar may be billed by, and is charged in full.
    pub(super) fn age(&mut self) {
        let (check, since) = (&mut self.request[0], &mut self.caller.aged);
        let quota = check.limit.quota;
        let periods = clock::micros(since.elapsed()) / quota.period;
        if check.op.is_charge() && !quota.is_calendar() && periods > 0 {
            let refilled = periods.saturating_mul(quota.limit);
            check.op = Op::charge(check.op.take().saturating_sub(refilled));
            *since += Duration::from_micros(periods * quota.period);
        }
    }

    /// Whether it renews a lease on units that are held.
    pub(super) fn is_renewal(&self) -> bool {
        self.request[0].lease.as_ref().is_some_and(|lease| lease.taken > lease.released)
    }

    fn followed_by(&self, check: Check<'_>) -> Job {
        let settlement = Check { wants_receipt: false, ..check };
        Self::settlement(settlement, true, self.caller.flush_guard.clone()).0
    }
}

impl Caller {
    pub(super) fn is_waiting(&self) -> bool {
        self.sender.as_ref().is_some_and(|sender| !sender.is_closed())
    }

    fn has_left(&self) -> bool {
        self.sender.as_ref().is_some_and(oneshot::Sender::is_closed)
    }

    /// Tells the caller, if it is still there, not to wait any longer.
    pub(super) fn fail(&mut self, failure: &Failure) {
        if let Some(sender) = self.sender.take_if(|sender| !sender.is_closed()) {
            self.asker.turn = None;
            let _it_may_have_just_left = sender.send(failure.for_each_of(self.checks));
        }
    }
}
