//! What a remote backend answers.

use std::sync::Arc;

use futures_util::future::{FutureExt, Shared};
use smallvec::{SmallVec, smallvec};
use tokio::sync::oneshot;

use crate::counter::{Check, Op, Status};
use crate::error::Error;

pub(crate) type Answer = Result<Status, Failure>;
/// One for each of a request's checks. On a cluster some may fail while others do not.
pub(crate) type Answers = SmallVec<[Answer; 1]>;

/// Dropping it withdraws the request, if that is still queued.
pub(crate) type Pending = oneshot::Receiver<Answers>;
/// Shared, because settlements that were merged have one answer.
pub(crate) type Settling = Shared<Pending>;

#[derive(Clone, Debug)]
pub(crate) enum Failure {
    /// A call or a connection failed. The request may have run.
    Down(Error),
    /// The request did not run, because the backend failed before it came to it.
    Unreachable(Error),
    /// The breaker is open, so the request was not sent.
    OutOfUse(Error),
    /// The backend is well, but has more work than it can do in time. Clients can cause this.
    Overloaded { was_sent: bool },
}

/// Who asks for a decision. The default is a request that does not wait.
#[derive(Clone, Default)]
pub(crate) struct Asker {
    /// Whether it asks again after a failure, so that what a late reply has reserved must go back, and a
    /// charge that was never sent need not be kept for it.
    pub(crate) asks_again: bool,
    /// Given by a waiter whose turn it is, or for a debt. It goes behind new requests, and this is dropped as it is
    /// answered, which its queue can see even if nobody polls the waiter.
    pub(crate) turn: Option<Arc<()>>,
}

impl Failure {
    pub(crate) const SHED: Self = Self::Overloaded { was_sent: false };

    pub(crate) fn may_have_run(&self) -> bool {
        matches!(self, Self::Down(_) | Self::Overloaded { was_sent: true })
    }

    pub(crate) fn for_each_of(&self, checks: usize) -> Answers {
        smallvec![Err(self.clone()); checks]
    }

    pub(crate) fn unanswered() -> Self {
        Self::Down(Error::unavailable("the backend's task has stopped"))
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Down(error) | Failure::Unreachable(error) | Failure::OutOfUse(error) => error,
            Failure::Overloaded { .. } => {
                Error::unavailable("the backend has more work than it can do in time")
            }
        }
    }
}

/// An answer that needs no waiting.
#[cfg(feature = "test-util")]
pub(crate) fn ready(answers: Answers) -> Pending {
    let (sender, pending) = oneshot::channel();
    let _the_receiver_is_here = sender.send(answers);
    pending
}

/// Waits for the answer to a settlement.
pub(crate) fn settled(settling: Settling) -> impl Future<Output = Answer> + Send + Sync {
    settling.map(|answers| {
        answers.ok().and_then(|mut one| one.pop()).unwrap_or_else(|| Err(Failure::unanswered()))
    })
}

/// Whether the backend itself refused one of the checks.
pub(crate) fn is_refused(answers: &[Answer]) -> bool {
    answers.iter().flatten().any(Status::refuses)
}

/// The check that gives back what `check` took, if its request was not refused.
pub(crate) fn refund<'a>(check: Check<'a>, answer: &Answer) -> Option<Check<'a>> {
    let (status, units) = (answer.as_ref().ok()?, check.op.take());
    let refund = Op::Refund { units, ticket: status.ticket() };
    // Units in flight go back by their lease.
    (status.fits && units > 0 && !check.quota().is_in_flight()).then(|| check.with_op(refund))
}

/// What to give back when nobody is left to take the answers. A plain check stays charged, as it
/// would have, but a reservation's caller will never see the receipts that it is to be settled by.
pub(crate) fn refunds_if_cancelled<'a>(checks: &[Check<'a>], answers: &[Answer]) -> Vec<Check<'a>> {
    if is_refused(answers) || !checks.iter().any(|check| check.wants_receipt && check.op.need() > 0)
    {
        return Vec::new();
    }
    checks.iter().zip(answers).filter_map(|(&check, answer)| refund(check, answer)).collect()
}
