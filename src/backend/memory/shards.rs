//! Which shard a counter is in, and the locks on them.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, MutexGuard, PoisonError};

use smallvec::SmallVec;

use super::shard::Shard;
use crate::counter::Check;
use crate::identity::Fingerprint;

/// Small, because a request waits while its shard grows.
const TYPICAL_KEYS_PER_SHARD: usize = 8_192;
/// Large enough that eviction has a real choice.
const MIN_KEYS_PER_SHARD: usize = 256;
/// Enough that threads seldom meet.
const TYPICAL_SHARDS: usize = 64;
const MAX_SHARDS: usize = 16_384;

/// On cache lines of its own, so that threads on different shards never meet.
#[derive(Default)]
#[repr(align(128))]
struct Aligned(Mutex<Shard>);

/// A counter's key alone picks its shard, so that one lock covers all the limits on a key.
pub(super) struct Shards {
    /// A power of two of them.
    all: Box<[Aligned]>,
    /// Secret, or a client could choose addresses that all share one lock.
    seed: u64,
}

/// The shards of one request's counters, locked.
pub(super) struct Locked<'a> {
    shards: &'a Shards,
    lowest: MutexGuard<'a, Shard>,
    /// With their indices. There are none unless the request has several keys.
    higher: Option<Guards<'a>>,
}

type Guards<'a> = SmallVec<[(usize, MutexGuard<'a, Shard>); 3]>;

impl Shards {
    pub(super) fn new(max_keys: usize) -> Self {
        let wanted = (max_keys / TYPICAL_KEYS_PER_SHARD).clamp(TYPICAL_SHARDS, MAX_SHARDS);
        let count = wanted.min(max_keys / MIN_KEYS_PER_SHARD).next_power_of_two();
        let all = (0..count).map(|_| Aligned::default()).collect();
        Self { all, seed: RandomState::new().hash_one(0) }
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    #[inline]
    pub(super) fn index_of(&self, counter: Fingerprint) -> usize {
        counter.hash_of_key(self.seed) as usize & (self.all.len() - 1)
    }

    /// There must be at least one check.
    #[inline]
    pub(super) fn lock_for(&self, checks: &[Check<'_>]) -> Locked<'_> {
        let key = checks[0].key.fingerprint();
        if checks[1..].iter().any(|check| check.key.fingerprint() != key) {
            return self.lock_in_order(checks);
        }
        Locked { shards: self, lowest: self.lock(self.index_of(checks[0].counter())), higher: None }
    }

    /// Locks are always taken from the lowest shard up, so two requests cannot deadlock.
    fn lock_in_order(&self, checks: &[Check<'_>]) -> Locked<'_> {
        let indices = checks.iter().map(|check| self.index_of(check.counter()));
        let mut index = indices.clone().min().unwrap_or_default();
        let (lowest, mut higher) = (self.lock(index), Guards::new());
        while let Some(next) = indices.clone().filter(|&next| next > index).min() {
            index = next;
            higher.push((index, self.lock(index)));
        }
        Locked { shards: self, lowest, higher: Some(higher) }
    }

    #[inline]
    pub(super) fn lock(&self, index: usize) -> MutexGuard<'_, Shard> {
        self.try_lock(index).unwrap_or_else(|| lock_contended(&self.all[index].0))
    }

    #[inline]
    pub(super) fn try_lock(&self, index: usize) -> Option<MutexGuard<'_, Shard>> {
        self.all[index].0.try_lock().ok()
    }
}

impl Locked<'_> {
    #[inline]
    pub(super) fn shard_of(&mut self, check: &Check<'_>) -> &mut Shard {
        let Some(higher) = &mut self.higher else { return &mut self.lowest };
        let wanted = self.shards.index_of(check.counter());
        let found = higher.iter_mut().find(|(index, _)| *index == wanted);
        found.map_or(&mut self.lowest, |(_, shard)| shard)
    }

    /// Counts this request in its lowest shard, and returns that count.
    #[inline]
    pub(super) fn count_request(&mut self) -> usize {
        self.lowest.requests = self.lowest.requests.wrapping_add(1);
        self.lowest.requests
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
