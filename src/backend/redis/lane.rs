//! The queue and the breaker of one server, or of one shard of a cluster.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use tokio::sync::mpsc::{self, Receiver, Sender, error::TrySendError};

use super::breaker::Breaker;
use super::job::Job;
use crate::backend::Failure;
use crate::error::Error;

/// Dropping a lane closes its queue, which ends its worker.
#[derive(Default)]
pub(super) struct Lane {
    pub(super) breaker: Arc<Breaker>,
    queue: ArcSwapOption<Sender<Job>>,
}

impl Lane {
    /// Has `start` take a new queue if no worker holds one: at first, or after its runtime has gone.
    pub(super) fn ensure_worker(&self, length: usize, start: impl FnOnce(Receiver<Job>)) {
        let current = self.queue.load();
        if current.as_ref().is_some_and(|queue| !queue.is_closed()) {
            return;
        }
        let (sender, receiver) = mpsc::channel(length);
        let replaced = self.queue.compare_and_swap(&current, Some(Arc::new(sender)));
        if replaced.as_ref().map(Arc::as_ptr) == current.as_ref().map(Arc::as_ptr) {
            start(receiver);
        }
    }

    pub(super) fn push(&self, job: Job) -> Result<(), Failure> {
        if let Some(error) = self.breaker.outage() {
            return Err(Failure::Down(error));
        }
        match self.queue.load().as_ref().map(|queue| queue.try_reserve()) {
            Some(Ok(place)) => {
                place.send(job);
                Ok(())
            }
            Some(Err(TrySendError::Full(()))) => Err(Failure::Overloaded),
            _ => Err(Failure::Down(Error::unavailable("the Redis backend needs a Tokio runtime"))),
        }
    }
}
