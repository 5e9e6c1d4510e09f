//! One request's way through the queues.
//!
//! ```text
//!   arrives ── nobody waits ──▶ asks ── fits ──▶ admitted
//!      │                        │  ▲
//!      │ others wait:           │  │ its turn
//!      │ it looks meanwhile     ▼  │
//!      └──────────────────────▶ sleeps in one queue ── too late ──▶ refused
//! ```
//!
//! A *look* is a check that takes no units. It tells a newcomer at once if its cost can never fit, or
//! cannot fit in time. A request goes back to sleep in three cases: it is denied, its call fails, or it
//! gets its turn in one queue while older requests wait in the queue of another of its limits.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;

use futures_util::FutureExt;

use super::Client;
use super::question::{Ahead, Course, Question};
use super::queue::{Need, Step};
use super::queues::Place;
use super::turns::{Answer, Ending, jittered};
use crate::backend::remote::Asker;
use crate::clock::{MILLISECOND, Micros, SECOND};
use crate::counter::{self, Origin, Status};
use crate::limiter::observer::Waiting;

/// A replica does not announce that it has released units in flight, so a queue polls the backend for
/// them. The interval starts at the shortest, and grows with the time waited.
const SHORTEST_POLL: Micros = 10 * MILLISECOND;
const LONGEST_POLL: Micros = 100 * MILLISECOND;
/// Each queue that polls adds this much to the least interval, so that together they ask about 4,000 times
/// a second at most.
const POLL_SPACING: Micros = 250;

type Look<'a> = Pin<Box<dyn Future<Output = Option<Vec<Status>>> + Send + Sync + 'a>>;

pub(super) struct Waiter<'a> {
    question: Question<'a>,
    place: Place<'a>,
    client: Option<&'a dyn Client>,
    /// A newcomer's look, while that is under way. It is dropped if the request gets its turn first.
    look: Option<Look<'a>>,
    /// The request's latest statuses, and when they came. A refusal is made from them.
    heard: Option<(Vec<Status>, Micros)>,
    /// Set once the request has been held back, which counts it among the waiters.
    waiting: Option<Waiting>,
}

/// What a request keeps when it starts again.
#[derive(Default)]
pub(super) struct Seniority {
    number: Option<u64>,
    waiting: Option<Waiting>,
}

/// Why a sleeper runs again.
enum Wake {
    Turn,
    Looked(Vec<Status>),
    TooLate,
    Outdated,
}

impl<'a> Waiter<'a> {
    pub(super) fn new(
        question: Question<'a>,
        client: Option<&'a dyn Client>,
        seniority: Seniority,
    ) -> Self {
        let place = question.limiter.0.queues.arrive(seniority.number);
        Self { question, place, client, look: None, heard: None, waiting: seniority.waiting }
    }

    /// Also returns how much of its longest waits has gone.
    pub(super) fn into_seniority(self) -> (Seniority, Micros) {
        let elapsed = self.now().saturating_sub(self.question.arrived);
        (Seniority { number: Some(self.place.number), waiting: self.waiting }, elapsed)
    }

    pub(super) fn waited(&self) -> Micros {
        self.waiting.as_ref().map_or(0, |_| self.now().saturating_sub(self.question.arrived))
    }

    /// Every step but the sleep is boxed, so that a sleeping request holds little memory.
    pub(super) async fn run(&mut self) -> Option<Vec<Status>> {
        let ahead = self.ahead();
        let mut course = match ahead.iter().position(Option::is_some) {
            Some(index) => {
                self.look = Some(Box::pin(self.question.look(ahead, Micros::MAX)));
                Course::Wait(index)
            }
            None if self.is_refused_before_its_client_is_ready().await => Course::Refuse,
            None => Box::pin(self.ask(None)).await,
        };
        while let Course::Wait(index) = course {
            self.client.inspect(|client| client.release());
            let has_place = self.place.join(&self.question.checks[index], self.need(index));
            course = match if has_place { self.sleep(index).await } else { Wake::TooLate } {
                Wake::Turn => match self.ahead().iter().position(Option::is_some) {
                    Some(other) => Course::Wait(other),
                    None => Box::pin(self.ask(Some(index))).await,
                },
                Wake::Looked(statuses) => self.consider_look(statuses, index),
                Wake::TooLate => Box::pin(self.give_up(index)).await,
                Wake::Outdated => Course::StartAgain,
            };
        }
        self.place.leave();
        if course == Course::StartAgain {
            return None;
        }
        let (statuses, _) = self.heard.take().expect("a request ends with an answer");
        // A request that is refused without having waited is an ordinary denial, and starts lockouts.
        if course == Course::Refuse && self.waiting.is_none() {
            return Some(Box::pin(self.question.start_lockouts(statuses)).await);
        }
        Some(statuses)
    }

    /// A request that cannot fit in time need not wait for a busy client to hear that.
    async fn is_refused_before_its_client_is_ready(&mut self) -> bool {
        let (question, Some(client)) = (self.question, self.client) else { return false };
        if poll_fn(|cx| Poll::Ready(client.poll_ready(cx).is_ready())).await {
            return false;
        }
        let nobody = Ahead::from_elem(None, question.checks.len());
        let looked = Box::pin(question.look(nobody, Micros::MAX)).await;
        let refusal = looked.filter(|it| question.course(it, question.arrived) == Course::Refuse);
        self.heard = refusal.map(|statuses| (statuses, self.now()));
        self.heard.is_some()
    }

    async fn until_client_is_ready(&mut self) {
        if let Some(client) = self.client {
            self.question.arrived += poll_fn(|cx| client.poll_ready(cx)).await;
        }
    }

    /// Asks for admission. If a queue has given the request a turn, `queue` is the position of that
    /// queue's check.
    async fn ask(&mut self, queue: Option<usize>) -> Course {
        self.look = None;
        self.until_client_is_ready().await;
        let question = self.question;
        if question.is_outdated() {
            return Course::StartAgain;
        }
        let retries_in = queue.or_else(|| question.most_patient());
        // While the backend is in use, a request that it has denied is never left to the failure policy.
        let retries_until = match self.heard {
            Some(_) => Micros::MAX,
            None => retries_in.map_or(0, |index| question.deadline(index)),
        };
        let is_remote = question.limiter.0.remote.is_some();
        let turn = (is_remote && self.place.has_turn()).then(|| Arc::new(()));
        let mut call = turn.as_ref().map(Arc::downgrade);
        let asked = if queue.is_some() { self.now() } else { question.arrived };
        let checks = question.to_take(self.heard.is_none());
        let asker = Asker { asks_again: retries_in.is_some(), turn };
        let mut answer = pin!(question.ask(&checks, asker, retries_until));
        let statuses = poll_fn(|cx| {
            let poll = answer.as_mut().poll(cx);
            if let (Poll::Pending, Some(call)) = (&poll, call.take()) {
                self.place.hand_on_turn(call, asked);
            }
            poll
        });

        let (statuses, now) = (statuses.await, self.now());
        let course = match &statuses {
            Some(statuses) => question.course(statuses, asked),
            None => retries_in.map_or(Course::Refuse, Course::Wait),
        };
        if let Some(index) = queue {
            // The policy decides a request that is out of time even while the backend is in use. That answer
            // is no forecast for the others, who still have time to hear from the backend.
            let is_forecast = |it: &Status| it.origin == Origin::Backend || now < retries_until;
            let ending = match statuses.as_ref().map(|it| it[index]).filter(is_forecast) {
                Some(status) => Ending::Answered(self.for_the_queue(index, status, now)),
                None => Ending::Failed,
            };
            self.place.end_turn(
                ending,
                (course == Course::Wait(index)).then(|| self.need(index)),
                now,
            );
        }
        self.heard = statuses.map(|statuses| (statuses, now)).or(self.heard.take());
        course
    }

    fn for_the_queue(&self, index: usize, status: Status, now: Micros) -> Answer {
        let shared = &*self.question.limiter.0;
        let lasts = if status.origin == Origin::Fallback {
            // The backend may be back, and is probed this often.
            SECOND
        } else if status.quota.is_in_flight() && shared.remote.is_some() {
            let poll = (self.waited() / 4).clamp(SHORTEST_POLL, LONGEST_POLL);
            jittered(poll.max(shared.queues.for_slots() as u64 * POLL_SPACING))
                .max(status.locked_for())
        } else {
            Micros::MAX
        };
        let is_locked_out = self.question.is_locked_out(index, &status);
        Answer { status, is_locked_out, expires: now.saturating_add(lasts) }
    }

    async fn sleep(&mut self, index: usize) -> Wake {
        let (need, clock) = (self.need(index), self.question.clock());
        let (mut alarm, mut alarm_at, mut has_slept) = (pin!(None), Micros::MAX, false);
        poll_fn(|cx| {
            if self.question.is_outdated() {
                return Poll::Ready(Wake::Outdated);
            }
            if let Some(Poll::Ready(looked)) = self.look.as_mut().map(|it| it.poll_unpin(cx)) {
                self.look = None;
                if let Some(statuses) = looked {
                    return Poll::Ready(Wake::Looked(statuses));
                }
            }
            loop {
                let now = clock.steady_now();
                let until = match self.place.step(need, cx.waker(), now) {
                    Step::Ask(_) if has_slept || now >= need.deadline => {
                        self.waiting.get_or_insert_with(Waiting::start);
                        return Poll::Ready(Wake::Turn);
                    }
                    Step::Ask(_) => return Poll::Ready(Wake::Turn),
                    Step::Sleep { until } => until,
                    // A refusal needs statuses, so the request first waits for its look to end.
                    Step::GiveUp if self.heard.is_none() && now < need.deadline => need.deadline,
                    Step::GiveUp => return Poll::Ready(Wake::TooLate),
                };
                // Again, now that its waker is in place, since new settings may have woken all before that.
                if self.question.is_outdated() {
                    return Poll::Ready(Wake::Outdated);
                }
                let until = until
                    .min(now.saturating_add(self.question.tuned.lasts_for(self.question.limiter)));
                // The alarm is moved only to an earlier time. Waking too early now and then costs less
                // than moving it at every poll.
                if alarm.is_none() || until < alarm_at {
                    alarm.set(Some(clock.sleep_until(until)));
                    alarm_at = until;
                }
                if alarm.as_mut().as_pin_mut().is_some_and(|it| it.poll(cx).is_pending()) {
                    if self.look.is_none() {
                        self.waiting.get_or_insert_with(Waiting::start);
                    }
                    has_slept = true;
                    return Poll::Pending;
                }
                alarm.set(None);
            }
        })
        .await
    }

    fn consider_look(&mut self, statuses: Vec<Status>, index: usize) -> Course {
        let (course, now) = (self.question.course(&statuses, self.question.arrived), self.now());
        self.place.report(&statuses[index], now);
        self.heard = Some((statuses, now));
        // A look admits nobody.
        if course == Course::Proceed { Course::Wait(index) } else { course }
    }

    /// Ends a request whose queue is full, or whose time has run out. The refusal gives the wait that the
    /// request would have if it joined the back of the queue.
    async fn give_up(&mut self, index: usize) -> Course {
        let (question, now) = (self.question, self.now());
        let check = &question.checks[index];
        let is_behind = self.ahead().iter().any(Option::is_some) || self.place.is_anyone_asking();
        let (had_place, forecast) = (self.place.is_in_queue_of(check), self.place.give_up(now));
        self.look = None;
        if let Some((statuses, heard_at)) = &mut self.heard {
            statuses.iter_mut().for_each(|it| *it = it.after(now.saturating_sub(*heard_at)));
            if let Some((forecast, ahead)) = forecast {
                statuses[index] = forecast.at_the_back(check, ahead);
            }
            statuses[index].turn_away();
            return Course::Refuse;
        }
        // The backend has never answered this request, so it gets one ordinary decision, by the failure
        // policy if need be. It may pass older requests only if it had a place in the queue, and there is
        // room for them too.
        if is_behind {
            let statuses = question.look(self.ahead(), 0).await.unwrap_or_default();
            let statuses = &mut self.heard.insert((statuses, now)).0;
            if !had_place {
                statuses[index].turn_away();
            }
            if !counter::admits(statuses) {
                return Course::Refuse;
            }
            self.waiting.get_or_insert_with(Waiting::start);
        }
        self.until_client_is_ready().await;
        if question.is_outdated() {
            return Course::StartAgain;
        }
        let checks = question.to_take(!is_behind);
        let statuses = question.ask(&checks, Asker::default(), 0).await.unwrap_or_default();
        let is_admitted = counter::admits(&self.heard.insert((statuses, now)).0);
        if is_admitted { Course::Proceed } else { Course::Refuse }
    }

    /// For each check, the units that older requests need in its queue. The queue that has given this
    /// request a turn counts as empty.
    fn ahead(&self) -> Ahead {
        let units_ahead = |(index, check)| {
            let is_cleared = self.place.has_turn() && self.place.is_in_queue_of(check);
            (self.question.may_wait(index) && !is_cleared).then(|| self.place.units_ahead(check))?
        };
        self.question.checks.iter().enumerate().map(units_ahead).collect()
    }

    fn need(&self, index: usize) -> Need {
        Need {
            units: self.question.checks[index].op.need(),
            deadline: self.question.deadline(index),
        }
    }

    fn now(&self) -> Micros {
        self.question.clock().steady_now()
    }
}
