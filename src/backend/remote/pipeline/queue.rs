//! The jobs that wait for one partition. Callers add them, and its worker takes them.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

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
    /// The oldest first.
    decisions: VecDeque<Job>,
    settlements: Settlements,
    /// While there is one, nothing waits here.
    pub(super) outage: Option<Error>,
    /// The bare round trip, for callers that plan ahead.
    pub(super) round_trip: Duration,
    /// Whether the backend's last handle is gone.
    pub(super) is_closed: bool,
    /// The worker, and the length at which it has something to do.
    sleeper: Option<(Waker, usize)>,
}

impl Queue {
    pub(super) fn new(max_decisions: usize) -> Self {
        Self { max_decisions, state: Mutex::default() }
    }

    /// Queues the job, or refuses it. For a settlement, `settling` is its answer, and is replaced if
    /// it joins another.
    pub(super) fn push(&self, job: Job, settling: Option<&mut Settling>, records: &Records) {
        let mut state = self.state();
        let failure = match (&state.outage, job.caller.kind) {
            (Some(error), _) => Some(Failure::Down(error.clone())),
            (None, JobKind::Decision) => {
                (state.decisions.len() >= self.max_decisions).then_some(Failure::Overloaded)
            }
            (None, JobKind::Settlement { .. }) => match (state.settlements.merge(&job), settling) {
                (Some(merged), settling) => {
                    return settling.into_iter().for_each(|it| *it = merged.clone());
                }
                (None, _) if state.settlements.is_full() => Some(Failure::Overloaded),
                (None, settling) => {
                    state.settlements.push_back(job, settling.as_deref());
                    return wake_if_due(state);
                }
            },
        };
        match failure {
            Some(failure) => {
                drop(state);
                self.refuse([job], &failure, records);
            }
            None => {
                state.insert_decision(job);
                wake_if_due(state);
            }
        }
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

    pub(super) fn close(&self) {
        let mut state = self.state();
        state.is_closed = true;
        wake_if_due(state);
    }

    pub(super) fn state(&self) -> MutexGuard<'_, Contents> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn wake_if_due(mut state: MutexGuard<'_, Contents>) {
    let (waiting, is_closed) = (state.len(), state.is_closed);
    let sleeper = state.sleeper.take_if(|(_, length)| is_closed || waiting >= *length);
    drop(state);
    if let Some((worker, _)) = sleeper {
        worker.wake();
    }
}

impl Contents {
    pub(super) fn len(&self) -> usize {
        self.decisions.len() + self.settlements.len()
    }

    pub(super) fn oldest_decision(&self) -> Option<Instant> {
        self.decisions.front().map(|job| job.caller.submitted)
    }

    /// A later part of a request is as old as the request, and so goes ahead of newer ones.
    fn insert_decision(&mut self, job: Job) {
        let is_ahead = |other: &Job| other.caller.submitted <= job.caller.submitted;
        if self.decisions.back().is_none_or(is_ahead) {
            self.decisions.push_back(job);
        } else {
            self.decisions.insert(self.decisions.partition_point(is_ahead), job);
        }
    }

    /// Takes the decisions that have waited for `time` or longer.
    pub(super) fn take_older_than(&mut self, time: Duration, now: Instant) -> Vec<Job> {
        let old = self.decisions.partition_point(|job| job.caller.submitted + time <= now);
        self.decisions.drain(..old).collect()
    }

    pub(super) fn take_settlements(&mut self) -> Vec<Job> {
        std::iter::from_fn(|| self.settlements.pop_front()).collect()
    }

    /// Takes jobs in the order they came, until they hold `checks` checks. Once a decision was
    /// submitted before `overdue`, settlements ahead of it get only half of a batch.
    pub(super) fn take_batch(&mut self, checks: usize, overdue: Option<Instant>) -> Vec<Job> {
        let (mut batch, mut taken) = (Vec::with_capacity(checks.min(self.len())), 0);
        while taken < checks {
            let is_settlement_next = match (self.settlements.front(), self.oldest_decision()) {
                (Some(_), decision @ Some(_)) if decision < overdue && taken >= checks / 2 => false,
                (Some(settlement), Some(decision)) => settlement.caller.submitted <= decision,
                (settlement, _) => settlement.is_some(),
            };
            let job = if is_settlement_next {
                self.settlements.pop_front()
            } else {
                self.decisions.pop_front()
            };
            let Some(job) = job else { break };
            if is_settlement_next || !job.is_withdrawn() {
                taken += job.request.len();
                batch.push(job);
            }
        }
        batch
    }

    /// Returns a batch that was not sent after all.
    pub(super) fn put_back(&mut self, batch: impl DoubleEndedIterator<Item = Job>) {
        for job in batch.rev() {
            match job.caller.kind {
                JobKind::Decision => self.decisions.push_front(job),
                JobKind::Settlement { .. } => self.settlements.push_front(job),
            }
        }
    }
}
