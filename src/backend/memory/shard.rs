//! One independently locked part of the counters.

use smallvec::SmallVec;

use super::budget::Budget;
use super::holds::Holds;
use super::probation::Newcomer;
use super::slot::Slot;
use super::storage::{Step, Storage};
use super::table::Table;
use crate::clock::Micros;
use crate::counter::{Check, Effect, InFlight, Op, Status};

/// The counters that a request has stored. Each must be counted against the cap, once no lock is held.
pub(super) type Newcomers = SmallVec<[Newcomer; 4]>;

/// Slots that hold several counters, so that expired ones leave faster than new ones arrive.
const SLOTS_SWEPT_PER_INSERT: usize = 6;

/// In this order, so that all that a check writes here shares a cache line with the lock.
#[derive(Debug, Default)]
#[repr(C)]
pub(super) struct Shard {
    pub(super) table: Table,
    /// How many requests it has had. It wraps.
    pub(super) requests: usize,
    pub(super) storage: Storage,
    sweep_cursor: usize,
    pub(super) holds: Holds,
}

impl Shard {
    #[inline]
    pub(super) fn fits(&mut self, check: &Check<'_>, now: Micros) -> bool {
        let (counter, quota, need) = (check.counter(), check.quota(), check.op.need());
        let held = if quota.is_in_flight() { self.holds.used(counter) } else { 0 };
        let fits_slot = |position| self.storage.fits(&self.table.slots[position], check, now);
        need == 0
            || (held.saturating_add(need) <= quota.capacity
                && self.table.find(counter).is_none_or(fits_slot))
    }

    /// Carries the check out at the time in its status, and records the answer there.
    #[inline(always)]
    pub(super) fn apply(
        &mut self,
        check: &Check<'_>,
        status: &mut Status,
        step: Step<'_>,
        newcomers: &mut Newcomers,
    ) {
        if check.quota().is_in_flight() {
            return self.apply_in_flight(check, status, step, newcomers);
        }
        match self.table.find(check.counter()) {
            Some(position) => self.update(position, check, status, step),
            None => self.create(check, status, step, newcomers),
        }
    }

    /// The units lie in [`Holds`], and the table has only the counter's lockout or pause.
    #[inline(never)]
    fn apply_in_flight(
        &mut self,
        check: &Check<'_>,
        status: &mut Status,
        step: Step<'_>,
        newcomers: &mut Newcomers,
    ) {
        let counter = check.counter();
        if !step.is_judged {
            status.fits = self.fits(check, status.now);
        }
        // As a part of a denied request, the check can lock the table's counter but not charge it.
        let uncharged = Step { is_judged: true, others_fit: false, ..step };
        let may_lock =
            matches!(check.op, Op::Pause { .. }) || (!status.fits && check.lockout() > 0);
        match self.table.find(counter) {
            Some(position) => self.update(position, check, status, uncharged),
            None if may_lock => self.create(check, status, uncharged, newcomers),
            None => {}
        }

        if check.op == Op::Reset {
            self.holds.forget(counter);
        }
        let usage = match check.op.take() {
            units @ 1.. if status.fits && step.others_fit => self.holds.take(counter, units),
            _ => InFlight { used: self.holds.used(counter), ..InFlight::default() },
        };
        let wait_millis = check.limit.in_flight_wait_millis;
        status.answer_in_flight(status.fits, InFlight { wait_millis, ..usage });
    }

    #[inline(always)]
    fn update(&mut self, position: usize, check: &Check<'_>, status: &mut Status, step: Step<'_>) {
        if self.storage.apply(&mut self.table.slots[position], check, status, step)
            == Effect::Lowered
        {
            self.remove_if_expired(position, status.now, step.budget);
        }
    }

    /// A counter that was missing is stored only if the check leaves it worth keeping.
    #[inline(never)]
    fn create(
        &mut self,
        check: &Check<'_>,
        status: &mut Status,
        step: Step<'_>,
        newcomers: &mut Newcomers,
    ) {
        let mut slot = self.storage.new_slot(check.counter(), check.quota(), status.now);
        let effect = self.storage.apply(&mut slot, check, status, step);
        if !matches!(effect, Effect::Charged | Effect::Locked) {
            return self.storage.vacate(slot, step.budget);
        }
        let newcomer = Newcomer::new(check.counter(), step.budget);
        self.sweep(SLOTS_SWEPT_PER_INSERT, status.now, step.budget);
        self.table.insert(Slot { newcomer_mark: newcomer.mark, ..slot });
        newcomers.push(newcomer);
    }

    /// Makes a counter evictable, and returns its position if it is still there.
    pub(super) fn end_probation(&mut self, Newcomer { counter, mark }: Newcomer) -> Option<usize> {
        let position = self.table.find(counter)?;
        self.table.slots[position].newcomer_mark.take_if(|own| Some(*own) == mark)?;
        Some(position)
    }

    /// Looks at the next few slots, and removes the counters that have expired.
    pub(super) fn sweep(&mut self, slots: usize, now: Micros, budget: &Budget) {
        for _ in 0..slots.min(self.table.slots.len()) {
            let position = self.sweep_cursor.min(self.table.slots.len() - 1);
            // A removal may move another counter here, so the cursor then stays.
            if !self.remove_if_expired(position, now, budget) {
                self.sweep_cursor = self.table.after(position);
            }
        }
        self.table.shrink_if_sparse();
    }

    /// Forgets a counter, and leaves the budget's count of them to the caller.
    pub(super) fn remove(&mut self, position: usize, budget: &Budget) {
        self.storage.vacate(self.table.remove(position), budget);
    }

    fn remove_if_expired(&mut self, position: usize, now: Micros, budget: &Budget) -> bool {
        let slot = &self.table.slots[position];
        let has_expired = !slot.is_empty() && self.storage.has_expired(slot, now);
        if has_expired {
            self.remove(position, budget);
            budget.add_vacancy();
        }
        has_expired
    }
}
