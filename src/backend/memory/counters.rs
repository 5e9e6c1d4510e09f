//! All the shards, and a request's way through them.

use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use smallvec::SmallVec;

use super::budget::Budget;
use super::eviction::{Newcomer, Probation};
use super::shard::Shard;
use super::storage::{Arguments, Judged};
use crate::clock::{Clock, Micros};
use crate::counter::{Check, InFlight, Status, Statuses};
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

/// The shards that a request holds, with their indices, in order.
type Locks<'a> = SmallVec<[(usize, MutexGuard<'a, Shard>); 4]>;

/// A lone check's shard, its counter's position there if it is stored, and the time.
pub(crate) struct Found<'a> {
    shard: MutexGuard<'a, Shard>,
    position: Option<usize>,
    now: Micros,
}

impl Found<'_> {
    /// The counter's position, if it is a bucket and the check is the [usual](super::storage::Storage::is_usual) one.
    #[inline(always)]
    pub(crate) fn usual_bucket(&self, check: &Check<'_>) -> Option<usize> {
        let Shard { table, storage, .. } = &*self.shard;
        let is_bucket = check.quota().algorithm == Algorithm::TokenBucket;
        self.position
            .filter(|&position| is_bucket && storage.is_usual(&table.slots[position], check))
    }
}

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
        clock.steady_now();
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
    #[inline]
    pub(crate) fn run(&self, checks: &[Check<'_>], statuses: &mut Statuses) {
        if let [check] = checks {
            return statuses.push(self.run_one(check));
        }
        let first = statuses.len();
        checks.iter().for_each(|check| statuses.push(Status::unanswered(check)));
        self.answer_several(checks, &mut statuses[first..]);
    }

    /// [`run`](Self::run) for a lone check, which needs no order among locks, and no verdict before
    /// it is applied.
    pub(crate) fn run_one(&self, check: &Check<'_>) -> Status {
        self.apply(self.find(check), check)
    }

    /// The first half of [`run_one`](Self::run_one).
    #[inline(always)]
    pub(crate) fn find(&self, check: &Check<'_>) -> Found<'_> {
        self.free_log_entries_for(check);
        let counter = check.counter();
        let shard = self.lock(self.shard_of(counter));
        let position = shard.table.find(counter);
        // Under the lock, or a missing counter might have been swept at a later time than this. It
        // also costs least here, while the slot is on its way from memory.
        Found { shard, position, now: self.clock.steady_now() }
    }

    /// The second half of [`run_one`](Self::run_one).
    pub(crate) fn apply(&self, found: Found<'_>, check: &Check<'_>) -> Status {
        let Found { mut shard, position, now } = found;
        let mut status = Status::unanswered(check);
        let newcomer =
            shard.apply(position, self.arguments(check, Judged::Alone, now, &mut status));
        self.unlock(shard, now);
        newcomer.inspect(|&newcomer| self.give_place(newcomer, now));
        status
    }

    /// [`apply`](Self::apply) for the [usual bucket](Found::usual_bucket), at `position`. Inlined in a
    /// branch of its own, the status stays in registers, and what nobody reads is never computed.
    #[inline(always)]
    pub(crate) fn apply_to_usual_bucket(
        &self,
        found: Found<'_>,
        position: usize,
        check: &Check<'_>,
    ) -> Status {
        let Found { mut shard, now, .. } = found;
        let Shard { table, storage, .. } = &mut *shard;
        let mut status = Status::unanswered(check);
        let arguments = self.arguments(check, Judged::Alone, now, &mut status);
        storage.apply_to_usual_bucket(&mut table.slots[position], arguments);
        self.unlock(shard, now);
        status
    }

    #[inline(always)]
    fn arguments<'a>(
        &'a self,
        check: &'a Check<'a>,
        judged: Judged,
        now: Micros,
        status: &'a mut Status,
    ) -> Arguments<'a> {
        status.is_steady = self.clock.is_system();
        Arguments { check, judged, now, budget: &self.budget, status }
    }

    /// Counts units in flight that were admitted elsewhere, and returns their generation.
    pub(crate) fn hold(&self, counter: Fingerprint, units: u64) -> u32 {
        self.lock(self.shard_of(counter)).holds.take(counter, units).grant.generation
    }

    /// Holds one unit if the counter has room, and no lockout or pause. It reads no clock and makes no
    /// status, which are half the cost of [`run_one`](Self::run_one).
    #[inline]
    pub(crate) fn hold_if_free(&self, counter: Fingerprint, capacity: u64) -> Option<InFlight> {
        let mut shard = self.lock(self.shard_of(counter));
        let is_free = shard.table.find(counter).is_none() && shard.holds.used(counter) < capacity;
        is_free.then(|| shard.holds.take(counter, 1))
    }

    /// The status that [`hold_if_free`](Self::hold_if_free) did not make.
    pub(crate) fn status_of_hold(&self, check: &Check<'_>, usage: InFlight) -> Status {
        let mut status = Status::unanswered(check);
        (status.now, status.is_steady) = (self.clock.steady_now(), self.clock.is_system());
        status.answer_in_flight(true, usage);
        status
    }

    pub(crate) fn release(&self, counter: Fingerprint, units: u64, generation: u32) {
        self.lock(self.shard_of(counter)).holds.release(counter, units, generation);
    }

    fn answer_several(&self, checks: &[Check<'_>], statuses: &mut [Status]) {
        let mut counters = SmallVec::<[Fingerprint; 4]>::new();
        for check in checks {
            self.free_log_entries_for(check);
            counters.push(check.counter());
        }
        let mut locks = Locks::new();
        self.lock_in_order(&counters, &mut locks);
        let now = self.clock.steady_now();

        let mut admitted = true;
        for ((check, &counter), status) in checks.iter().zip(&counters).zip(&mut *statuses) {
            status.fits = self.held(&mut locks, counter).fits(check, counter, now);
            admitted &= !status.refuses();
        }

        let mut newcomers = SmallVec::<[Newcomer; 4]>::new();
        for ((check, &counter), status) in checks.iter().zip(&counters).zip(statuses) {
            let judged = Judged::Together { fits: status.fits, admitted };
            let shard = self.held(&mut locks, counter);
            let arguments = self.arguments(check, judged, now, status);
            if let Some(newcomer) = shard.apply(shard.table.find(counter), arguments) {
                newcomers.push(newcomer);
            }
        }
        while let Some((_, shard)) = locks.pop() {
            self.unlock(shard, now);
        }
        newcomers.iter().for_each(|&newcomer| self.give_place(newcomer, now));
    }

    /// Locks are always taken from the lowest shard up, so two requests cannot deadlock.
    #[inline]
    fn lock_in_order<'a>(&'a self, counters: &[Fingerprint], locks: &mut Locks<'a>) {
        let indices = || counters.iter().map(|&counter| self.shard_of(counter));
        let mut lowest = 0;
        while let Some(index) = indices().filter(|&index| index >= lowest).min() {
            locks.push((index, self.lock(index)));
            lowest = index + 1;
        }
    }

    #[inline]
    fn held<'a>(&self, locks: &'a mut Locks<'_>, counter: Fingerprint) -> &'a mut Shard {
        let wanted = self.shard_of(counter);
        let position = locks.iter().filter(|(index, _)| *index < wanted).count();
        &mut locks[position].1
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
        let now = self.clock.steady_now();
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

    #[inline(always)]
    fn lock(&self, index: usize) -> MutexGuard<'_, Shard> {
        let mutex = &self.shards[index].0;
        mutex.try_lock().ok().unwrap_or_else(|| lock_contended(mutex))
    }
}

/// Stands back before trying again. The mutex's own wait watches the lock, which pulls its cache
/// line from the holder and makes two threads on one key about half as fast.
#[cold]
fn lock_contended(mutex: &Mutex<Shard>) -> MutexGuard<'_, Shard> {
    for spins in [16, 32, 64] {
        (0..spins).for_each(|_| std::hint::spin_loop());
        if let Ok(shard) = mutex.try_lock() {
            return shard;
        }
    }
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl fmt::Debug for MemoryCounters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryCounters").field("shards", &self.shards.len()).finish_non_exhaustive()
    }
}
