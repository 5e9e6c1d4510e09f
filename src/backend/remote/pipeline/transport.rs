//! Hands a request to its partition whole if one call can decide it, and otherwise in parts.

use std::{fmt, sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, FutureExt, join_all};
use tokio::sync::oneshot;

use super::parts::{self, Schedule, Sharing};
use super::{Driver, Job, Pipeline};
use crate::backend::remote::{
    Answers, Asker, Failure, Pending, Records, Recovery, Settling, Transport,
};
use crate::clock::{self, Clock, Instant};
use crate::counter::{Check, Checks, Op};
use crate::error::Error;

/// What a flush allows a probe beyond the deadline.
const TIME_TO_CONNECT: Duration = Duration::from_secs(1);

impl<D: Driver> Transport for Pipeline<D> {
    fn decide(&self, checks: &[Check<'_>], asker: Asker) -> Pending {
        let (job, pending) = Job::decision(checks, asker, Instant::now(), &self.records);
        match self.driver.sharing().filter(|sharing| !sharing.holds_for(checks)) {
            None => self.submit(job, None),
            // The parts are asked in a task of their own, so that they are given back even if the caller
            // leaves between them.
            Some(sharing) => {
                let this = self.this.upgrade().expect("the caller holds a handle");
                self.spawn(this.decide_in_parts(job, sharing).boxed());
            }
        }
        pending
    }

    fn settle(&self, check: Check<'_>) -> Settling {
        self.push_settlement(check, true)
    }

    /// Asking starts the connection. A replica that reports itself unready gets no requests, so nothing
    /// else would.
    fn outage(&self) -> Option<Error> {
        self.check_process().err().or_else(|| {
            self.start_workers(self.driver.partitions(), |_| None);
            self.queues.load().iter().find_map(|queue| queue.state().outage.clone())
        })
    }

    fn backlog(&self) -> usize {
        let backlog = |()| self.queues.load().iter().map(|queue| queue.state().backlog()).sum();
        self.check_process().map_or(0, backlog)
    }

    fn recover(&self) -> Result<Recovery, Error> {
        self.check_process()?;
        let (ending, recovery) = oneshot::channel();
        if self.queues.load().iter().any(|queue| queue.state().outage.is_some()) {
            let probes = join_all(self.queues.load().iter().map(|queue| queue.next_probe()));
            let longest = TIME_TO_CONNECT + self.driver.settings().deadline;
            self.spawn(
                async move { drop((tokio::time::timeout(longest, probes).await, ending)) }.boxed(),
            );
        }
        Ok(recovery)
    }

    /// One caller is told to use half of a queue, which leaves the rest to others.
    fn useful_concurrency(&self) -> usize {
        let half_a_queue = self.driver.settings().queue_length.div_ceil(2);
        super::send_cap::initial_size(self.round_trip()).min(half_a_queue)
    }

    fn lease(&self) -> Option<Duration> {
        Some(self.driver.settings().lease)
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.driver.spawn(task);
    }

    fn clock(&self) -> &Clock {
        &self.clock
    }

    fn records(&self) -> &Records {
        &self.records
    }
}

impl<D: Driver> Pipeline<D> {
    async fn decide_in_parts(self: Arc<Self>, job: Job, sharing: Sharing) {
        let (submitted, deadline) = (job.caller.submitted, self.driver.settings().deadline);
        let schedule =
            Schedule { round_trip: self.round_trip(), finish_by: submitted + deadline / 4 };
        let ask = |part: Checks<'_>| {
            let (checks, answers) = if let Op::Refund { .. } = part[0].op {
                // The refund goes on when the request has no time left to wait for it.
                let refunded = self.push_settlement(part[0], false);
                let in_time =
                    tokio::time::timeout_at(clock::for_timer(submitted + deadline), refunded);
                (1, in_time.map(|refunded| refunded.ok()?.ok()).left_future())
            } else {
                let (job, pending) =
                    Job::decision(&part, job.caller.asker.clone(), submitted, &self.records);
                self.submit(job, None);
                // In a forked process the job is refused, and its queue may never have been made.
                if let Some(queue) = self.queues.load().get(self.driver.partition_of(part[0].key)) {
                    queue.wake();
                }
                (part.len(), pending.map(Result::ok).right_future())
            };
            answers.map(move |it: Option<Answers>| {
                it.unwrap_or_else(|| Failure::unanswered().for_each_of(checks))
            })
        };
        let answers = parts::decide(&job.checks(), sharing, schedule, ask).await;
        for refund in job.finish(answers, &self.records) {
            self.submit(refund, None);
        }
    }
}

impl<D: Driver> fmt::Debug for Pipeline<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {:?}", self.driver, self.driver.settings())
    }
}
