//! One independently locked part of the counters.

use smallvec::SmallVec;

use super::budget::Budget;
use super::holds::Holds;
use super::now::Now;
use super::probation::Newcomer;
use super::slot::Slot;
use super::storage::{Step, Storage};
use super::table::Table;
use crate::counter::{Check, Effect, InFlight, Op, Share, Status};

/// The counters that a request has stored. Each must be counted against the cap, once no lock is held.
pub(super) type Newcomers = Option<SmallVec<[Newcomer; 4]>>;

/// Each insertion sweeps enough slots to meet several counters, so that expired ones leave faster than new
/// ones arrive.
const SLOTS_SWEPT_PER_INSERT: usize = 6;

/// The fields stay in this order, so that all that a check writes here shares a cache line with the lock.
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
    /// Whether the units that the check needs are free. It changes nothing.
    #[inline]
    pub(super) fn fits(&mut self, check: &Check<'_>, now: Now) -> bool {
        let (counter, quota, need) = (check.counter(), check.quota(), check.op.need());
        if quota.is_in_flight() && need > quota.capacity.saturating_sub(self.holds.used(counter)) {
            return false;
        }
        match self.table.find(counter) {
            Some(position) => self.storage.fits(&self.table.slots[position], check, now),
            None => need <= quota.capacity,
        }
    }

    /// Carries the check out, and records the answer in its status.
    #[inline(always)]
    pub(super) fn apply(
        &mut self,
        check: &Check<'_>,
        status: &mut Status,
        step: Step<'_>,
        newcomers: &mut Newcomers,
    ) {
        let (counter, quota) = (check.counter(), check.quota());
        let Step { now, budget, .. } = step;
        let position = self.table.find(counter);
        let mut new = None;
        let slot = match position {
            Some(position) => &mut self.table.slots[position],
            None => new.insert(self.storage.new_slot(counter, quota, now.under(quota))),
        };
        match (position, self.storage.apply(slot, check, status, step)) {
            (Some(position), Effect::Lowered) => _ = self.remove_if_expired(position, now, budget),
            (Some(_), _) => {}
            (None, Effect::Charged | Effect::Locked) => {
                let (slot, newcomer) = (*slot, Newcomer::new(counter, budget));
                self.insert(Slot { newcomer_mark: newcomer.mark, ..slot }, now, budget);
                newcomers.get_or_insert_default().push(newcomer);
            }
            // A counter that was missing is stored only if the check leaves it worth keeping.
            (None, Effect::None | Effect::Lowered) => self.storage.vacate(*slot, budget),
        }
    }

    /// The units lie in [`Holds`], and the table has only the counter's lockout or pause.
    #[inline(never)]
    pub(super) fn apply_in_flight(
        &mut self,
        check: &Check<'_>,
        status: &mut Status,
        step: Step<'_>,
        newcomers: &mut Newcomers,
    ) {
        let counter = check.counter();
        (status.now, status.is_steady) = (step.now.0.steady, step.is_system_time);
        if !step.is_judged {
            status.fits = self.fits(check, step.now);
        }
        let may_lock =
            matches!(check.op, Op::Pause { .. }) || (!status.fits && check.lockout() > 0);
        if may_lock || self.table.find(counter).is_some() {
            // As a part of a denied request, the check can lock the table's counter but not charge it.
            let uncharged = Step { is_judged: true, others_fit: false, ..step };
            self.apply(check, status, uncharged, newcomers);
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

    /// Sets the check's counter to this replica's share of a remote one. Returns a newcomer if the counter
    /// had to be added.
    pub(super) fn remember(
        &mut self,
        check: &Check<'_>,
        share: &Share,
        now: Now,
        budget: &Budget,
    ) -> Option<Newcomer> {
        let (counter, quota, time) = (check.counter(), check.quota(), now.under(check.quota()));
        if let Some(position) = self.table.find(counter) {
            self.storage.remember(&mut self.table.slots[position], share, quota, time, budget);
            return None;
        }
        let mut slot = self.storage.new_slot(counter, quota, time);
        self.storage.remember(&mut slot, share, quota, time, budget);
        if self.storage.has_expired(&slot, now) {
            self.storage.vacate(slot, budget);
            return None;
        }
        let newcomer = Newcomer::new(counter, budget);
        self.insert(Slot { newcomer_mark: newcomer.mark, ..slot }, now, budget);
        Some(newcomer)
    }

    #[inline(never)]
    fn insert(&mut self, slot: Slot, now: Now, budget: &Budget) {
        self.sweep(SLOTS_SWEPT_PER_INSERT, now, budget);
        self.table.insert(slot);
    }

    /// Makes a counter evictable, and returns its position if it is still there.
    pub(super) fn end_probation(&mut self, Newcomer { counter, mark }: Newcomer) -> Option<usize> {
        let position = self.table.find(counter)?;
        self.table.slots[position].newcomer_mark.take_if(|own| Some(*own) == mark)?;
        Some(position)
    }

    /// Looks at the next few slots, and removes the counters that have expired.
    pub(super) fn sweep(&mut self, slots: usize, now: Now, budget: &Budget) {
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

    fn remove_if_expired(&mut self, position: usize, now: Now, budget: &Budget) -> bool {
        let slot = &self.table.slots[position];
        let has_expired = !slot.is_empty() && self.storage.has_expired(slot, now);
        if has_expired {
            self.remove(position, budget);
            budget.add_vacancy();
        }
        has_expired
    }
}
