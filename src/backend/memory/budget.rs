//! The caps that all shards share.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// On a cache line of its own, away from the fields that every check reads.
#[derive(Debug)]
#[repr(align(64))]
pub(super) struct Budget {
    /// Each shard's first entry is set aside, so that a shard at the cap has something to evict.
    /// These are the places for the rest.
    spare_places: AtomicUsize,
    log_entries: AtomicUsize,
    max_log_entries: usize,
    evictions: AtomicU64,
}

impl Budget {
    pub(super) fn new(spare_places: usize, max_log_entries: usize) -> Self {
        Self {
            spare_places: spare_places.into(),
            log_entries: 0.into(),
            max_log_entries,
            evictions: 0.into(),
        }
    }

    pub(super) fn claim_place(&self) -> bool {
        self.spare_places.fetch_update(Relaxed, Relaxed, |spare| spare.checked_sub(1)).is_ok()
    }

    pub(super) fn release_place(&self) {
        self.spare_places.fetch_add(1, Relaxed);
    }

    pub(super) fn has_room_in_logs(&self) -> bool {
        self.log_entries.load(Relaxed) < self.max_log_entries
    }

    #[inline]
    pub(super) fn log_resized(&self, from: usize, to: usize) {
        if from != to {
            self.log_entries.fetch_add(to.wrapping_sub(from), Relaxed);
        }
    }

    pub(super) fn count_eviction(&self) {
        self.evictions.fetch_add(1, Relaxed);
        #[cfg(feature = "metrics")]
        metrics::counter!("tower_quota_evictions_total").increment(1);
    }

    pub(super) fn evictions(&self) -> u64 {
        self.evictions.load(Relaxed)
    }
}
