//! The handle that users call.

mod admission;
mod asking;
mod builder;
mod fallback;
mod health;
mod hold;
mod meter;
mod mistakes;
mod observer;
mod pacing;
mod receipt;
mod remote;
#[cfg(feature = "metrics")]
mod series;
mod synchronous;
mod tuning;
mod unblock;
mod unkept;
mod waiting;

use std::sync::Arc;

pub use admission::Admission;
pub(crate) use asking::NeedsBackend;
pub use builder::LimiterBuilder;
use futures_util::{StreamExt, stream};
pub use health::Health;
pub use hold::Hold;
pub use meter::Meter;
pub(crate) use mistakes::Claim;
use mistakes::Mistakes;
use observer::Observer;
pub use receipt::{Receipt, Settlement};
use remote::Remote;
use smallvec::SmallVec;
pub use unblock::Unblocked;
use waiting::Queues;
pub(crate) use waiting::{Client, Tuned, WaitOptions, Waited, longest};

use crate::backend::{Backend, MemoryCounters};
use crate::counter::{Check, Checks, Op};
use crate::decision::{Decision, Denial, Outcome};
use crate::error::Error;
use crate::identity::Key;
use crate::limit::{Charge, Limit};
use crate::settings::{Declaration, Tuner};

/// Decides whether requests may go ahead. It needs no HTTP, and clones share everything.
///
/// | Verb | Charges | Waits for room | Holds units in flight | Gives receipts | In an outage |
/// |---|---|---|---|---|---|
/// | [`check`](Self::check), [`check_all`](Self::check_all), [`check_each`](Self::check_each) | if it fits | | | | The [policy](crate::OnFailure) decides |
/// | [`check_sync`](Self::check_sync), [`check_all_sync`](Self::check_all_sync) | if it fits | | | | They are for the memory backend only |
/// | [`hold`](Self::hold) | if it fits | | yes | | The policy decides |
/// | [`reserve`](Self::reserve) | if it fits | | yes | yes | The policy decides |
/// | [`acquire`](Self::acquire) | when it fits | yes | yes | yes | The policy decides, and may have it wait for this replica's share |
/// | [`charge`](Self::charge) | even past the limit | | | | The charge is kept, and sent later |
/// | [`peek`](Self::peek), [`peek_all`](Self::peek_all) | | | | | The policy answers |
/// | [`usage`](Self::usage) | | | | | An error |
/// | [`pause`](Self::pause), [`reset`](Self::reset) | | | | | An error, though a policy that limits locally obeys |
/// | [`unblock`](Self::unblock) | | | | | An error |
///
/// To operate a limiter, there are [`apply`](Self::apply), [`top_keys`](Self::top_keys),
/// [`health`](Self::health) and [`flush`](Self::flush).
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
    memory: MemoryCounters,
    remote: Option<Remote>,
    observer: Observer,
    mistakes: Mistakes,
    queues: Arc<Queues>,
    tuner: Tuner,
    _direct_limits: Declaration,
}

impl Limiter {
    /// A limiter with the default settings.
    pub fn new(backend: impl Backend) -> Self {
        Self::builder(backend).build()
    }

    /// Settings for a limiter.
    pub fn builder(backend: impl Backend) -> LimiterBuilder {
        LimiterBuilder::new(backend.into_counters().0)
    }

    /// Charges one unit to `key`, if it fits.
    ///
    /// A check returns nothing that could hold units, so under a quota
    /// [in flight](crate::Quota::in_flight) it is always denied, and logs why. Call
    /// [`hold`](Self::hold) instead.
    ///
    /// If it is cancelled, the charge is withdrawn unless it has been sent to the backend, and stands
    /// if it has.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_quota::{Limit, Limiter, ManualClock, MemoryBackend, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let limiter = Limiter::new(MemoryBackend::new().clock(ManualClock::new()));
    /// let searches = Limit::new("searches", Quota::per_minute(1))?;
    ///
    /// assert!(limiter.check(&searches, "ada").await.is_admitted());
    /// assert_eq!(limiter.check(&searches, "ada").await.retry_after(), Some(Duration::from_secs(60)));
    /// assert!(limiter.check(&searches, "grace").await.is_admitted());
    /// # Ok(())
    /// # }
    /// ```
    pub async fn check(&self, limit: &Limit, key: impl Into<Key>) -> Decision {
        if self.is_in_memory() {
            return self.check_in_memory(limit, key);
        }
        let key = key.into();
        let Some(limit) = self.tuned(limit, &key) else { return self.observed(&[], &[], 0) };
        let mut checks = [Check::one_unit(&limit, &key)];
        self.0.mistakes.refuse_unheld(&mut checks);
        self.ask_and(&checks, |statuses| self.observed(&checks, statuses, 0)).await
    }

    /// Makes all of the charges, or none.
    ///
    /// A call of more than 64 charges is denied as one that can never be admitted. Cancelling it is
    /// as for [`check`](Self::check), and never leaves some of the charges made.
    ///
    /// ```
    /// use tower_quota::{Charge, Limit, Limiter, MemoryBackend, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let limiter = Limiter::new(MemoryBackend::new());
    /// let per_user = Limit::new("per-user", Quota::per_day(10))?;
    /// let per_team = Limit::new("per-team", Quota::per_day(3))?;
    ///
    /// let charges = [Charge::new(&per_user, "ada").cost(5), Charge::new(&per_team, "engines").cost(5)];
    /// assert!(!limiter.check_all(charges).await.is_admitted());
    /// // The team's limit refused, so the user's was not charged either.
    /// assert_eq!(limiter.usage(&per_user, "ada").await?.used(), 0);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn check_all(&self, charges: impl IntoIterator<Item = Charge>) -> Decision {
        let mut charges = Charges::from_iter(charges);
        self.tune(&mut charges);
        self.0.mistakes.warn_if_never_charged(&charges);
        let mut checks = Check::of_charges(&charges);
        self.0.mistakes.refuse_unheld(&mut checks);
        self.ask_and(&checks, |statuses| self.observed(&checks, statuses, 0)).await
    }

    /// Decides any number of charges, each on its own, and answers in their order. On a shared
    /// backend they share round trips.
    ///
    /// If it is cancelled, the charges that have been sent to the backend stand, and the rest are not made.
    ///
    /// ```
    /// use tower_quota::{Charge, Decision, Limit, Limiter, MemoryBackend, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let limiter = Limiter::new(MemoryBackend::new());
    /// let emails = Limit::new("emails", Quota::per_day(1))?;
    ///
    /// let recipients = ["ada", "grace", "ada"];
    /// let decisions = limiter.check_each(recipients.map(|name| Charge::new(&emails, name))).await;
    /// let may_send: Vec<_> = decisions.iter().map(Decision::is_admitted).collect();
    /// assert_eq!(may_send, [true, true, false]);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn check_each(&self, charges: impl IntoIterator<Item = Charge>) -> Vec<Decision> {
        let charges: Vec<_> = charges.into_iter().collect();
        let checks = stream::iter(charges).map(|charge| self.check_all([charge]));
        let at_once = self.0.remote.as_ref().map_or(1, |it| it.counters.useful_concurrency());
        checks.buffered(at_once).collect().await
    }

    /// [`check_all`](Self::check_all), with a [`Receipt`] for each charge to settle it later. Units
    /// [in flight](crate::Quota::in_flight) have none, and are held until the [`Admission`] is dropped.
    ///
    /// If it is cancelled, whatever it turns out to have charged is given back.
    ///
    /// # Errors
    ///
    /// If the request is denied.
    ///
    /// # Example
    ///
    /// ```
    /// use tower_quota::{Charge, Limit, Limiter, MemoryBackend, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let limiter = Limiter::new(MemoryBackend::new());
    /// let tokens = Limit::new("tokens", Quota::per_day(1_000))?;
    ///
    /// let admission = limiter.reserve([Charge::new(&tokens, "ada").cost(400)]).await?;
    /// // The work turns out to need only 150.
    /// admission.take_receipt("tokens").unwrap().settle(150).await?;
    /// assert_eq!(limiter.usage(&tokens, "ada").await?.used(), 150);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn reserve(
        &self,
        charges: impl IntoIterator<Item = Charge>,
    ) -> Result<Admission, Denial> {
        let mut charges = Charges::from_iter(charges);
        self.tune(&mut charges);
        let mut checks = Check::of_charges(&charges);
        checks.iter_mut().for_each(|check| check.wants_receipt = true);
        self.ask_and(&checks, |statuses| self.admission(&checks, statuses, 0)).await
    }

    /// What [`check`](Self::check) would decide, without charging or starting a lockout. Cancelling it
    /// has no effect.
    ///
    /// ```
    /// use tower_quota::{Limit, Limiter, MemoryBackend, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let limiter = Limiter::new(MemoryBackend::new());
    /// let exports = Limit::new("exports", Quota::per_day(1))?;
    ///
    /// assert!(limiter.peek(&exports, "ada").await.is_admitted());
    /// assert!(limiter.check(&exports, "ada").await.is_admitted());
    /// assert!(!limiter.peek(&exports, "ada").await.is_admitted());
    /// # Ok(())
    /// # }
    /// ```
    pub async fn peek(&self, limit: &Limit, key: impl Into<Key>) -> Decision {
        self.peek_all([Charge::new(limit, key)]).await
    }

    /// What [`check_all`](Self::check_all) would decide, without charging or starting a lockout.
    /// Cancelling it has no effect.
    pub async fn peek_all(&self, charges: impl IntoIterator<Item = Charge>) -> Decision {
        let mut charges = Charges::from_iter(charges);
        self.tune(&mut charges);
        self.peek_checks(Check::of_charges(&charges)).await
    }

    pub(crate) async fn peek_checks(&self, mut checks: Checks<'_>) -> Decision {
        checks.iter_mut().for_each(|check| *check = check.peek());
        self.decision(&checks, &self.ask(&checks).await, 0)
    }

    /// How a key's counter stands on the backend, for a usage page. It charges nothing. Under a calendar
    /// quota it also gives the [period](Outcome::period).
    ///
    /// ```
    /// use tower_quota::test_util::FaultyBackend;
    /// use tower_quota::{Limit, Limiter, MemoryBackend, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower_quota::Error> {
    /// let backend = FaultyBackend::new(MemoryBackend::new());
    /// let (limiter, daily) = (Limiter::new(backend.clone()), Limit::new("daily", Quota::per_day(9))?);
    ///
    /// limiter.charge(&daily, "ada", 4).await;
    /// assert_eq!(limiter.usage(&daily, "ada").await?.used(), 4);
    /// backend.fail();
    /// assert!(limiter.usage(&daily, "ada").await.is_err());
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// If the backend does not answer. A [`peek`](Self::peek) would give the failure policy's numbers.
    ///
    /// # Cancelling
    ///
    /// Has no effect.
    pub async fn usage(&self, limit: &Limit, key: impl Into<Key>) -> Result<Outcome, Error> {
        let key = key.into();
        let (limit, is_lifted) = self.tuned_or_lifted(limit, &key);
        let check = Check::new(&limit, &key, 1, Op::Peek { need: (!is_lifted).into() });
        let status = match &self.0.remote {
            Some(remote) => Box::pin(remote.read(check)).await?,
            None => self.0.memory.run_one(&check),
        };
        Ok(Outcome { name: limit.name.clone(), key: key.into_framed(), status })
    }

    /// Charges `cost` for work that is already done, even past the limit. A bucket carries the debt
    /// until it is repaid, and a window forgets it with the window.
    ///
    /// Once it has been polled, the charge lands even if it is cancelled. If the backend is down or has no
    /// time for it, the outcome [says so](Outcome::is_fallback) at once, and the charge is sent later.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_quota::{Limit, Limiter, ManualClock, MemoryBackend, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let limiter = Limiter::new(MemoryBackend::new().clock(ManualClock::new()));
    /// let megabytes = Limit::new("megabytes", Quota::per_second(10))?;
    ///
    /// assert_eq!(limiter.charge(&megabytes, "ada", 29).await.used(), 29);
    /// // One more fits once 20 have been repaid.
    /// assert_eq!(limiter.check(&megabytes, "ada").await.retry_after(), Some(Duration::from_secs(2)));
    /// # Ok(())
    /// # }
    /// ```
    pub async fn charge(&self, limit: &Limit, key: impl Into<Key>, cost: u64) -> Outcome {
        let key = key.into();
        let (limit, is_lifted) = self.tuned_or_lifted(limit, &key);
        let op = if is_lifted { Op::Peek { need: 0 } } else { Op::charge(cost) };
        let mut checks = [Check::new(&limit, &key, cost, op)];
        self.0.mistakes.refuse_unheld(&mut checks);
        let statuses = self.ask(&checks).await;
        Outcome { name: limit.name.clone(), key: key.into_framed(), status: statuses[0] }
    }

    /// Forgets a key's use of a limit, and its lockout. Earlier receipts then refund nothing, and
    /// earlier holds count no more. To know what there was to forget, call [`unblock`](Self::unblock).
    ///
    /// If it is cancelled, the backend's counter may or may not be reset.
    ///
    /// # Errors
    ///
    /// If the backend fails. This process's fallback counter is reset all the same.
    ///
    /// # Example
    ///
    /// ```
    /// use tower_quota::{Limit, Limiter, MemoryBackend, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let limiter = Limiter::new(MemoryBackend::new());
    /// let logins = Limit::new("logins", Quota::per_hour(5))?;
    ///
    /// limiter.charge(&logins, "ada", 5).await;
    /// limiter.reset(&logins, "ada").await?;
    /// assert_eq!(limiter.peek(&logins, "ada").await.remaining(), Some(5));
    /// # Ok(())
    /// # }
    /// ```
    pub async fn reset(&self, limit: &Limit, key: impl Into<Key>) -> Result<(), Error> {
        let key = key.into();
        self.reset_counter(&self.tuned_or_lifted(limit, &key).0, &key).await
    }

    /// For a limit that is under the settings already.
    pub(crate) async fn reset_counter(&self, limit: &Limit, key: &Key) -> Result<(), Error> {
        self.write(Check::new(limit, key, 0, Op::Reset)).await
    }

    /// Waits until the backend has dealt with the settlements made so far, by this limiter or another
    /// on the same backend. Call it before the process exits, or those still queued are lost.
    ///
    /// That covers dropped [`Settlement`]s, [`Receipt`]s and [`Hold`]s, and what cancelled calls have left to do.
    /// If the backend is silent it gives up within about five seconds. Cancelling it stops only the
    /// waiting.
    ///
    /// In an outage it first waits about a second at most for a probe. So a process that is frozen
    /// between requests, as on [AWS Lambda](crate::guide::host#aws-lambda-and-its-like), gets back to the
    /// backend.
    ///
    /// It does not cover a [`Meter`] or a [`Hold`] that is still alive, as in a stream that outlasts a
    /// server's grace period. Drop the server's runtime first, which ends such streams, and flush on
    /// another.
    ///
    /// # Errors
    ///
    /// If a settlement is lost meanwhile, or charges still wait for a backend that is out of use.
    /// [`Health::lost_settlements`] counts earlier losses too.
    ///
    /// ```
    /// use tower_quota::{Charge, Limit, Limiter, MemoryBackend, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let limiter = Limiter::new(MemoryBackend::new());
    /// let tokens = Limit::new("tokens", Quota::per_day(1_000))?;
    ///
    /// let admission = limiter.reserve([Charge::new(&tokens, "ada").cost(100)]).await?;
    /// drop(admission.take_receipt("tokens").unwrap().settle(900));
    /// limiter.flush().await?;
    /// assert_eq!(limiter.peek(&tokens, "ada").await.remaining(), Some(100));
    /// # Ok(())
    /// # }
    /// ```
    pub async fn flush(&self) -> Result<(), Error> {
        match &self.0.remote {
            Some(remote) => remote.counters.flush().await,
            None => Ok(()),
        }
    }

    /// How the backend is doing: whether it is out of use or overloaded, and what was lost. It does
    /// not wait.
    ///
    /// ```
    /// use tower_quota::test_util::FaultyBackend;
    /// use tower_quota::{Limit, Limiter, MemoryBackend, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let backend = FaultyBackend::new(MemoryBackend::new());
    /// let limiter = Limiter::new(backend.clone());
    /// let api = Limit::new("api", Quota::per_minute(60))?;
    /// assert!(!limiter.health().is_degraded());
    ///
    /// backend.fail();
    /// assert!(limiter.check(&api, "ada").await.is_fallback());
    /// assert!(limiter.health().is_degraded());
    /// # Ok(())
    /// # }
    /// ```
    pub fn health(&self) -> Health {
        Health::new(
            self.0.remote.as_ref().map(|remote| &remote.counters),
            &self.0.memory,
            self.0.queues.len(),
        )
    }
}

/// Inline, so that a call of a few charges allocates no list.
type Charges = SmallVec<[Charge; 4]>;
