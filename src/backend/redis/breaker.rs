//! Whether a server is worth waiting for.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

use crate::error::Error;
use crate::identity::KeyId;

/// One failure may be a lost packet. This many in a row are an outage.
const FAILURES_TO_OPEN: u32 = 3;

#[derive(Debug, Default)]
pub(super) struct Breaker {
    /// Apart from the rest, so that a request on a healthy server takes no lock.
    is_open: AtomicBool,
    history: Mutex<History>,
}

#[derive(Debug, Default)]
struct History {
    failures_in_a_row: u32,
    last_error: Option<Error>,
    /// Where to probe: in a cluster, this leads to the shard that failed.
    last_failed_tag: KeyId,
    last_reply: Option<Instant>,
}

impl Breaker {
    /// The last error, while the breaker is open.
    pub(super) fn outage(&self) -> Option<Error> {
        if self.is_open.load(Relaxed) { self.history().last_error.clone() } else { None }
    }

    pub(super) fn probe_tag(&self) -> KeyId {
        self.history().last_failed_tag
    }

    pub(super) fn has_heard_within(&self, time: Duration) -> bool {
        self.history().last_reply.is_some_and(|heard| heard.elapsed() < time)
    }

    /// Only a write ends a run of failures, since a replica or a full server still answers reads.
    pub(super) fn record_reply(&self, has_written: bool) {
        let mut history = self.history();
        history.last_reply = Some(Instant::now());
        if has_written {
            history.failures_in_a_row = 0;
        }
    }

    pub(super) fn record_failure(&self, error: Error, tag: KeyId) {
        let mut history = self.history();
        history.failures_in_a_row = history.failures_in_a_row.saturating_add(1);
        (history.last_error, history.last_failed_tag) = (Some(error), tag);
        if history.failures_in_a_row >= FAILURES_TO_OPEN {
            self.is_open.store(true, Relaxed);
        }
    }

    pub(super) fn open(&self, error: Error) {
        self.history().last_error = Some(error);
        self.is_open.store(true, Relaxed);
    }

    pub(super) fn close(&self) {
        self.history().failures_in_a_row = 0;
        self.is_open.store(false, Relaxed);
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
