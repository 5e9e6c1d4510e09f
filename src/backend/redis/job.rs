//! An operation on its way to Redis.

use std::fmt::Write;

use smallvec::SmallVec;
use tokio::{sync::oneshot, time::Instant};

use crate::backend::{Answer, Failure, PendingAnswer};
use crate::counter::{Check, Op, OwnedCheck};
use crate::identity::{Key, KeyId};
use crate::limit::Limit;
use crate::quota::{Algorithm, Quota};

/// Changes whenever a stored value does, so that two formats never share a key.
const FORMAT_VERSION: &str = "1";

pub(super) struct Step {
    pub(super) redis_key: String,
    pub(super) check: OwnedCheck,
}

pub(super) struct Job {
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
        checks: &[Check<'_>],
        is_wanted_unawaited: bool,
        deadline: Instant,
    ) -> (Self, PendingAnswer) {
        let mut tag = None;
        let step = |check: &Check<'_>| {
            let id = check.key.id();
            tag.get_or_insert(id);
            let redis_key = redis_key(prefix, id, check.limit.name(), check.quota());
            Step { redis_key, check: check.into_owned() }
        };
        let steps = checks.iter().map(step).collect();
        let (answer, pending) = oneshot::channel();
        let tag = tag.unwrap_or_default();
        (Self { steps, tag, deadline, is_wanted_unawaited, answer }, pending)
    }

    /// A write beside the keys of `tag`, which is gone in a millisecond. A read would also succeed
    /// on a replica, or on a server that is out of memory.
    pub(super) fn probe(prefix: &str, tag: KeyId) -> Self {
        let quota = Quota::per_second(1_000);
        let limit = Limit::new("probe", quota).expect("the name is plain");
        let check = Check::new(&limit, &Key::missing(), 1, Op::charge(1)).into_owned();
        // No limit can have this name.
        let step = Step { redis_key: redis_key(prefix, tag, "(probe)", &quota), check };
        let (deadline, answer) = (Instant::now(), oneshot::channel().0);
        let steps = [step].into();
        Self { steps, tag, deadline, is_wanted_unawaited: true, answer }
    }

    /// Whether the two can go as one step with a count, which makes a hot key cheap for Redis. The
    /// reply to that is replayed here, which a log's summary does not allow.
    pub(super) fn is_repeated_by(&self, next: &Self) -> bool {
        let ([step], [next_step]) = (&self.steps[..], &next.steps[..]) else { return false };
        let (check, next) = (&step.check, &next_step.check);
        step.redis_key == next_step.redis_key
            && matches!(check.op, Op::Take { .. } | Op::Peek { .. })
            && (check.op, &check.limit) == (next.op, &next.limit)
            && check.limit.quota.algorithm != Algorithm::SlidingLog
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
