//! One decision's dealings with a remote store, under one deadline.

use tokio::sync::oneshot::error::TryRecvError;
use tokio::time::{Instant, timeout_at};

use super::{Limiter, fallback};
use crate::backend::{Answer, Failure, Operation, PendingAnswer, RemoteStore};
use crate::clock::Micros;
use crate::decision::{self, Origin, Outcome, Reading};
use crate::identity::Key;
use crate::limit::OnFailure;

pub(super) struct Errand<'a> {
    pub(super) store: &'a dyn RemoteStore,
    pub(super) on_failure: OnFailure,
    pub(super) limiter: &'a Limiter,
    pub(super) deadline: Instant,
}

/// Indices of the outcomes that go in one operation.
type Group = Vec<usize>;

impl Errand<'_> {
    /// Fills in the outcomes, of which there is at least one, and returns the time.
    pub(super) async fn decide(&self, outcomes: &mut [Outcome]) -> Micros {
        if self.store.is_atomic_across_keys() {
            let answer = self.ask(outcomes).await;
            return self.accept(answer, outcomes);
        }
        Box::pin(self.decide_in_groups(outcomes)).await
    }

    async fn ask(&self, outcomes: &[Outcome]) -> Result<Answer, Failure> {
        let pending = self.store.submit(Operation::Decide(outcomes), self.deadline);
        let answer = wait(self.store, pending, &outcomes[0].key, self.deadline);
        self.limiter.0.observer.time_backend(answer).await
    }

    fn accept(&self, answer: Result<Answer, Failure>, outcomes: &mut [Outcome]) -> Micros {
        match answer {
            Ok(Answer { now, readings }) => {
                outcomes.iter_mut().zip(readings).for_each(|(one, reading)| one.reading = reading);
                now
            }
            Err(failure) => {
                fallback::decide(outcomes, &failure, self.on_failure, &self.limiter.0.memory)
            }
        }
    }

    /// For a cluster, where only the limits of one key share a slot. After a denial the later keys
    /// are still judged, though not charged, so that the wait is the longest of all.
    async fn decide_in_groups(&self, outcomes: &mut [Outcome]) -> Micros {
        let (mut now, mut admitted, mut charged) = (0, true, Group::new());
        let mut groups = grouped(outcomes, 0..outcomes.len(), |outcome| &outcome.key);
        while let Some(indices) = groups.pop() {
            let mut group: Vec<_> = indices.iter().map(|&index| outcomes[index].clone()).collect();
            if !admitted {
                group.iter_mut().for_each(|outcome| outcome.demand.take = 0);
            }
            let answer = self.ask(&group).await;
            if matches!(answer, Err(Failure::Scattered)) {
                let by_counter = grouped(outcomes, indices.clone(), |one| one.counter);
                if by_counter.len() > 1 {
                    groups.extend(by_counter);
                    continue;
                }
            }
            now = self.accept(answer, &mut group);
            admitted &= decision::admits(&group);
            for (index, outcome) in indices.into_iter().zip(group) {
                if admitted && outcome.demand.take > 0 && !outcome.is_denied() {
                    charged.push(index);
                }
                outcomes[index] = outcome;
            }
        }
        if !admitted {
            self.give_back(outcomes, charged).await;
        }
        now
    }

    /// The denial cache is left alone, since a charge and its refund change nothing.
    async fn give_back(&self, outcomes: &mut [Outcome], charged: Group) {
        // The refunds are still worth sending when the caller has no time left to wait for them.
        let send_by = Instant::now() + self.store.patience();
        let mut refunds = Vec::new();
        for index in charged {
            let refund = Operation::Refund(&outcomes[index], outcomes[index].demand.take);
            match outcomes[index].reading.origin {
                Origin::Backend => refunds.push((index, self.store.submit(refund, send_by))),
                Origin::Local => {
                    let (_, refunded) = self.limiter.0.memory.perform(refund);
                    outcomes[index].reading =
                        Reading { origin: Origin::Local, ..refunded[0].reading };
                }
                Origin::Uncounted => {}
            }
        }
        for (index, pending) in refunds {
            if let Ok(answer) = wait(self.store, pending, &outcomes[index].key, self.deadline).await
            {
                outcomes[index].reading = answer.readings[0];
            }
        }
    }
}

pub(super) async fn wait(
    store: &dyn RemoteStore,
    pending: Result<PendingAnswer, Failure>,
    key: &Key,
    deadline: Instant,
) -> Result<Answer, Failure> {
    let mut pending = pending?;
    // A timer starts only when there is something to wait for.
    let answer = match pending.try_recv() {
        Err(TryRecvError::Empty) => timeout_at(deadline, pending).await.ok().and_then(Result::ok),
        ready => ready.ok(),
    };
    answer.unwrap_or_else(|| Err(store.blame_silence(key)))
}

/// A stack of groups, which pops in order of first use. Groups of only shadow limits pop last, so
/// that their shard cannot spend an enforced limit's time.
fn grouped<'a, T: PartialEq>(
    outcomes: &'a [Outcome],
    indices: impl IntoIterator<Item = usize>,
    shared: impl Fn(&'a Outcome) -> T,
) -> Vec<Group> {
    let mut groups: Vec<Group> = Vec::new();
    for index in indices {
        match groups
            .iter_mut()
            .find(|group| shared(&outcomes[group[0]]) == shared(&outcomes[index]))
        {
            Some(group) => group.push(index),
            None => groups.push(vec![index]),
        }
    }
    groups.sort_by_key(|group| group.iter().all(|&index| outcomes[index].demand.shadow));
    groups.reverse();
    groups
}
