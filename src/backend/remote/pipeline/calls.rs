//! The batches that have been sent to one partition, and not yet answered.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt};
use futures_util::stream::{FuturesUnordered, StreamExt};

use super::driver::{Disconnected, Driver, Reply, Request};
use super::job::{Caller, Job, JobKind};
use crate::backend::remote::Failure;
use crate::clock::Instant;

/// A call outlasts its callers' deadline by this, because a backend that stalls may drop the commands
/// of a connection that closes, settlements among them.
const GRACE: Duration = Duration::from_secs(5);

/// How a call ended: `None` if no reply ever came.
pub(super) type Ending = Option<Result<Reply, Disconnected>>;

pub(super) struct Calls {
    deadline: Duration,
    running: FuturesUnordered<BoxFuture<'static, (u64, Vec<Request>, Ending)>>,
    /// In the order they were sent.
    calls: VecDeque<(Call, Vec<Caller>)>,
    next_number: u64,
}

pub(super) struct Call {
    number: u64,
    pub(super) sent: Instant,
    pub(super) checks: usize,
    /// The checks that were unanswered already.
    pub(super) ahead: usize,
    /// Whether the call's connection has been given up. Such a call takes no room under the send cap, and
    /// its end tells nothing of the partition's health.
    pub(super) is_abandoned: bool,
    /// When the first of its callers must be told.
    expires: Option<Instant>,
}

/// What is unanswered on the present connection.
#[derive(Clone, Copy, Default)]
pub(super) struct Unanswered {
    pub(super) calls: usize,
    pub(super) checks: usize,
    pub(super) last_sent: Option<Instant>,
}

impl Calls {
    pub(super) fn new(deadline: Duration) -> Self {
        Self { deadline, running: FuturesUnordered::new(), calls: VecDeque::new(), next_number: 0 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub(super) fn unanswered(&self) -> Unanswered {
        let current = self.calls.iter().filter(|(call, _)| !call.is_abandoned);
        current.fold(Unanswered::default(), |so_far, (call, _)| Unanswered {
            calls: so_far.calls + 1,
            checks: so_far.checks + call.checks,
            last_sent: Some(call.sent),
        })
    }

    pub(super) fn start(&mut self, driver: Arc<impl Driver>, partition: usize, batch: Vec<Job>) {
        let (requests, callers): (Vec<_>, Vec<_>) =
            batch.into_iter().map(|job| (job.request, job.caller)).unzip();
        let (number, sent, time_limit) = (self.next_number, Instant::now(), self.deadline + GRACE);
        let call = Call {
            number,
            sent,
            checks: requests.iter().map(Request::len).sum(),
            ahead: self.unanswered().checks,
            is_abandoned: false,
            expires: callers.iter().map(|caller| waiting_since(caller, sent) + self.deadline).min(),
        };
        self.next_number += 1;
        self.calls.push_back((call, callers));
        let run = async move {
            let ending = tokio::time::timeout(time_limit, driver.run(partition, &requests)).await;
            (number, requests, ending.ok())
        };
        self.running.push(run.boxed());
    }

    pub(super) fn poll_ended(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<(Call, impl DoubleEndedIterator<Item = Job> + use<>, Ending)> {
        let Some((number, requests, ending)) = ready!(self.running.poll_next_unpin(cx)) else {
            return Poll::Pending;
        };
        let position = self.calls.partition_point(|(call, _)| call.number < number);
        let (call, callers) = self.calls.remove(position).expect("a running call is listed");
        let jobs = requests.into_iter().zip(callers);
        Poll::Ready((call, jobs.map(|(request, caller)| Job { request, caller }), ending))
    }

    pub(super) fn abandon(&mut self) {
        self.calls.iter_mut().for_each(|(call, _)| call.is_abandoned = true);
    }

    pub(super) fn next_expiry(&self) -> Option<Instant> {
        self.calls.iter().filter_map(|(call, _)| call.expires).min()
    }

    /// Fails the callers whose time is up. Their calls go on.
    pub(super) fn expire(&mut self, now: Instant, failure: &Failure) {
        let due =
            self.calls.iter_mut().filter(|(call, _)| call.expires.is_some_and(|at| at <= now));
        for (call, callers) in due {
            call.expires = None;
            for caller in callers.iter_mut().filter(|caller| caller.is_waiting()) {
                let expires = waiting_since(caller, call.sent) + self.deadline;
                if expires <= now {
                    caller.fail(failure);
                } else {
                    call.expires = Some(call.expires.map_or(expires, |first| first.min(expires)));
                }
            }
        }
    }
}

/// When a caller's deadline began. A settlement may queue for any time, so its deadline begins only as it
/// is sent.
fn waiting_since(caller: &Caller, sent: Instant) -> Instant {
    match caller.kind {
        JobKind::Decision | JobKind::Turn => caller.submitted,
        JobKind::Settlement { .. } => sent,
    }
}
