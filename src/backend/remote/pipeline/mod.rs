//! From callers on any thread to a [`Driver`] on the backends' own [`thread`].
//!
//! The [`transport`] makes a request a [`job`], or one for each of its [`parts`]. A job joins its
//! partition's [`queue`]. The partition's [`worker`] sends what waits there in
//! batches, as far as its [`send_cap`] and its [`breaker`] allow, and answers each job by its deadline.

mod breaker;
mod calls;
mod driver;
mod job;
pub(crate) mod parts;
mod queue;
mod send_cap;
mod settlements;
mod thread;
mod transport;
mod worker;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
pub(crate) use driver::{Disconnected, Driver, Reply, Request};
use futures_util::future::{FutureExt, join_all};
use job::Job;
use queue::Queue;
pub(super) use thread::restarting;
pub(crate) use thread::{reporter, runtime};
use worker::Worker;

use super::{Failure, Records, Settling};
use crate::clock::Clock;
use crate::counter::Check;
use crate::error::Error;

/// Dropping it lets the workers finish what is queued, and end.
pub(crate) struct Pipeline<D> {
    /// For the tasks that outlive a caller.
    this: Weak<Self>,
    /// The id of the process that made the pipeline. A fork of that process has no workers.
    process: u32,
    has_noticed_fork: AtomicBool,
    driver: Arc<D>,
    records: Arc<Records>,
    clock: Clock,
    /// By partition. Each has a worker.
    queues: ArcSwap<Vec<Arc<Queue>>>,
    adding_queues: Mutex<()>,
}

impl<D: Driver> Pipeline<D> {
    /// It connects when it is first used.
    pub(crate) fn new(driver: D) -> Result<Arc<Self>, Error> {
        runtime()?;
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            process: std::process::id(),
            has_noticed_fork: false.into(),
            records: Arc::new(Records::new(driver.to_string(), driver.reporter())),
            clock: driver.settings().clock(),
            driver: Arc::new(driver),
            queues: ArcSwap::default(),
            adding_queues: Mutex::default(),
        }))
    }

    /// Probes every partition now. It fails only if none can count, since the others then still serve.
    pub(crate) async fn connect(&self) -> Result<(), Error> {
        let driver = self.driver.clone();
        let probes = runtime()?.spawn(async move {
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

    /// Queues a job whose checks share a partition. `settling` is as for [`Queue::push`].
    fn submit(&self, job: Job, settling: Option<&mut Settling>) {
        if let Err(error) = self.check_process() {
            let failure = Failure::OutOfUse(error);
            let charge = job.refuse(&failure, &self.records);
            return drop(charge.and_then(|charge| charge.refuse(&failure, &self.records)));
        }
        let partition = self.driver.partition_of(&job.request[0].key);
        self.start_workers(partition + 1, |_| None);
        self.queues.load()[partition].push(job, settling, &self.records);
    }

    fn check_process(&self) -> Result<(), Error> {
        if std::process::id() == self.process {
            return Ok(());
        }
        let error = Error::unavailable(format!(
            "{} was made before a fork; make it again in the child",
            self.driver
        ));
        if !self.has_noticed_fork.swap(true, SeqCst) {
            // A forked process logs this itself, since it has no reporter thread either.
            tracing::warn!(target: "tower_quota", %error, "a backend is out of use, and the failure policy decides");
        }
        Err(error)
    }

    fn push_settlement(&self, check: Check<'_>, voids_denials: bool) -> Settling {
        let check = Check { wants_receipt: false, ..check };
        let (job, pending) =
            Job::settlement(check, voids_denials, Some(self.records.unflushed.guard()));
        let mut settling = pending.shared();
        self.submit(job, Some(&mut settling));
        settling
    }

    /// The round trip to the slowest partition, when nothing waits there.
    fn round_trip(&self) -> Duration {
        self.queues.load().iter().map(|queue| queue.state().round_trip).max().unwrap_or_default()
    }

    fn start_workers(&self, partitions: usize, round_trip: impl Fn(usize) -> Option<Duration>) {
        if self.queues.load().len() >= partitions {
            return;
        }
        let _one_at_a_time = self.adding_queues.lock().unwrap_or_else(PoisonError::into_inner);
        let mut queues = Vec::clone(&self.queues.load());
        for partition in queues.len()..partitions {
            let queue = Arc::new(Queue::new(self.driver.settings().queue_length));
            queue.state().round_trip = round_trip(partition).unwrap_or_default();
            queues.push(queue.clone());
            let (driver, records) = (self.driver.clone(), self.records.clone());
            let mut proved = round_trip(partition);
            let work = move || {
                Worker::new(
                    driver.clone(),
                    partition,
                    queue.clone(),
                    records.clone(),
                    proved.take(),
                )
                .run()
            };
            self.driver.spawn(restarting(work).boxed());
        }
        self.queues.store(Arc::new(queues));
    }
}

impl<D> Drop for Pipeline<D> {
    fn drop(&mut self) {
        if std::process::id() == self.process {
            self.queues.load().iter().for_each(|queue| queue.close());
        }
    }
}
