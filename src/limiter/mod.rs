//! The handle that users call.

mod admission;
mod builder;
mod denial_cache;
mod errand;
mod fallback;
mod health;
#[cfg(feature = "metrics")]
mod meters;
mod observer;
mod receipt;
mod remote;

use std::sync::Arc;

pub use admission::Admission;
pub use builder::LimiterBuilder;
use futures_util::{StreamExt, stream};
pub use health::Health;
use observer::Observer;
pub use receipt::{Receipt, Settlement};
use remote::Remote;
use smallvec::SmallVec;

use crate::backend::{Backend, MemoryStore, Operation};
use crate::clock::{Clock, Micros};
use crate::decision::{Decision, Denial, Outcome, Reading, Verdict};
use crate::error::Error;
use crate::identity::{Fingerprint, Key};
use crate::limit::{Charge, Demand, Limit, MAX_LIMITS};

/// Enough to fill Redis's batches, and few enough to leave its queue to other callers.
const CONCURRENT_CHECKS: usize = 256;

/// Decides whether requests may go ahead. It needs no HTTP, and clones share everything.
///
/// A check does not fail: when the backend does, the [failure policy](crate::OnFailure) decides.
///
/// ```
/// use tower_quota::{Limit, Limiter, MemoryBackend, Quota};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let limiter = Limiter::new(MemoryBackend::new());
/// let resets = Limit::new("password-reset", Quota::per_hour(1))?;
///
/// limiter.check(&resets, "ada@example.com").await.into_result()?;
/// assert!(!limiter.check(&resets, "ada@example.com").await.is_admitted());
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Limiter(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// The backend or, beside a remote one, the fallback.
    memory: MemoryStore,
    remote: Option<Remote>,
    observer: Observer,
}

impl Limiter {
    /// A limiter with the default settings.
    pub fn new(backend: impl Backend) -> Self {
        Self::builder(backend).build()
    }

    /// Settings for a limiter.
    pub fn builder(backend: impl Backend) -> LimiterBuilder {
        LimiterBuilder::new(backend.into_store())
    }

    /// Charges one unit to `key`, if it fits.
    pub async fn check(&self, limit: &Limit, key: impl Into<Key>) -> Decision {
        let mut outcomes = [Outcome::pending(limit, key.into(), 1, false)];
        let at = self.decide(&mut outcomes).await;
        self.observe(&outcomes, at);
        Decision { outcomes: outcomes.into(), at }
    }

    /// Makes all of the charges, or none.
    ///
    /// A call of more than 64 charges is denied as one that can never be admitted.
    pub async fn check_all(&self, charges: impl IntoIterator<Item = Charge>) -> Decision {
        let mut decision = pending(charges);
        decision.at = self.decide(&mut decision.outcomes).await;
        self.observe(&decision.outcomes, decision.at);
        decision
    }

    /// Decides any number of charges, each on its own, and answers in their order. On Redis they
    /// share round trips.
    pub async fn check_each(&self, charges: impl IntoIterator<Item = Charge>) -> Vec<Decision> {
        let charges: Vec<_> = charges.into_iter().collect();
        let checks = stream::iter(charges).map(|charge| self.check_all([charge]));
        checks.buffered(CONCURRENT_CHECKS).collect().await
    }

    /// [`check`](Self::check) for code that is not async.
    ///
    /// # Errors
    ///
    /// Unless the backend is a [`MemoryBackend`](crate::MemoryBackend).
    #[inline]
    pub fn check_sync(&self, limit: &Limit, key: impl Into<Key>) -> Result<Decision, Error> {
        let key = key.into();
        let counter = limit.counter(&key);
        let Some((at, reading)) = self.admit_unobserved(counter, &limit.demand(1, false)) else {
            return self.check_one_sync(limit, key);
        };
        let outcome = Outcome::new(limit, key, counter, 1, limit.demand(1, false), reading);
        Ok(Decision { outcomes: SmallVec::from_const([outcome]), at })
    }

    #[inline(never)]
    fn check_one_sync(&self, limit: &Limit, key: Key) -> Result<Decision, Error> {
        let mut outcomes = [Outcome::pending(limit, key, 1, false)];
        let at = self.decide_at_once(&mut outcomes).ok_or_else(needs_memory)?;
        self.observe(&outcomes, at);
        Ok(Decision { outcomes: outcomes.into(), at })
    }

    #[inline(always)]
    fn admit_unobserved(&self, counter: Fingerprint, demand: &Demand) -> Option<(Micros, Reading)> {
        if self.0.observer.watches_admissions() {
            return None;
        }
        self.memory_backend()?.admit(counter, demand)
    }

    /// [`check_all`](Self::check_all) for code that is not async.
    ///
    /// # Errors
    ///
    /// Unless the backend is a [`MemoryBackend`](crate::MemoryBackend).
    pub fn check_all_sync(
        &self,
        charges: impl IntoIterator<Item = Charge>,
    ) -> Result<Decision, Error> {
        let mut decision = pending(charges);
        decision.at = self.decide_at_once(&mut decision.outcomes).ok_or_else(needs_memory)?;
        self.observe(&decision.outcomes, decision.at);
        Ok(decision)
    }

    /// [`check_all`](Self::check_all), with a [`Receipt`] for each charge to settle it later.
    ///
    /// # Errors
    ///
    /// If the request is denied.
    pub async fn reserve(
        &self,
        charges: impl IntoIterator<Item = Charge>,
    ) -> Result<Admission, Denial> {
        let decision = self.check_all(charges).await.into_result()?;
        Ok(Admission::new(self, decision, |_| true, None))
    }

    /// What [`check`](Self::check) would decide, without charging or starting a lockout.
    pub async fn peek(&self, limit: &Limit, key: impl Into<Key>) -> Decision {
        self.peek_all([Charge::new(limit, key)]).await
    }

    /// What [`check_all`](Self::check_all) would decide, without charging or starting a lockout.
    pub async fn peek_all(&self, charges: impl IntoIterator<Item = Charge>) -> Decision {
        self.peek_at(pending(charges)).await
    }

    pub(crate) async fn peek_at(&self, mut decision: Decision) -> Decision {
        decision.outcomes.iter_mut().for_each(|outcome| outcome.demand = outcome.demand.peek());
        decision.at = self.decide(&mut decision.outcomes).await;
        decision
    }

    /// Charges `cost` for work that is already done, even past the limit. A bucket carries the debt
    /// until it is repaid, and a window forgets it with the window.
    pub async fn charge(&self, limit: &Limit, key: impl Into<Key>, cost: u64) -> Outcome {
        let mut outcomes = [Outcome::pending(limit, key.into(), cost, false)];
        outcomes[0].demand = outcomes[0].demand.unconditional(cost);
        self.decide(&mut outcomes).await;
        let [outcome] = outcomes;
        outcome
    }

    /// Forgets a key's use of a limit, and its lockout. Earlier receipts then refund nothing.
    ///
    /// # Errors
    ///
    /// If the backend fails. This process's fallback counter is reset all the same.
    pub async fn reset(&self, limit: &Limit, key: impl Into<Key>) -> Result<(), Error> {
        self.reset_counter(&Outcome::pending(limit, key.into(), 1, false)).await
    }

    pub(crate) async fn reset_counter(&self, outcome: &Outcome) -> Result<(), Error> {
        self.0.memory.perform(Operation::Reset(outcome));
        match &self.0.remote {
            Some(remote) => remote.write(Operation::Reset(outcome)).await.map(drop),
            None => Ok(()),
        }
    }

    /// Whether decisions are on the backend, for a readiness check. It does not wait.
    pub fn health(&self) -> Health {
        Health::new(self.0.remote.as_ref().and_then(Remote::outage), &self.0.memory)
    }

    #[inline]
    fn memory_backend(&self) -> Option<&MemoryStore> {
        self.0.remote.is_none().then_some(&self.0.memory)
    }

    /// Fills in the outcomes and returns the time, unless that takes waiting.
    #[inline]
    pub(crate) fn decide_at_once(&self, outcomes: &mut [Outcome]) -> Option<Micros> {
        if outcomes.is_empty() || outcomes.len() > MAX_LIMITS {
            return Some(refuse_oversized(outcomes, self.0.memory.clock()));
        }
        Some(self.memory_backend()?.decide(outcomes))
    }

    pub(crate) async fn decide(&self, outcomes: &mut [Outcome]) -> Micros {
        match (self.decide_at_once(outcomes), &self.0.remote) {
            // Boxed, so that the future of a memory check stays small.
            (None, Some(remote)) => Box::pin(remote.decide(outcomes, self)).await,
            (now, _) => now.unwrap_or_default(),
        }
    }

    #[inline]
    pub(crate) fn observe(&self, outcomes: &[Outcome], at: Micros) {
        self.0.observer.decided(outcomes, at);
    }
}

/// A decision whose outcomes are yet to be filled in.
fn pending(charges: impl IntoIterator<Item = Charge>) -> Decision {
    let outcome = |it: Charge| Outcome::pending(&it.limit, it.key, it.cost, it.afterwards);
    let mut outcomes: SmallVec<_> = charges.into_iter().map(outcome).collect();
    if (2..=MAX_LIMITS).contains(&outcomes.len()) {
        pool_repeated_counters(&mut outcomes);
    }
    Decision { outcomes, at: 0 }
}

/// Charges to one counter must fit together, and not only one by one.
fn pool_repeated_counters(outcomes: &mut [Outcome]) {
    let group = |outcome: &Outcome| (outcome.counter, outcome.demand.shadow);
    let needs: SmallVec<[_; 4]> =
        outcomes.iter().map(|one| (group(one), one.demand.need)).collect();
    for (outcome, (own_group, own_need)) in outcomes.iter_mut().zip(&needs) {
        if *own_need > 0 {
            let sharing = needs.iter().filter(|(group, _)| group == own_group);
            outcome.demand.need = sharing.fold(0, |sum, (_, need)| sum.saturating_add(*need));
        }
    }
}

#[cold]
fn refuse_oversized(outcomes: &mut [Outcome], clock: &Clock) -> Micros {
    if !outcomes.is_empty() {
        let charges = outcomes.len();
        tracing::warn!(target: "tower_quota", charges, "denied a call of more than {MAX_LIMITS} charges");
    }
    outcomes.iter_mut().for_each(|outcome| outcome.reading.verdict = Verdict::Never);
    clock.now()
}

#[cold]
fn needs_memory() -> Error {
    Error::invalid("a synchronous check needs the memory backend; await `check` or `check_all`")
}
