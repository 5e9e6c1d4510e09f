//! The sharded table, and the operations on it.

use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use smallvec::SmallVec;

use super::budget::Budget;
use super::entry::{Change, Entry};
use super::shard::Shard;
use crate::backend::Operation;
use crate::clock::{Clock, Micros};
use crate::decision::{Outcome, Reading};
use crate::identity::Fingerprint;
use crate::limit::Demand;
use crate::quota::Algorithm;

/// Small, because a request waits while its shard grows.
const MAX_KEYS_PER_SHARD: usize = 8_192;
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
        // The first reading of the system's clock is slow, and no request should be the one to wait.
        clock.now();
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
        let Some((now, reading)) = self.admit(only.counter, &only.demand) else {
            return self.decide_one(only);
        };
        only.reading = reading;
        now
    }

    /// The usual check, of a stored bucket that has room. For any other it does nothing.
    ///
    /// The divisions that make the reading come after the lock is released.
    #[inline(always)]
    pub(crate) fn admit(&self, counter: Fingerprint, demand: &Demand) -> Option<(Micros, Reading)> {
        if demand.quota.algorithm != Algorithm::TokenBucket {
            return None;
        }
        let now = self.clock.now();
        let mut shard = self.lock(self.shard_of(counter));
        let bucket = shard.find(counter)?.admit(demand, now)?;
        self.release(shard, now);
        Some((now, bucket.read(demand, true, now)))
    }

    fn decide_one(&self, outcome: &mut Outcome) -> Micros {
        let (counter, demand) = (outcome.counter, &outcome.demand);
        let mut shard = self.lock(self.shard_of(counter));
        // Read under the lock, because a counter that is missing may have been swept just now.
        let now = self.clock.now();
        let fits = shard.fits(counter, demand, now);
        let change = Change::Apply { fits, admitted: fits };
        outcome.reading = self.update(&mut shard, counter, change, demand, now);
        self.release(shard, now);
        now
    }

    fn decide_several(&self, outcomes: &mut [Outcome]) -> Micros {
        // Locks are always taken in this order, so two requests cannot deadlock.
        let mut indices: SmallVec<[_; 4]> =
            outcomes.iter().map(|one| self.shard_of(one.counter)).collect();
        indices.sort_unstable();
        indices.dedup();
        let mut shards: SmallVec<[_; 4]> = indices.iter().map(|&index| self.lock(index)).collect();
        let held = |counter| indices.partition_point(|&index| index < self.shard_of(counter));
        let now = self.clock.now();

        let mut verdicts = SmallVec::<[bool; 8]>::new();
        let mut admitted = true;
        for &Outcome { ref demand, counter, .. } in outcomes.iter() {
            let fits = shards[held(counter)].fits(counter, demand, now);
            admitted &= fits || demand.shadow;
            verdicts.push(fits);
        }
        for (outcome, fits) in outcomes.iter_mut().zip(verdicts) {
            let (shard, change) =
                (&mut shards[held(outcome.counter)], Change::Apply { fits, admitted });
            outcome.reading = self.update(shard, outcome.counter, change, &outcome.demand, now);
        }
        for shard in shards {
            self.release(shard, now);
        }
        now
    }

    /// Does any operation, and returns the time and the outcomes as they now stand.
    pub(crate) fn perform(&self, operation: Operation<'_>) -> (Micros, SmallVec<[Outcome; 1]>) {
        let mut outcomes: SmallVec<[_; 1]> = operation.outcomes().into();
        let (outcome, change) = match operation {
            Operation::Refund(outcome, units) => {
                (outcome, Change::Refund(units, outcome.reading.ticket))
            }
            Operation::Reset(outcome) => (outcome, Change::Reset),
            Operation::Decide(_) | Operation::Charge(_) => {
                return (self.decide(&mut outcomes), outcomes);
            }
        };
        let mut shard = self.lock(self.shard_of(outcome.counter));
        let now = self.clock.now();
        outcomes[0].reading =
            self.update(&mut shard, outcome.counter, change, &outcome.demand, now);
        shard.remove_if_expired(outcome.counter, now, &self.budget);
        (now, outcomes)
    }

    /// Changes a counter. A new one is stored only if that leaves something worth keeping.
    fn update(
        &self,
        shard: &mut Shard,
        counter: Fingerprint,
        change: Change,
        demand: &Demand,
        now: Micros,
    ) -> Reading {
        let mut fresh = None;
        let entry = match shard.find(counter) {
            Some(entry) => entry,
            None => fresh.insert(Entry::new(counter, demand, now)),
        };
        let reading = entry.update(change, demand, now, &self.budget);
        if let Some(entry) = fresh.filter(|entry| !entry.has_expired(now)) {
            shard.insert(entry, now, &self.budget);
        }
        reading
    }

    #[inline(always)]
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

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").field("shards", &self.shards.len()).finish_non_exhaustive()
    }
}
