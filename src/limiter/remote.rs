//! Deciding on a store that answers later and may fail.

use std::{sync::Arc, time::Duration};

use tokio::sync::oneshot::error::TryRecvError;
use tokio::time::{Instant, timeout_at};

use super::denial_cache::DenialCache;
use super::{Limiter, fallback};
use crate::backend::{Answer, Failure, Operation, PendingAnswer, RemoteStore};
use crate::clock::{self, Micros};
use crate::decision::{self, Origin, Outcome, Verdict};
use crate::error::Error;
use crate::identity::Key;
use crate::limit::OnFailure;

#[derive(Debug)]
pub(super) struct Remote {
    store: Arc<dyn RemoteStore>,
    on_failure: OnFailure,
    cache: Arc<DenialCache>,
}

impl Remote {
    pub(super) fn new(store: Arc<dyn RemoteStore>, on_failure: OnFailure, cache_for: Duration) -> Self {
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
        let has_one_key = || outcomes.iter().all(|one| one.charge.key == outcomes[0].charge.key);
        let now = if self.store.is_atomic_across_keys() || has_one_key() {
            self.decide_atomically(outcomes, deadline, limiter).await
        } else {
            Box::pin(self.decide_key_by_key(outcomes, deadline, limiter)).await
        };
        self.cache.learn(miss, outcomes, now, clock);
        now
    }

    async fn decide_atomically(&self, outcomes: &mut [Outcome], deadline: Instant, limiter: &Limiter) -> Micros {
        let pending = self.store.submit(Operation::Decide(outcomes), deadline);
        let wait = wait(&*self.store, pending, &outcomes[0].charge.key, deadline);
        match limiter.0.observer.time_backend(wait).await {
            Ok(Answer { now, readings }) => {
                outcomes.iter_mut().zip(readings).for_each(|(one, reading)| one.reading = reading);
                now
            }
            Err(failure) => fallback::decide(outcomes, &failure, self.on_failure, &limiter.0.memory),
        }
    }

    /// For a cluster, where only the limits of one key share a slot. After a denial the later keys
    /// are still judged, though not charged, so that the wait is the longest of all.
    async fn decide_key_by_key(&self, outcomes: &mut [Outcome], deadline: Instant, limiter: &Limiter) -> Micros {
        let (mut now, mut admitted) = (0, true);
        let mut charged = Vec::new();
        for indices in groups_by_key(outcomes) {
            let mut group: Vec<_> = indices.iter().map(|&index| outcomes[index].clone()).collect();
            if !admitted {
                group.iter_mut().for_each(|outcome| outcome.demand.take = 0);
            }
            now = self.decide_atomically(&mut group, deadline, limiter).await;
            admitted &= decision::admits(&group);
            for (index, outcome) in indices.into_iter().zip(group) {
                if admitted && outcome.demand.take > 0 && outcome.reading.verdict == Verdict::Fits {
                    charged.push(index);
                }
                outcomes[index] = outcome;
            }
        }
        if !admitted {
            self.give_back(outcomes, &charged, deadline, limiter).await;
        }
        now
    }

    async fn give_back(&self, outcomes: &mut [Outcome], charged: &[usize], deadline: Instant, limiter: &Limiter) {
        let mut refunds = Vec::new();
        for &index in charged {
            let outcome = &outcomes[index];
            let refund = Operation::Refund(outcome, outcome.demand.take);
            match outcome.reading.origin {
                // The denial cache is left alone: a charge and its refund change nothing.
                Origin::Backend => {
                    refunds.push((index, self.store.submit(refund, Instant::now() + self.store.patience())));
                }
                Origin::Local => {
                    let reading = limiter.0.memory.perform(refund).1[0].reading;
                    outcomes[index].reading = decision::Reading { origin: Origin::Local, ..reading };
                }
                Origin::Uncounted => {}
            }
        }
        for (index, pending) in refunds {
            if let Ok(answer) = wait(&*self.store, pending, &outcomes[index].charge.key, deadline).await {
                outcomes[index].reading = answer.readings[0];
            }
        }
    }

    /// Queues a write to one counter at once. The future only waits for it.
    pub(super) fn write(
        &self,
        operation: Operation<'_>,
    ) -> impl Future<Output = Result<Answer, Error>> + Send + Sync + use<> {
        let deadline = Instant::now() + self.store.patience();
        let pending = self.store.submit(operation, deadline);
        let charge = &operation.outcomes()[0].charge;
        let (key, counter) = (charge.key.clone(), charge.counter());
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

async fn wait(
    store: &dyn RemoteStore,
    pending: Result<PendingAnswer, Failure>,
    key: &Key,
    deadline: Instant,
) -> Result<Answer, Failure> {
    let mut pending = pending?;
    // A timer starts only when there is something to wait for.
    let answer = match pending.try_recv() {
        Err(TryRecvError::Empty) => timeout_at(deadline, pending).await.ok().and_then(Result::ok),
        ready => ready.ok(),
    };
    answer.unwrap_or_else(|| Err(store.blame_silence(key)))
}

/// The indices of the outcomes that share each key, in order of first use. Keys that only shadow
/// limits use come last, so that their shard cannot spend an enforced limit's time.
fn groups_by_key(outcomes: &[Outcome]) -> Vec<Vec<usize>> {
    let mut groups: Vec<Vec<usize>> = Vec::new();
    for (index, outcome) in outcomes.iter().enumerate() {
        match groups.iter_mut().find(|group| outcomes[group[0]].charge.key == outcome.charge.key) {
            Some(group) => group.push(index),
            None => groups.push(vec![index]),
        }
    }
    groups.sort_by_key(|group| group.iter().all(|&index| outcomes[index].demand.shadow));
    groups
}
