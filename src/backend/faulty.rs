//! A backend that fails on demand.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt};

use super::faulty_leases::Entries;
use super::remote::{
    Answers, Asker, Failure, Pending, Records, RemoteCounters, Settling, Transport, answer,
};
use super::{Backend, Built, Counters, IntoCounters, MemoryBackend, MemoryCounters};
use crate::clock::Clock;
use crate::counter::{Check, Op};
use crate::error::Error;

/// Stands in for a shared backend, such as Redis, in a test, and fails when told to. Clones share
/// the counters and the switch.
///
/// ```
/// use tower_quota::test_util::FaultyBackend;
/// use tower_quota::{Limit, Limiter, MemoryBackend, OnFailure, Quota};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower_quota::Error> {
/// let backend = FaultyBackend::new(MemoryBackend::new());
/// let limiter = Limiter::builder(backend.clone()).on_failure(OnFailure::reject()).build();
/// let payments = Limit::new("payments", Quota::per_minute(10))?;
///
/// backend.fail();
/// assert!(limiter.check(&payments, "ada").await.into_result().unwrap_err().is_unavailable());
/// backend.recover();
/// assert!(limiter.check(&payments, "ada").await.is_admitted());
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct FaultyBackend(Arc<Switched>);

#[derive(Debug)]
struct Switched {
    memory: MemoryCounters,
    leases: Entries,
    /// No panic can leave them half-changed.
    records: AssertUnwindSafe<Records>,
    is_failing: AtomicBool,
}

impl FaultyBackend {
    /// A working backend that counts in `memory`.
    pub fn new(memory: MemoryBackend) -> Self {
        let records = AssertUnwindSafe(Records::new("the faulty backend".into()));
        Self(Arc::new(Switched {
            memory: memory.build(),
            leases: Entries::default(),
            records,
            is_failing: AtomicBool::new(false),
        }))
    }

    /// Fails every operation from now on.
    pub fn fail(&self) {
        self.0.is_failing.store(true, SeqCst);
    }

    /// Works again, with the counters that it had.
    pub fn recover(&self) {
        self.0.is_failing.store(false, SeqCst);
    }
}

impl Backend for FaultyBackend {}

impl IntoCounters for FaultyBackend {
    fn into_counters(self) -> Built {
        Built(Counters::Remote(RemoteCounters::new(self.0)))
    }
}

impl Switched {
    fn answer(&self, checks: &[Check<'_>]) -> Answers {
        // On Redis a lease that fails is sent again until it lands, which comes to the same.
        if let Some(error) = self.outage().filter(|_| checks[0].op != Op::Renew) {
            return Failure::OutOfUse(error).for_each_of(checks.len());
        }
        let statuses = self.leases.run(&self.memory, checks);
        self.records.listeners.ran(&checks[0]);
        statuses.into_iter().map(Ok).collect()
    }
}

impl Transport for Switched {
    fn decide(&self, checks: &[Check<'_>], _: Asker) -> Pending {
        answer::ready(self.answer(checks))
    }

    fn settle(&self, check: Check<'_>) -> Settling {
        let answers = self.answer(&[check]);
        if let Err(failure) = &answers[0] {
            self.records.monitor.settlements_lost(1, failure.clone().into());
        }
        answer::ready(answers).shared()
    }

    fn useful_concurrency(&self) -> usize {
        1
    }

    fn lease(&self) -> Option<Duration> {
        None
    }

    /// Every answer is ready at once, so no task of this backend ever waits.
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        task.now_or_never();
    }

    fn clock(&self) -> &Clock {
        self.memory.clock()
    }

    fn records(&self) -> &Records {
        &self.records
    }

    fn outage(&self) -> Option<Error> {
        self.is_failing.load(SeqCst).then(|| Error::unavailable("the backend was told to fail"))
    }
}
