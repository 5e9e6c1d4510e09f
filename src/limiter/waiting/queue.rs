//! The requests that wait on one counter under one quota.
//!
//! A request is in one of these states. Its own task moves it between them, except that another
//! request may pass it over.
//!
//! | State | Among the sleepers | It ends with |
//! |---|---|---|
//! | Asleep behind others | yes | becoming the first, or its deadline |
//! | Asleep as the first | yes | its [turn](super::turns), or its deadline |
//! | Asking | no | the answer, after which it leaves, or sleeps again under its old number |
//! | Passed over | no | being polled, when it sleeps again under its old number |
//!
//! Waking a future does not guarantee that anyone polls it, so the first sleeper may never take its turn.
//! Each sleeper behind it therefore has a timer too, and checks on the first a little after that is due.
//! If the same request is still first at another check, [`PATIENCE`] later, the sleeper passes it over.
//! One check would not do: after a pause of the whole runtime, or a jump of a manual clock, every timer
//! fires at once and in any order.

use std::collections::BTreeMap;
use std::task::Waker;

use smallvec::SmallVec;

use super::turns::{Turn, Turns};
use crate::clock::{MILLISECOND, Micros};
use crate::quota::Quota;

/// How long a request that is not polled holds up those behind it, once one of them has noticed.
const PATIENCE: Micros = 25 * MILLISECOND;
/// A sleeper checks on the first this long after the first is due, plus [`LOOK_AFTER_EACH`] for each place
/// that it stands from the nearer end of the queue. A long queue then wakes hardly more often than a short
/// one. The back must check as soon as the front, since the whole front may leave at one instant.
const LOOK_AFTER: Micros = 10 * MILLISECOND;
const LOOK_AFTER_EACH: Micros = MILLISECOND;

/// Woken once the lock is released, since a waker may run anything.
pub(super) type Wakers = SmallVec<[Waker; 2]>;

#[derive(Debug)]
pub(super) struct Queue {
    pub(super) quota: Quota,
    /// How many requests belong to the queue, in any state. The queue is removed when the last leaves.
    pub(super) members: usize,
    pub(super) turns: Turns,
    /// By the number that each request got as it arrived, so oldest first.
    sleepers: BTreeMap<u64, Sleeper>,
    sleeping_units: u128,
    /// No sleeper has an earlier deadline, unless it has been woken to hear that it is too late.
    earliest_deadline: Micros,
    /// Some sleepers have set long timers, on the forecast that the first has no turn before this time. If
    /// the turn comes sooner, they must be woken to set their timers again.
    unwatched_until: Micros,
    /// Until this time sleepers set only short timers. That follows each waking of them all, and so bounds
    /// how often such a waking can happen.
    watched_until: Micros,
}

/// What a request needs, and by when.
#[derive(Clone, Copy, Debug)]
pub(super) struct Need {
    pub(super) units: u64,
    pub(super) deadline: Micros,
}

#[derive(Debug)]
struct Sleeper {
    need: Need,
    waker: Option<Waker>,
    /// When another sleeper first saw that this one was due and had not run.
    missed_since: Option<Micros>,
    /// When this sleeper found that its deadline had passed, but that there was room for it and all ahead
    /// of it.
    late_since: Option<Micros>,
}

/// What a sleeper does next.
pub(super) enum Step {
    Ask(Turn),
    Sleep {
        until: Micros,
    },
    /// The sleeper's turn cannot come by its deadline. It may still sleep until that deadline.
    GiveUp,
}

impl Queue {
    pub(super) fn new(quota: Quota) -> Self {
        Self {
            quota,
            members: 0,
            turns: Turns::default(),
            sleepers: BTreeMap::new(),
            sleeping_units: 0,
            earliest_deadline: Micros::MAX,
            unwatched_until: 0,
            watched_until: 0,
        }
    }

    /// The units that older sleepers need, or `None` if there are none.
    ///
    /// For a request in the middle of the queue, this gives only the first sleeper's units, since the true
    /// sum would take a walk through the queue.
    pub(super) fn units_ahead(&self, number: u64) -> Option<u64> {
        let (_, first) = self.sleepers.first_key_value().filter(|(first, _)| **first < number)?;
        let own = match self.sleepers.last_key_value()? {
            (&last, _) if last > number => return Some(first.need.units),
            (&last, own) if last == number => own.need.units,
            _ => 0,
        };
        Some((self.sleeping_units - u128::from(own)).try_into().unwrap_or(u64::MAX))
    }

    pub(super) fn first_units(&self) -> Option<u64> {
        self.sleepers.first_key_value().map(|(_, first)| first.need.units)
    }

    /// Puts a request among the sleepers, unless it is there already, and notes that it is being polled.
    pub(super) fn lie_down(&mut self, number: u64, need: Need) {
        let sleeper = self.sleepers.entry(number).or_insert_with(|| {
            self.sleeping_units += u128::from(need.units);
            Sleeper { need, waker: None, missed_since: None, late_since: None }
        });
        (sleeper.waker, sleeper.missed_since) = (None, None);
        self.earliest_deadline = self.earliest_deadline.min(need.deadline);
    }

    /// Takes a request from among the sleepers, and returns whether it was the first.
    pub(super) fn get_up(&mut self, number: u64) -> bool {
        let was_first = self.is_first(number);
        if let Some(sleeper) = self.sleepers.remove(&number) {
            self.sleeping_units -= u128::from(sleeper.need.units);
        }
        was_first
    }

    /// To be called when a sleeper has left. If it was the last, or was watching a first that nobody polls,
    /// its neighbour must take over, and the neighbour's timer may be far off.
    pub(super) fn hand_on_watch(&mut self, left: u64, wakers: &mut Wakers) {
        let is_first_missed =
            self.sleepers.values().next().is_some_and(|it| it.missed_since.is_some());
        let neighbour = match self.sleepers.range_mut(left..).next() {
            Some((_, behind)) => Some(behind).filter(|_| is_first_missed),
            None => self.sleepers.values_mut().next_back(),
        };
        wakers.extend(neighbour.and_then(|it| it.waker.take()));
    }

    /// Tells a sleeper that is being polled what to do next.
    pub(super) fn step(
        &mut self,
        number: u64,
        need: Need,
        waker: &Waker,
        now: Micros,
        wakers: &mut Wakers,
    ) -> Step {
        self.lie_down(number, need);
        self.turns.write_off_the_unpolled(PATIENCE, now);
        let mut due = self.first_due();
        if due <= now && !self.is_first(number) {
            self.pass_over_the_unpolled(number, now, wakers);
            due = self.first_due();
        }
        let (is_first, is_out_of_time) = (self.is_first(number), now >= need.deadline);
        let is_due =
            is_first && due <= now && (!is_out_of_time || self.turns.next_at(need.units) <= now);
        // Timers that fire together run in any order, so a sleeper may reach its deadline just before
        // those ahead of it run. If there is room for them all, it gives them a moment to go first.
        let stays_until = (is_out_of_time && self.has_room_up_to(number, now))
            .then(|| *self.own(number).late_since.get_or_insert(now) + PATIENCE);
        if is_due || stays_until.is_some_and(|until| until <= now) {
            self.get_up(number);
            return Step::Ask(self.turns.begin(need.units, now));
        }
        self.watch_if_due_sooner(|_| due, now, wakers);
        self.own(number).waker = Some(waker.clone());
        if let Some(until) = stays_until {
            return Step::Sleep { until };
        }
        let first = self.sleepers.first_key_value().map_or(need, |(_, first)| first.need);
        let no_room_before = self.turns.no_room_before(first.units);
        // If the first sleeper cannot fit by its own deadline, it will leave, and the next may need less.
        // Nobody is refused on its account.
        let holds_up_until = if no_room_before <= first.deadline { no_room_before } else { 0 };
        if is_first && holds_up_until > now + PATIENCE {
            self.wake_those_due_before(holds_up_until, wakers);
        }
        if is_out_of_time || need.deadline < if is_first { no_room_before } else { holds_up_until }
        {
            return Step::GiveUp;
        }
        Step::Sleep { until: self.next_run(number, due, now).min(need.deadline) }
    }

    /// To be called when the first request, or the time of its turn, may have changed.
    pub(super) fn wake_first(&mut self, now: Micros, wakers: &mut Wakers) {
        wakers.extend(self.sleepers.first_entry().and_then(|first| first.into_mut().waker.take()));
        self.watch_if_due_sooner(Self::first_due, now, wakers);
    }

    /// Every sleeper's waker, with its number.
    pub(super) fn take_wakers(&mut self) -> impl Iterator<Item = (u64, Waker)> {
        self.sleepers.iter_mut().filter_map(|(&number, it)| Some((number, it.waker.take()?)))
    }

    fn own(&mut self, number: u64) -> &mut Sleeper {
        self.sleepers.get_mut(&number).expect("a request that runs has lain down")
    }

    fn is_first(&self, number: u64) -> bool {
        self.sleepers.first_key_value().is_some_and(|(&first, _)| first == number)
    }

    /// When the first sleeper should run, to ask or to give up.
    fn first_due(&self) -> Micros {
        self.sleepers.first_key_value().map_or(Micros::MAX, |(_, first)| {
            self.turns.next_at(first.need.units).min(first.need.deadline)
        })
    }

    /// Whether there is room for this sleeper and for all before it.
    fn has_room_up_to(&self, number: u64, now: Micros) -> bool {
        let mut units = 0_u64;
        self.sleepers.range(..=number).all(|(_, sleeper)| {
            units = units.saturating_add(sleeper.need.units);
            self.turns.certain_at(units) <= now
        })
    }

    /// When a sleeper should run again, unless it is woken sooner. `due` is when the first sleeper is due.
    fn next_run(&mut self, number: u64, due: Micros, now: Micros) -> Micros {
        let first = self.sleepers.first_key_value().map_or(number, |(&first, _)| first);
        let last = self.sleepers.last_key_value().map_or(number, |(&last, _)| last);
        // Requests in other queues use up numbers too, so this may be an overestimate.
        let from_an_end = (number - first).min(last - number).min(self.sleepers.len() as u64);
        let look_after = LOOK_AFTER + from_an_end * LOOK_AFTER_EACH;
        match (first == number, self.turns.is_anyone_asking()) {
            (true, true) => due.min(now + look_after),
            (true, false) => due,
            (false, false) if now >= self.watched_until && due > now => {
                self.unwatched_until = self.unwatched_until.max(due);
                due.saturating_add(look_after)
            }
            (false, _) => now + look_after,
        }
    }

    /// Has every sleeper set its timer again, if the first is due sooner than some were told.
    fn watch_if_due_sooner(
        &mut self,
        first_due: impl FnOnce(&Self) -> Micros,
        now: Micros,
        wakers: &mut Wakers,
    ) {
        let due = || if self.turns.is_anyone_asking() { 0 } else { first_due(self) };
        if now + LOOK_AFTER < self.unwatched_until
            && due().saturating_add(LOOK_AFTER) < self.unwatched_until
        {
            self.unwatched_until = 0;
            self.watched_until = now + self.sleepers.len() as u64 * LOOK_AFTER_EACH;
            wakers.extend(self.take_wakers().map(|(_, waker)| waker));
        }
    }

    fn pass_over_the_unpolled(&mut self, looker: u64, now: Micros, wakers: &mut Wakers) {
        let sleepers_before = self.sleepers.len();
        while !self.is_first(looker)
            && self.first_due() <= now
            && let Some((&number, first)) = self.sleepers.iter_mut().next()
        {
            wakers.extend(first.waker.take());
            if now < *first.missed_since.get_or_insert(now) + PATIENCE {
                break;
            }
            self.get_up(number);
        }
        // Futures are often left unpolled together. Starting the count for all those ahead lets the next
        // check pass them all over at once.
        if self.sleepers.len() < sleepers_before {
            for (_, ahead) in self.sleepers.range_mut(..looker) {
                ahead.missed_since.get_or_insert(now);
                wakers.extend(ahead.waker.take());
            }
        }
    }

    /// Wakes the sleepers whose deadline is before `time`, so that they give up at once.
    fn wake_those_due_before(&mut self, time: Micros, wakers: &mut Wakers) {
        if self.earliest_deadline >= time {
            return;
        }
        self.earliest_deadline = Micros::MAX;
        for Sleeper { need, waker, .. } in self.sleepers.values_mut() {
            if need.deadline < time {
                wakers.extend(waker.take());
            } else {
                self.earliest_deadline = self.earliest_deadline.min(need.deadline);
            }
        }
    }
}
