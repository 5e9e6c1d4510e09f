//! All that backends which answer later, and may fail, have in common.
//!
//! A limiter holds a [`RemoteCounters`], which repeats recent denials, spends prefetched units, and hands the
//! rest to a [`Transport`]. The usual transport is the `pipeline`, which sends batches through the backend's driver.

pub(crate) mod answer;
mod answer_order;
mod debts;
mod denial_cache;
mod fading;
mod flush;
mod leases;
mod lots;
mod monitor;
mod pipeline;
mod records;
mod reporter;
mod settings;
mod stored_key;
mod write_back;

use std::{fmt, sync::Arc, time::Duration};

pub(crate) use answer::{Answer, Answers, Asker, Failure, Pending, Settling};
pub(crate) use answer_order::{AnswerOrder, QuestionNumber};
use futures_util::future::BoxFuture;
pub(crate) use leases::LeasedChecks;
pub(crate) use lots::Order;
pub(crate) use monitor::Monitor;
#[cfg(any(feature = "redis", test))]
pub(crate) use pipeline::parts;
#[cfg(any(feature = "redis", feature = "postgres", feature = "postgres-sqlx-09"))]
pub(crate) use pipeline::reporter;
#[cfg(feature = "test-util")]
pub(crate) use pipeline::runtime;
pub(crate) use pipeline::{Disconnected, Driver, Pipeline, Reply, Request};
pub(crate) use records::Records;
pub(crate) use reporter::Reporter;
pub(crate) use settings::{Settings, shared_options};
pub(crate) use stored_key::stored_key;

use super::room::RoomListeners;
use crate::clock::{Clock, Micros};
use crate::counter::{Check, Status, Statuses};
use crate::error::Error;
use crate::identity::Fingerprint;

/// Its sender is dropped when the probes have ended.
pub(crate) type Recovery = tokio::sync::oneshot::Receiver<()>;

/// Carries checks to a backend. No method waits, and none needs a runtime.
pub(crate) trait Transport: fmt::Debug + Send + Sync {
    /// Starts on one request's checks. The answers come by the backend's deadline.
    fn decide(&self, checks: &[Check<'_>], asker: Asker) -> Pending;

    /// Starts on a refund or an unconditional charge, which goes ahead whether or not anyone waits.
    fn settle(&self, check: Check<'_>) -> Settling;

    /// Why the backend, or a part of it, is out of use.
    fn outage(&self) -> Option<Error>;

    /// The settlements that wait to be sent.
    fn backlog(&self) -> usize;

    /// Probes what is out of use, and ends soon. It fails if nothing can ever be sent again.
    fn recover(&self) -> Result<Recovery, Error>;

    /// How many decisions one caller may have under way, to use the distance and shed none.
    fn useful_concurrency(&self) -> usize;

    /// How long a lease lasts. `None` if the backend keeps units in flight until it is told otherwise,
    /// and answers at once.
    fn lease(&self) -> Option<Duration>;

    /// Starts a task that no runtime of the application can hold up.
    fn spawn(&self, task: BoxFuture<'static, ()>);

    /// This process's best view of the backend's time.
    fn clock(&self) -> &Clock;

    fn records(&self) -> &Records;
}

/// A handle on a remote backend. Every limiter on one backend shares its state.
#[derive(Clone, Debug)]
pub(crate) struct RemoteCounters(Arc<dyn Transport>);

impl RemoteCounters {
    pub(crate) fn new(transport: Arc<dyn Transport>) -> Self {
        Self(transport)
    }

    /// Adds the statuses and returns true, if the backend denied the checks less than `at_most` ago.
    pub(crate) fn recall(
        &self,
        checks: &[Check<'_>],
        at_most: Micros,
        statuses: &mut Statuses,
    ) -> bool {
        let recalled =
            self.0.records().denials.recall(checks, at_most, self.clock().now(), statuses);
        if recalled.is_none() {
            statuses.clear();
        }
        recalled.is_some()
    }

    /// Whether any denial of the counter is remembered.
    pub(crate) fn may_recall(&self, counter: Fingerprint) -> bool {
        self.0.records().denials.knows(counter)
    }

    /// The backend's last denial of this check, however old, while its wait lasts.
    pub(crate) fn standing_denial(&self, check: &Check<'_>) -> Option<Status> {
        self.0.records().denials.standing_denial(check, self.clock().now())
    }

    /// Asks the backend. If this is dropped, a reservation is given back and a charge still lands.
    pub(crate) async fn decide(&self, checks: &[Check<'_>], asker: Asker) -> Answers {
        self.write_back_before(checks);
        let denials = &self.0.records().denials;
        let before = denials.before_asking(checks, self.clock().now());
        let mut asking = Asking { remote: self, checks, pending: self.0.decide(checks, asker) };
        let answers = (&mut asking.pending).await;
        let answers = answers.unwrap_or_else(|_| Failure::unanswered().for_each_of(checks.len()));
        denials.learn(before, checks, &answers, self.clock());
        answers
    }

    /// Queues a refund or an unconditional charge at once. The future only waits for it.
    pub(crate) fn settle(
        &self,
        check: Check<'_>,
    ) -> impl Future<Output = Answer> + Send + Sync + use<> {
        self.0.records().denials.outdate(check.counter());
        answer::settled(self.0.settle(check))
    }

    /// Gives back the lots, and waits for the settlements that are under way.
    pub(crate) async fn flush(&self) -> Result<(), Error> {
        let Records { unflushed, monitor, .. } = self.0.records();
        let lost_before = monitor.lost_settlements();
        let _it_only_ends = self.0.recover()?.await;
        self.give_up_all_lots();
        let (released, written) = (self.flush_leases().await, self.write_back().await);
        unflushed.wait().await;
        // What was under way may have been put back, for an outage that began meanwhile.
        let rewritten = if written.is_ok() { self.write_back().await } else { written };
        unflushed.wait().await;
        self.wait_for_reports().await;
        let stranded = self.0.outage().filter(|_| self.0.backlog() > 0);
        released.and(rewritten).and(stranded.map_or(Ok(()), Err))?;
        monitor.last_loss().filter(|_| monitor.lost_settlements() > lost_before).map_or(Ok(()), Err)
    }

    /// So that a process which then exits, or is frozen, has logged what it knows.
    async fn wait_for_reports(&self) {
        /// A log writer that takes longer is blocked.
        const LONGEST: Duration = Duration::from_millis(100);

        let Some(reported) = self.monitor().reporter.backlog_ends() else { return };
        let (waiting, waited) = tokio::sync::oneshot::channel::<()>();
        self.0.spawn(Box::pin(async {
            drop((tokio::time::timeout(LONGEST, reported).await, waiting))
        }));
        let _it_only_ends = waited.await;
    }

    /// Why the failure policy is deciding requests, other than for an overload.
    pub(crate) fn trouble(&self) -> Option<Error> {
        self.0.outage().or_else(|| self.monitor().failing_calls())
    }

    pub(crate) fn pending_settlements(&self) -> usize {
        self.0.backlog() + self.0.records().debts.len()
    }

    pub(crate) fn useful_concurrency(&self) -> usize {
        self.0.useful_concurrency()
    }

    pub(crate) fn answer_order(&self) -> &AnswerOrder {
        &self.0.records().answer_order
    }

    pub(crate) fn listeners(&self) -> &RoomListeners {
        &self.0.records().listeners
    }

    pub(crate) fn monitor(&self) -> &Monitor {
        &self.0.records().monitor
    }

    #[inline]
    pub(crate) fn clock(&self) -> &Clock {
        self.0.clock()
    }
}

/// Covers a caller that leaves after its answers were sent. The transport covers one that left before.
struct Asking<'a> {
    remote: &'a RemoteCounters,
    checks: &'a [Check<'a>],
    pending: Pending,
}

impl Drop for Asking<'_> {
    fn drop(&mut self) {
        self.pending.close();
        if let Ok(answers) = self.pending.try_recv() {
            for refund in answer::refunds_if_cancelled(self.checks, &answers) {
                drop(self.remote.settle(refund));
            }
        }
    }
}
