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
//! A future need not be polled when it is woken. So each sleeper behind the first has a timer too, and
//! looks ahead a little after the first is due. If it finds the same request there [`PATIENCE`]
//! later, it passes that one over. It takes two looks, because after a pause of the whole runtime, or
//! a jump of a manual clock, every timer fires at once and in any order.

use std::collections::BTreeMap;
use std::task::Waker;

use smallvec::SmallVec;

use super::turns::{Turn, Turns};
use crate::clock::{MILLISECOND, Micros};
use crate::quota::Quota;

/// How long a request that is not polled holds up those behind it, once one of them has noticed.
const PATIENCE: Micros = 25 * MILLISECOND;
/// A sleeper looks ahead this long after the first is due, and a little later for each one between
/// them. A long queue then wakes hardly more often than a short one.
const LOOK_AFTER: Micros = 10 * MILLISECOND;
const LOOK_AFTER_EACH: Micros = MILLISECOND;

/// Woken once the lock is released, since a waker may run anything.
pub(super) type Wakers = SmallVec<[Waker; 2]>;

#[derive(Debug)]
pub(super) struct Queue {
    pub(super) quota: Quota,
    /// The requests in any state. The queue is removed with its last.
    pub(super) members: usize,
    pub(super) turns: Turns,
    /// By the number that each got as it arrived.
    sleepers: BTreeMap<u64, Sleeper>,
    sleeping_units: u128,
    /// No sleeper has an earlier deadline, unless it has been woken to hear that it is too late.
    earliest_deadline: Micros,
    /// Some sleepers' timers count on there being no turn before this.
    unwatched_until: Micros,
    /// Until then no timer counts on that. It bounds how often all of them must be woken.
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
    /// Since when it has been known to be due, and has not run.
    missed_since: Option<Micros>,
    /// When it found its deadline passed, with room for it and all ahead.
    late_since: Option<Micros>,
}

/// What a sleeper does next.
pub(super) enum Step {
    Ask(Turn),
    Sleep {
        until: Micros,
    },
    /// Its turn cannot come by its deadline. If that is still ahead, it may sleep on.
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
    /// For a request in the middle it counts only the first's, since a sum would take a long time.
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

    /// Puts a request among the sleepers, unless it is there, and notes that it runs.
    pub(super) fn lie_down(&mut self, number: u64, need: Need) {
        let sleeper = self.sleepers.entry(number).or_insert_with(|| {
            self.sleeping_units += u128::from(need.units);
            Sleeper { need, waker: None, missed_since: None, late_since: None }
        });
        (sleeper.waker, sleeper.missed_since) = (None, None);
        self.earliest_deadline = self.earliest_deadline.min(need.deadline);
    }

    /// Returns whether it was the first.
    pub(super) fn get_up(&mut self, number: u64) -> bool {
        let was_first = self.is_first(number);
        if let Some(sleeper) = self.sleepers.remove(&number) {
            self.sleeping_units -= u128::from(sleeper.need.units);
        }
        was_first
    }

    /// Runs a sleeper.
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
        // Timers that fire together run in any order. So where there is room for all, one whose time is
        // up still lets those ahead go first, if they do so at once.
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
        // A first that is late itself will leave, and the next may need less.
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

    /// The oldest is woken first.
    pub(super) fn wake_all(&mut self, wakers: &mut Wakers) {
        wakers.extend(self.sleepers.values_mut().filter_map(|sleeper| sleeper.waker.take()));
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

    /// When a sleeper should run again, unless it is woken. The first is `due` then.
    fn next_run(&mut self, number: u64, due: Micros, now: Micros) -> Micros {
        let first = self.sleepers.first_key_value().map_or(number, |(&first, _)| first);
        // Other queues' requests have numbers too, so this may be too many.
        let between = (number - first).min(self.sleepers.len() as u64);
        let look_after = LOOK_AFTER + between * LOOK_AFTER_EACH;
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
            self.wake_all(wakers);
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
        // Futures are often neglected together, so one more look finds all of those ahead.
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
