//! What the limiter needs of a store that answers later, and may fail.

use std::{fmt, time::Duration};

use smallvec::SmallVec;
use tokio::{sync::oneshot, time::Instant};

use crate::clock::{Clock, Micros};
use crate::decision::{Outcome, Reading};
use crate::error::Error;
use crate::identity::Key;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Operation<'a> {
    /// Judges the demands together. Dropping the pending answer withdraws it if it is still queued.
    Decide(&'a [Outcome]),
    /// Charges the demand, even if nobody waits for the answer.
    Charge(&'a Outcome),
    /// Gives back units of the charge that made this outcome, even if nobody waits for the answer.
    Refund(&'a Outcome, u64),
    Reset(&'a Outcome),
}

impl<'a> Operation<'a> {
    pub(crate) fn outcomes(self) -> &'a [Outcome] {
        match self {
            Self::Decide(outcomes) => outcomes,
            Self::Charge(one) | Self::Refund(one, _) | Self::Reset(one) => {
                std::slice::from_ref(one)
            }
        }
    }
}

#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) now: Micros,
    /// One for each of the operation's outcomes.
    pub(crate) readings: SmallVec<[Reading; 1]>,
}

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
    /// Queues the operation at once. It is not sent after `deadline`.
    fn submit(&self, operation: Operation<'_>, deadline: Instant)
    -> Result<PendingAnswer, Failure>;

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
