//! Tells the log, the metrics and `health` about outages, overload and lost settlements.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::clock::Instant;
use crate::error::Error;

/// A backend counts as overloaded for this long after it last shed a request.
const OVERLOADED_FOR: Duration = Duration::from_secs(1);
/// Trouble that comes back sooner than this is not logged again.
const CALM: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) struct Monitor {
    backend: String,
    history: Mutex<History>,
}

#[derive(Debug, Default)]
struct History {
    partitions_out_of_use: usize,
    last_shed: Option<Instant>,
    lost_settlements: u64,
    last_loss: Option<(Instant, Error)>,
}

impl Monitor {
    pub(super) fn new(backend: String) -> Self {
        Self { backend, history: Mutex::default() }
    }

    pub(super) fn outage_began(&self, error: &Error) {
        let mut history = self.history();
        history.partitions_out_of_use += 1;
        let is_first = history.partitions_out_of_use == 1;
        drop(history);
        if is_first {
            let backend = &self.backend;
            tracing::warn!(target: "tower_quota", %error, "{backend} is out of use, and the failure policy decides");
        }
    }

    pub(super) fn outage_ended(&self) {
        let mut history = self.history();
        history.partitions_out_of_use -= 1;
        let was_last = history.partitions_out_of_use == 0;
        drop(history);
        if was_last {
            tracing::info!(target: "tower_quota", "decisions are back on {}", self.backend);
        }
    }

    pub(super) fn request_shed(&self) {
        let previous = self.history().last_shed.replace(Instant::now());
        #[cfg(feature = "metrics")]
        metrics::counter!(crate::metric::SHED).increment(1);
        if previous.is_none_or(|shed| shed.elapsed() > CALM) {
            let backend = &self.backend;
            tracing::warn!(target: "tower_quota", "{backend} is overloaded, and the excess is limited locally or rejected");
        }
    }

    pub(crate) fn settlements_lost(&self, count: u64, error: Error) {
        if count == 0 {
            return;
        }
        let mut history = self.history();
        history.lost_settlements += count;
        let previous = history.last_loss.replace((Instant::now(), error.clone()));
        drop(history);
        #[cfg(feature = "metrics")]
        metrics::counter!(crate::metric::LOST_SETTLEMENTS).increment(count);
        if previous.is_none_or(|(lost, _)| lost.elapsed() > CALM) {
            let backend = &self.backend;
            tracing::warn!(target: "tower_quota", %error, "settlements for {backend} are being lost");
        }
    }

    pub(crate) fn is_overloaded(&self) -> bool {
        self.history().last_shed.is_some_and(|shed| shed.elapsed() < OVERLOADED_FOR)
    }

    pub(crate) fn lost_settlements(&self) -> u64 {
        self.history().lost_settlements
    }

    pub(super) fn last_loss(&self) -> Option<Error> {
        self.history().last_loss.as_ref().map(|(_, error)| error.clone())
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
