//! Deciding by the failure policy.

use crate::backend::{Failure, MemoryStore};
use crate::clock::Micros;
use crate::decision::{Origin, Outcome, Reading, Verdict};
use crate::limit::{OnFailure, Policy};

/// Fills in the outcomes without the backend, and returns the time.
pub(super) fn decide(
    outcomes: &mut [Outcome],
    failure: &Failure,
    default: OnFailure,
    memory: &MemoryStore,
) -> Micros {
    let mut local = Vec::new();
    let mut is_rejected = false;
    for (index, outcome) in outcomes.iter_mut().enumerate() {
        let own = outcome.on_failure.unwrap_or(default);
        let replicas = own.replicas.or(default.replicas).map_or(1, u32::from);
        let (need, quota) = (outcome.demand.need, outcome.demand.quota);
        let share = quota.divided_by(replicas);
        let verdict = match (own.policy, failure) {
            (Policy::Allow, Failure::Down(_)) => Verdict::Fits,
            (Policy::Reject, _) if need == 0 => Verdict::Fits,
            (Policy::Reject, _) => Verdict::Unavailable,
            // "Never" would be false: it fits again when the backend is back.
            _ if need > share.capacity && need <= quota.capacity => Verdict::Unavailable,
            _ => {
                outcome.demand.quota = share;
                local.push(index);
                continue;
            }
        };
        outcome.reading = Reading::uncounted(verdict);
        is_rejected |= outcome.refuses();
    }

    let mut counted: Vec<_> = local.iter().map(|&index| outcomes[index].clone()).collect();
    if is_rejected {
        counted.iter_mut().for_each(|outcome| outcome.demand = outcome.demand.peek());
    }
    let now = memory.decide(&mut counted);
    for (index, counted) in local.into_iter().zip(counted) {
        outcomes[index].reading = Reading { origin: Origin::Local, ..counted.reading };
    }
    now
}
