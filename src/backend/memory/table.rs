//! A hash table whose slots hold the counters themselves, so that a lookup misses the cache once.
//!
//! It probes linearly. It can have any size, since a table that doubled would be half empty.

use super::slot::Slot;
use crate::identity::Fingerprint;

const MIN_SLOTS: usize = 8;

#[derive(Debug, Default)]
pub(super) struct Table {
    /// At most three quarters are in use, so every probe ends.
    pub(super) slots: Box<[Slot]>,
    len: usize,
}

impl Table {
    /// The position of the counter's slot.
    #[inline]
    pub(super) fn find(&self, counter: Fingerprint) -> Option<usize> {
        let mut position = self.home(counter.0[0]);
        loop {
            let slot = self.slots.get(position).filter(|slot| !slot.is_empty())?;
            if slot.matches(counter) {
                return Some(position);
            }
            position = self.after(position);
        }
    }

    /// Adds a counter that is not there. Any position may change.
    pub(super) fn insert(&mut self, slot: Slot) {
        self.len += 1;
        if self.len * 4 > self.slots.len() * 3 {
            self.resize(self.slots.len() * 5 / 4);
        }
        self.put(slot);
    }

    /// Takes a slot out, and moves later ones back so that no probe stops short at the gap.
    pub(super) fn remove(&mut self, position: usize) -> Slot {
        let removed = self.slots[position];
        let (mut gap, mut next) = (position, self.after(position));
        while !self.slots[next].is_empty() {
            let home = self.home(self.slots[next].hash);
            if self.distance(home, next) >= self.distance(gap, next) {
                self.slots[gap] = self.slots[next];
                gap = next;
            }
            next = self.after(next);
        }
        self.slots[gap] = Slot::default();
        self.len -= 1;
        removed
    }

    /// Gives memory back once most slots are empty. Any position may change.
    pub(super) fn shrink_if_sparse(&mut self) {
        if self.slots.len() > 6 * self.len.max(MIN_SLOTS) {
            self.resize(3 * self.len);
        }
    }

    #[inline]
    pub(super) fn after(&self, position: usize) -> usize {
        if position + 1 < self.slots.len() { position + 1 } else { 0 }
    }

    /// Scales the hash to the table's size, which is quicker than a remainder.
    #[inline]
    fn home(&self, hash: u64) -> usize {
        ((u128::from(hash) * self.slots.len() as u128) >> 64) as usize
    }

    fn distance(&self, from: usize, to: usize) -> usize {
        if from <= to { to - from } else { to + self.slots.len() - from }
    }

    fn put(&mut self, slot: Slot) {
        let mut position = self.home(slot.hash);
        while !self.slots[position].is_empty() {
            position = self.after(position);
        }
        self.slots[position] = slot;
    }

    fn resize(&mut self, slots: usize) {
        let empty = vec![Slot::default(); slots.max(MIN_SLOTS)].into();
        let old = std::mem::replace(&mut self.slots, empty);
        old.iter().filter(|slot| !slot.is_empty()).for_each(|&slot| self.put(slot));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::super::pool::Handle;
    use super::super::slot::Rest;
    use super::*;

    #[test]
    fn it_holds_what_a_set_would_however_its_hashes_collide() {
        let mut rng = fastrand::Rng::with_seed(1);
        // Few distinct hashes, some at each end, make long runs that wrap around.
        let hashes = [0, u64::MAX, u64::MAX - 1, u64::MAX / 2, rng.u64(..), rng.u64(..)];
        let (mut table, mut set) = (Table::default(), HashSet::new());
        for step in 0..20_000 {
            let counter = Fingerprint([hashes[rng.usize(..hashes.len())], rng.u64(..20)]);
            let found = table.find(counter);
            assert_eq!(found.is_some(), set.contains(&counter));
            let is_filling = step / 1_000 % 2 == 0;
            match found {
                Some(position) if !is_filling || rng.u8(..4) == 0 => {
                    assert!(table.remove(position).matches(counter) && set.remove(&counter));
                    table.shrink_if_sparse();
                }
                None if is_filling => {
                    table.insert(Slot::new(counter, Rest::Quota(Handle(0)), 0));
                    set.insert(counter);
                }
                _ => {}
            }
            assert_eq!(table.len, set.len());
        }
    }
}
