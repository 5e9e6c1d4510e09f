//! What the limiter needs of a store that answers later, and may fail.

use std::{fmt, time::Duration};

use tokio::{sync::oneshot, time::Instant};

use crate::clock::Clock;
use crate::counter::{Check, Status};
use crate::error::Error;
use crate::identity::Key;

/// One status for each check.
pub(crate) type Answer = smallvec::SmallVec<[Status; 1]>;

#[derive(Clone, Debug)]
pub(crate) enum Failure {
    Down(Error),
    /// The store is well, but has more work than it can do in time. Clients can cause this.
    Overloaded,
    /// A slot is being moved, and the operation's counters lie on both sides. Nothing was done.
    Scattered,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Down(error) => error,
            Failure::Overloaded => Error::unavailable("too many operations are waiting for Redis"),
            Failure::Scattered => Error::unavailable("a Redis Cluster slot is being moved"),
        }
    }
}

pub(crate) type PendingAnswer = oneshot::Receiver<Result<Answer, Failure>>;

pub(crate) trait RemoteStore: fmt::Debug + Send + Sync {
    /// Queues the checks at once, to be judged together. They are not sent after `deadline`, nor
    /// if the answer is dropped, unless they are a settlement.
    fn submit(
        &self,
        checks: &[Check<'_>],
        is_settlement: bool,
        deadline: Instant,
    ) -> Result<PendingAnswer, Failure>;

    /// Why an operation on this key had no answer by its deadline.
    fn blame_silence(&self, key: &Key) -> Failure;

    /// How long a request may wait in all.
    fn patience(&self) -> Duration;

    /// Whether one operation may span several keys.
    fn is_atomic_across_keys(&self) -> bool;

    /// This process's best view of the store's time.
    fn clock(&self) -> &Clock;

    /// Why the store, or a part of it, is out of use.
    fn outage(&self) -> Option<Error>;
}
