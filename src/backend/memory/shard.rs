//! One independently locked part of the table.

use hashbrown::HashTable;

use super::budget::Budget;
use super::entry::Entry;
use crate::clock::Micros;
use crate::identity::Fingerprint;
use crate::limit::Demand;

/// How many neighbours compete for eviction.
const EVICTION_SAMPLE: usize = 16;
/// More than one, so that expired entries leave faster than new ones arrive.
const SWEPT_PER_INSERT: usize = 2;

/// Entries lie in a dense list, and the hash table holds only their positions. A table's empty
/// half then costs 5 bytes a place and not 80, and sweeping and sampling are plain indexing.
#[derive(Debug, Default)]
pub(super) struct Shard {
    positions: HashTable<u32>,
    entries: Vec<Entry>,
    sweep_cursor: usize,
    pub(super) checks: usize,
}

fn hash(fingerprint: Fingerprint) -> u64 {
    fingerprint.0[0]
}

impl Shard {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline(always)]
    fn position(&self, fingerprint: Fingerprint) -> Option<usize> {
        let is_it = |&at: &u32| self.entries[at as usize].fingerprint == fingerprint;
        self.positions.find(hash(fingerprint), is_it).map(|&at| at as usize)
    }

    #[inline(always)]
    pub(super) fn find(&mut self, fingerprint: Fingerprint) -> Option<&mut Entry> {
        self.position(fingerprint).map(|position| &mut self.entries[position])
    }

    pub(super) fn fits(&mut self, fingerprint: Fingerprint, demand: &Demand, now: Micros) -> bool {
        match self.find(fingerprint) {
            Some(entry) => entry.counter.fits(demand, now),
            None => demand.need <= demand.quota.capacity,
        }
    }

    pub(super) fn insert(&mut self, entry: Entry, now: Micros, budget: &Budget) {
        self.sweep(SWEPT_PER_INSERT, now, budget);
        if !self.entries.is_empty() && !budget.claim_place() {
            let victim = self.least_used(now);
            if !self.entries[victim].has_expired(now) {
                budget.count_eviction();
            }
            self.take_out(victim, budget);
        }
        // Doubling would leave up to half of the list unused.
        if self.entries.len() == self.entries.capacity() {
            self.entries.reserve_exact(self.entries.len() / 8 + 4);
        }
        let Self { positions, entries, .. } = self;
        let rehash = |&at: &u32| hash(entries[at as usize].fingerprint);
        positions.insert_unique(hash(entry.fingerprint), entries.len() as u32, rehash);
        entries.push(entry);
    }

    pub(super) fn remove_if_expired(
        &mut self,
        fingerprint: Fingerprint,
        now: Micros,
        budget: &Budget,
    ) {
        if let Some(at) = self.position(fingerprint).filter(|&at| self.entries[at].has_expired(now))
        {
            self.remove(at, budget);
        }
    }

    fn remove(&mut self, position: usize, budget: &Budget) {
        self.take_out(position, budget);
        if !self.entries.is_empty() {
            budget.release_place();
        }
    }

    /// Looks at the next `steps` entries, and removes those that have expired.
    pub(super) fn sweep(&mut self, steps: usize, now: Micros, budget: &Budget) {
        for _ in 0..steps.min(self.entries.len()) {
            if self.sweep_cursor >= self.entries.len() {
                self.sweep_cursor = 0;
            }
            if self.entries[self.sweep_cursor].has_expired(now) {
                self.remove(self.sweep_cursor, budget);
            } else {
                self.sweep_cursor += 1;
            }
        }
        let Self { positions, entries, .. } = self;
        if entries.capacity() > 4 * entries.len().max(16) {
            entries.shrink_to(2 * entries.len());
            positions.shrink_to(entries.capacity(), |&at| hash(entries[at as usize].fingerprint));
        }
    }

    /// The newest entry always competes, so a flood replaces its own keys and not spent ones. It
    /// comes last, so that it survives a tie.
    fn least_used(&self, now: Micros) -> usize {
        let length = self.entries.len();
        let start = fastrand::usize(..length);
        let sample = (start..start + EVICTION_SAMPLE.min(length)).map(|at| at % length);
        let shares = sample.chain([length - 1]).map(|at| (at, self.entries[at].used_share(now)));
        shares.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(start, |(at, _)| at)
    }

    fn take_out(&mut self, position: usize, budget: &Budget) {
        let removed = self.entries.swap_remove(position);
        budget.log_resized(removed.counter.log_entries(), 0);
        let is_at = |position: usize| move |&at: &u32| at as usize == position;
        if let Ok(found) = self.positions.find_entry(hash(removed.fingerprint), is_at(position)) {
            found.remove();
        }
        if let Some(moved) = self.entries.get(position)
            && let Some(at) =
                self.positions.find_mut(hash(moved.fingerprint), is_at(self.entries.len()))
        {
            *at = position as u32;
        }
    }
}
