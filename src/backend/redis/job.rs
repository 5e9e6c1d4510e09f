//! An operation on its way to Redis.

use std::fmt::Write;

use smallvec::SmallVec;
use tokio::{sync::oneshot, time::Instant};

use crate::backend::{Answer, Failure, Operation, PendingAnswer};
use crate::decision::Ticket;
use crate::identity::KeyId;
use crate::limit::Demand;
use crate::quota::{Algorithm, Quota};

/// Changes whenever a stored value does, so that two formats never share a key.
const FORMAT_VERSION: &str = "1";

#[derive(Clone, Copy)]
pub(super) enum Action {
    Decide,
    /// Gives back the demand's `take`.
    Refund(Ticket),
    Reset,
}

pub(super) struct Step {
    pub(super) redis_key: String,
    pub(super) demand: Demand,
}

pub(super) struct Job {
    pub(super) action: Action,
    pub(super) steps: SmallVec<[Step; 1]>,
    /// The first step's hash tag. In a cluster it is every step's.
    pub(super) tag: KeyId,
    deadline: Instant,
    is_wanted_unawaited: bool,
    answer: oneshot::Sender<Result<Answer, Failure>>,
}

impl Job {
    pub(super) fn new(
        prefix: &str,
        operation: Operation<'_>,
        deadline: Instant,
    ) -> (Self, PendingAnswer) {
        let mut tag = None;
        let step = |outcome: &crate::decision::Outcome| {
            let id = outcome.key_id();
            tag.get_or_insert(id);
            let redis_key = redis_key(prefix, id, outcome.name(), &outcome.demand.quota);
            let demand = match operation {
                Operation::Refund(_, units) => outcome.demand.unconditional(units),
                _ => outcome.demand,
            };
            Step { redis_key, demand }
        };
        let steps = operation.outcomes().iter().map(step).collect();
        let action = match operation {
            Operation::Decide(_) | Operation::Charge(_) => Action::Decide,
            Operation::Refund(outcome, _) => Action::Refund(outcome.reading.ticket),
            Operation::Reset(_) => Action::Reset,
        };
        let is_wanted_unawaited = matches!(operation, Operation::Charge(_) | Operation::Refund(..));
        let (answer, pending) = oneshot::channel();
        let tag = tag.unwrap_or_default();
        (Self { action, steps, tag, deadline, is_wanted_unawaited, answer }, pending)
    }

    /// A write beside the keys of `tag`, which is gone in a millisecond. A read would also succeed
    /// on a replica, or on a server that is out of memory.
    pub(super) fn probe(prefix: &str, tag: KeyId) -> Self {
        let quota = Quota::per_second(1_000);
        let demand = Demand::plain(quota, 0, 1);
        // No limit can have this name.
        let step = Step { redis_key: redis_key(prefix, tag, "(probe)", &quota), demand };
        let (deadline, answer) = (Instant::now(), oneshot::channel().0);
        let steps = [step].into();
        Self { action: Action::Decide, steps, tag, deadline, is_wanted_unawaited: true, answer }
    }

    /// Whether the two can go as one step with a count, which makes a hot key cheap for Redis. The
    /// reply to that is replayed here, which a log's summary does not allow.
    pub(super) fn is_repeated_by(&self, next: &Self) -> bool {
        let ([step], [next_step]) = (&self.steps[..], &next.steps[..]) else { return false };
        matches!((self.action, next.action), (Action::Decide, Action::Decide))
            && step.redis_key == next_step.redis_key
            && step.demand == next_step.demand
            && step.demand.quota.algorithm != Algorithm::SlidingLog
    }

    pub(super) fn is_wanted(&self, now: Instant) -> bool {
        now < self.deadline && (self.is_wanted_unawaited || !self.answer.is_closed())
    }

    pub(super) fn finish(self, result: Result<Answer, Failure>) {
        let _caller_may_have_left = self.answer.send(result);
    }
}

/// `prefix:1:{digest}:name:algorithm:period`. The braces make the digest the Cluster hash tag.
fn redis_key(prefix: &str, id: KeyId, name: &str, quota: &Quota) -> String {
    let mut key = String::with_capacity(prefix.len() + name.len() + 72);
    key.extend([prefix, ":", FORMAT_VERSION, ":{"]);
    let _strings_grow = write!(key, "{id}");
    let mut digits = itoa::Buffer::new();
    key.extend(["}:", name, ":", quota.algorithm.name(), ":", digits.format(quota.period)]);
    key
}
