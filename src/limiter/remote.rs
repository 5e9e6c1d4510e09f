//! A store that answers later and may fail, behind the denial cache.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::Limiter;
use super::denial_cache::DenialCache;
use super::errand::{Errand, wait};
use crate::backend::{Answer, Operation, RemoteStore};
use crate::clock::{self, Micros};
use crate::decision::Outcome;
use crate::error::Error;
use crate::limit::OnFailure;

#[derive(Debug)]
pub(super) struct Remote {
    store: Arc<dyn RemoteStore>,
    on_failure: OnFailure,
    cache: Arc<DenialCache>,
}

impl Remote {
    pub(super) fn new(
        store: Arc<dyn RemoteStore>,
        on_failure: OnFailure,
        cache_for: Duration,
    ) -> Self {
        Self { store, on_failure, cache: Arc::new(DenialCache::new(clock::micros(cache_for))) }
    }

    pub(super) fn outage(&self) -> Option<Error> {
        self.store.outage()
    }

    /// Fills in the outcomes, of which there is at least one, and returns the time.
    pub(super) async fn decide(&self, outcomes: &mut [Outcome], limiter: &Limiter) -> Micros {
        let clock = self.store.clock();
        let miss = match self.cache.recall(outcomes, clock.now()) {
            Ok(now) => return now,
            Err(miss) => miss,
        };
        let deadline = Instant::now() + self.store.patience();
        let now = Errand { store: &*self.store, on_failure: self.on_failure, limiter, deadline }
            .decide(outcomes)
            .await;
        self.cache.learn(miss, outcomes, now, clock);
        now
    }

    /// Queues a write to one counter at once. The future only waits for it.
    pub(super) fn write(
        &self,
        operation: Operation<'_>,
    ) -> impl Future<Output = Result<Answer, Error>> + Send + Sync + use<> {
        let deadline = Instant::now() + self.store.patience();
        let pending = self.store.submit(operation, deadline);
        let outcome = &operation.outcomes()[0];
        let (key, counter) = (outcome.key.clone(), outcome.counter);
        let (store, cache) = (self.store.clone(), self.cache.clone());
        // Now for a caller who will not wait, and again later for a check that overtook the write.
        cache.forget(counter);
        async move {
            let answer = wait(&*store, pending, &key, deadline).await;
            cache.forget(counter);
            Ok(answer?)
        }
    }
}
