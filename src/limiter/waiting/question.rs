//! What a waiting request asks the backend, and what follows from the answer.

use smallvec::SmallVec;

use super::tuned::Tuned;
use crate::backend::remote::{Answer, Asker, Failure};
use crate::clock::{Clock, Micros};
use crate::counter::{self, Check, Checks, Op, Status, Statuses, Verdict};
use crate::limiter::Limiter;
use crate::quota::Algorithm;

/// For each check, the units that older requests need in its queue, if any do.
pub(super) type Ahead = SmallVec<[Option<u64>; 2]>;

/// A request's checks, and how long each may hold it back.
#[derive(Clone, Copy)]
pub(super) struct Question<'a> {
    pub(super) limiter: &'a Limiter,
    /// What the checks were made from.
    pub(super) tuned: &'a Tuned<'a>,
    pub(super) checks: &'a [Check<'a>],
    pub(super) max_waits: &'a [Micros],
    pub(super) arrived: Micros,
}

/// What a request does about an answer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Course {
    Proceed,
    Refuse,
    /// Wait in the queue of the check at this position.
    Wait(usize),
    /// The settings have changed its checks.
    StartAgain,
}

impl<'a> Question<'a> {
    pub(super) fn clock(&self) -> &'a Clock {
        self.limiter.0.memory.clock()
    }

    pub(super) fn is_outdated(&self) -> bool {
        self.tuned.is_outdated(self.limiter)
    }

    pub(super) fn may_wait(&self, index: usize) -> bool {
        let check = &self.checks[index];
        self.max_waits[index] > 0 && check.op.need() > 0 && !check.limit.shadow
    }

    pub(super) fn deadline(&self, index: usize) -> Micros {
        self.arrived + self.max_waits[index]
    }

    /// The check that allows the longest wait, if any allows one.
    pub(super) fn most_patient(&self) -> Option<usize> {
        (0..self.checks.len()).filter(|&it| self.may_wait(it)).max_by_key(|&it| self.max_waits[it])
    }

    /// The checks that ask for admission. A denial that may be waited out starts no lockout, and only
    /// the first answer that a request gets may start one.
    pub(super) fn to_take(self, is_first: bool) -> Checks<'a> {
        let as_asked = |(index, &check): (usize, &Check<'a>)| Check {
            op: if is_first && !self.may_wait(index) { check.op } else { check.op.locking(false) },
            // So that a remote backend gives the charge back if the caller leaves meanwhile.
            wants_receipt: check.wants_receipt || self.limiter.0.remote.is_some(),
            ..check
        };
        // `collect` would copy the whole list twice more.
        let mut checks = Checks::new();
        self.checks.iter().enumerate().for_each(|it| checks.push(as_asked(it)));
        checks
    }

    /// Asks without taking any units. Each wait in the answer includes the units that are `ahead`. Gives
    /// `None` in the same cases as [`Self::ask`].
    pub(super) async fn look(self, ahead: Ahead, retries_until: Micros) -> Option<Vec<Status>> {
        let mut checks = self.to_take(true);
        for (check, units) in checks.iter_mut().zip(&ahead) {
            let quota = check.quota();
            let Op::Take { need, take, .. } = &mut check.op else { continue };
            (*take, check.wants_receipt) = (0, false);
            if let (Some(units), Algorithm::SlidingLog) = (units, quota.algorithm)
                && *need <= quota.capacity
            {
                *need = counter::remainder(need.saturating_add(*units), quota);
            }
        }
        let mut statuses = self.ask(&checks, Asker::default(), retries_until).await?;
        for ((status, check), units) in statuses.iter_mut().zip(self.checks).zip(ahead) {
            units.into_iter().for_each(|units| status.queue_behind(units, check.op.need()));
        }
        Some(statuses)
    }

    /// Asks the backend. Gives `None` if the request should ask again: a call failed or was shed before
    /// `retries_until`, while the backend was still in use. Nothing is then charged, and the failure
    /// policy is not asked.
    pub(super) async fn ask(
        self,
        checks: &[Check<'_>],
        asker: Asker,
        retries_until: Micros,
    ) -> Option<Vec<Status>> {
        let shared = &*self.limiter.0;
        // A request that has a turn skips the denial cache. A cached denial may be a second old, and a
        // turn is given because the counter should have room by now.
        if asker.turn.is_none() {
            let mut statuses = Statuses::new();
            if self.limiter.start(checks, &mut statuses).is_none() {
                return Some(statuses.to_vec());
            }
        }
        let mut is_put_off = false;
        let puts_off = |answers: &[Answer]| {
            let may_pass = |(check, answer): (&Check<'_>, &Answer)| {
                !check.limit.shadow && !matches!(answer, Ok(_) | Err(Failure::OutOfUse(_)))
            };
            is_put_off = checks.iter().zip(answers).any(may_pass)
                && self.clock().steady_now() < retries_until;
            is_put_off
        };
        let remote = shared.remote.as_ref()?;
        let statuses =
            Box::pin(remote.decide(checks, asker, puts_off, &shared.memory, &shared.observer))
                .await;
        (!is_put_off).then(|| statuses.into_vec())
    }

    /// A request waits for the check with the longest wait, provided that every check which denies it
    /// allows its own wait.
    ///
    /// Waits count from when the request `asked`, and not from the answer. Its next question then reaches
    /// a remote backend just as there is room.
    pub(super) fn course(&self, statuses: &[Status], asked: Micros) -> Course {
        let mut slowest = None;
        for (index, status) in statuses.iter().enumerate().filter(|(_, it)| it.refuses()) {
            let wait = match status.verdict() {
                // Units in flight may come free at any moment, so only a pause is known to last.
                Verdict::Wait(_) if status.quota.is_in_flight() => status.locked_for().max(1),
                Verdict::Wait(wait) => wait,
                _ => return Course::Refuse,
            };
            if self.is_locked_out(index, status)
                || asked.saturating_add(wait) > self.deadline(index)
            {
                return Course::Refuse;
            }
            slowest = slowest.max(Some((wait, index)));
        }
        slowest.map_or(Course::Proceed, |(_, index)| Course::Wait(index))
    }

    /// A pause is waited out and a lockout is not. Under a limit with a lockout the two cannot be told
    /// apart, so both count as a lockout.
    pub(super) fn is_locked_out(&self, index: usize, status: &Status) -> bool {
        status.locked_for() > 0 && self.checks[index].limit.lockout > 0
    }

    /// Starts the lockouts that a refusal would have, had the request not been allowed to wait.
    pub(super) async fn start_lockouts(self, statuses: Vec<Status>) -> Vec<Status> {
        let may_lock = |index: usize| {
            let (check, status) = (&self.checks[index], &statuses[index]);
            self.may_wait(index) && check.lockout() > 0 && !status.fits && status.locked_for() == 0
        };
        if !(0..self.checks.len()).any(may_lock) {
            return statuses;
        }
        let lock = |(index, check): (usize, &Check<'a>)| {
            check.with_op(Op::Take { need: check.op.need(), take: 0, may_lock: may_lock(index) })
        };
        let checks: Vec<_> = self.checks.iter().enumerate().map(lock).collect();
        let Some(locked) = self.ask(&checks, Asker::default(), Micros::MAX).await else {
            return statuses;
        };
        let latest =
            |(locked, status): (Status, _)| if locked.locked_for() > 0 { locked } else { status };
        locked.into_iter().zip(statuses).map(latest).collect()
    }
}
