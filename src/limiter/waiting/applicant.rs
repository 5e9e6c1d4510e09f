//! One request's way through the queues.

use std::future::poll_fn;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use smallvec::SmallVec;

use super::queues::{Place, Wake};
use crate::clock::{Clock, MILLISECOND, Micros};
use crate::counter::{self, Check, Op, Status, Statuses, Verdict};
use crate::limiter::Limiter;
use crate::limiter::observer::Waiting;
use crate::quota::Algorithm;

/// No other replica says when it releases a slot, so the head of a queue asks this often. It starts
/// at the shortest, and slows as its wait grows.
const SHORTEST_POLL: Micros = 10 * MILLISECOND;
const LONGEST_POLL: Micros = 100 * MILLISECOND;

/// For each check, the units that older requests wait for on its counter, if any do.
type Ahead = SmallVec<[Option<u64>; 2]>;

pub(super) struct Applicant<'a> {
    limiter: &'a Limiter,
    checks: &'a [Check<'a>],
    max_waits: &'a [Micros],
    place: Place<'a>,
    arrived: Micros,
    has_asked: bool,
    /// From its first sleep.
    waiting: Option<Waiting>,
}

/// What follows from one round of asking.
enum Next {
    Done(Vec<Status>),
    /// In the queue of the check at `index`, and as its head until a time.
    Wait {
        index: usize,
        until: Micros,
    },
}

impl<'a> Applicant<'a> {
    pub(super) fn new(
        limiter: &'a Limiter,
        checks: &'a [Check<'a>],
        max_waits: &'a [Micros],
    ) -> Self {
        let (place, arrived) = (limiter.0.queues.arrive(), limiter.0.memory.clock().steady_now());
        Self { limiter, checks, max_waits, place, arrived, has_asked: false, waiting: None }
    }

    pub(super) fn waited(&self) -> Micros {
        if self.waiting.is_some() {
            self.clock().steady_now().saturating_sub(self.arrived)
        } else {
            0
        }
    }

    pub(super) async fn run(&mut self) -> Vec<Status> {
        loop {
            let (index, until) = match self.ask().await {
                Next::Done(statuses) => return statuses,
                Next::Wait { index, until } => (index, until),
            };
            if !self.join(index) || matches!(self.sleep(index, until).await, Wake::TooLate) {
                return Box::pin(self.turn_away(index)).await;
            }
        }
    }

    /// Asks for admission or, while older requests wait on a counter, only how things stand.
    async fn ask(&mut self) -> Next {
        let ahead = self.ahead();
        let behind = ahead.iter().position(Option::is_some);
        // A newcomer takes its place first, or a later one might pass it while it asks.
        if let Some(index) = behind.filter(|_| !self.place.is_queued())
            && !self.join(index)
        {
            return Next::Done(Box::pin(self.turn_away(index)).await);
        }
        let asked = if self.has_asked { self.clock().steady_now() } else { self.arrived };
        let statuses = self.statuses(behind.map(|_| &ahead)).await;

        let mut longest = behind.map(|index| (0, index));
        for (index, status) in statuses.iter().enumerate().filter(|(_, it)| it.refuses()) {
            let is_locked_out = status.locked_for() > 0 && self.checks[index].limit.lockout > 0;
            match status.verdict() {
                // A slot may come free at any moment, so only a pause is known to last.
                Verdict::Wait(_) if status.quota.is_in_flight() => {
                    let wait = status.locked_for();
                    if is_locked_out || asked + wait.max(1) > self.deadline(index) {
                        return Next::Done(Box::pin(self.refuse(statuses)).await);
                    }
                    longest = longest.max(Some((wait, index)));
                }
                Verdict::Wait(wait)
                    if !is_locked_out && asked.saturating_add(wait) <= self.deadline(index) =>
                {
                    longest = longest.max(Some((wait, index)));
                }
                _ => return Next::Done(Box::pin(self.refuse(statuses)).await),
            }
        }
        match longest {
            Some((0, index)) if self.checks[index].quota().is_in_flight() => {
                Next::Wait { index, until: self.next_poll().min(self.deadline(index)) }
            }
            // Counted from the asking, so that the next question reaches a remote backend on time.
            Some((wait, index)) => Next::Wait { index, until: asked + wait },
            None => Next::Done(statuses),
        }
    }

    /// Given what is `ahead`, nothing is taken, and each wait counts those ahead.
    async fn statuses(&mut self, ahead: Option<&Ahead>) -> Vec<Status> {
        let mut checks = self.checks.to_vec();
        for (index, check) in checks.iter_mut().enumerate() {
            let quota = check.quota();
            let Op::Take { need, take, may_lock } = &mut check.op else { continue };
            // A denial that may be waited out is no denial yet, and nor is asking again.
            *may_lock &= !self.has_asked && !self.may_wait(index);
            // So that a remote backend gives the charge back if the caller leaves meanwhile.
            check.wants_receipt |= self.limiter.0.remote.is_some();
            let Some(ahead) = ahead else { continue };
            *take = 0;
            if let (Some(units), Algorithm::SlidingLog) = (ahead[index], quota.algorithm)
                && *need <= quota.capacity
            {
                *need = counter::remainder(need.saturating_add(units), quota);
            }
        }
        self.has_asked = true;
        let mut statuses = answers(self.limiter, &checks).await;
        let ahead = ahead.into_iter().flatten();
        for ((status, check), units) in statuses.iter_mut().zip(self.checks).zip(ahead) {
            if let Some(units) = units {
                status.queue_behind(*units, check.op.need());
            }
        }
        statuses
    }

    async fn sleep(&mut self, index: usize, until: Micros) -> Wake {
        let (clock, deadline) = (self.clock(), self.deadline(index));
        let is_for_slot = self.checks[index].quota().is_in_flight();
        // For a slot, the head's sleep says nothing of who will be late, so each keeps its own deadline.
        let announced = if is_for_slot { 0 } else { until };
        let (mut head_timer, mut deadline_timer) = (None, None);
        let has_passed = |timer: &mut Option<_>, time, cx: &mut Context<'_>| {
            FutureExt::poll_unpin(
                timer.get_or_insert_with(|| Box::pin(clock.sleep_until(time))),
                cx,
            )
            .is_ready()
        };
        poll_fn(|cx| {
            let turn =
                self.place.poll_turn(announced, |cx| has_passed(&mut head_timer, until, cx), cx);
            if turn.is_pending() && self.waiting.is_none() {
                self.waiting = Some(Waiting::start());
            }
            let is_late = turn.is_pending()
                && is_for_slot
                && head_timer.is_none()
                && has_passed(&mut deadline_timer, deadline, cx);
            if is_late { Poll::Ready(Wake::TooLate) } else { turn }
        })
        .await
    }

    /// When to ask for a slot again, unless a release in this process comes first.
    fn next_poll(&self) -> Micros {
        match self.limiter.0.remote {
            Some(_) => {
                self.clock().steady_now() + (self.waited() / 4).clamp(SHORTEST_POLL, LONGEST_POLL)
            }
            None => Micros::MAX,
        }
    }

    /// Refuses a request that has no place in a queue, with the wait that it would have at the back.
    async fn turn_away(&mut self, index: usize) -> Vec<Status> {
        self.place.start_again();
        let ahead = self.ahead();
        let mut statuses = self.statuses(Some(&ahead)).await;
        statuses[index].turn_away();
        self.refuse(statuses).await
    }

    /// A request that is refused without having waited is an ordinary denial, and starts lockouts.
    async fn refuse(&mut self, statuses: Vec<Status>) -> Vec<Status> {
        self.place.start_again();
        let may_lock = |index: usize| {
            let status = &statuses[index];
            let has_lockout = self.checks[index].lockout() > 0 && status.locked_for() == 0;
            self.waiting.is_none() && self.may_wait(index) && !status.fits && has_lockout
        };
        if !(0..self.checks.len()).any(may_lock) {
            return statuses;
        }
        let lock = |(index, check): (usize, &Check<'a>)| {
            check.with_op(Op::Take { need: check.op.need(), take: 0, may_lock: may_lock(index) })
        };
        let checks: Vec<_> = self.checks.iter().enumerate().map(lock).collect();
        let locked = answers(self.limiter, &checks).await;
        let latest = |(locked, status): (Status, _)| {
            if locked.locked_for() > 0 { locked } else { status }
        };
        locked.into_iter().zip(statuses).map(latest).collect()
    }

    fn ahead(&self) -> Ahead {
        let units_ahead = |(index, check): (usize, &Check<'_>)| {
            self.may_wait(index).then(|| self.place.units_ahead(check.counter()))?
        };
        self.checks.iter().enumerate().map(units_ahead).collect()
    }

    fn join(&mut self, index: usize) -> bool {
        let (check, deadline) = (&self.checks[index], self.deadline(index));
        self.place.join(check.counter(), check.op.need(), deadline)
    }

    fn may_wait(&self, index: usize) -> bool {
        let check = &self.checks[index];
        self.max_waits[index] > 0 && check.op.need() > 0 && !check.limit.shadow
    }

    fn deadline(&self, index: usize) -> Micros {
        self.arrived + self.max_waits[index]
    }

    fn clock(&self) -> &'a Clock {
        self.limiter.0.memory.clock()
    }
}

/// [`Limiter::ask`] with its lists on the heap, where a sleeping request holds no room for them.
async fn answers(limiter: &Limiter, checks: &[Check<'_>]) -> Vec<Status> {
    let unasked = {
        let mut statuses = Statuses::new();
        match limiter.start(checks, &mut statuses) {
            None => return statuses.to_vec(),
            Some(unasked) => unasked,
        }
    };
    Box::pin(limiter.finish(checks, unasked)).await.into_vec()
}
