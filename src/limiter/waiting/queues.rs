//! All of a limiter's queues, and a request's place in them.
//!
//! Requests are numbered as they arrive, and every queue is in that order. A request keeps its number when
//! it moves to another queue, so the oldest request of all is never behind anyone.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError, Weak};
use std::task::Waker;

use super::queue::{Need, Queue, Step, Wakers};
use super::turns::{Ending, Turn};
use crate::backend::RoomListener;
use crate::clock::{Clock, Micros};
use crate::counter::{Check, Status};
use crate::identity::Fingerprint;
use crate::quota::Quota;

/// The most requests that may wait.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Caps {
    pub(crate) for_each_key: usize,
    pub(crate) in_all: usize,
}

impl Default for Caps {
    fn default() -> Self {
        Self { for_each_key: 10_000, in_all: 100_000 }
    }
}

#[derive(Debug)]
pub(crate) struct Queues {
    caps: Caps,
    clock: Clock,
    /// How many requests are in all queues. It changes only under the lock. While it is 0, readers skip
    /// the lock.
    len: AtomicUsize,
    /// How many queues are for quotas in flight.
    for_slots: AtomicUsize,
    arrivals: AtomicU64,
    by_counter: Mutex<ByCounter>,
}

/// A counter has a queue for each quota that requests wait under, which is nearly always one.
type ByCounter = HashMap<Fingerprint, Vec<Queue>, foldhash::fast::RandomState>;

/// One request's number, and its place in at most one queue. Dropping it leaves the queue.
pub(super) struct Place<'a> {
    queues: &'a Queues,
    pub(super) number: u64,
    queue: Option<(Fingerprint, &'a Quota)>,
    turn: Option<Turn>,
}

impl Queues {
    pub(crate) fn new(caps: Caps, clock: Clock) -> Self {
        let (len, for_slots, arrivals, by_counter) = Default::default();
        Self { caps, clock, len, for_slots, arrivals, by_counter }
    }

    pub(crate) fn len(&self) -> usize {
        self.len.load(SeqCst)
    }

    /// Whether requests wait on the counter of any of the checks.
    pub(crate) fn has_any_for(&self, checks: &[Check<'_>]) -> bool {
        self.locked(|by_counter, _| checks.iter().any(|it| by_counter.contains_key(&it.counter())))
    }

    pub(super) fn for_slots(&self) -> usize {
        self.for_slots.load(SeqCst)
    }

    /// A request that starts again gives the `number` that it had.
    pub(super) fn arrive(&self, number: Option<u64>) -> Place<'_> {
        let number = number.unwrap_or_else(|| self.arrivals.fetch_add(1, SeqCst));
        Place { queues: self, number, queue: None, turn: None }
    }

    /// Has every sleeper look at the settings.
    ///
    /// The oldest is woken first, since requests from several queues may then compete for the same room.
    pub(crate) fn wake_all(&self) {
        let mut wakers: Vec<_> = self.locked(|by_counter, _| {
            by_counter.values_mut().flatten().flat_map(Queue::take_wakers).collect()
        });
        wakers.sort_unstable_by_key(|(number, _)| *number);
        wakers.into_iter().for_each(|(_, waker)| waker.wake());
    }

    fn locked<T>(&self, change: impl FnOnce(&mut ByCounter, &mut Wakers) -> T) -> T {
        let mut wakers = Wakers::new();
        let mut by_counter = self.by_counter.lock().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut by_counter, &mut wakers);
        drop(by_counter);
        wakers.into_iter().for_each(Waker::wake);
        result
    }
}

impl RoomListener for Queues {
    fn room_changed(&self, counter: Fingerprint, freed: u64) {
        if self.len() == 0 {
            return;
        }
        self.locked(|by_counter, wakers| {
            for queue in by_counter.get_mut(&counter).into_iter().flatten() {
                queue.turns.hear_of_room(freed);
                queue.wake_first(self.clock.steady_now(), wakers);
            }
        });
    }
}

fn find<'q>(
    by_counter: &'q mut ByCounter,
    counter: Fingerprint,
    quota: &Quota,
) -> Option<&'q mut Queue> {
    by_counter.get_mut(&counter)?.iter_mut().find(|queue| queue.quota == *quota)
}

impl<'a> Place<'a> {
    pub(super) fn is_in_queue_of(&self, check: &Check<'_>) -> bool {
        self.queue == Some((check.counter(), check.quota()))
    }

    pub(super) fn has_turn(&self) -> bool {
        self.turn.is_some()
    }

    /// Whether some request in this one's queue is taking its turn.
    pub(super) fn is_anyone_asking(&self) -> bool {
        self.in_own_queue(|queue, _| queue.turns.is_anyone_asking()) == Some(true)
    }

    /// The units that older sleepers need in the check's queue, or `None` if it has none.
    ///
    /// A request that is in no queue yet also stands behind those who are asking, so it gets `Some` for
    /// any queue that exists.
    pub(super) fn units_ahead(&self, check: &Check<'_>) -> Option<u64> {
        if self.queues.len() == 0 {
            return None;
        }
        self.queues.locked(|by_counter, _| {
            let queue = find(by_counter, check.counter(), check.quota())?;
            let asking = self.queue.is_none().then(|| queue.turns.units_asked_again());
            queue.units_ahead(self.number).into_iter().chain(asking).reduce(u64::saturating_add)
        })
    }

    /// Moves the request to the check's queue, unless it is there. If too many wait already, this returns
    /// false and leaves the request in no queue.
    pub(super) fn join(&mut self, check: &Check<'a>, need: Need) -> bool {
        if self.is_in_queue_of(check) {
            return true;
        }
        self.leave();
        let (Queues { caps, len, for_slots, .. }, counter, quota) =
            (self.queues, check.counter(), check.quota());
        self.queue = self.queues.locked(|by_counter, _| {
            let members = find(by_counter, counter, quota).map_or(0, |queue| queue.members);
            if members >= caps.for_each_key || len.load(SeqCst) >= caps.in_all {
                return None;
            }
            if members == 0 {
                let queues = by_counter.entry(counter).or_insert_with(|| Vec::with_capacity(1));
                queues.push(Queue::new(*quota));
                for_slots.fetch_add(quota.is_in_flight().into(), SeqCst);
            }
            let queue = find(by_counter, counter, quota)?;
            queue.members += 1;
            queue.lie_down(self.number, need);
            len.fetch_add(1, SeqCst);
            Some((counter, quota))
        });
        self.queue.is_some()
    }

    pub(super) fn step(&mut self, need: Need, waker: &Waker, now: Micros) -> Step {
        let step =
            self.in_own_queue(|queue, wakers| queue.step(self.number, need, waker, now, wakers));
        let step = step.expect("only a request that has joined a queue sleeps");
        if let Step::Ask(turn) = step {
            self.turn = Some(turn);
        }
        step
    }

    /// Lets the next request ask, now that this one's question is on its way. `call` lives until that
    /// has been answered.
    pub(super) fn hand_on_turn(&self, call: Weak<()>, now: Micros) {
        self.in_own_queue(|queue, wakers| {
            queue.turns.await_call(call);
            queue.wake_first(now, wakers);
        });
    }

    /// Ends this request's turn. If it `stays` in the queue, it goes back among the sleepers under the
    /// same lock, or the request behind it might take the next turn.
    pub(super) fn end_turn(&mut self, ending: Ending, stays: Option<Need>, now: Micros) {
        let Some(turn) = self.turn.take() else { return };
        self.in_own_queue(|queue, wakers| {
            queue.turns.end(turn, ending, now);
            stays.into_iter().for_each(|need| queue.lie_down(self.number, need));
            queue.wake_first(now, wakers);
        });
    }

    /// Tells the queue of a status that was read without a turn. The status may show room that another
    /// replica has made.
    pub(super) fn report(&self, status: &Status, now: Micros) {
        self.in_own_queue(|queue, wakers| {
            let is_news = |units: u64| {
                status.wait_for(units.into()) == Some(0) && queue.turns.next_at(units) > now
            };
            if !queue.turns.is_anyone_asking() && queue.first_units().is_some_and(is_news) {
                queue.turns.hear_of_room(0);
                queue.wake_first(now, wakers);
            }
        });
    }

    /// Leaves the queue, and takes a new number as if the request had just arrived. Returns the queue's
    /// forecast, and the units that its other sleepers need.
    pub(super) fn give_up(&mut self, now: Micros) -> Option<(Status, u64)> {
        let last_look = self.in_own_queue(|queue, wakers| {
            if queue.get_up(self.number) {
                queue.wake_first(now, wakers);
            }
            Some((queue.turns.status(now)?, queue.units_ahead(u64::MAX).unwrap_or(0)))
        });
        *self = self.queues.arrive(None);
        last_look.flatten()
    }

    pub(super) fn leave(&mut self) {
        let Some((counter, quota)) = self.queue.take() else { return };
        let (Queues { clock, len, for_slots, .. }, turn) = (self.queues, self.turn.take());
        self.queues.locked(|by_counter, wakers| {
            let queues = by_counter.get_mut(&counter)?;
            let position = queues.iter().position(|queue| queue.quota == *quota)?;
            let queue = &mut queues[position];
            if queue.get_up(self.number) || turn.is_some() {
                let now = clock.steady_now();
                turn.into_iter().for_each(|turn| queue.turns.end(turn, Ending::Abandoned, now));
                queue.wake_first(now, wakers);
            }
            queue.hand_on_watch(self.number, wakers);
            len.fetch_sub(1, SeqCst);
            queue.members -= 1;
            if queue.members == 0 {
                queues.remove(position);
                for_slots.fetch_sub(quota.is_in_flight().into(), SeqCst);
            }
            queues.is_empty().then(|| by_counter.remove(&counter))
        });
    }

    fn in_own_queue<T>(&self, change: impl FnOnce(&mut Queue, &mut Wakers) -> T) -> Option<T> {
        let (counter, quota) = self.queue?;
        self.queues
            .locked(|by_counter, wakers| Some(change(find(by_counter, counter, quota)?, wakers)))
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.leave();
    }
}
