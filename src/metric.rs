//! The names of the crate's metrics, and their descriptions.

use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use metrics::{Unit, describe_counter, describe_gauge, describe_histogram};

pub(crate) const DECISIONS: &str = "tower_quota_decisions_total";
pub(crate) const USED_RATIO: &str = "tower_quota_used_ratio";
pub(crate) const FALLBACKS: &str = "tower_quota_fallbacks_total";
pub(crate) const SHED: &str = "tower_quota_shed_total";
pub(crate) const LOST_SETTLEMENTS: &str = "tower_quota_lost_settlements_total";
pub(crate) const PENDING_SETTLEMENTS: &str = "tower_quota_pending_settlements";
pub(crate) const EVICTIONS: &str = "tower_quota_evictions_total";
pub(crate) const BACKEND_SECONDS: &str = "tower_quota_backend_seconds";
pub(crate) const WAITERS: &str = "tower_quota_waiters";
pub(crate) const WAIT_SECONDS: &str = "tower_quota_wait_seconds";

pub(crate) fn describe_all() {
    for (name, help) in [
        (DECISIONS, "Decisions, by limit and outcome."),
        (FALLBACKS, "Decisions that the failure policy made in the backend's place, by limit."),
        (SHED, "Requests that an overloaded backend had no time for."),
        (LOST_SETTLEMENTS, "Refunds and late charges that the backend never confirmed."),
        (EVICTIONS, "Live counters that were forgotten to stay under the cap in memory."),
    ] {
        describe_counter!(name, Unit::Count, help);
    }
    describe_gauge!(WAITERS, Unit::Count, "Requests that are waiting for room, in this process.");
    describe_gauge!(
        PENDING_SETTLEMENTS,
        Unit::Count,
        "Charges that wait for a backend that is down or behind."
    );
    describe_histogram!(
        USED_RATIO,
        Unit::Count,
        "The share of its quota that a decision left its key using, by limit. 1 is all of it."
    );
    describe_histogram!(WAIT_SECONDS, Unit::Seconds, "The waits that have ended, by outcome.");
    describe_histogram!(
        BACKEND_SECONDS,
        Unit::Seconds,
        "The backend's time to answer, queueing included."
    );
}

/// A gauge that the whole process adds to. It is set and not stepped, since an exporter may have deleted
/// it while it was idle.
pub(crate) struct SharedGauge {
    name: &'static str,
    value: AtomicI64,
}

impl SharedGauge {
    pub(crate) const fn new(name: &'static str) -> Self {
        Self { name, value: AtomicI64::new(0) }
    }

    pub(crate) fn add(&self, change: i64) {
        self.value.fetch_add(change, SeqCst);
    }

    /// It takes no lock around the recorder, and so sets it again if another thread has changed it.
    pub(crate) fn publish(&self) {
        let mut published = None;
        while let Some(value) = Some(self.value.load(SeqCst)).filter(|&it| Some(it) != published) {
            metrics::gauge!(self.name).set(value as f64);
            published = Some(value);
        }
    }
}
