//! A limit, and how a request supplies its key, cost and quota.

use std::collections::HashSet;
use std::{fmt, sync::Arc, time::Duration};

use http::{Method, request::Parts};

use super::routes::Routes;
use super::{Allowance, Count};
use crate::clock::Micros;
use crate::error::Error;
use crate::identity::Key;
use crate::key::Extractor;
use crate::limit::{Limit, OnFailure};
use crate::quota::Quota;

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
    /// The rule does not apply. Requests that give the key more than once still share one counter.
    Skip,
    /// The request gets 400 or `INVALID_ARGUMENT`, and is charged to no rule.
    Reject,
}

/// A [`Limit`], and how a request supplies its key, cost and quota.
///
/// Hooks see the request's head, before the inner service does. They run in this order, and each
/// only if the rule still applies, after its routes and methods: [`when`](Self::when), the key's extractor,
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
    pub(super) limit: Result<Limit, Error>,
    pub(super) options: Options,
}

/// All of a rule but its limit.
#[derive(Clone)]
pub(super) struct Options {
    pub(super) key: Extractor,
    pub(super) routes: Routes,
    pub(super) conditions: Vec<Predicate>,
    pub(super) on_missing_key: OnMissingKey,
    pub(super) exempt_keys: HashSet<Key>,
    pub(super) quota: Option<QuotaHook>,
    pub(super) cost: Option<CostHook>,
    pub(super) count: Count,
    /// Whether `count` is the application's choice, which `metered` then leaves alone.
    has_own_count: bool,
    pub(super) may_overdraw: bool,
    pub(super) has_receipt: bool,
    pub(super) is_metered: bool,
    pub(super) max_wait: Micros,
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
        let options = Options {
            key,
            routes: Routes::default(),
            conditions: Vec::new(),
            on_missing_key: OnMissingKey::default(),
            exempt_keys: HashSet::new(),
            quota: None,
            cost: None,
            count: Count::all(),
            has_own_count: false,
            may_overdraw: false,
            has_receipt: false,
            is_metered: false,
            max_wait: 0,
        };
        Self { limit, options }
    }

    /// Applies the rule only to requests that pass `predicate`, and every other one given here.
    ///
    /// ```
    /// # use http::Request;
    /// # use tower_quota::{Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let writes = Rule::new("writes", Quota::per_hour(100), key::constant("all"))
    ///     .when(|request| !request.method.is_safe());
    /// # let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new())).rule(writes).build()?;
    ///
    /// let (head, ()) = Request::get("/").body(())?.into_parts();
    /// assert!(layer.explain(&head).await?.outcomes().is_empty());
    /// # Ok(())
    /// # }
    /// ```
    pub fn when(mut self, predicate: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        self.options.conditions.push(Arc::new(predicate));
        self
    }

    /// Applies the rule only to requests for this route, or for any other one given here.
    ///
    /// A route is written as in axum, with `{name}` for one segment and `{*rest}` for all that
    /// follow. A gRPC method is the route `/package.Service/Method`, and a whole service is
    /// `/package.Service/{method}`. Write the whole path, with the prefix of any nested router. A layer
    /// that is added inside that router also matches the path without the prefix. A route that is not
    /// valid is an error when the layer is built.
    ///
    /// ```
    /// # use axum::http::{Method, Request};
    /// # use axum::{Router, body::Body, routing::any};
    /// # use tower::ServiceExt;
    /// # use tower_quota::{Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let closed = Rule::new("closed", Quota::per_hour(0), key::constant("all"))
    ///     .route("/api/users/{id}")
    ///     .methods([Method::PUT, Method::DELETE]);
    /// # let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new())).rule(closed).build()?;
    /// let app = Router::new().nest("/api", Router::new().route("/users/{id}", any("ok")).layer(layer));
    ///
    /// for (request, status) in [(Request::put("/api/users/7"), 429), (Request::get("/api/users/7"), 200)] {
    ///     assert_eq!(app.clone().oneshot(request.body(Body::empty())?).await?.status(), status);
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub fn route(mut self, route: impl AsRef<str>) -> Self {
        self.options.routes.add(route.as_ref());
        self
    }

    /// Applies the rule only to requests with one of these methods. `GET` includes `HEAD`, which
    /// runs the same handler. An empty list is an error when the layer is built.
    ///
    /// ```
    /// # use http::{Method, Request};
    /// # use tower_quota::{Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let writes = Rule::new("writes", Quota::per_minute(5), key::constant("all"))
    ///     .methods([Method::POST, Method::PUT]);
    /// # let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new())).rule(writes).build()?;
    ///
    /// let (post, ()) = Request::post("/").body(())?.into_parts();
    /// assert!(layer.explain(&post).await?.outcome("writes").is_some());
    /// let (read, ()) = Request::get("/").body(())?.into_parts();
    /// assert!(layer.explain(&read).await?.outcome("writes").is_none());
    /// # Ok(())
    /// # }
    /// ```
    pub fn methods(mut self, methods: impl IntoIterator<Item = Method>) -> Self {
        self.options.routes.add_methods(methods);
        self
    }

    /// What to do with a request that lacks the key.
    ///
    /// By default all such requests share one counter, so that leaving the key out is no way round
    /// the limit.
    ///
    /// ```
    /// # use axum::{Router, body::Body, routing::get};
    /// # use http::Request;
    /// # use tower::ServiceExt;
    /// # use tower_quota::{Limiter, MemoryBackend, OnMissingKey, Quota, RateLimitLayer, Rule, key};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let rule = Rule::new("api", Quota::per_hour(100), key::header("x-api-key"))
    ///     .on_missing_key(OnMissingKey::Reject);
    /// # let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new())).rule(rule).build()?;
    /// # let app = Router::new().route("/", get("Hello")).layer(layer);
    ///
    /// assert_eq!(app.oneshot(Request::new(Body::empty())).await?.status(), 400);
    /// # Ok(())
    /// # }
    /// ```
    pub fn on_missing_key(mut self, action: OnMissingKey) -> Self {
        self.options.on_missing_key = action;
        self
    }

    /// Does not apply the rule to these keys, unless an [override](crate::Settings::override_key) names one.
    ///
    /// A key keeps its source, so plain text never equals a header's value: name that with
    /// [`Key::header`], [`Key::bearer_token`] or [`Key::query`]. The mistake is logged.
    ///
    /// ```
    /// # use http::Request;
    /// # use tower_quota::{Key, Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let closed = Rule::new("closed", Quota::per_hour(0), key::header("x-api-key"))
    ///     .exempt_keys([Key::header("x-api-key", "internal")]);
    /// # let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new())).rule(closed).build()?;
    ///
    /// let (head, ()) = Request::get("/").header("x-api-key", "internal").body(())?.into_parts();
    /// assert!(layer.explain(&head).await?.is_admitted());
    /// # Ok(())
    /// # }
    /// ```
    pub fn exempt_keys(mut self, keys: impl IntoIterator<Item: Into<Key>>) -> Self {
        self.options.exempt_keys.extend(keys.into_iter().map(Into::into));
        self
    }

    /// Takes each request's [`Allowance`] from `hook`. A plan that needs a lookup should come from
    /// an authentication layer in front, through the request's extensions.
    ///
    /// Give every plan the same period and algorithm, so that a customer who changes plan keeps
    /// what was used.
    ///
    /// ```
    /// # use http::Request;
    /// # use tower_quota::{Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// #[derive(Clone)]
    /// struct Plan(Quota);
    ///
    /// let hourly = Rule::new("hourly", Quota::per_hour(100), key::constant("all"))
    ///     .quota_from(|request, _key| request.extensions.get().map(|Plan(quota)| *quota));
    /// # let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new())).rule(hourly).build()?;
    ///
    /// let (head, ()) = Request::get("/").extension(Plan(Quota::per_hour(5_000))).body(())?.into_parts();
    /// assert_eq!(layer.explain(&head).await?.remaining(), Some(5_000));
    /// # Ok(())
    /// # }
    /// ```
    pub fn quota_from<A: Into<Allowance>>(
        mut self,
        hook: impl Fn(&Parts, &Key) -> A + Send + Sync + 'static,
    ) -> Self {
        self.options.quota = Some(Arc::new(move |request, key| hook(request, key).into()));
        self
    }

    /// Takes each request's cost from `hook`. Cost 0 is always admitted.
    ///
    /// A cost above the quota's burst can never be admitted, and is refused with no `Retry-After`.
    ///
    /// ```
    /// # use axum::{Router, body::Body, routing::get};
    /// # use http::Request;
    /// # use tower::ServiceExt;
    /// # use tower_quota::{Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let points = Rule::new("points", Quota::per_hour(100), key::constant("all"))
    ///     .cost_from(|request| if request.uri.path() == "/export" { 20 } else { 1 });
    /// # let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new())).rule(points).build()?;
    /// # let app = Router::new().route("/export", get("Done")).layer(layer);
    ///
    /// let response = app.oneshot(Request::get("/export").body(Body::empty())?).await?;
    /// assert_eq!(response.headers()["x-ratelimit-remaining"], "80");
    /// # Ok(())
    /// # }
    /// ```
    pub fn cost_from(mut self, hook: impl Fn(&Parts) -> u64 + Send + Sync + 'static) -> Self {
        self.options.cost = Some(Arc::new(hook));
        self
    }

    /// Admits a request while anything remains, and takes its whole cost at once, as
    /// [`Charge::may_overdraw`](crate::Charge::may_overdraw) does.
    pub fn may_overdraw(mut self) -> Self {
        self.options.may_overdraw = true;
        self
    }

    /// Counts only the requests that end a certain way.
    ///
    /// ```
    /// # use axum::{Router, body::Body, routing::get};
    /// # use http::Request;
    /// # use tower::ServiceExt;
    /// # use tower_quota::{Count, Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let failures = Rule::new("failures", Quota::per_hour(1), key::constant("all")).count(Count::failures());
    /// # let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new())).rule(failures).build()?;
    /// # let app = Router::new().route("/", get("Hello")).layer(layer);
    ///
    /// for (path, status) in [("/", 200), ("/", 200), ("/missing", 404), ("/", 429)] {
    ///     let response = app.clone().oneshot(Request::get(path).body(Body::empty())?).await?;
    ///     assert_eq!(response.status(), status);
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub fn count(mut self, count: Count) -> Self {
        (self.options.count, self.options.has_own_count) = (count, true);
        self
    }

    /// Puts an [`Admission`](crate::Admission) in the request's extensions, from which the handler
    /// can read the decision and take this rule's [`Receipt`](crate::Receipt).
    ///
    /// If the handler takes the receipt before it responds, [`count`](Self::count) leaves it alone.
    ///
    /// ```
    /// # use axum::{Router, body::Body, routing::get};
    /// # use http::Request;
    /// # use tower::ServiceExt;
    /// # use tower_quota::{Admission, Allowance, Limit, Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// async fn search(admission: Admission) {
    ///     // A request to which the rule does not apply has no receipt.
    ///     if let Some(receipt) = admission.take_receipt("rows") {
    ///         receipt.settle(30);
    ///     }
    /// }
    ///
    /// # let limiter = Limiter::new(MemoryBackend::new());
    /// let rows = Limit::new("rows", Quota::per_day(1_000))?;
    /// let rule = Rule::from_limit(rows.clone(), key::constant("all")).cost_from(|_| 100).with_receipt();
    /// let rule = rule.quota_from(|request, _| (request.uri == "/staff").then_some(Allowance::Unlimited));
    /// # let layer = RateLimitLayer::builder(limiter.clone()).rule(rule).skip(|request| request.uri == "/exempt");
    /// # let app = Router::new().route("/{page}", get(search)).layer(layer.build()?);
    ///
    /// for path in ["/limited", "/staff", "/exempt"] {
    ///     assert_eq!(app.clone().oneshot(Request::get(path).body(Body::empty())?).await?.status(), 200);
    /// }
    /// assert_eq!(limiter.usage(&rows, "all").await?.used(), 30);
    /// # Ok(())
    /// # }
    /// ```
    pub fn with_receipt(mut self) -> Self {
        self.options.has_receipt = true;
        self
    }

    /// Makes the cost an estimate, which the handler replaces with a [`Meter`](crate::Meter) or a
    /// [`Receipt`](crate::Receipt) from the request's [`Admission`](crate::Admission).
    ///
    /// An estimate of 0 is refused when nothing remains. A request that fails before the handler
    /// takes the meter, such as a 401 or a 404, gets its estimate back, unless the rule's
    /// [`count`](Self::count) says otherwise.
    ///
    /// ```
    /// # use axum::{Router, body::Body, routing::get};
    /// # use http::Request;
    /// # use tower::ServiceExt;
    /// # use tower_quota::{Admission, Allowance, Limit, Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// async fn search(admission: Admission) {
    ///     let mut meter = admission.take_joint_meter(["rows"]);
    ///     meter.add(30);
    /// }
    ///
    /// # let limiter = Limiter::new(MemoryBackend::new());
    /// let rows = Limit::new("rows", Quota::per_day(1_000))?;
    /// let rule = Rule::from_limit(rows.clone(), key::constant("all")).cost_from(|_| 100).metered();
    /// let rule = rule.quota_from(|request, _| (request.uri == "/staff").then_some(Allowance::Unlimited));
    /// # let layer = RateLimitLayer::builder(limiter.clone()).rule(rule).skip(|request| request.uri == "/exempt");
    /// # let app = Router::new().route("/{page}", get(search)).layer(layer.build()?);
    ///
    /// for path in ["/limited", "/staff", "/exempt"] {
    ///     assert_eq!(app.clone().oneshot(Request::get(path).body(Body::empty())?).await?.status(), 200);
    /// }
    /// assert_eq!(limiter.usage(&rows, "all").await?.used(), 30);
    /// # Ok(())
    /// # }
    /// ```
    pub fn metered(mut self) -> Self {
        self.options.is_metered = true;
        if !self.options.has_own_count {
            self.options.count = Count::successes();
        }
        self.with_receipt()
    }

    /// Holds a request that is over this limit for up to `max_wait` (366 days at most), in place of
    /// refusing it, as in [`Limiter::acquire`](crate::Limiter::acquire).
    ///
    /// A request waits only if every rule that denies it allows that long, and a gRPC request never
    /// past its `grpc-timeout`. While it waits it holds none of the inner service's capacity.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use axum::{Router, body::Body, routing::get};
    /// # use http::Request;
    /// # use tower::ServiceExt;
    /// # use tower_quota::{Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let paced = Rule::new("paced", Quota::per_second(100).with_burst(1), key::constant("all"))
    ///     .max_wait(Duration::from_secs(2));
    /// # let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new())).rule(paced).build()?;
    /// # let app = Router::new().route("/", get("Hello")).layer(layer);
    ///
    /// // These are admitted 10 ms apart, where all but the first would have been refused.
    /// for _ in 0..3 {
    ///     assert_eq!(app.clone().oneshot(Request::new(Body::empty())).await?.status(), 200);
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub fn max_wait(mut self, max_wait: Duration) -> Self {
        self.options.max_wait = crate::limiter::longest(max_wait);
        self
    }

    /// Keeps this rule out of the quota headers, as [`Limit::without_headers`] does.
    pub fn without_headers(self) -> Self {
        Self { limit: self.limit.map(Limit::without_headers), ..self }
    }

    /// Refuses a key for `duration` from its first denial, as [`Limit::lockout`] does.
    pub fn lockout(self, duration: Duration) -> Self {
        Self { limit: self.limit.map(|limit| limit.lockout(duration)), ..self }
    }

    /// Lets a busy key spend units in memory that it has taken from a shared backend ahead of need, as
    /// [`Limit::prefetch`] does.
    pub fn prefetch(self, lifetime: Duration) -> Self {
        Self { limit: self.limit.map(|limit| limit.prefetch(lifetime)), ..self }
    }

    /// Sets the `Retry-After` of a denial under a quota in flight, as
    /// [`Limit::in_flight_retry_after`] does.
    pub fn in_flight_retry_after(self, wait: Duration) -> Self {
        Self { limit: self.limit.map(|limit| limit.in_flight_retry_after(wait)), ..self }
    }

    /// Counts and reports but never refuses, as [`Limit::shadow`] does. A shadow rule does not
    /// refuse for a missing key or peer address either.
    pub fn shadow(self) -> Self {
        Self { limit: self.limit.map(Limit::shadow), ..self }
    }

    /// Overrides the limiter's failure policy for this rule, as [`Limit::on_failure`] does.
    pub fn on_failure(self, policy: OnFailure) -> Self {
        Self { limit: self.limit.map(|limit| limit.on_failure(policy)), ..self }
    }
}

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rule").field("limit", &self.limit).field("options", &self.options).finish()
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options").field("count", &self.count).finish_non_exhaustive()
    }
}
