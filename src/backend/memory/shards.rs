//! Which shard a counter is in, and the locks on them.

use std::sync::{Mutex, MutexGuard, PoisonError};

use smallvec::SmallVec;

use super::shard::Shard;
use crate::counter::Check;
use crate::identity::{Fingerprint, secret_seed};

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

/// The shards that a request has locked after its lowest, with their indices. It has none unless it
/// has several keys.
#[derive(Default)]
pub(super) struct HigherShards<'a>(Option<Guards<'a>>);

type Guards<'a> = SmallVec<[(usize, MutexGuard<'a, Shard>); 3]>;

impl Shards {
    pub(super) fn new(max_keys: usize) -> Self {
        let wanted = (max_keys / TYPICAL_KEYS_PER_SHARD).clamp(TYPICAL_SHARDS, MAX_SHARDS);
        let count = wanted.min(max_keys / MIN_KEYS_PER_SHARD).next_power_of_two();
        let all = (0..count).map(|_| Aligned::default()).collect();
        Self { all, seed: secret_seed() }
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    #[inline]
    pub(super) fn index_of(&self, counter: Fingerprint) -> usize {
        counter.hash_of_key(self.seed) as usize & (self.all.len() - 1)
    }

    /// Locks the shards of at least one check. Returns the lowest, and leaves the rest in `higher`.
    #[inline]
    pub(super) fn lock_for<'a>(
        &'a self,
        checks: &[Check<'_>],
        higher: &mut HigherShards<'a>,
    ) -> MutexGuard<'a, Shard> {
        let key = checks[0].key.fingerprint();
        if checks[1..].iter().any(|check| check.key.fingerprint() != key) {
            return self.lock_in_order(checks, higher);
        }
        self.lock(self.index_of(checks[0].counter()))
    }

    /// Locks are always taken from the lowest shard up, so two requests cannot deadlock.
    #[inline(never)]
    fn lock_in_order<'a>(
        &'a self,
        checks: &[Check<'_>],
        higher: &mut HigherShards<'a>,
    ) -> MutexGuard<'a, Shard> {
        let higher = higher.0.insert(Guards::new());
        let indices = checks.iter().map(|check| self.index_of(check.counter()));
        let mut index = indices.clone().min().unwrap_or_default();
        let lowest = self.lock(index);
        while let Some(next) = indices.clone().filter(|&next| next > index).min() {
            index = next;
            higher.push((index, self.lock(index)));
        }
        lowest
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

impl HigherShards<'_> {
    /// The check's shard, unless that is the lowest.
    #[inline]
    pub(super) fn find(&mut self, shards: &Shards, check: &Check<'_>) -> Option<&mut Shard> {
        let guards = self.0.as_mut()?;
        let wanted = shards.index_of(check.counter());
        guards.iter_mut().find(|(index, _)| *index == wanted).map(|(_, shard)| &mut **shard)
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
