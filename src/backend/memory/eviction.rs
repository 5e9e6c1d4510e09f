//! Which counter goes when the table is full.
//!
//! Two things must both hold. A new counter must live long enough to limit its client, so the
//! newest are on probation and cannot be evicted. A flood of one-off keys must not free a spent
//! one, so the counter that leaves probation always competes, and the least used loses.

use std::collections::VecDeque;
use std::num::NonZeroU8;

use super::budget::Budget;
use super::shard::Shard;
use crate::clock::Micros;
use crate::identity::Fingerprint;

/// How many neighbours compete.
const SAMPLE: usize = 16;
/// How many compete if those are all spent.
const WIDE_SAMPLE: usize = 256;
const SPENT: f32 = 1.0;

/// A counter that has just been stored.
#[derive(Clone, Copy, Debug)]
pub(super) struct Newcomer {
    pub(super) counter: Fingerprint,
    /// Set if it is on probation. It tells this counter from a later one of the same key.
    pub(super) mark: Option<NonZeroU8>,
}

impl Newcomer {
    /// While the table has plenty of room, a counter outlives enough insertions unprotected.
    pub(super) fn new(counter: Fingerprint, budget: &Budget) -> Self {
        let mark = budget.is_nearly_full().then(|| fastrand::u8(1..));
        Self { counter, mark: mark.and_then(NonZeroU8::new) }
    }
}

/// The newest counters of all shards, oldest first.
#[derive(Debug, Default)]
pub(super) struct Probation(VecDeque<Newcomer>);

impl Probation {
    /// Adds a newcomer, and returns the one whose probation that ends.
    pub(super) fn push(&mut self, newcomer: Newcomer, length: usize) -> Option<Newcomer> {
        // All at once, since copying a long queue to grow it would stall a request.
        self.0.reserve_exact(length - self.0.len());
        let oldest = if self.0.len() == length { self.0.pop_front() } else { None };
        self.0.push_back(newcomer);
        oldest
    }
}

struct Candidate {
    position: usize,
    /// `None`, the least of all, if it has expired.
    used_share: Option<f32>,
}

impl Shard {
    /// Makes a counter evictable, and returns its position if it is still there.
    pub(super) fn end_probation(&mut self, Newcomer { counter, mark }: Newcomer) -> Option<usize> {
        let position = self.table.find(counter)?;
        self.table.slots[position].newcomer_mark.take_if(|own| Some(*own) == mark)?;
        Some(position)
    }

    /// Removes the least used of a sample and of the counter at `graduate`, which has just left
    /// probation. Returns false if every counter here is on probation.
    pub(super) fn evict(&mut self, graduate: Option<usize>, now: Micros, budget: &Budget) -> bool {
        let mut victim = graduate.map(|position| self.candidate(position, now));
        let mut position = fastrand::usize(..self.table.slots.len().max(1));
        let mut sampled = 0;
        for _ in 0..self.table.slots.len() {
            position = self.table.after(position);
            let slot = &self.table.slots[position];
            if slot.is_empty() || slot.newcomer_mark.is_some() {
                continue;
            }
            let older = self.candidate(position, now);
            // On a tie the older one goes, unless it is spent: the newer may be a flood's.
            let replaces = |least: &Candidate| {
                older.used_share <= least.used_share && older.used_share < Some(SPENT)
            };
            if victim.as_ref().is_none_or(replaces) {
                victim = Some(older);
            }
            sampled += 1;
            let is_spent = victim.as_ref().is_some_and(|it| it.used_share >= Some(SPENT));
            if sampled >= if is_spent { WIDE_SAMPLE } else { SAMPLE } {
                break;
            }
        }

        let Some(victim) = victim else { return false };
        if victim.used_share.is_some() {
            budget.count_eviction();
        }
        self.remove(victim.position, budget);
        true
    }

    fn candidate(&mut self, position: usize, now: Micros) -> Candidate {
        let used_share = self.storage.used_share(&self.table.slots[position], now);
        Candidate { position, used_share }
    }
}
