//! A request's one way through memory.

use std::sync::{Mutex, PoisonError};
use std::{fmt, slice};

use super::budget::Budget;
use super::eviction;
use super::now::Now;
use super::probation::{Newcomer, Probation};
use super::shard::Newcomers;
use super::shards::{HigherShards, Shards};
use super::storage::Step;
use crate::backend::room::RoomListeners;
use crate::clock::{Clock, Micros, Times};
use crate::counter::{Check, Share, Status, Statuses};
use crate::identity::Fingerprint;
use crate::quota::Algorithm;

/// Far fewer than there are handles, even if every counter is in one shard.
const MAX_KEYS: usize = 1 << 29;
/// Once in this many requests to a shard, the caller sweeps a random shard. That clears shards which get
/// no traffic.
const REQUESTS_PER_SWEEP: usize = 256;
const SLOTS_PER_SWEEP: usize = 32;
/// The most logs that one request trims, unless a single shard has more.
const LOGS_PER_TRIM: usize = 4_096;

pub(crate) struct MemoryCounters {
    shards: Shards,
    budget: Box<Budget>,
    clock: Clock,
    is_fallback: bool,
    probation: Box<Mutex<Probation>>,
    last_trim: Box<Mutex<Trim>>,
    pub(crate) listeners: RoomListeners,
}

/// The last search for expired log entries.
#[derive(Default)]
struct Trim {
    shard: usize,
    at: Micros,
    /// How long to wait before the next search, so that logs which are full of live entries cost little
    /// time.
    rest: Micros,
}

impl MemoryCounters {
    pub(super) fn new(max_keys: usize, max_log_entries: usize, clock: Clock) -> Self {
        // The first reading of the system's clock is slow, and no request should be the one to wait.
        clock.steady_now();
        let max_keys = max_keys.clamp(1, MAX_KEYS);
        Self {
            shards: Shards::new(max_keys),
            budget: Box::new(Budget::new(max_keys, max_log_entries)),
            clock,
            is_fallback: false,
            probation: Box::default(),
            last_trim: Box::default(),
            listeners: RoomListeners::default(),
        }
    }

    /// A fallback counts even calendars by the steady clock. What it admits is dated by that clock, to be
    /// charged to the backend later.
    pub(crate) fn into_fallback(self) -> Self {
        Self { is_fallback: true, ..self }
    }

    #[inline]
    fn now(&self) -> Now {
        let times = self.clock.read();
        Now(if self.is_fallback { Times::both(times.steady) } else { times })
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.clock
    }

    pub(crate) fn len(&self) -> usize {
        self.budget.keys()
    }

    pub(crate) fn max_keys(&self) -> usize {
        self.budget.max_keys()
    }

    pub(crate) fn evictions(&self) -> u64 {
        self.budget.evictions()
    }

    /// [Answers](Self::answer) the checks, and puts a status for each in the empty list.
    pub(crate) fn run(&self, checks: &[Check<'_>], statuses: &mut Statuses) {
        debug_assert!(statuses.is_empty());
        checks.iter().for_each(|check| statuses.push(Status::unanswered(check)));
        self.answer(checks, statuses);
    }

    /// [Answers](Self::answer) a request of one check, as every refund, reset and pause is.
    pub(crate) fn run_one(&self, check: &Check<'_>) -> Status {
        let mut status = Status::unanswered(check);
        self.answer(slice::from_ref(check), slice::from_mut(&mut status));
        self.listeners.ran(check);
        status
    }

    /// Judges a request's checks together, applies them in order, and fills in their statuses.
    ///
    /// It is inlined so that the loops vanish for a caller with one check.
    #[inline(always)]
    pub(crate) fn answer(&self, checks: &[Check<'_>], statuses: &mut [Status]) {
        let Self { shards, budget, .. } = self;
        let statuses = &mut statuses[..checks.len()];
        let is_log = |check: &Check<'_>| check.quota().algorithm == Algorithm::SlidingLog;
        if checks.iter().any(is_log) && !budget.has_room_in_logs() {
            self.trim_logs();
        }
        let mut newcomers = Newcomers::default();
        let (now, is_sweep_due) = {
            let mut higher = HigherShards::default();
            let lowest = &mut *shards.lock_for(checks, &mut higher);
            // The clock is read under the locks. Otherwise another thread could sweep a counter away at a
            // later time, and this request would find it empty too soon.
            let (now, is_system_time) = (self.now(), self.clock.is_system());
            let mut step = Step { budget, now, is_system_time, is_judged: false, others_fit: true };

            // The first check is judged as it is applied, so only the others are judged ahead.
            for index in 1..checks.len() {
                let (check, status) = (&checks[index], &mut statuses[index]);
                status.fits = higher.find(shards, check).unwrap_or(lowest).fits(check, now);
                step.others_fit &= !status.refuses();
            }
            for index in 0..checks.len() {
                let (check, status) = (&checks[index], &mut statuses[index]);
                let shard = higher.find(shards, check).unwrap_or(lowest);
                step.is_judged = index > 0;
                match check.quota().is_in_flight() {
                    true => shard.apply_in_flight(check, status, step, &mut newcomers),
                    false => shard.apply(check, status, step, &mut newcomers),
                }
                step.others_fit &= !status.refuses();
            }
            lowest.requests = lowest.requests.wrapping_add(1);
            (now, lowest.requests.is_multiple_of(REQUESTS_PER_SWEEP))
        };
        if is_sweep_due {
            self.sweep_some_shard(now);
        }
        if let Some(newcomers) = &newcomers {
            newcomers.iter().for_each(|&newcomer| self.make_room_for(newcomer, now));
        }
    }

    /// Sets the check's counter to a share of one that another backend keeps. `is_latest` is asked under the
    /// counter's lock, and unless it is true the counter can only rise.
    pub(crate) fn remember(
        &self,
        check: &Check<'_>,
        mut share: Share,
        is_latest: impl Fn() -> bool,
    ) {
        let mut shard = self.shards.lock(self.shards.index_of(check.counter()));
        let now = self.now();
        share.may_lower = is_latest();
        let newcomer = shard.remember(check, &share, now, &self.budget);
        drop(shard);
        newcomer.into_iter().for_each(|newcomer| self.make_room_for(newcomer, now));
    }

    /// Counts units in flight that were admitted elsewhere, and returns their generation.
    pub(crate) fn hold(&self, counter: Fingerprint, units: u64) -> u32 {
        self.shards.lock(self.shards.index_of(counter)).holds.take(counter, units).grant.generation
    }

    pub(crate) fn release(&self, counter: Fingerprint, units: u64, generation: u32) {
        self.shards.lock(self.shards.index_of(counter)).holds.release(counter, units, generation);
        self.listeners.tell(counter, 0);
    }

    /// Counts a new counter against the cap, evicting another if it must. It may lock any shard.
    #[inline(never)]
    fn make_room_for(&self, newcomer: Newcomer, now: Now) {
        self.count_against_cap(newcomer, now);
        // Evictions are reported here, with no lock held, since the recorder is the application's code.
        #[cfg(feature = "metrics")]
        if let evictions @ 1.. = self.budget.take_unreported_evictions() {
            metrics::counter!(crate::metric::EVICTIONS).increment(evictions);
        }
    }

    fn count_against_cap(&self, newcomer: Newcomer, now: Now) {
        let Self { shards, budget, probation, .. } = self;
        let graduate = newcomer.mark.and_then(|_| {
            let mut probation = probation.lock().unwrap_or_else(PoisonError::into_inner);
            probation.push(newcomer, budget.probation_length())
        });
        let mut index = shards.index_of(graduate.unwrap_or(newcomer).counter);
        if let Some(graduate) = graduate {
            let mut shard = shards.lock(index);
            let position = shard.end_probation(graduate);
            if budget.take_vacancy() || eviction::evict(&mut shard, position, now, budget) {
                return;
            }
        }
        while !budget.take_vacancy() && !eviction::evict(&mut shards.lock(index), None, now, budget)
        {
            index = (index + 1) % shards.len();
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
            work += 1 + self.shards.lock(last.shard).storage.trim_logs(now, &self.budget);
            if work >= LOGS_PER_TRIM {
                break;
            }
        }
        // Resting a microsecond for each log keeps trimming to about a thirtieth of the time.
        (last.at, last.rest) = (now, work as Micros);
    }

    /// Skips a shard that is locked, so that a request never waits for a shard that is not its own.
    #[cold]
    fn sweep_some_shard(&self, now: Now) {
        if let Some(mut shard) = self.shards.try_lock(fastrand::usize(..self.shards.len())) {
            shard.sweep(SLOTS_PER_SWEEP, now, &self.budget);
        }
    }
}

impl fmt::Debug for MemoryCounters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryCounters").field("shards", &self.shards.len()).finish_non_exhaustive()
    }
}
