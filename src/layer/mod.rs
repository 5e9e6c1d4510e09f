//! The Tower layer: rules, and the service that applies them.

mod after;
mod body;
mod builder;
mod config;
mod count;
mod counting;
mod decide;
mod deferred;
#[cfg(feature = "axum")]
mod extract;
mod future;
mod matches;
mod mistakes;
mod outgoing;
mod replaceable;
mod routes;
mod rule;
mod rules;
mod service;

use std::{slice, sync::Arc};

pub use body::ResponseBody;
pub use builder::RateLimitLayerBuilder;
use config::Config;
pub use count::Count;
pub use future::ResponseFuture;
use http::request::Parts;
use matches::{Matches, Scratch};
pub(crate) use outgoing::{Applied, OutgoingRules};
pub use rule::{OnMissingKey, Rule};
use rules::Rules;
pub use service::RateLimit;
use tower_layer::Layer;

use crate::backend::MemoryBackend;
use crate::clock::{MILLISECOND, SECOND};
use crate::counter::OwnedCheck;
use crate::decision::Decision;
use crate::error::{Error, quoted};
use crate::key::{self, Extractor};
use crate::limit::Allowance;
use crate::limiter::Limiter;
use crate::quota::{Algorithm, Quota};

/// Refuses requests that are over their limits, before the inner service runs.
///
/// HTTP requests get 429 with `Retry-After`, and gRPC requests get `RESOURCE_EXHAUSTED`. Clones, and
/// all the services that they wrap, share one set of rules and counters, so a request that meets
/// two clones is charged twice. Build a layer once: one made for each connection or request, on a
/// limiter of its own, starts from nothing each time.
///
/// ```
/// use axum::{Router, body::Body, http::Request, routing::get};
/// use tower::ServiceExt;
/// use tower_quota::{Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new()))
///     .rule(Rule::new("everyone", Quota::per_hour(1), key::constant("all")))
///     .skip(|request| request.uri.path() == "/healthz")
///     .build()?;
/// let app = Router::new().route("/{page}", get("ok")).layer(layer);
///
/// for (path, status) in [("/a", 200), ("/b", 429), ("/healthz", 200)] {
///     let response = app.clone().oneshot(Request::get(path).body(Body::empty())?).await?;
///     assert_eq!(response.status(), status);
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct RateLimitLayer(Arc<Config>);

impl RateLimitLayer {
    /// `quota` for each [peer address](key::peer_ip), counted in this process.
    ///
    /// The rule is named after the quota, such as `ip-60-per-60s`.
    ///
    /// Behind a proxy the peer is the proxy, so use [`per_key`](Self::per_key) with
    /// [`key::client_ip`].
    ///
    /// ```
    /// use axum::{Router, body::Body, routing::get};
    /// use http::Request;
    /// use tower::ServiceExt;
    /// use tower_quota::test_util::RequestExt;
    /// use tower_quota::{Quota, RateLimitLayer};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let app = Router::new().route("/", get("Hello")).layer(RateLimitLayer::per_ip(Quota::per_hour(1)));
    ///
    /// for status in [200, 429] {
    ///     let request = Request::new(Body::empty()).with_peer([192, 0, 2, 1]);
    ///     assert_eq!(app.clone().oneshot(request).await?.status(), status);
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub fn per_ip(quota: Quota) -> Self {
        Self::with_one_rule("ip", quota, key::peer_ip()).expect("the name and the key are valid")
    }

    /// `quota` for each key that `key` takes from a request, counted in this process.
    ///
    /// The rule is named after the quota, such as `key-60-per-60s`.
    ///
    /// ```
    /// use axum::{Router, routing::get};
    /// use tower_quota::key::{self, Proxies};
    /// use tower_quota::{Quota, RateLimitLayer};
    ///
    /// let limit = RateLimitLayer::per_key(Quota::per_minute(60), key::client_ip(Proxies::hops(1)))?;
    /// let app: Router = Router::new().route("/", get("Hello")).layer(limit);
    ///
    /// assert!(RateLimitLayer::per_key(Quota::per_minute(60), key::header("api key")).is_err());
    /// # Ok::<(), tower_quota::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the extractor is invalid.
    pub fn per_key(quota: Quota, key: Extractor) -> Result<Self, Error> {
        Self::with_one_rule("key", quota, key)
    }

    fn with_one_rule(subject: &str, quota: Quota, key: Extractor) -> Result<Self, Error> {
        let units = [(SECOND, "s"), (MILLISECOND, "ms")];
        let divides = |&(unit, _): &(u64, &str)| quota.period.is_multiple_of(unit);
        let (unit, symbol) = units.into_iter().find(divides).unwrap_or((1, "us"));
        let name = match quota.algorithm {
            Algorithm::InFlight => format!("{subject}-{}-in-flight", quota.limit),
            Algorithm::Calendar => {
                let text = quota.unanchored().to_string();
                format!("{subject}-{}", text.replace('/', "-per-").replace(' ', "-"))
            }
            _ => format!("{subject}-{}-per-{}{symbol}", quota.limit, quota.period / unit),
        };
        Self::builder(Limiter::new(MemoryBackend::new())).rule(Rule::new(name, quota, key)).build()
    }

    /// Settings for a layer that asks `limiter`.
    pub fn builder(limiter: Limiter) -> RateLimitLayerBuilder {
        RateLimitLayerBuilder::new(limiter)
    }

    /// The limiter that this layer asks.
    pub fn limiter(&self) -> &Limiter {
        &self.0.limiter
    }

    /// Replaces the rules atomically, in every clone. Counters stay, so a rule that keeps its name,
    /// algorithm and period keeps what was used. No rules at all turn the layer off.
    ///
    /// # Errors
    ///
    /// As [`build`](RateLimitLayerBuilder::build). The old rules then stay.
    ///
    /// # Example
    ///
    /// ```
    /// use http::Request;
    /// use tower_quota::{Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let api = |quota| Rule::new("api", quota, key::constant("all"));
    /// let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new())).rule(api(Quota::per_hour(100))).build()?;
    ///
    /// layer.replace_rules([api(Quota::per_hour(500))])?;
    /// let (head, ()) = Request::get("/").body(())?.into_parts();
    /// assert_eq!(layer.explain(&head).await?.remaining(), Some(500));
    /// # Ok(())
    /// # }
    /// ```
    pub fn replace_rules(&self, rules: impl IntoIterator<Item = Rule>) -> Result<(), Error> {
        self.0.rules.replace(Rules::new(rules)?, self.limiter());
        Ok(())
    }

    /// What the layer would decide for a request with this head, without charging it: the key id,
    /// quota, use and lockout of each rule that applies.
    ///
    /// Cancelling it has no effect.
    ///
    /// # Errors
    ///
    /// If the head lacks a peer address or a key that a rule requires.
    ///
    /// # Example
    ///
    /// ```
    /// use http::Request;
    /// use tower_quota::{Key, Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let rule = Rule::new("api", Quota::per_hour(100), key::bearer_token());
    /// let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new())).rule(rule).build()?;
    ///
    /// let (head, ()) = Request::get("/").header("authorization", "Bearer sk-1").body(())?.into_parts();
    /// let decision = layer.explain(&head).await?;
    /// let api = decision.outcome("api").unwrap();
    /// assert_eq!((api.key_id(), api.remaining()), (Key::bearer_token("sk-1").id(), 100));
    /// # Ok(())
    /// # }
    /// ```
    pub async fn explain(&self, request: &Parts) -> Result<Decision, Error> {
        let checks = self.checks(request, None)?;
        Ok(self.limiter().peek_checks(checks.iter().map(OwnedCheck::as_check).collect()).await)
    }

    /// [Resets](Limiter::reset) every counter that a request with this head would be charged to,
    /// those that it shares with other clients included. [`reset_rule`](Self::reset_rule) spares them, and
    /// [`Limiter::unblock`] resets only those that refuse.
    ///
    /// It resets them one by one, so if it is cancelled, some may be reset and others not.
    ///
    /// # Errors
    ///
    /// As [`explain`](Self::explain), or if the backend fails.
    pub async fn reset(&self, request: &Parts) -> Result<(), Error> {
        let mut result = Ok(());
        for check in self.checks(request, None)? {
            result = result.and(self.limiter().reset_counter(&check.limit, &check.key).await);
        }
        result
    }

    /// [Resets](Limiter::reset) the counter of one rule that a request with this head would be
    /// charged to.
    ///
    /// If it is cancelled, the backend's counter may or may not be reset.
    ///
    /// # Errors
    ///
    /// If no rule of that name applies to the request, the head lacks what the rule needs, or the
    /// backend fails.
    ///
    /// # Example
    ///
    /// ```
    /// use http::Request;
    /// use tower_quota::{Key, Limit, Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let limiter = Limiter::new(MemoryBackend::new());
    /// let logins = Limit::new("logins", Quota::per_hour(5))?;
    /// let rule = Rule::from_limit(logins.clone(), key::query("user"));
    /// let layer = RateLimitLayer::builder(limiter.clone()).rule(rule).build()?;
    /// limiter.charge(&logins, Key::query("user", "ada"), 5).await;
    ///
    /// let (head, ()) = Request::get("/login?user=ada").body(())?.into_parts();
    /// layer.reset_rule("logins", &head).await?;
    /// assert_eq!(layer.explain(&head).await?.remaining(), Some(5));
    /// # Ok(())
    /// # }
    /// ```
    pub async fn reset_rule(&self, name: &str, request: &Parts) -> Result<(), Error> {
        let check = self.checks(request, Some(name))?.pop().ok_or_else(|| {
            let rules = self.0.rules.load();
            let names = rules.limits().map(|limit| limit.name()).collect::<Vec<_>>().join(", ");
            let name = quoted(name);
            Error::invalid(format!("no rule {name} applies to this request; the rules are {names}"))
        })?;
        self.limiter().reset_counter(&check.limit, &check.key).await
    }

    /// What the rules ask of a request. Given a name, only that rule is asked, even if the layer
    /// skips the request.
    fn checks(&self, request: &Parts, name: Option<&str>) -> Result<Vec<OwnedCheck>, Error> {
        let (rules, scratch) = (self.0.rules.load(), Scratch::default());
        let asked: &[_] = match name.map(str::trim) {
            None if self.0.skips(request) => &[],
            None => &rules,
            Some(name) => {
                let named = rules.iter().find(|rule| rule.limit.name().eq_ignore_ascii_case(name));
                named.map_or(&[], slice::from_ref)
            }
        };
        let mut matches = Matches::default();
        matches
            .find(asked, self.limiter(), request, &scratch)
            .map_err(|why| Error::invalid(why.to_string()))?;
        Ok(matches.owned_checks())
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit::new(inner, self.0.clone())
    }
}
