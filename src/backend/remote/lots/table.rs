//! The stocks of the busy counters, and a count of requests by which others come to have one.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::{array, fmt};

use super::demand::Demand;
use super::stock::Stock;
use crate::clock::Micros;
use crate::counter::Check;
use crate::identity::Fingerprint;

const SHARDS: usize = 64;
/// About 50 MB in all. Further busy keys ask the backend for each request.
const STOCKS_PER_SHARD: usize = 1_024;
const CANDIDATES_PER_SHARD: usize = 128;

#[derive(Default)]
pub(crate) struct Lots {
    /// Made when a limit first prefetches.
    shards: OnceLock<Box<[Padded; SHARDS]>>,
    stocks_made: AtomicU64,
}

/// So that two shards' locks share no cache line.
#[repr(align(128))]
struct Padded(Mutex<Shard>);

pub(super) struct Shard {
    pub(super) stocks: HashMap<Fingerprint, Box<Stock>, foldhash::fast::RandomState>,
    /// A counter has one place here, which it shares with others. So quiet keys allocate nothing.
    candidates: Box<[(Fingerprint, Demand)]>,
}

impl Lots {
    /// The counter's shard, or `None` if no limit has prefetched yet.
    #[inline]
    pub(super) fn shard(&self, counter: Fingerprint) -> Option<MutexGuard<'_, Shard>> {
        Some(self.shards.get()?[counter.0[0] as usize % SHARDS].lock())
    }

    pub(super) fn made_shard(&self, counter: Fingerprint) -> MutexGuard<'_, Shard> {
        let shard = |_| {
            let candidates = vec![Default::default(); CANDIDATES_PER_SHARD].into();
            Padded(Mutex::new(Shard { stocks: HashMap::default(), candidates }))
        };
        self.shards.get_or_init(|| Box::new(array::from_fn(shard)));
        self.shard(counter).expect("the shards have just been made")
    }

    pub(super) fn each_shard(&self) -> impl Iterator<Item = MutexGuard<'_, Shard>> {
        self.shards.get().into_iter().flat_map(|shards| shards.iter().map(Padded::lock))
    }

    pub(super) fn next_number(&self) -> u64 {
        self.stocks_made.fetch_add(1, Relaxed)
    }
}

impl Padded {
    #[inline]
    fn lock(&self) -> MutexGuard<'_, Shard> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Shard {
    /// Counts a request on a counter that has no stock. Returns its demand once it should have one.
    ///
    /// A counter keeps its place for a lifetime, and others go uncounted meanwhile. The next to come
    /// then takes the place, and that is most often the busiest of them.
    pub(super) fn count(
        &mut self,
        check: &Check<'_>,
        lifetime: Micros,
        now: Micros,
    ) -> Option<Demand> {
        let counter = check.counter();
        let place = counter.0[0] as usize / SHARDS % CANDIDATES_PER_SHARD;
        let (candidate, demand) = &mut self.candidates[place];
        if *candidate == Fingerprint::default() || demand.age(now) >= lifetime {
            (*candidate, *demand) = (counter, Demand::starting(now));
        }
        if *candidate != counter {
            return None;
        }
        demand.add(check);
        let is_promoted = demand.is_telling() && self.stocks.len() < STOCKS_PER_SHARD;
        is_promoted.then(|| std::mem::take(&mut self.candidates[place]).1)
    }
}

impl fmt::Debug for Lots {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lots").finish_non_exhaustive()
    }
}
