//! Hands a request to the pipeline whole if one script call can decide it, and otherwise in parts.

use std::time::Instant;
use std::{fmt, sync::Arc};

use futures_util::FutureExt;

use super::driver::RedisDriver;
use super::parts::{self, Schedule, Sharing};
use crate::backend::remote::{self, Answers, Failure, Pending, Pipeline, Records};
use crate::backend::remote::{Settling, Transport};
use crate::clock::Clock;
use crate::counter::{Check, Checks, Op};
use crate::error::Error;

pub(super) struct RedisTransport {
    pub(super) pipeline: Arc<Pipeline<RedisDriver>>,
    clock: Clock,
}

impl RedisTransport {
    pub(super) fn new(driver: RedisDriver) -> Result<Self, Error> {
        let (clock, limits) = (driver.settings.clock(), driver.settings.limits());
        Ok(Self { pipeline: Arc::new(Pipeline::new(driver, limits)?), clock })
    }
}

impl Transport for RedisTransport {
    fn decide(&self, checks: &[Check<'_>]) -> Pending {
        let (pipeline, submitted) = (&self.pipeline, Instant::now());
        let (job, pending) = remote::Job::decision(checks, submitted, &pipeline.records);
        match pipeline.driver.sharing().filter(|sharing| !sharing.holds_for(checks)) {
            None => pipeline.submit(job),
            // As a task, so that the parts are given back even if the caller leaves between them.
            Some(sharing) => {
                pipeline.runtime.spawn(decide_in_parts(pipeline.clone(), job, sharing, submitted));
            }
        }
        pending
    }

    fn settle(&self, check: Check<'_>) -> Settling {
        self.pipeline.settle(check)
    }

    fn outage(&self) -> Option<Error> {
        self.pipeline.outage()
    }

    fn useful_concurrency(&self) -> usize {
        self.pipeline.useful_concurrency()
    }

    fn lease_terms(&self) -> Option<remote::LeaseTerms> {
        let length = self.pipeline.driver.settings.lease;
        Some(remote::LeaseTerms { length, runtime: self.pipeline.runtime })
    }

    fn clock(&self) -> &Clock {
        &self.clock
    }

    fn records(&self) -> &Records {
        &self.pipeline.records
    }
}

async fn decide_in_parts(
    pipeline: Arc<Pipeline<RedisDriver>>,
    job: remote::Job,
    sharing: Sharing,
    submitted: Instant,
) {
    let deadline = pipeline.limits.deadline;
    let schedule =
        Schedule { round_trip: pipeline.round_trip(), finish_by: submitted + deadline / 4 };
    let ask = |part: Checks<'_>| {
        let (checks, answers) = if let Op::Refund { .. } = part[0].op {
            // The refund goes on when the request has no time left to wait for it.
            let refunded = pipeline.give_back(part[0]);
            let in_time = tokio::time::timeout_at((submitted + deadline).into(), refunded);
            (1, in_time.map(|refunded| refunded.ok()?.ok()).left_future())
        } else {
            let (job, pending) = remote::Job::decision(&part, submitted, &pipeline.records);
            pipeline.submit(job);
            (part.len(), pending.map(Result::ok).right_future())
        };
        answers.map(move |it: Option<Answers>| {
            it.unwrap_or_else(|| Failure::unanswered().for_each_of(checks))
        })
    };
    let answers = parts::decide(&job.checks(), sharing, schedule, ask).await;
    pipeline.finish(job, answers);
}

impl fmt::Debug for RedisTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {:?}", self.pipeline.driver, self.pipeline.driver.settings)
    }
}
