//! The jobs that wait for one partition. Callers add them, and its worker takes them.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::sync::oneshot;

use super::job::{Job, JobKind};
use super::settlements::Settlements;
use crate::backend::remote::{Failure, Records, Settling};
use crate::clock::Instant;
use crate::error::Error;

pub(super) struct Queue {
    max_decisions: usize,
    state: Mutex<Contents>,
}

#[derive(Default)]
pub(super) struct Contents {
    decisions: Decisions,
    /// The decisions of waiters whose turn it is. Waiters can afford a delay, so these get only a share of
    /// each batch.
    turns: Decisions,
    settlements: Settlements,
    /// The cause of the present outage, if there is one. Only charges stay queued through it.
    pub(super) outage: Option<Error>,
    /// The flushes that wait for a probe to begin.
    pub(super) probe_askers: Vec<oneshot::Sender<()>>,
    /// The bare round trip, for callers that plan ahead.
    pub(super) round_trip: Duration,
    /// Whether the backend's last handle is gone.
    pub(super) is_closed: bool,
    /// The worker's waker, and the length of the queue at which to wake it.
    sleeper: Option<(Waker, usize)>,
}

/// The oldest first.
#[derive(Default)]
struct Decisions(VecDeque<Job>);

impl Queue {
    pub(super) fn new(max_decisions: usize) -> Self {
        Self { max_decisions, state: Mutex::default() }
    }

    /// Queues the job, or refuses it. For a settlement, `settling` is the future of its answer. If the
    /// settlement is merged into an earlier one, that future is replaced with the earlier one's.
    pub(super) fn push(&self, mut job: Job, settling: Option<&mut Settling>, records: &Records) {
        let mut state = self.state();
        let is_settlement = matches!(job.caller.kind, JobKind::Settlement { .. });
        let failure = match state.outage.clone().map(Failure::OutOfUse) {
            Some(failure) if !(is_settlement && job.is_charge()) => failure,
            outage if is_settlement => {
                // The job's caller is not yet waiting on it, so this wakes nobody while the lock is held.
                outage.iter().for_each(|failure| job.park(failure));
                match (state.settlements.merge(&job), settling) {
                    (Some(Some(merged)), Some(settling)) if outage.is_none() => {
                        return *settling = merged;
                    }
                    (Some(_), _) => return,
                    (None, _) if state.settlements.is_full() && !job.is_renewal() => {
                        outage.unwrap_or(Failure::SHED)
                    }
                    (None, settling) => {
                        state.settlements.push_back(job, settling.as_deref());
                        return wake_if_due(state);
                    }
                }
            }
            _ if state.decisions_of(job.caller.kind).0.len() >= self.max_decisions => Failure::SHED,
            _ => {
                state.decisions_of(job.caller.kind).insert(job);
                return wake_if_due(state);
            }
        };
        drop(state);
        self.refuse([job], &failure, records);
    }

    /// Resolves when the next probe to begin has ended. If the partition is in use, it resolves at once.
    pub(super) fn next_probe(&self) -> oneshot::Receiver<()> {
        let (asker, ended) = oneshot::channel();
        let mut state = self.state();
        if state.outage.is_some() {
            state.probe_askers.retain(|asker| !asker.is_closed());
            state.probe_askers.push(asker);
            drop(state);
            self.wake();
        }
        ended
    }

    pub(super) fn refuse(
        &self,
        jobs: impl IntoIterator<Item = Job>,
        failure: &Failure,
        records: &Records,
    ) {
        for settlement in jobs.into_iter().filter_map(|job| job.refuse(failure, records)) {
            self.push(settlement, None, records);
        }
    }

    /// Ready when `length` jobs wait. Closing wakes the worker too.
    pub(super) fn poll_length(&self, length: usize, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = self.state();
        if state.len() >= length {
            return Poll::Ready(());
        }
        state.sleeper = Some((cx.waker().clone(), length));
        Poll::Pending
    }

    /// Has the worker look at its deadlines again. A later part of a request needs this, since its
    /// deadline began before it was queued.
    pub(super) fn wake(&self) {
        let sleeper = self.state().sleeper.take();
        sleeper.into_iter().for_each(|(worker, _)| worker.wake());
    }

    pub(super) fn close(&self) {
        self.state().is_closed = true;
        self.wake();
    }

    pub(super) fn state(&self) -> MutexGuard<'_, Contents> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn wake_if_due(mut state: MutexGuard<'_, Contents>) {
    let waiting = state.len();
    let sleeper = state.sleeper.take_if(|(_, length)| waiting >= *length);
    drop(state);
    if let Some((worker, _)) = sleeper {
        worker.wake();
    }
}

impl Contents {
    /// The jobs that can be sent, which in an outage is none.
    pub(super) fn len(&self) -> usize {
        let waiting = self.decisions.0.len() + self.turns.0.len() + self.settlements.len();
        if self.outage.is_some() { 0 } else { waiting }
    }

    pub(super) fn backlog(&self) -> usize {
        self.settlements.backlog()
    }

    /// Returns whether there was an outage.
    pub(super) fn end_outage(&mut self, records: &Records) -> bool {
        let parked = self.settlements.iter_mut().filter(|_| self.outage.is_some());
        parked.for_each(|charge| charge.unpark(records));
        self.outage.take().is_some()
    }

    pub(super) fn oldest_decision(&self) -> Option<Instant> {
        self.decisions.oldest().into_iter().chain(self.turns.oldest()).min()
    }

    /// Takes the decisions that have waited for `time` or longer.
    pub(super) fn take_older_than(&mut self, time: Duration, now: Instant) -> Vec<Job> {
        let lines = [&mut self.decisions.0, &mut self.turns.0].into_iter();
        let old = lines.flat_map(|jobs| {
            let old = jobs.partition_point(|job| job.caller.submitted + time <= now);
            jobs.drain(..old)
        });
        old.collect()
    }

    pub(super) fn take_settlements(&mut self) -> Vec<Job> {
        std::iter::from_fn(|| self.settlements.pop_front()).collect()
    }

    /// Takes jobs in the order they came, until they hold `size` checks.
    ///
    /// If some decision was submitted before `overdue`, settlements get only half of the batch, even if
    /// they came first. Waiters' turns get at least a quarter of the batch, and at most half.
    pub(super) fn take_batch(&mut self, size: usize, overdue: Option<Instant>) -> Vec<Job> {
        let (mut batch, mut taken) = (Vec::with_capacity(size.min(self.len())), 0);
        let others_share = size - self.turns.0.len().min(size / 4);
        while taken < others_share {
            let is_settlement_next = match (self.settlements.front(), self.decisions.oldest()) {
                (Some(_), decision @ Some(_)) if decision < overdue && taken >= size / 2 => false,
                (Some(settlement), Some(decision)) => settlement.caller.submitted <= decision,
                (settlement, _) => settlement.is_some(),
            };
            let job = if is_settlement_next {
                self.settlements.pop_front()
            } else {
                self.decisions.pop()
            };
            let Some(job) = job else { break };
            taken += job.request.len();
            batch.push(job);
        }
        let size = size.min(taken + size / 2);
        while taken < size
            && let Some(job) = self.turns.pop()
        {
            taken += job.request.len();
            batch.push(job);
        }
        batch
    }

    /// Returns a batch that was not sent after all.
    pub(super) fn put_back(&mut self, batch: impl DoubleEndedIterator<Item = Job>) {
        for job in batch.rev() {
            match job.caller.kind {
                JobKind::Settlement { .. } => self.settlements.push_front(job),
                kind => self.decisions_of(kind).0.push_front(job),
            }
        }
    }

    fn decisions_of(&mut self, kind: JobKind) -> &mut Decisions {
        if matches!(kind, JobKind::Turn) { &mut self.turns } else { &mut self.decisions }
    }
}

impl Decisions {
    fn oldest(&self) -> Option<Instant> {
        self.0.front().map(|job| job.caller.submitted)
    }

    /// A later part of a request is as old as the request, and so goes ahead of newer ones.
    fn insert(&mut self, job: Job) {
        let is_ahead = |other: &Job| other.caller.submitted <= job.caller.submitted;
        if self.0.back().is_none_or(is_ahead) {
            self.0.push_back(job);
        } else {
            self.0.insert(self.0.partition_point(is_ahead), job);
        }
    }

    /// Takes the oldest job, and drops any before it whose caller has left.
    fn pop(&mut self) -> Option<Job> {
        std::iter::from_fn(|| self.0.pop_front()).find(|job| !job.is_withdrawn())
    }
}
