//! Deciding by the failure policy.

use crate::backend::MemoryCounters;
use crate::backend::remote::{Answer, Failure, QuestionNumber, RemoteCounters};
use crate::clock::{HOUR, Micros};
use crate::counter::{Check, Checks, Op, Origin, Status, Statuses, admits};
use crate::limit::{Limit, OnFailure, Policy};
use crate::quota::Quota;

/// A calendar's remainder serves for this long after its last use. By then other replicas may have
/// spent it.
const FRESH_FOR: Micros = HOUR;

#[derive(Clone, Copy)]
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
    pub(super) fn complete(self, checks: &[Check<'_>], answers: &[Answer]) -> Statuses {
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
                let check = Check { limit, op: within_share(&check, &limit.quota), ..check };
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
        let mut statuses: Statuses = handlings.iter().filter_map(status).collect();
        let is_admitted = admits(&statuses);
        for ((check, answer), status) in checks.iter().zip(answers).zip(&mut statuses) {
            match answer.as_ref().err().filter(|_| status.fits && is_admitted) {
                Some(failure) if failure.may_have_run() => self.keep_counting(check, status),
                // An unconditional charge is kept by the backend's own queue.
                Some(_) if check.op.need() > 0 => {
                    status.is_carried_over = self.carry_over(check, status);
                }
                _ => {}
            }
        }
        statuses
    }

    /// Keeps the backend's answers, and refuses the checks that have none.
    pub(super) fn refuse(self, checks: &[Check<'_>], answers: &[Answer]) -> Statuses {
        let unanswered = |check| Status::uncounted(check, false, self.memory.clock().now());
        let status =
            |(check, answer): (_, &Answer)| answer.clone().unwrap_or_else(|_| unanswered(check));
        checks.iter().zip(answers).map(status).collect()
    }

    /// Under `carry_over`, sets the fallback's counters to this replica's share of what the backend
    /// says is left, in answer to the question with this `number`.
    #[inline]
    pub(super) fn remember(
        self,
        checks: &[Check<'_>],
        statuses: &[Status],
        number: QuestionNumber,
    ) {
        for (check, status) in checks.iter().zip(statuses) {
            if status.origin == Origin::Backend && self.carries_over(check) {
                let replicas = self.replicas(check);
                let limit = &under_share(check.limit, check.quota().share(replicas));
                let taken = if status.fits && admits(statuses) { check.op.take() } else { 0 };
                let share = status.share(replicas, taken, self.remote.unheard(check));
                let is_latest = || self.remote.answer_order().is_latest(check.counter(), number);
                self.memory.remember(&Check { limit, ..*check }, share, is_latest);
            }
        }
    }

    /// Settles a receipt that the fallback gave under the quota `share`.
    pub(super) fn settle(self, check: &Check<'_>, share: Quota, is_carried_over: bool) {
        let status =
            self.memory.run_one(&Check { limit: &under_share(check.limit, share), ..*check });
        match check.op {
            Op::Refund { .. } if is_carried_over => self.remote.owe_less(check),
            _ => _ = self.carry_over(check, &status),
        }
    }

    /// Under `carry_over`, notes a further charge on a receipt of the backend's, whose answer may never come.
    pub(super) fn remember_charge(self, check: &Check<'_>) {
        if check.op.is_charge() && self.carries_over(check) {
            let limit = &under_share(check.limit, check.quota().share(self.replicas(check)));
            // Noting a charge on a calendar that is not remembered would create a counter, which would
            // then pass for a remembered one.
            if !limit.quota.is_calendar() || self.serves(check, limit.quota) {
                self.remote.answer_order().overtake_all(check.counter());
                self.memory.run_one(&Check { limit, ..*check });
            }
        }
    }

    /// Resets or pauses each counter that the fallback may have for the check.
    pub(super) fn write(self, check: &Check<'_>) {
        if check.op == Op::Reset {
            self.remote.forget_unconfirmed(check);
        }
        let remembered = self.carries_over(check) && check.quota().is_calendar();
        for share in
            [check.quota().local_share(1)].into_iter().chain(remembered.then_some(*check.quota()))
        {
            self.memory.run_one(&Check { limit: &under_share(check.limit, share), ..*check });
        }
    }

    /// Returns whether the backend will be charged.
    fn carry_over(self, check: &Check<'_>, local: &Status) -> bool {
        self.took_units_to_carry(check, local)
            && self.remote.owe(check, local, self.memory.max_keys())
    }

    /// For a check whose own call may have run. The backend is not charged again, and may never know of it.
    fn keep_counting(self, check: &Check<'_>, local: &Status) {
        if self.took_units_to_carry(check, local) {
            self.remote.may_owe(check, local);
        }
    }

    fn took_units_to_carry(self, check: &Check<'_>, local: &Status) -> bool {
        check.op.take() > 0 && local.origin != Origin::Uncounted && self.carries_over(check)
    }

    /// Units in flight need none of this, since their lease carries them over under every policy.
    #[inline]
    fn carries_over(self, check: &Check<'_>) -> bool {
        check.limit.on_failure.unwrap_or(self.default).policy == Policy::CarryOver
            && !check.quota().is_in_flight()
    }

    fn replicas(self, check: &Check<'_>) -> u32 {
        let own = check.limit.on_failure.and_then(|policy| policy.replicas);
        own.or(self.default.replicas).map_or(1, u32::from)
    }

    fn by_policy(self, check: &Check<'_>, failure: &Failure) -> Handling {
        match (check.limit.on_failure.unwrap_or(self.default).policy, failure) {
            _ if check.op == Op::NEVER_FITS => {
                Handling::Answered(Status::never(check, self.memory.clock().now()))
            }
            (Policy::Reject, _) => self.uncounted(check, check.op.need() == 0),
            (Policy::Local | Policy::CarryOver, _) | (_, Failure::Overloaded { .. }) => {
                self.locally(check)
            }
            (Policy::Allow, _) => self.uncounted(check, true),
        }
    }

    fn locally(self, check: &Check<'_>) -> Handling {
        if let Some(denial) = self.remote.standing_denial(check) {
            return Handling::Answered(denial);
        }
        let (quota, replicas) = (check.quota(), self.replicas(check));
        let remembered =
            (quota.is_calendar() && self.carries_over(check)).then(|| quota.share(replicas));
        let share = remembered
            .filter(|&it| self.serves(check, it))
            .unwrap_or_else(|| quota.local_share(replicas));
        // A cost above the share gets a 503. To say that it can never fit would be false, since it fits
        // again when the backend is back.
        if within_share(check, &share).need() > share.capacity && check.op.need() <= quota.capacity
        {
            return self.uncounted(check, false);
        }
        Handling::Local(under_share(check.limit, share))
    }

    /// Whether the remembered remainder of a calendar decides this check. It does while it is fresh. An
    /// old remainder decides too if the cost is above it, since the true remainder can only be smaller.
    fn serves(self, check: &Check<'_>, share: Quota) -> bool {
        let status =
            self.memory.run_one(&Check { limit: &under_share(check.limit, share), ..check.peek() });
        // A pause alone tells nothing of the remainder, so it serves only the checks that it refuses.
        let is_known = status.used() > 0 || (status.locked_for() > 0 && !status.fits);
        is_known && (!status.fits || status.now < status.ticket().at + FRESH_FOR)
    }

    fn uncounted(self, check: &Check<'_>, fits: bool) -> Handling {
        Handling::Answered(Status::uncounted(check, fits, self.memory.clock().now()))
    }
}

/// The limit as the fallback counts it.
///
/// It keeps its fingerprint, even where a calendar becomes a bucket, so that its counters are no other
/// limit's. A calendar that stays one is a second counter, beside that bucket.
fn under_share(limit: &Limit, share: Quota) -> Limit {
    let fingerprint =
        if share.is_calendar() { limit.fingerprint.and(b"remembered") } else { limit.fingerprint };
    Limit { quota: share, fingerprint, forgiveness: limit.forgiveness.of_shares(), ..limit.clone() }
}

/// A calendar's bucket holds only an hour's worth. A larger cost that is within the replica's share is
/// admitted when the bucket is full, and leaves it in debt.
fn within_share(check: &Check<'_>, share: &Quota) -> Op {
    let fit = |need: u64| match check.quota().is_calendar() && need <= share.limit {
        true => need.min(share.capacity),
        false => need,
    };
    match check.op {
        Op::Take { need, take, may_lock } => Op::Take { need: fit(need), take, may_lock },
        Op::Peek { need } => Op::Peek { need: fit(need) },
        op => op,
    }
}
