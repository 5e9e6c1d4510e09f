//! A limit, and how a request supplies its key, cost and quota.

use std::collections::HashSet;
use std::{fmt, sync::Arc, time::Duration};

use http::request::Parts;
use smallvec::SmallVec;

use super::{Allowance, Count};
use crate::decision::Outcome;
use crate::error::{Error, quoted};
use crate::identity::Key;
use crate::key::{Extractor, NoPeer};
use crate::limit::{Limit, MAX_LIMITS, OnFailure};
use crate::quota::Quota;
use crate::response::Refusal;

/// Inline, so that a request under a few rules allocates nothing.
pub(super) type Outcomes = SmallVec<[Outcome; 4]>;
pub(super) type Predicate = Arc<dyn Fn(&Parts) -> bool + Send + Sync>;
type CostHook = Arc<dyn Fn(&Parts) -> u64 + Send + Sync>;
type QuotaHook = Arc<dyn Fn(&Parts, &Key) -> Allowance + Send + Sync>;

/// What a [`Rule`] does with a request that lacks its key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnMissingKey {
    /// All such requests share one counter, so leaving the key out is not a way round.
    #[default]
    Share,
    /// The rule does not apply.
    Skip,
    /// The request gets 400 or `INVALID_ARGUMENT`, and is charged to no rule.
    Reject,
}

/// A [`Limit`], and how a request supplies its key, cost and quota.
///
/// Hooks see the request's head, before the inner service does. They run in this order, and each
/// only if the rule still applies: [`when`](Self::when), the key's extractor,
/// [`quota_from`](Self::quota_from), [`cost_from`](Self::cost_from).
///
/// ```
/// use tower_quota::{Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// #[derive(Clone)]
/// struct Account {
///     id: u64,
///     hourly: Option<Quota>,
/// }
///
/// let rule = Rule::new("writes", Quota::per_hour(100), key::extension(|a: &Account| a.id))
///     .when(|request| !request.method.is_safe())
///     .quota_from(|request, _key| request.extensions.get::<Account>()?.hourly)
///     .cost_from(|request| if request.uri.path() == "/import" { 10 } else { 1 });
/// let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new())).rule(rule).build()?;
///
/// let paying = Account { id: 7, hourly: Some(Quota::per_hour(5_000)) };
/// let (head, ()) = http::Request::post("/import").extension(paying).body(())?.into_parts();
/// let decision = layer.explain(&head).await?;
/// assert_eq!((decision.outcomes()[0].cost(), decision.remaining()), (10, Some(5_000)));
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Rule {
    /// A bad name is reported when the layer is built.
    limit: Result<Limit, Error>,
    key: Extractor,
    conditions: Vec<Predicate>,
    on_missing_key: OnMissingKey,
    exempt_keys: Arc<HashSet<Key>>,
    quota: Option<QuotaHook>,
    cost: Option<CostHook>,
    pub(super) count: Count,
    pub(super) has_receipt: bool,
}

impl Rule {
    /// Charges each request one unit of `quota`, under the key that `key` takes from it.
    ///
    /// The name follows the rules of [`Limit::new`], and is checked when the layer is built.
    pub fn new(name: impl AsRef<str>, quota: Quota, key: Extractor) -> Self {
        Self::of(Limit::new(name, quota), key)
    }

    /// A rule on a limit that direct calls use too.
    pub fn from_limit(limit: Limit, key: Extractor) -> Self {
        Self::of(Ok(limit), key)
    }

    fn of(limit: Result<Limit, Error>, key: Extractor) -> Self {
        Self {
            limit,
            key,
            conditions: Vec::new(),
            on_missing_key: OnMissingKey::default(),
            exempt_keys: Arc::default(),
            quota: None,
            cost: None,
            count: Count::all(),
            has_receipt: false,
        }
    }

    /// Applies the rule only to requests that pass `predicate`, and every other one given here.
    pub fn when(mut self, predicate: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        self.conditions.push(Arc::new(predicate));
        self
    }

    /// What to do with a request that lacks the key.
    pub fn on_missing_key(mut self, action: OnMissingKey) -> Self {
        self.on_missing_key = action;
        self
    }

    /// Does not apply the rule to these keys.
    pub fn exempt_keys(mut self, keys: impl IntoIterator<Item: Into<Key>>) -> Self {
        Arc::make_mut(&mut self.exempt_keys).extend(keys.into_iter().map(Into::into));
        self
    }

    /// Takes each request's [`Allowance`] from `hook`. A plan that needs a lookup should come from
    /// an authentication layer in front, through the request's extensions.
    pub fn quota_from<A: Into<Allowance>>(
        mut self,
        hook: impl Fn(&Parts, &Key) -> A + Send + Sync + 'static,
    ) -> Self {
        self.quota = Some(Arc::new(move |request, key| hook(request, key).into()));
        self
    }

    /// Takes each request's cost from `hook`. Cost 0 is always admitted.
    pub fn cost_from(mut self, hook: impl Fn(&Parts) -> u64 + Send + Sync + 'static) -> Self {
        self.cost = Some(Arc::new(hook));
        self
    }

    /// Counts only the requests that end a certain way.
    pub fn count(mut self, count: Count) -> Self {
        self.count = count;
        self
    }

    /// Puts an [`Admission`](crate::Admission) in the request's extensions, from which the handler
    /// can read the decision and take this rule's [`Receipt`](crate::Receipt).
    ///
    /// If the handler takes the receipt before it responds, [`count`](Self::count) leaves it alone.
    pub fn with_receipt(mut self) -> Self {
        self.has_receipt = true;
        self
    }

    /// As [`Limit::lockout`].
    pub fn lockout(self, duration: Duration) -> Self {
        Self { limit: self.limit.map(|limit| limit.lockout(duration)), ..self }
    }

    /// As [`Limit::shadow`]. A shadow rule does not refuse for a missing key or peer address either.
    pub fn shadow(self) -> Self {
        Self { limit: self.limit.map(Limit::shadow), ..self }
    }

    /// As [`Limit::on_failure`].
    pub fn on_failure(self, policy: OnFailure) -> Self {
        Self { limit: self.limit.map(|limit| limit.on_failure(policy)), ..self }
    }

    /// Adds this rule's outcome, if the rule applies, and says whether it did.
    ///
    /// The outcome is filled in where it lies, because moving it costs as much as deciding it.
    #[inline(always)]
    pub(super) fn plan(&self, request: &Parts, outcomes: &mut Outcomes) -> Result<bool, Refusal> {
        let Ok(limit) = &self.limit else { return Ok(false) };
        if !self.conditions.iter().all(|applies| applies(request)) {
            return Ok(false);
        }
        let index = outcomes.len();
        outcomes.push(Outcome::keyless(limit));
        let applies = self.fill(limit, request, &mut outcomes[index])?;
        if !applies {
            outcomes.truncate(index);
        }
        Ok(applies)
    }

    #[inline(always)]
    fn fill(&self, limit: &Limit, request: &Parts, outcome: &mut Outcome) -> Result<bool, Refusal> {
        match (self.key.fill(request, &mut outcome.key), self.on_missing_key) {
            (Ok(true), _) | (Ok(false), OnMissingKey::Share) => {}
            (Ok(false), OnMissingKey::Reject) if !limit.shadow => {
                return Err(Refusal::MissingKey(limit.name.clone()));
            }
            (Err(NoPeer), _) if !limit.shadow => return Err(Refusal::NoPeer),
            _ => return Ok(false),
        }
        let key = &outcome.key;
        if !self.exempt_keys.is_empty() && self.exempt_keys.contains(key) {
            return Ok(false);
        }
        let allowance = self.quota.as_ref().map_or(Allowance::Default, |hook| hook(request, key));
        let limit = match allowance {
            Allowance::Default => limit,
            Allowance::Quota(quota) => &limit.clone().with_quota(quota),
            Allowance::Unlimited => return Ok(false),
        };
        outcome.counter = limit.counter(key);
        outcome.cost = self.cost.as_ref().map_or(1, |hook| hook(request));
        outcome.demand = limit.demand(outcome.cost, self.count.afterwards);
        Ok(true)
    }
}

pub(super) fn checked(rules: impl IntoIterator<Item = Rule>) -> Result<Vec<Rule>, Error> {
    let rules: Vec<_> = rules.into_iter().take(MAX_LIMITS + 1).collect();
    if rules.len() > MAX_LIMITS {
        return Err(Error::invalid(format!(
            "a layer has at most {MAX_LIMITS} rules; let one rule vary with `quota_from`"
        )));
    }
    let mut names = HashSet::new();
    for rule in &rules {
        let name = rule.limit.as_ref().map_err(Error::clone)?.name();
        if let Some(fault) = &rule.key.fault {
            return Err(Error::invalid(format!("in the rule {name}: {fault}")));
        }
        // The RateLimit headers compare names without case.
        if !names.insert(name.to_ascii_lowercase()) {
            return Err(Error::invalid(format!(
                "two rules are named {}; give each its own name, such as \"{name}-2\"",
                quoted(name)
            )));
        }
    }
    Ok(rules)
}

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rule = f.debug_struct("Rule");
        rule.field("limit", &self.limit).field("count", &self.count).finish_non_exhaustive()
    }
}
