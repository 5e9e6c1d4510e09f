//! Deciding by the failure policy.

use crate::backend::MemoryCounters;
use crate::backend::remote::{Answer, Failure, RemoteCounters};
use crate::counter::{Check, Checks, Origin, Status, Statuses};
use crate::limit::{Limit, OnFailure, Policy};
use crate::quota::Quota;

pub(super) struct Fallback<'a> {
    /// For the limits that have no policy of their own.
    pub(super) default: OnFailure,
    pub(super) memory: &'a MemoryCounters,
    pub(super) remote: &'a RemoteCounters,
}

/// What the policy makes of one check.
enum Handling {
    Answered(Status),
    /// Counted in memory, under this replica's share of the quota.
    Local(Limit),
}

impl Fallback<'_> {
    /// Keeps the backend's answers, and has the policy give those that are missing. The checks that
    /// it counts are charged only if no answer refuses.
    pub(super) fn complete(&self, checks: &[Check<'_>], answers: &[Answer]) -> Statuses {
        let handle = |(check, answer): (_, &Answer)| match answer {
            Ok(status) => Handling::Answered(*status),
            Err(failure) => self.by_policy(check, failure),
        };
        let handlings: Vec<_> = checks.iter().zip(answers).map(handle).collect();
        let is_refused =
            handlings.iter().any(|it| matches!(it, Handling::Answered(status) if status.refuses()));

        let mut local = Checks::new();
        for (&check, handling) in checks.iter().zip(&handlings) {
            if let Handling::Local(limit) = handling {
                let check = Check { limit, ..check };
                local.push(if is_refused { check.peek() } else { check });
            }
        }
        let mut counted = Statuses::new();
        if !local.is_empty() {
            self.memory.run(&local, &mut counted);
        }
        counted.iter_mut().for_each(|status| status.origin = Origin::Fallback);

        let mut counted = counted.into_iter();
        let status = |handling: &Handling| match handling {
            Handling::Answered(status) => Some(*status),
            Handling::Local(_) => counted.next(),
        };
        handlings.iter().filter_map(status).collect()
    }

    /// Keeps the backend's answers, and refuses the checks that have none.
    pub(super) fn refuse(&self, checks: &[Check<'_>], answers: &[Answer]) -> Statuses {
        let unanswered = |check| Status::uncounted(check, false, self.memory.clock().now());
        let status =
            |(check, answer): (_, &Answer)| answer.clone().unwrap_or_else(|_| unanswered(check));
        checks.iter().zip(answers).map(status).collect()
    }

    fn by_policy(&self, check: &Check<'_>, failure: &Failure) -> Handling {
        let own = check.limit.on_failure.unwrap_or(self.default);
        let fits = match (own.policy, failure) {
            (Policy::Allow, Failure::Down(_) | Failure::OutOfUse(_)) => true,
            (Policy::Reject, _) => check.op.need() == 0,
            _ => {
                return self
                    .locally(check, own.replicas.or(self.default.replicas).map_or(1, u32::from));
            }
        };
        self.uncounted(check, fits)
    }

    fn locally(&self, check: &Check<'_>, replicas: u32) -> Handling {
        if let Some(denial) = self.remote.standing_denial(check) {
            return Handling::Answered(denial);
        }
        let (need, share) = (check.op.need(), check.quota().local_share(replicas));
        // "Never" would be false: it fits again when the backend is back.
        if need > share.capacity && need <= check.quota().capacity {
            return self.uncounted(check, false);
        }
        Handling::Local(under_share(check.limit, share))
    }

    fn uncounted(&self, check: &Check<'_>, fits: bool) -> Handling {
        Handling::Answered(Status::uncounted(check, fits, self.memory.clock().now()))
    }
}

/// The limit as the fallback counts it. It keeps its fingerprint, even where a calendar becomes a bucket,
/// so that its counters are no other limit's.
pub(super) fn under_share(limit: &Limit, share: Quota) -> Limit {
    Limit { quota: share, ..limit.clone() }
}
