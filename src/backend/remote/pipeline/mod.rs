//! From callers on any thread to a [`Driver`] on the backends' own [`thread`].
//!
//! A [`job`] joins its partition's [`queue`]. The partition's [`worker`] sends what waits there in
//! batches, as far as its [`window`] and its [`breaker`] allow, and answers each job by its deadline.

mod breaker;
mod calls;
mod driver;
mod job;
mod queue;
mod settlements;
mod thread;
mod window;
mod worker;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use arc_swap::ArcSwap;
pub(crate) use driver::{Disconnected, Driver, Reply, Request};
use futures_util::future::{FutureExt, join_all};
pub(crate) use job::Job;
use queue::Queue;
pub(crate) use thread::runtime;
use tokio::runtime::Handle;
use worker::Worker;

use super::{Records, Settling};
use crate::counter::Check;
use crate::error::Error;
use crate::identity::Key;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// The longest that a decision waits, queueing and connecting included.
    pub(crate) deadline: Duration,
    /// How many decisions may wait for each partition.
    pub(crate) queue_length: usize,
}

/// Dropping it lets the workers finish what is queued, and end.
pub(crate) struct Pipeline<D> {
    pub(crate) driver: Arc<D>,
    pub(crate) records: Arc<Records>,
    pub(crate) limits: Limits,
    pub(crate) runtime: &'static Handle,
    /// By partition. Each has a worker.
    queues: ArcSwap<Vec<Arc<Queue>>>,
    adding_queues: Mutex<()>,
}

impl<D: Driver> Pipeline<D> {
    /// It connects when it is first used.
    pub(crate) fn new(driver: D, limits: Limits) -> Result<Self, Error> {
        let (records, runtime) = (Arc::new(Records::new(driver.to_string())), runtime()?);
        let (queues, adding_queues) = Default::default();
        Ok(Self { driver: Arc::new(driver), records, limits, runtime, queues, adding_queues })
    }

    /// Probes every partition now. It fails only if none can count, since the others then still serve.
    pub(crate) async fn connect(&self) -> Result<(), Error> {
        let driver = self.driver.clone();
        let probes = self.runtime.spawn(async move {
            // The first probe finds out how many partitions there are.
            let first = driver.probe(0).await;
            let others = join_all((1..driver.partitions()).map(|other| driver.probe(other))).await;
            [vec![first], others].concat()
        });
        let stopped = |cause| Error::unavailable(format!("connecting stopped: {cause}"));
        let probes = probes.await.map_err(stopped)?;
        if let (Err(error), true) = (&probes[0], probes.iter().all(Result::is_err)) {
            return Err(error.clone());
        }
        self.start_workers(probes.len(), |partition| probes[partition].clone().ok());
        Ok(())
    }

    /// Queues a decision whose checks share a partition.
    pub(crate) fn submit(&self, job: Job) {
        let queue = self.queue_of(&job.request[0].key);
        queue.push(job, None, &self.records);
    }

    /// Answers a decision that was not submitted whole.
    #[cfg(feature = "redis")]
    pub(crate) fn finish(&self, job: Job, answers: super::Answers) {
        for refund in job.finish(answers, &self.records) {
            self.queue_of(&refund.request[0].key).push(refund, None, &self.records);
        }
    }

    pub(crate) fn settle(&self, check: Check<'_>) -> Settling {
        self.push_settlement(check, true)
    }

    /// Settles a refund for a part of a request that was denied.
    #[cfg(feature = "redis")]
    pub(crate) fn give_back(&self, refund: Check<'_>) -> Settling {
        self.push_settlement(refund, false)
    }

    fn push_settlement(&self, check: Check<'_>, voids_denials: bool) -> Settling {
        let check = Check { wants_receipt: false, ..check };
        let (job, pending) =
            Job::settlement(check, voids_denials, Some(self.records.unflushed.guard()));
        let mut settling = pending.shared();
        self.queue_of(check.key).push(job, Some(&mut settling), &self.records);
        settling
    }

    /// A replica that reports itself unready gets no traffic, so asking must be enough to connect.
    pub(crate) fn outage(&self) -> Option<Error> {
        self.start_workers(self.driver.partitions(), |_| None);
        self.queues.load().iter().find_map(|queue| queue.state().outage.clone())
    }

    /// The bare round trip to the slowest partition.
    pub(crate) fn round_trip(&self) -> Duration {
        self.queues.load().iter().map(|queue| queue.state().round_trip).max().unwrap_or_default()
    }

    /// It leaves half of a queue to other callers.
    pub(crate) fn useful_concurrency(&self) -> usize {
        window::initial_size(self.round_trip()).min(self.limits.queue_length.div_ceil(2))
    }

    fn queue_of(&self, key: &Key) -> Arc<Queue> {
        let partition = self.driver.partition_of(key);
        self.start_workers(partition + 1, |_| None);
        self.queues.load()[partition].clone()
    }

    fn start_workers(&self, partitions: usize, round_trip: impl Fn(usize) -> Option<Duration>) {
        if self.queues.load().len() >= partitions {
            return;
        }
        let _one_at_a_time = self.adding_queues.lock().unwrap_or_else(PoisonError::into_inner);
        let mut queues = Vec::clone(&self.queues.load());
        for partition in queues.len()..partitions {
            let (queue, round_trip) = (Queue::new(self.limits.queue_length), round_trip(partition));
            queue.state().round_trip = round_trip.unwrap_or_default();
            queues.push(Arc::new(queue));
            let (place, queue) = ((self.driver.clone(), partition), queues[partition].clone());
            let (records, deadline) = (self.records.clone(), self.limits.deadline);
            self.runtime.spawn(Worker::new(place, queue, records, deadline, round_trip).run());
        }
        self.queues.store(Arc::new(queues));
    }
}

impl<D> Drop for Pipeline<D> {
    fn drop(&mut self) {
        self.queues.load().iter().for_each(|queue| queue.close());
    }
}
