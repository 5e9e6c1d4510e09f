//! A request on its way through the pipeline, and who is told of its end.

use tokio::sync::oneshot;

use super::driver::Request;
use crate::backend::remote::flush::FlushGuard;
use crate::backend::remote::{Answers, Asker, Failure, Pending, Records, answer};
use crate::clock::Instant;
use crate::counter::{Check, Checks, Op, OwnedCheck};

pub(super) struct Job {
    pub(super) request: Request,
    pub(super) caller: Caller,
}

pub(super) struct Caller {
    pub(super) submitted: Instant,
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
        /// False if it undoes a part of a denied request, which leaves that denial true.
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
        let outlives_its_caller = |check: &Check<'_>| check.wants_receipt || is_charge(check.op);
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
                caller: Caller { submitted, kind, asker, checks, sender, flush_guard },
            },
            pending,
        )
    }

    pub(super) fn checks(&self) -> Checks<'_> {
        self.request.iter().map(OwnedCheck::as_check).collect()
    }

    /// Whether it is one unconditional charge.
    pub(super) fn is_charge(&self) -> bool {
        matches!(&self.request[..], [check] if is_charge(check.op))
    }

    /// Whether its caller has left, and it need not be sent.
    pub(super) fn is_withdrawn(&self) -> bool {
        self.caller.has_left() && !self.is_charge()
    }

    /// Ends a job that was sent. Returns the refunds that are due if its caller has left, or has
    /// given it up to ask again.
    #[must_use]
    pub(super) fn finish(mut self, answers: Answers, records: &Records) -> Vec<Job> {
        if let JobKind::Settlement { count, voids_denials } = self.caller.kind {
            // A check may have overtaken the settlement, and been denied.
            if voids_denials {
                records.denials.forget(self.request[0].as_check().counter());
            }
            if let Some(Err(failure)) = answers.first() {
                records.monitor.settlements_lost(count, failure.clone().into());
            }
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

    /// Ends a job that was never sent. A charge whose caller has left comes back as a settlement,
    /// since no fallback will count it.
    #[must_use]
    pub(super) fn refuse(mut self, failure: &Failure, records: &Records) -> Option<Job> {
        if let JobKind::Settlement { count, .. } = self.caller.kind {
            records.monitor.settlements_lost(count, failure.clone().into());
        } else if self.caller.has_left() {
            return self.is_charge().then(|| self.followed_by(self.request[0].as_check()));
        }
        self.caller.fail(failure, records);
        None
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
    pub(super) fn fail(&mut self, failure: &Failure, records: &Records) {
        if let Some(sender) = self.sender.take_if(|sender| !sender.is_closed()) {
            self.asker.turn = None;
            if matches!((self.kind, failure), (JobKind::Decision, Failure::Overloaded { .. })) {
                records.monitor.request_shed();
            }
            let _it_may_have_just_left = sender.send(failure.for_each_of(self.checks));
        }
    }
}

fn is_charge(op: Op) -> bool {
    matches!(op, Op::Take { need: 0, take: 1.., .. })
}
