//! A backend that fails on demand.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt};

use super::remote::{
    Answers, Asker, Failure, Pending, Records, Recovery, RemoteCounters, Settling, Transport,
    answer,
};
use super::store::{Holders, Value};
use super::{Backend, Built, Counters, IntoCounters, MemoryBackend, MemoryCounters};
use crate::clock::Clock;
use crate::counter::{Check, Checks, Op, OwnedCheck, Statuses, admits};
use crate::error::Error;
use crate::identity::Fingerprint;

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
    /// Counters in flight, as a store keeps them.
    leases: Mutex<HashMap<Fingerprint, Vec<u8>>>,
    /// No panic can leave them half-changed.
    records: AssertUnwindSafe<Records>,
    is_failing: AtomicBool,
    /// The charges that wait for it to recover.
    kept: Mutex<Vec<OwnedCheck>>,
}

impl FaultyBackend {
    /// A working backend that counts in `memory`.
    pub fn new(memory: MemoryBackend) -> Self {
        let records =
            AssertUnwindSafe(Records::new("the faulty backend".into(), Default::default()));
        Self(Arc::new(Switched {
            memory: memory.build(),
            leases: Mutex::default(),
            records,
            is_failing: AtomicBool::new(false),
            kept: Mutex::default(),
        }))
    }

    /// Fails every operation from now on.
    pub fn fail(&self) {
        self.0.is_failing.store(true, SeqCst);
    }

    /// Works again, with the counters that it had, and is charged what was kept for it.
    pub fn recover(&self) {
        self.0.is_failing.store(false, SeqCst);
        let charges = std::mem::take(&mut *self.0.kept());
        charges.iter().for_each(|charge| drop(self.0.settle(charge.as_check())));
        // Every answer is ready at once, so this never waits.
        RemoteCounters::new(self.0.clone()).write_back().now_or_never();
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
        let statuses = self.run(checks);
        self.records.listeners.ran(&checks[0]);
        statuses.into_iter().map(Ok).collect()
    }

    fn keep_if_a_charge(&self, check: Check<'_>, answers: &Answers) -> bool {
        let is_kept = answers[0].is_err() && check.op.is_charge();
        self.kept().extend(is_kept.then(|| check.into_owned()));
        is_kept
    }

    fn kept(&self) -> MutexGuard<'_, Vec<OwnedCheck>> {
        self.kept.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Rates are counted in memory, and take nothing if there is no room in flight.
    fn run(&self, checks: &[Check<'_>]) -> Statuses {
        let mut leases = self.leases.lock().unwrap_or_else(PoisonError::into_inner);
        let now = self.memory.clock().steady_now();
        let read = |bytes: Option<&Vec<u8>>| Holders::read(bytes.map_or(&[], Vec::as_slice), now);
        let judge = |check: &Check<'_>| {
            check
                .quota()
                .is_in_flight()
                .then(|| read(leases.get(&check.counter())).fits(check, now))
        };
        let judged: Vec<_> = checks.iter().map(|check| (check, judge(check))).collect();
        let has_room =
            judged.iter().all(|(check, fits)| *fits != Some(false) || check.limit.shadow);
        let rates = judged.iter().filter(|(_, fits)| fits.is_none());
        let rates: Checks<'_> =
            rates.map(|&(&it, _)| if has_room { it } else { it.taking_nothing() }).collect();
        let mut statuses = Statuses::new();
        if !rates.is_empty() {
            self.memory.run(&rates, &mut statuses);
        }
        let is_admitted = has_room && admits(&statuses);
        for (index, (check, fits)) in judged.into_iter().enumerate() {
            let Some(fits) = fits else { continue };
            let mut holders = read(leases.get(&check.counter()));
            let (status, expires) = holders.apply(check, fits, is_admitted, now);
            statuses.insert(index, status);
            match expires {
                Some(expires) if expires > now => {
                    drop(leases.insert(check.counter(), holders.to_bytes()))
                }
                Some(_) => drop(leases.remove(&check.counter())),
                None => {}
            }
        }
        statuses
    }
}

impl Transport for Switched {
    fn decide(&self, checks: &[Check<'_>], asker: Asker) -> Pending {
        let answers = self.answer(checks);
        if !asker.asks_again && checks.len() == 1 {
            self.keep_if_a_charge(checks[0], &answers);
        }
        answer::ready(answers)
    }

    fn settle(&self, check: Check<'_>) -> Settling {
        let answers = self.answer(&[check]);
        match &answers[0] {
            Ok(_) => self.records.denials.wrote(&check),
            Err(_) if self.keep_if_a_charge(check, &answers) => {}
            Err(failure) => self.records.monitor.settlements_lost(1, failure.clone().into()),
        }
        answer::ready(answers).shared()
    }

    fn backlog(&self) -> usize {
        self.kept().len()
    }

    fn recover(&self) -> Result<Recovery, Error> {
        Ok(tokio::sync::oneshot::channel().1)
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
