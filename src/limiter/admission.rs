//! An admitted decision with its receipts.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use super::unkept::Watch;
use super::{Hold, Limiter, Meter, Receipt};
use crate::clock::Micros;
use crate::counter::{Check, Status};
use crate::decision::{Decision, Outcome};

/// An admitted [`Decision`], and the [`Receipt`]s to settle it with. Clones share the receipts.
///
/// [`Limiter::reserve`] returns one, which also keeps the units [in flight](crate::Quota::in_flight)
/// until its last clone is dropped. A layer puts one in the request's extensions when a rule
/// [with a receipt](crate::Rule::with_receipt) applied. In axum it is also an extractor, which never
/// fails: a request that was exempt or unlimited gets one with no receipts.
///
/// ```
/// use tower_quota::Admission;
///
/// async fn search(admission: Admission) -> &'static str {
///     let mut rows = admission.take_joint_meter(["rows"]);
///     rows.add(30);
///     "30 rows"
/// }
/// let app: axum::Router = axum::Router::new().route("/", axum::routing::get(search));
/// #
/// # let request = tower::ServiceExt::oneshot(app, http::Request::new(axum::body::Body::empty()));
/// # assert_eq!(tokio::runtime::Runtime::new().unwrap().block_on(request).unwrap().status(), 200);
/// ```
#[derive(Clone, Debug)]
pub struct Admission(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// First, so that the time it measures does not include dropping the rest.
    _watch: Option<Watch>,
    decision: Decision,
    /// In the order of the outcomes.
    receipts: Mutex<Vec<Option<Receipt>>>,
    /// That of another layer, which this one replaced in the request's or the response's extensions.
    replaced: OnceLock<Admission>,
    _hold: Option<Hold>,
}

impl Admission {
    /// Issues a receipt for each check that wants one.
    pub(crate) fn new(
        limiter: &Limiter,
        checks: &[Check<'_>],
        statuses: &[Status],
        waited: Micros,
        hold: Option<Hold>,
    ) -> Self {
        let issue = |(check, status)| Receipt::new(limiter, check, status);
        let receipts = Mutex::new(checks.iter().zip(statuses).map(issue).collect());
        Self(Arc::new(Shared {
            decision: limiter.decision(checks, statuses, waited),
            receipts,
            replaced: OnceLock::new(),
            _watch: hold.as_ref().and_then(|_| limiter.0.mistakes.unkept.watch(checks)),
            _hold: hold,
        }))
    }

    /// For a request that no limit applied to.
    #[cfg(feature = "axum")]
    pub(crate) fn unlimited() -> Self {
        let decision = Decision::empty(crate::clock::since_epoch(std::time::SystemTime::now()));
        let (receipts, replaced) = Default::default();
        Self(Arc::new(Shared { decision, receipts, replaced, _watch: None, _hold: None }))
    }

    /// Keeps the receipts of another layer's admission within reach.
    pub(crate) fn take_the_place_of(&self, replaced: Option<Self>) {
        if let Some(replaced) = replaced {
            self.0.replaced.get_or_init(|| replaced);
        }
    }

    /// The decision that admitted the request.
    pub fn decision(&self) -> &Decision {
        &self.0.decision
    }

    /// Takes the receipt of the limit of this name. If several charges have the name, each call
    /// takes the next. The receipts of the other layers around a request are found too.
    ///
    /// `None` if it was taken already, or if the limit charged nothing: it did not apply, its cost
    /// was 0 and not an estimate, its quota is in flight, or it is a shadow that would have denied.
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
    /// assert_eq!(admission.take_receipt("tokens").map(|receipt| receipt.cost()), Some(400));
    /// assert!(admission.take_receipt("tokens").is_none());
    /// # Ok(())
    /// # }
    /// ```
    pub fn take_receipt(&self, name: &str) -> Option<Receipt> {
        self.take_named(name, |outcome| outcome.status.needs_room())
    }

    /// Takes the receipt of the limit of this name as a [`Meter`], even if its cost was 0.
    ///
    /// Take it before the handler responds. `None` as for [`take_receipt`](Self::take_receipt).
    pub fn take_meter(&self, name: &str) -> Option<Meter> {
        self.take_named(name, |_| true).map(|receipt| Meter::new([receipt]))
    }

    /// Takes one [`Meter`] for all the charges of these limits, which count the same units, such as tokens
    /// in a minute and in a month, or a user's and a team's. It settles each of them to its sum.
    ///
    /// A name for which [`take_meter`](Self::take_meter) would give `None` is left out, and with none left
    /// the meter does nothing. So this suits one limit too, in a handler that exempt requests also reach. A
    /// layer logs a warning if no handler ever takes the meter of one of its metered rules.
    ///
    /// ```
    /// use tower_quota::{Charge, Limit, Limiter, MemoryBackend, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let limiter = Limiter::new(MemoryBackend::new());
    /// let daily = Limit::new("daily", Quota::per_day(1_000))?;
    /// let monthly = Limit::new("monthly", Quota::per_month(9_000))?;
    ///
    /// let estimates = [&daily, &monthly].map(|limit| Charge::new(limit, "ada").cost(500).metered());
    /// let mut meter = limiter.reserve(estimates).await?.take_joint_meter(["daily", "monthly"]);
    /// meter.add(120);
    /// drop(meter);
    ///
    /// assert_eq!(limiter.usage(&daily, "ada").await?.used(), 120);
    /// assert_eq!(limiter.usage(&monthly, "ada").await?.used(), 120);
    /// # Ok(())
    /// # }
    /// ```
    pub fn take_joint_meter(&self, names: impl IntoIterator<Item: AsRef<str>>) -> Meter {
        let all_named = |name| {
            std::iter::from_fn(move || self.take_named(AsRef::<str>::as_ref(&name), |_| true))
        };
        Meter::new(names.into_iter().flat_map(all_named))
    }

    fn take_named(&self, name: &str, is_wanted: fn(&Outcome) -> bool) -> Option<Receipt> {
        let outcomes = self.0.decision.outcomes().iter().enumerate();
        let mut named =
            outcomes.filter(|(_, outcome)| outcome.name() == name && is_wanted(outcome));
        let own = named.find_map(|(index, _)| self.take_receipt_at(index));
        own.or_else(|| self.0.replaced.get()?.take_named(name, is_wanted))
    }

    pub(crate) fn take_receipt_at(&self, index: usize) -> Option<Receipt> {
        self.0.receipts.lock().unwrap_or_else(PoisonError::into_inner).get_mut(index)?.take()
    }
}
