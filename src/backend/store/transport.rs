//! Hands each request to the pipeline whole, since a store can change any keys together.

use std::{fmt, time::Instant};

use super::driver::StoreDriver;
use crate::backend::remote::{Job, LeaseTerms, Pending, Pipeline, Records, Settling, Transport};
use crate::clock::Clock;
use crate::counter::Check;
use crate::error::Error;

pub(super) struct StoreTransport {
    pub(super) pipeline: Pipeline<StoreDriver>,
    clock: Clock,
}

impl StoreTransport {
    pub(super) fn new(driver: StoreDriver) -> Result<Self, Error> {
        let (clock, limits) = (driver.settings.clock(), driver.settings.limits());
        Ok(Self { pipeline: Pipeline::new(driver, limits)?, clock })
    }
}

impl Transport for StoreTransport {
    fn decide(&self, checks: &[Check<'_>]) -> Pending {
        let (job, pending) = Job::decision(checks, Instant::now(), &self.pipeline.records);
        self.pipeline.submit(job);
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

    fn lease_terms(&self) -> Option<LeaseTerms> {
        let length = self.pipeline.driver.settings.lease;
        Some(LeaseTerms { length, runtime: self.pipeline.runtime })
    }

    fn clock(&self) -> &Clock {
        &self.clock
    }

    fn records(&self) -> &Records {
        &self.pipeline.records
    }
}

impl fmt::Debug for StoreTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {:?}", self.pipeline.driver, self.pipeline.driver.settings)
    }
}
