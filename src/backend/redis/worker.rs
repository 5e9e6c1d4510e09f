//! The task that empties a lane's queue in batches, and probes while its breaker is open.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::{task::Poll, time::Duration};

use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::sync::mpsc::Receiver;
use tokio::time::{Instant, timeout_at};

use super::breaker::Breaker;
use super::job::Job;
use super::store::RedisStore;
use crate::backend::Failure;
use crate::error::Error;
use crate::identity::KeyId;

/// Keeps a script call under a millisecond, for the sake of Redis's other clients. A batch closes
/// with the job that reaches this, so it stays far below the 8,000 keys at which Lua's `unpack` fails.
const BATCH_STEPS: usize = 128;
/// With two, Redis runs one batch while this process answers the last and gathers the next.
const CALLS_IN_FLIGHT: usize = 2;
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

pub(super) async fn serve(
    store: Weak<RedisStore>,
    breaker: Arc<Breaker>,
    mut queue: Receiver<Job>,
) {
    let first_connection = async {
        let store = store.upgrade()?;
        let error = store.connection().await.err()?;
        breaker.open(error);
        store.log_change_of_state();
        Some(())
    };
    let work = async {
        while send_batches(&store, &breaker, &mut queue).await {
            probe_until_well(&store, &breaker, &mut queue).await;
        }
    };
    futures_util::future::join(first_connection, work).await;
}

/// Returns true when the breaker opens, and false when the lane is gone.
async fn send_batches(
    store: &Weak<RedisStore>,
    breaker: &Breaker,
    queue: &mut Receiver<Job>,
) -> bool {
    let mut calls = FuturesUnordered::new();
    let is_lane_alive = poll_fn(|cx| {
        loop {
            while let Poll::Ready(Some(())) = calls.poll_next_unpin(cx) {}
            if breaker.outage().is_some() {
                return Poll::Ready(!queue.is_closed());
            }
            if calls.len() == CALLS_IN_FLIGHT {
                return Poll::Pending;
            }
            match (std::task::ready!(queue.poll_recv(cx)), store.upgrade()) {
                (Some(first), Some(store)) => {
                    calls.push(send(store, breaker, gather(first, queue)))
                }
                _ => return Poll::Ready(false),
            }
        }
    })
    .await;
    refuse_waiting(breaker, queue);
    while calls.next().await.is_some() {}
    is_lane_alive
}

/// Takes what is already waiting. There is no timer, so an idle server adds no wait.
fn gather(first: Job, queue: &mut Receiver<Job>) -> Vec<Job> {
    let mut steps = first.steps.len();
    let mut batch = Vec::with_capacity(BATCH_STEPS.min(queue.len() + 1));
    batch.push(first);
    while steps < BATCH_STEPS
        && let Ok(job) = queue.try_recv()
    {
        steps += job.steps.len();
        batch.push(job);
    }
    batch
}

async fn send(store: Arc<RedisStore>, breaker: &Breaker, batch: Vec<Job>) {
    let failure = if store.endpoint.is_cluster() {
        // Not by slot: while a slot moves, a call fails if any two of its keys are apart.
        let mut by_keys = HashMap::<Vec<_>, Vec<_>>::new();
        for job in batch {
            by_keys
                .entry(job.steps.iter().map(|step| step.redis_key.clone()).collect())
                .or_default()
                .push(job);
        }
        let failures =
            join_all(by_keys.into_values().map(|jobs| call(&store, breaker, jobs))).await;
        // A shard that answers any call is not dead.
        failures.into_iter().collect::<Option<Vec<_>>>().and_then(|mut all| all.pop())
    } else {
        call(&store, breaker, batch).await
    };
    if let Some((error, tag)) = failure {
        breaker.record_failure(error, tag);
        store.log_change_of_state();
    }
}

/// Answers the jobs, and returns the failure if there was one.
async fn call(store: &RedisStore, breaker: &Breaker, mut jobs: Vec<Job>) -> Option<(Error, KeyId)> {
    let tag = jobs.first()?.tag;
    match store.call(&mut jobs).await.transpose()? {
        Ok(reply) => {
            breaker.record_reply(reply.has_written);
            jobs.into_iter().zip(reply.answers).for_each(|(job, answer)| job.finish(Ok(answer)));
            None
        }
        Err(failure) => {
            jobs.into_iter().for_each(|job| job.finish(Err(failure.clone())));
            if let Failure::Down(error) = failure { Some((error, tag)) } else { None }
        }
    }
}

async fn probe_until_well(store: &Weak<RedisStore>, breaker: &Breaker, queue: &mut Receiver<Job>) {
    loop {
        let next_probe = Instant::now() + PROBE_INTERVAL;
        let Some(store) = store.upgrade().filter(|_| !queue.is_closed()) else { return };
        match store.probe(breaker.probe_tag(), store.settings.deadline).await {
            Ok(()) => {
                breaker.close();
                return store.log_change_of_state();
            }
            Err(error) => breaker.open(error),
        }
        drop(store);
        // Only a job that raced the breaker's opening can arrive. The end of the lane can, too.
        while let Ok(Some(job)) = timeout_at(next_probe, queue.recv()).await {
            refuse(breaker, job);
        }
    }
}

/// Nothing from an outage is kept to be replayed.
fn refuse_waiting(breaker: &Breaker, queue: &mut Receiver<Job>) {
    while let Ok(job) = queue.try_recv() {
        refuse(breaker, job);
    }
}

fn refuse(breaker: &Breaker, job: Job) {
    job.finish(Err(breaker.outage().map_or(Failure::Overloaded, Failure::Down)));
}
