//! All the shards, and a request's way through them.

use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use smallvec::SmallVec;

use super::budget::Budget;
use super::eviction::{Newcomer, Probation};
use super::shard::Shard;
use super::storage::Judged;
use crate::clock::{Clock, Micros};
use crate::counter::{Check, Status, Statuses};
use crate::identity::Fingerprint;
use crate::quota::Algorithm;

/// Small, because a request waits while its shard grows.
const USUAL_KEYS_PER_SHARD: usize = 8_192;
/// Large enough that eviction has a real choice.
const MIN_KEYS_PER_SHARD: usize = 256;
/// Enough that threads seldom meet.
const USUAL_SHARDS: usize = 64;
const MAX_SHARDS: usize = 16_384;
/// With the most shards, this leaves each half of the handles that it could use.
const MAX_KEYS: usize = 1 << 29;
/// Every so many checks, a shard's caller sweeps another shard, which traffic may have left.
const CHECKS_PER_SWEEP: usize = 256;
const SLOTS_PER_SWEEP: usize = 32;
/// The most logs that one request trims, unless a single shard has more.
const LOGS_PER_TRIM: usize = 4_096;

/// On cache lines of its own, so that threads on different shards never meet.
#[derive(Default)]
#[repr(align(128))]
struct Aligned(Mutex<Shard>);

pub(crate) struct MemoryCounters {
    /// A power of two of them.
    shards: Box<[Aligned]>,
    budget: Box<Budget>,
    clock: Clock,
    probation: Box<Mutex<Probation>>,
    last_trim: Box<Mutex<Trim>>,
}

/// The last search for expired log entries.
#[derive(Default)]
struct Trim {
    shard: usize,
    at: Micros,
    /// How long until the next, so that logs which are full of live entries cost little time.
    rest: Micros,
}

impl MemoryCounters {
    pub(super) fn new(max_keys: usize, max_log_entries: usize, clock: Clock) -> Self {
        // The first reading of the system's clock is slow, and no request should be the one to wait.
        clock.now();
        let max_keys = max_keys.clamp(1, MAX_KEYS);
        let wanted = (max_keys / USUAL_KEYS_PER_SHARD).clamp(USUAL_SHARDS, MAX_SHARDS);
        let count = wanted.min(max_keys / MIN_KEYS_PER_SHARD).next_power_of_two();
        Self {
            shards: (0..count).map(|_| Aligned::default()).collect(),
            budget: Box::new(Budget::new(max_keys, max_log_entries)),
            clock,
            probation: Box::default(),
            last_trim: Box::default(),
        }
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.clock
    }

    pub(crate) fn len(&self) -> usize {
        self.budget.keys()
    }

    pub(crate) fn evictions(&self) -> u64 {
        self.budget.evictions()
    }

    /// Judges 1 to 64 checks together, applies them, and adds an answer for each.
    #[inline(always)]
    pub(crate) fn run(&self, checks: &[Check<'_>], statuses: &mut Statuses) {
        match checks {
            [only] => statuses.push(self.run_one(only)),
            several => self.run_several(several, statuses),
        }
    }

    /// A lone check needs no order among locks, and no verdict before it is applied.
    #[inline(always)]
    pub(crate) fn run_one(&self, check: &Check<'_>) -> Status {
        self.free_log_entries_for(check);
        // Read before the lock is taken, so that threads on one key wait less for each other.
        let (counter, now) = (check.counter(), self.clock.now());
        let mut shard = self.lock(self.shard_of(counter));
        let Some(position) = shard.table.find(counter) else {
            // It may have been swept just now, as expired at a later time than was read above.
            let now = self.clock.now();
            let (status, newcomer) = shard.create(check, Judged::Alone, now, &self.budget);
            self.unlock(shard, now);
            newcomer.inspect(|&newcomer| self.give_place(newcomer, now));
            return status;
        };
        let status = shard.update(position, check, Judged::Alone, now, &self.budget);
        self.unlock(shard, now);
        status
    }

    fn run_several(&self, checks: &[Check<'_>], statuses: &mut Statuses) {
        checks.iter().for_each(|check| self.free_log_entries_for(check));
        // Locks are always taken in this order, so two requests cannot deadlock.
        let mut indices: SmallVec<[_; 4]> =
            checks.iter().map(|check| self.shard_of(check.counter())).collect();
        indices.sort_unstable();
        indices.dedup();
        let mut shards: SmallVec<[_; 4]> = indices.iter().map(|&index| self.lock(index)).collect();
        let held = |counter| indices.partition_point(|&index| index < self.shard_of(counter));
        let now = self.clock.now();

        let fits = |check: &Check<'_>| {
            let counter = check.counter();
            shards[held(counter)].fits(check, counter, now)
        };
        let verdicts: SmallVec<[bool; 8]> = checks.iter().map(fits).collect();
        let admitted =
            checks.iter().zip(&verdicts).all(|(check, &fits)| fits || check.limit.shadow);

        let mut newcomers = SmallVec::<[_; 4]>::new();
        for (check, &fits) in checks.iter().zip(&verdicts) {
            let (counter, judged) = (check.counter(), Judged::Together { fits, admitted });
            let shard = &mut shards[held(counter)];
            statuses.push(match shard.table.find(counter) {
                Some(position) => shard.update(position, check, judged, now, &self.budget),
                None => {
                    let (status, newcomer) = shard.create(check, judged, now, &self.budget);
                    newcomers.extend(newcomer);
                    status
                }
            });
        }
        shards.into_iter().for_each(|shard| self.unlock(shard, now));
        newcomers.into_iter().for_each(|newcomer| self.give_place(newcomer, now));
    }

    /// Counts a new counter against the cap, evicting another if it must. It may lock any shard.
    #[inline(never)]
    fn give_place(&self, newcomer: Newcomer, now: Micros) {
        let graduate = newcomer.mark.and_then(|_| {
            let mut probation = self.probation.lock().unwrap_or_else(PoisonError::into_inner);
            probation.push(newcomer, self.budget.probation_length())
        });
        let mut index = self.shard_of(graduate.unwrap_or(newcomer).counter);
        if let Some(graduate) = graduate {
            let mut shard = self.lock(index);
            let position = shard.end_probation(graduate);
            if self.budget.claim_place() || shard.evict(position, now, &self.budget) {
                return;
            }
        }
        while !self.budget.claim_place() && !self.lock(index).evict(None, now, &self.budget) {
            index = (index + 1) % self.shards.len();
        }
    }

    #[inline]
    fn free_log_entries_for(&self, check: &Check<'_>) {
        if check.quota().algorithm == Algorithm::SlidingLog && !self.budget.has_room_in_logs() {
            self.trim_logs();
        }
    }

    /// Idle logs keep their expired entries until this drops them, a few shards at a time.
    #[cold]
    fn trim_logs(&self) {
        let now = self.clock.now();
        let Ok(mut last) = self.last_trim.try_lock() else { return };
        if now.abs_diff(last.at) < last.rest {
            return;
        }
        let mut work = 0;
        for _ in 0..self.shards.len() {
            last.shard = (last.shard + 1) % self.shards.len();
            work += 1 + self.lock(last.shard).storage.trim_logs(now, &self.budget);
            if work >= LOGS_PER_TRIM {
                break;
            }
        }
        // A microsecond for each log is some thirty times what trimming it took.
        (last.at, last.rest) = (now, work as Micros);
    }

    #[inline(always)]
    fn unlock(&self, mut shard: MutexGuard<'_, Shard>, now: Micros) {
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
            shard.sweep(SLOTS_PER_SWEEP, now, &self.budget);
        }
    }

    /// By bits of the fingerprint that a slot does not keep.
    #[inline]
    fn shard_of(&self, counter: Fingerprint) -> usize {
        (counter.0[1] >> 16) as usize & (self.shards.len() - 1)
    }

    #[inline]
    fn lock(&self, index: usize) -> MutexGuard<'_, Shard> {
        self.shards[index].0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for MemoryCounters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryCounters").field("shards", &self.shards.len()).finish_non_exhaustive()
    }
}
