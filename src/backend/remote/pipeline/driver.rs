//! What the pipeline needs of a particular backend.

use std::{fmt, time::Duration};

use futures_util::future::BoxFuture;
use smallvec::SmallVec;

use super::parts::Sharing;
use crate::backend::remote::{Answers, Failure, Reporter, Settings};
use crate::counter::OwnedCheck;
use crate::error::Error;
use crate::identity::Key;

/// Checks that are carried out together, or not at all.
pub(crate) type Request = SmallVec<[OwnedCheck; 1]>;

pub(crate) struct Reply {
    /// One for each request.
    pub(crate) answers: Vec<Answers>,
    pub(crate) has_written: bool,
}

impl Reply {
    pub(super) fn first_failure(&self) -> Option<&Failure> {
        self.answers.iter().flatten().find_map(|answer| answer.as_ref().err())
    }
}

/// There was no open connection, and so nothing was sent.
pub(crate) struct Disconnected;

/// Talks to one backend. Its futures run on the backends' thread, and it displays as the backend's
/// name, without credentials.
///
/// A partition is a part of the backend that can fail or be slow by itself, such as a shard. They
/// are numbered from 0, and each has its own queue and breaker.
pub(crate) trait Driver: fmt::Display + Send + Sync + 'static {
    /// Whether a partition takes one call at a time. All that waits then goes in the next call.
    const IS_SERIAL: bool = false;

    fn settings(&self) -> &Settings;

    /// What the counters of one request must have in common. `None` if any may go together.
    fn sharing(&self) -> Option<Sharing> {
        None
    }

    /// Starts one of the backend's tasks.
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        super::thread::spawn(task);
    }

    fn reporter(&self) -> Reporter {
        super::reporter()
    }

    /// How many partitions are known.
    fn partitions(&self) -> usize;

    fn partition_of(&self, key: &Key) -> usize;

    /// Replaces the partition's connection. It gives up by itself.
    fn connect(&self, partition: usize) -> impl Future<Output = Result<(), Error>> + Send;

    /// Replaces the connection, proves with a write that the partition can count, and returns that
    /// write's round trip. It gives up by itself.
    fn probe(&self, partition: usize) -> impl Future<Output = Result<Duration, Error>> + Send;

    /// Carries the requests out in their order, each at most once.
    fn run(
        &self,
        partition: usize,
        requests: &[Request],
    ) -> impl Future<Output = Result<Reply, Disconnected>> + Send;
}
