//! A backend that answers later and may fail, behind the denial cache.

use std::{sync::Arc, time::Duration};

use tokio::sync::oneshot::error::TryRecvError;
use tokio::time::{Instant, timeout_at};

use super::denial_cache::{DenialCache, Miss};
use super::{Limiter, fallback};
use crate::backend::{Answer, Failure, PendingAnswer, RemoteStore};
use crate::clock;
use crate::counter::{self, Check, Checks, Op, Origin, Status, Statuses};
use crate::error::Error;
use crate::identity::Key;
use crate::limit::OnFailure;

/// One for each check.
type Answers = Vec<Result<Status, Failure>>;
/// Indices of the checks that go in one operation.
type Group = Vec<usize>;

#[derive(Debug)]
pub(super) struct Remote {
    store: Arc<dyn RemoteStore>,
    on_failure: OnFailure,
    cache: Arc<DenialCache>,
}

impl Remote {
    pub(super) fn new(
        store: Arc<dyn RemoteStore>,
        on_failure: OnFailure,
        cache_for: Duration,
    ) -> Self {
        Self { store, on_failure, cache: Arc::new(DenialCache::new(clock::micros(cache_for))) }
    }

    pub(super) fn outage(&self) -> Option<Error> {
        self.store.outage()
    }

    /// Adds the statuses, if the same request was denied a moment ago.
    pub(super) fn recall(&self, checks: &[Check<'_>], statuses: &mut Statuses) -> Result<(), Miss> {
        self.cache.recall(checks, statuses, self.store.clock().now())
    }

    pub(super) async fn decide(
        &self,
        checks: &[Check<'_>],
        miss: Miss,
        limiter: &Limiter,
    ) -> Statuses {
        let deadline = Instant::now() + self.store.patience();
        let answers = match self.store.is_atomic_across_keys() {
            true => spread(self.ask(checks, deadline, limiter).await, checks.len()),
            false => self.ask_in_groups(checks, deadline, limiter).await,
        };
        let mut statuses =
            fallback::complete(checks, &answers.0, self.on_failure, &limiter.0.memory);
        if !counter::admits(&statuses) {
            self.give_back(checks, &mut statuses, answers.1, deadline).await;
        }
        self.cache.learn(miss, checks, &statuses, self.store.clock());
        statuses
    }

    async fn ask(
        &self,
        checks: &[Check<'_>],
        deadline: Instant,
        limiter: &Limiter,
    ) -> Result<Answer, Failure> {
        let pending = self.store.submit(checks, false, deadline);
        limiter.0.observer.time_backend(wait(&*self.store, pending, checks[0].key, deadline)).await
    }

    /// For a cluster, where only the limits of one key share a slot. After a denial the later keys
    /// are still judged, though not charged, so that the wait is the longest of all. Also returns
    /// which checks were charged.
    async fn ask_in_groups(
        &self,
        checks: &[Check<'_>],
        deadline: Instant,
        limiter: &Limiter,
    ) -> (Answers, Group) {
        let (mut admitted, mut charged) = (true, Group::new());
        let mut answers = vec![Err(Failure::Overloaded); checks.len()];
        let mut groups = grouped(checks, 0..checks.len(), |check| check.key);
        while let Some(indices) = groups.pop() {
            let mut group: Checks<'_> = indices.iter().map(|&index| checks[index]).collect();
            for check in group.iter_mut().filter(|_| !admitted) {
                if let Op::Take { take, .. } = &mut check.op {
                    *take = 0;
                }
            }
            let answer = self.ask(&group, deadline, limiter).await;
            if matches!(answer, Err(Failure::Scattered)) {
                let by_counter = grouped(checks, indices.clone(), Check::counter);
                if by_counter.len() > 1 {
                    groups.extend(by_counter);
                    continue;
                }
            }
            admitted &= answer.as_ref().map_or(true, |statuses| counter::admits(statuses));
            for (index, answer) in indices.into_iter().zip(spread(answer, group.len()).0) {
                let fits = answer.as_ref().is_ok_and(|status| status.fits);
                if admitted && fits && checks[index].op.take() > 0 {
                    charged.push(index);
                }
                answers[index] = answer;
            }
        }
        (answers, charged)
    }

    /// The denial cache is left alone, since a charge and its refund change nothing.
    async fn give_back(
        &self,
        checks: &[Check<'_>],
        statuses: &mut [Status],
        charged: Group,
        deadline: Instant,
    ) {
        // The refunds are still worth sending when the caller has no time left to wait for them.
        let send_by = Instant::now() + self.store.patience();
        let submit = |index: usize| {
            let (check, status) = (checks[index], &statuses[index]);
            debug_assert_eq!(status.origin, Origin::Backend);
            let refund = Op::Refund { units: check.op.take(), ticket: status.ticket() };
            (index, self.store.submit(&[check.with_op(refund)], true, send_by))
        };
        for (index, pending) in charged.into_iter().map(submit).collect::<Vec<_>>() {
            if let Ok(answer) = wait(&*self.store, pending, checks[index].key, deadline).await {
                statuses[index] = answer[0];
            }
        }
    }

    /// Queues a write to one counter at once. The future only waits for it.
    pub(super) fn write(
        &self,
        check: &Check<'_>,
    ) -> impl Future<Output = Result<(), Error>> + Send + Sync + use<> {
        let deadline = Instant::now() + self.store.patience();
        let pending = self.store.submit(&[*check], check.op != Op::Reset, deadline);
        let (key, counter) = (check.key.clone(), check.counter());
        let (store, cache) = (self.store.clone(), self.cache.clone());
        // Now for a caller who will not wait, and again later for a check that overtook the write.
        cache.forget(counter);
        async move {
            let answer = wait(&*store, pending, &key, deadline).await;
            cache.forget(counter);
            Ok(answer.map(drop)?)
        }
    }
}

/// An atomic operation's answer for each check. It leaves nothing to give back.
fn spread(answer: Result<Answer, Failure>, checks: usize) -> (Answers, Group) {
    let answers = match answer {
        Ok(statuses) => statuses.into_iter().map(Ok).collect(),
        Err(failure) => vec![Err(failure); checks],
    };
    (answers, Group::new())
}

async fn wait(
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
    checks: &[Check<'a>],
    indices: impl IntoIterator<Item = usize>,
    shared: impl Fn(&Check<'a>) -> T,
) -> Vec<Group> {
    let mut groups: Vec<Group> = Vec::new();
    for index in indices {
        match groups.iter_mut().find(|group| shared(&checks[group[0]]) == shared(&checks[index])) {
            Some(group) => group.push(index),
            None => groups.push(vec![index]),
        }
    }
    groups.sort_by_key(|group| group.iter().all(|&index| checks[index].limit.shadow));
    groups.reverse();
    groups
}
