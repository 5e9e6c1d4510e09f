//! The sharded table, and the operations on it.

use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use smallvec::SmallVec;

use super::budget::Budget;
use super::entry::Entry;
use super::shard::Shard;
use crate::algorithm::Counter;
use crate::backend::Operation;
use crate::clock::{Clock, Micros};
use crate::decision::{Outcome, Reading};
use crate::identity::Fingerprint;
use crate::limit::Demand;

/// Small enough that growing a shard, which a request waits for, takes well under a millisecond.
const MAX_KEYS_PER_SHARD: usize = 16_384;
/// Large enough that eviction has a real choice.
const MIN_KEYS_PER_SHARD: usize = 256;
/// Enough that threads seldom meet.
const USUAL_SHARDS: usize = 64;
const MAX_SHARDS: usize = 16_384;
/// Every so many checks, a shard's caller sweeps another shard, which traffic may have left.
const CHECKS_PER_SWEEP: usize = 128;
const SWEPT_AT_ONCE: usize = 32;

#[derive(Default)]
#[repr(align(128))]
struct Locked(Mutex<Shard>);

pub(crate) struct MemoryStore {
    /// A power of two of them.
    shards: Box<[Locked]>,
    budget: Box<Budget>,
    clock: Clock,
}

impl MemoryStore {
    pub(super) fn new(max_keys: usize, max_log_entries: usize, clock: Clock) -> Self {
        let max_keys = max_keys.clamp(1, u32::MAX as usize);
        let wanted = (max_keys / MAX_KEYS_PER_SHARD).clamp(USUAL_SHARDS, MAX_SHARDS);
        let count = wanted.min(max_keys / MIN_KEYS_PER_SHARD).next_power_of_two();
        Self {
            shards: (0..count).map(|_| Locked::default()).collect(),
            budget: Box::new(Budget::new(max_keys - count, max_log_entries)),
            clock,
        }
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.clock
    }

    pub(crate) fn len(&self) -> usize {
        (0..self.shards.len()).map(|index| self.lock(index).len()).sum()
    }

    pub(crate) fn evictions(&self) -> u64 {
        self.budget.evictions()
    }

    /// Judges the demands together, fills in their readings, and returns the time it decided by.
    #[inline]
    pub(crate) fn decide(&self, outcomes: &mut [Outcome]) -> Micros {
        let [only] = outcomes else { return self.decide_several(outcomes) };
        let now;
        (now, only.reading) = self.decide_one(only.charge.counter(), &only.demand);
        now
    }

    #[inline]
    pub(crate) fn decide_one(&self, fingerprint: Fingerprint, demand: &Demand) -> (Micros, Reading) {
        let mut now = self.clock.now();
        let mut shard = self.lock(self.shard_of(fingerprint));
        let position = shard.position(fingerprint);
        if position.is_none() {
            // The counter may have expired, and been swept, since the clock was read.
            now = self.clock.now();
        }
        let fits = judge(&mut shard, position, demand, now);
        let change = |counter: &mut Counter| counter.apply(demand, fits, fits, now);
        let reading = self.update(&mut shard, fingerprint, position, demand, fits, now, change);
        self.release(shard, now);
        (now, reading)
    }

    fn decide_several(&self, outcomes: &mut [Outcome]) -> Micros {
        let counters: SmallVec<[_; 4]> = outcomes.iter().map(|one| one.charge.counter()).collect();
        // Locks are always taken in this order, so two requests cannot deadlock.
        let mut indices: SmallVec<[_; 4]> = counters.iter().map(|&c| self.shard_of(c)).collect();
        indices.sort_unstable();
        indices.dedup();
        let mut shards: SmallVec<[_; 4]> = indices.iter().map(|&index| self.lock(index)).collect();
        let held = |counter| indices.partition_point(|&index| index < self.shard_of(counter));
        let now = self.clock.now();

        let mut verdicts = SmallVec::<[bool; 8]>::new();
        let mut admitted = true;
        for (Outcome { demand, .. }, &counter) in outcomes.iter().zip(&counters) {
            let shard = &mut shards[held(counter)];
            let position = shard.position(counter);
            let fits = judge(shard, position, demand, now);
            admitted &= fits || demand.shadow;
            verdicts.push(fits);
        }
        for ((outcome, &counter), fits) in outcomes.iter_mut().zip(&counters).zip(verdicts) {
            let (shard, demand) = (&mut shards[held(counter)], &outcome.demand);
            let position = shard.position(counter);
            let change = |counter: &mut Counter| counter.apply(demand, fits, admitted, now);
            outcome.reading = self.update(shard, counter, position, demand, fits, now, change);
        }
        for shard in shards {
            self.release(shard, now);
        }
        now
    }

    /// Does any operation, and returns the time and the outcomes as they now stand.
    pub(crate) fn perform(&self, operation: Operation<'_>) -> (Micros, SmallVec<[Outcome; 1]>) {
        let mut outcomes: SmallVec<[_; 1]> = operation.outcomes().into();
        let (Operation::Refund(outcome, _) | Operation::Reset(outcome)) = operation else {
            return (self.decide(&mut outcomes), outcomes);
        };
        let (fingerprint, demand) = (outcome.charge.counter(), &outcome.demand);
        let mut shard = self.lock(self.shard_of(fingerprint));
        let (now, position) = (self.clock.now(), shard.position(fingerprint));
        let change = |counter: &mut Counter| match operation {
            Operation::Refund(_, units) => {
                counter.give_back(&demand.quota, units, &outcome.reading.ticket, now)
            }
            _ => {
                *counter = Counter::new(demand.quota.algorithm, fastrand::u32(..), now);
                true
            }
        };
        outcomes[0].reading = self.update(&mut shard, fingerprint, position, demand, true, now, change);
        if let Some(position) = position.filter(|&at| shard.entry(at).has_expired(now)) {
            shard.remove(position, &self.budget);
        }
        (now, outcomes)
    }

    /// Changes a counter, which is stored only if that leaves something worth keeping.
    #[inline]
    #[allow(clippy::too_many_arguments)]
    fn update(
        &self,
        shard: &mut Shard,
        fingerprint: Fingerprint,
        position: Option<usize>,
        demand: &Demand,
        fits: bool,
        now: Micros,
        change: impl FnOnce(&mut Counter) -> bool,
    ) -> Reading {
        let mut fresh = None;
        let entry = match position {
            Some(position) => shard.entry(position),
            None => fresh.insert(Entry::new(fingerprint, demand, now)),
        };
        let reading = entry.update(demand, fits, now, &self.budget, change);
        if let Some(entry) = fresh.filter(|entry| !entry.has_expired(now)) {
            shard.insert(entry, now, &self.budget);
        }
        reading
    }

    #[inline]
    fn release(&self, mut shard: MutexGuard<'_, Shard>, now: Micros) {
        shard.checks = shard.checks.wrapping_add(1);
        let is_sweep_due = shard.checks.is_multiple_of(CHECKS_PER_SWEEP);
        drop(shard);
        if is_sweep_due {
            self.sweep_some_shard(now);
        }
    }

    /// It only tries the lock, because the caller may hold others.
    #[cold]
    fn sweep_some_shard(&self, now: Micros) {
        if let Ok(mut shard) = self.shards[fastrand::usize(..self.shards.len())].0.try_lock() {
            shard.sweep(SWEPT_AT_ONCE, now, &self.budget);
        }
    }

    #[inline]
    fn shard_of(&self, fingerprint: Fingerprint) -> usize {
        fingerprint.0[1] as usize & (self.shards.len() - 1)
    }

    #[inline]
    fn lock(&self, index: usize) -> MutexGuard<'_, Shard> {
        self.shards[index].0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[inline]
fn judge(shard: &mut Shard, position: Option<usize>, demand: &Demand, now: Micros) -> bool {
    match position {
        Some(position) => shard.entry(position).counter.fits(demand, now),
        None => demand.need <= demand.quota.capacity,
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").field("shards", &self.shards.len()).finish_non_exhaustive()
    }
}
