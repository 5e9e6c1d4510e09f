//! A request's checks, with the Redis key of each.

use smallvec::SmallVec;

use crate::backend::remote::stored_key;
use crate::counter::{Check, Op, OwnedCheck};
use crate::identity::{Key, KeyId};
use crate::limit::Limit;
use crate::quota::{Algorithm, Quota};

pub(super) struct Step {
    pub(super) redis_key: String,
    pub(super) check: OwnedCheck,
}

pub(super) struct Group {
    pub(super) steps: SmallVec<[Step; 1]>,
}

impl Group {
    pub(super) fn new<'a>(prefix: &str, checks: impl IntoIterator<Item = Check<'a>>) -> Self {
        // The limits of one request often share a key, whose digest is worth computing only once.
        let mut last: Option<(&Key, KeyId)> = None;
        let step = |check: Check<'a>| {
            let known = last.filter(|(key, _)| *key == check.key);
            let (_, id) = *last.insert(known.unwrap_or_else(|| (check.key, check.key.id())));
            let redis_key = stored_key(prefix, id, check.limit.name(), check.quota());
            Step { redis_key, check: check.into_owned() }
        };
        Self { steps: checks.into_iter().map(step).collect() }
    }

    /// A write in the hash slot of `tag`, which expires in a millisecond. A read would prove too little,
    /// since it also succeeds on a standby or on a server that is out of memory.
    pub(super) fn probe(prefix: &str, tag: KeyId) -> Self {
        let quota = Quota::per_second(1_000);
        let limit = Limit::new("probe", quota).expect("the name is plain");
        let check = Check::new(&limit, &Key::missing(), 1, Op::charge(1)).into_owned();
        // No limit can have this name.
        Self {
            steps: [Step { redis_key: stored_key(prefix, tag, "(probe)", &quota), check }].into(),
        }
    }

    /// Whether the two can go as one step with a count, which makes a hot key cheap for Redis. The reply
    /// then holds the counter as it stood before, and each step is replayed on it here. That cannot be
    /// done for a log or a quota in flight, whose reply is only a summary.
    pub(super) fn is_repeated_by(&self, next: &Self) -> bool {
        let ([step], [next_step]) = (&self.steps[..], &next.steps[..]) else { return false };
        let (check, next) = (&step.check, &next_step.check);
        step.redis_key == next_step.redis_key
            && matches!(check.op, Op::Take { .. } | Op::Peek { .. })
            && (check.op, &check.limit) == (next.op, &next.limit)
            && !matches!(check.limit.quota.algorithm, Algorithm::SlidingLog | Algorithm::InFlight)
    }
}
