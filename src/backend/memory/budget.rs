//! The caps that all shards share.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// On a cache line of its own, away from the fields that every check reads.
#[derive(Debug)]
#[repr(align(64))]
pub(super) struct Budget {
    max_keys: usize,
    vacancies: AtomicUsize,
    log_entries: AtomicUsize,
    max_log_entries: usize,
    evictions: AtomicU64,
    #[cfg(feature = "metrics")]
    reported_evictions: AtomicU64,
}

impl Budget {
    pub(super) fn new(max_keys: usize, max_log_entries: usize) -> Self {
        Self {
            max_keys,
            vacancies: max_keys.into(),
            log_entries: 0.into(),
            max_log_entries,
            evictions: 0.into(),
            #[cfg(feature = "metrics")]
            reported_evictions: 0.into(),
        }
    }

    /// The counters that count against the cap.
    pub(super) fn keys(&self) -> usize {
        self.max_keys.saturating_sub(self.vacancies.load(Relaxed))
    }

    /// How many of the newest counters cannot be evicted. A twentieth of the cap is promised, and
    /// the rest allows for threads that insert at the same time.
    pub(super) fn probation_length(&self) -> usize {
        self.max_keys.div_ceil(16)
    }

    pub(super) fn is_nearly_full(&self) -> bool {
        self.vacancies.load(Relaxed) <= self.probation_length()
    }

    pub(super) fn take_vacancy(&self) -> bool {
        self.vacancies.fetch_update(Relaxed, Relaxed, |spare| spare.checked_sub(1)).is_ok()
    }

    pub(super) fn add_vacancy(&self) {
        self.vacancies.fetch_add(1, Relaxed);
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
    }

    #[cfg(feature = "metrics")]
    pub(super) fn take_unreported_evictions(&self) -> u64 {
        let evictions = self.evictions();
        match self.reported_evictions.load(Relaxed) {
            reported if reported >= evictions => 0,
            _ => evictions.saturating_sub(self.reported_evictions.fetch_max(evictions, Relaxed)),
        }
    }

    pub(super) fn max_keys(&self) -> usize {
        self.max_keys
    }

    pub(super) fn evictions(&self) -> u64 {
        self.evictions.load(Relaxed)
    }
}
