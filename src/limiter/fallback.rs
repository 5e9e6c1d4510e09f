//! Deciding by the failure policy.

use crate::backend::{Failure, MemoryCounters};
use crate::counter::{Check, Checks, Origin, Status, Statuses};
use crate::limit::{Limit, OnFailure, Policy};

/// What the policy makes of one check.
enum Handling {
    Answered(Status),
    /// Counted in memory, under this replica's share of the quota.
    Local(Limit),
}

/// Keeps the backend's answers, and has the policy give those that are missing. The checks that it
/// counts are charged only if no answer refuses.
pub(super) fn complete(
    checks: &[Check<'_>],
    answers: &[Result<Status, Failure>],
    default: OnFailure,
    memory: &MemoryCounters,
) -> Statuses {
    let handle = |(check, answer): (_, &Result<_, _>)| match answer {
        Ok(status) => Handling::Answered(*status),
        Err(failure) => by_policy(check, failure, default, memory),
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
        memory.run(&local, &mut counted);
    }
    counted.iter_mut().for_each(|status| status.origin = Origin::Fallback);

    let mut counted = counted.into_iter();
    let status = |handling: &Handling| match handling {
        Handling::Answered(status) => Some(*status),
        Handling::Local(_) => counted.next(),
    };
    handlings.iter().filter_map(status).collect()
}

fn by_policy(
    check: &Check<'_>,
    failure: &Failure,
    default: OnFailure,
    memory: &MemoryCounters,
) -> Handling {
    let own = check.limit.on_failure.unwrap_or(default);
    let replicas = own.replicas.or(default.replicas).map_or(1, u32::from);
    let (need, quota) = (check.op.need(), check.quota());
    let share = quota.divided_by(replicas);
    let fits = match (own.policy, failure) {
        (Policy::Allow, Failure::Down(_)) => true,
        (Policy::Reject, _) => need == 0,
        // "Never" would be false: it fits again when the backend is back.
        _ if need > share.capacity && need <= quota.capacity => false,
        _ => return Handling::Local(check.limit.clone().with_quota(share)),
    };
    Handling::Answered(Status::uncounted(check, fits, memory.clock().now()))
}
