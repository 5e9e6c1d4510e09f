//! Counters in this process's memory.
//!
//! [`counters`] locks a request's [`shards`]. Each check then finds its [`slot`] in its [`shard`]'s
//! [`table`], and has [`storage`] unpack it, apply the check and pack it again.

mod budget;
mod counters;
mod eviction;
mod holds;
mod now;
mod packed;
mod pool;
mod probation;
mod quotas;
mod shard;
mod shards;
mod slot;
mod storage;
mod table;

pub(crate) use counters::MemoryCounters;

use super::{Backend, Built, Counters, IntoCounters};
use crate::clock::Clock;

pub(crate) const DEFAULT_MAX_KEYS: usize = 1_000_000;
const DEFAULT_MAX_LOG_ENTRIES: usize = 10_000_000;

/// Counts in this process. It needs no runtime and no task, and a check never waits.
///
/// A counter takes about 50 bytes, or 85 with a receipt or a lockout, however long its key: only a
/// fingerprint of the key is kept. Expired counters leave in small steps as traffic passes.
///
/// ```
/// use tower_quota::{Limit, Limiter, MemoryBackend, Quota};
///
/// let limiter = Limiter::new(MemoryBackend::new().max_keys(100));
/// let limit = Limit::new("daily", Quota::per_day(5))?;
/// for key in 0..150 {
///     assert!(limiter.check_sync(&limit, key)?.is_admitted());
/// }
/// assert_eq!((limiter.health().keys_in_memory(), limiter.health().evictions()), (100, 50));
/// # Ok::<(), tower_quota::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct MemoryBackend {
    max_keys: usize,
    max_log_entries: usize,
    clock: Clock,
}

impl MemoryBackend {
    /// A backend with the default caps, on the system's clock.
    pub fn new() -> Self {
        let clock = Clock::system();
        Self { max_keys: DEFAULT_MAX_KEYS, max_log_entries: DEFAULT_MAX_LOG_ENTRIES, clock }
    }

    /// A hard cap on the number of counters: 1,000,000 by default, and from 1 to 2^29.
    ///
    /// At the cap, a new counter evicts whichever of a sample matters least, by how much of its quota
    /// is used and how long that would last. So a flood of hourly keys does not cost a customer's
    /// month. Nor do keys that have used one unit free a spent one, though a table full of spent keys
    /// must. A new counter is safe until a twentieth of the cap have come after it, so a full table
    /// still limits newcomers.
    ///
    /// Units [in flight](crate::Quota::in_flight) are counted outside the cap, and never evicted.
    ///
    /// ```
    /// # use tower_quota::{Limit, Limiter, MemoryBackend, Quota};
    /// let limiter = Limiter::new(MemoryBackend::new().max_keys(1_000));
    /// let api = Limit::new("api", Quota::per_hour(10))?;
    ///
    /// for client in 0..5_000 {
    ///     assert!(limiter.check_sync(&api, client)?.is_admitted());
    /// }
    /// assert_eq!(limiter.health().keys_in_memory(), 1_000);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn max_keys(mut self, max_keys: usize) -> Self {
        self.max_keys = max_keys;
        self
    }

    /// A cap on the entries of all sliding logs together: 10,000,000 by default, of 16 bytes each.
    ///
    /// At the cap, a log adds each admission to its newest entry and moves that entry up to now.
    /// This can delay a client, and never admits too many. A log can always hold one entry.
    /// Expired entries give up their share within about a second.
    pub fn max_log_entries(mut self, max_log_entries: usize) -> Self {
        self.max_log_entries = max_log_entries;
        self
    }

    /// Decides by another clock, such as a [`ManualClock`](crate::ManualClock).
    pub fn clock(mut self, clock: impl Into<Clock>) -> Self {
        self.clock = clock.into();
        self
    }

    pub(crate) fn build(self) -> MemoryCounters {
        MemoryCounters::new(self.max_keys, self.max_log_entries, self.clock)
    }
}

impl Default for MemoryBackend {
    fn default() -> Self {
        Self::new()
    }
}

impl Backend for MemoryBackend {}

impl IntoCounters for MemoryBackend {
    fn into_counters(self) -> Built {
        Built(Counters::Memory(self.build()))
    }
}
