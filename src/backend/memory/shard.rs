//! One independently locked part of the counters.

use super::budget::Budget;
use super::eviction::Newcomer;
use super::holds::Holds;
use super::pool::MAX_HANDLES;
use super::slot::Slot;
use super::storage::{Arguments, Storage};
use super::table::Table;
use crate::clock::Micros;
use crate::counter::{Check, Effect};
use crate::identity::Fingerprint;

/// Slots that hold several counters, so that expired ones leave faster than new ones arrive.
const SLOTS_SWEPT_PER_INSERT: usize = 6;

/// In this order, so that all that a check writes here shares a cache line with the lock.
#[derive(Debug, Default)]
#[repr(C)]
pub(super) struct Shard {
    pub(super) table: Table,
    /// How many checks it has had. It wraps.
    pub(super) checks: usize,
    pub(super) storage: Storage,
    sweep_cursor: usize,
    pub(super) holds: Holds,
}

impl Shard {
    #[inline]
    pub(super) fn fits(&mut self, check: &Check<'_>, counter: Fingerprint, now: Micros) -> bool {
        match check.quota().is_in_flight() {
            true => self.fits_in_flight(check, counter, now),
            false => self.fits_in_table(check, counter, now),
        }
    }

    #[inline]
    pub(super) fn fits_in_table(
        &mut self,
        check: &Check<'_>,
        counter: Fingerprint,
        now: Micros,
    ) -> bool {
        match self.table.find(counter) {
            Some(position) => self.storage.fits(&self.table.slots[position], check, now),
            None => check.op.need() <= check.quota().capacity,
        }
    }

    /// Applies a check to its counter, which is at `position` if it is stored. The caller must have a
    /// [`Newcomer`] given a place, once it holds no lock.
    #[inline]
    pub(super) fn apply(
        &mut self,
        position: Option<usize>,
        arguments: Arguments<'_>,
    ) -> Option<Newcomer> {
        match position {
            _ if arguments.check.quota().is_in_flight() => return self.apply_in_flight(arguments),
            Some(position) => self.update(position, arguments),
            None => return self.create(arguments),
        }
        None
    }

    #[inline]
    pub(super) fn update(&mut self, position: usize, arguments: Arguments<'_>) {
        let Arguments { now, budget, .. } = arguments;
        if self.storage.apply(&mut self.table.slots[position], arguments) == Effect::Lowered {
            self.remove_if_expired(position, now, budget);
        }
    }

    /// A counter that was missing is stored only if the check leaves it worth keeping.
    #[inline(never)]
    pub(super) fn create(&mut self, arguments: Arguments<'_>) -> Option<Newcomer> {
        let Arguments { check, now, budget, .. } = arguments;
        let counter = check.counter();
        let mut slot = Slot::new(counter, now);
        self.storage.occupy(&mut slot, check.quota());
        let effect = self.storage.apply(&mut slot, arguments);
        // No shard nears this size unless the hash fails, and then it must not panic.
        let has_handles = self.table.len() + 1 < MAX_HANDLES;
        if !matches!(effect, Effect::Charged | Effect::Locked) || !has_handles {
            self.storage.vacate(slot, budget);
            return None;
        }
        let newcomer = Newcomer::new(counter, budget);
        slot.newcomer_mark = newcomer.mark;
        self.sweep(SLOTS_SWEPT_PER_INSERT, now, budget);
        self.table.insert(slot);
        Some(newcomer)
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

    /// Forgets a counter, and leaves its place in the budget to the caller.
    pub(super) fn remove(&mut self, position: usize, budget: &Budget) {
        self.storage.vacate(self.table.remove(position), budget);
    }

    fn remove_if_expired(&mut self, position: usize, now: Micros, budget: &Budget) -> bool {
        let slot = &self.table.slots[position];
        let has_expired = !slot.is_empty() && self.storage.has_expired(slot, now);
        if has_expired {
            self.remove(position, budget);
            budget.release_place();
        }
        has_expired
    }
}
