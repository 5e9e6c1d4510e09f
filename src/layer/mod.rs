//! The Tower layer: rules, and the service that applies them.

mod admit;
mod allowance;
mod body;
mod builder;
mod config;
mod count;
mod counting;
mod future;
mod rule;
mod rules;
mod service;

use std::sync::Arc;

pub use allowance::Allowance;
pub use body::ResponseBody;
pub use builder::RateLimitLayerBuilder;
use config::Config;
pub use count::Count;
pub use future::ResponseFuture;
use http::request::Parts;
pub use rule::{OnMissingKey, Rule};
use rules::{Matches, Rules};
pub use service::RateLimit;
use tower_layer::Layer;

use crate::backend::MemoryBackend;
use crate::clock::{MILLISECOND, SECOND};
use crate::decision::Decision;
use crate::error::Error;
use crate::key;
use crate::limiter::Limiter;
use crate::quota::Quota;

/// Refuses requests that are over their limits, before the inner service runs.
///
/// HTTP requests get 429 with `Retry-After`, and gRPC requests get `RESOURCE_EXHAUSTED`. Clones, and
/// all the services that they wrap, share one set of rules and counters.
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
    pub fn per_ip(quota: Quota) -> Self {
        let units = [(SECOND, "s"), (MILLISECOND, "ms")];
        let divides = |&(unit, _): &(u64, &str)| quota.period.is_multiple_of(unit);
        let (unit, symbol) = units.into_iter().find(divides).unwrap_or((1, "us"));
        let name = format!("ip-{}-per-{}{symbol}", quota.limit, quota.period / unit);
        Self::builder(Limiter::new(MemoryBackend::new()))
            .rule(Rule::new(name, quota, key::peer_ip()))
            .build()
            .expect("a name of at most 40 digits, letters and hyphens is valid")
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
    pub fn replace_rules(&self, rules: impl IntoIterator<Item = Rule>) -> Result<(), Error> {
        self.0.rules.replace(Rules::new(rules)?);
        Ok(())
    }

    /// What the layer would decide for a request with this head, without charging it: the key id,
    /// quota, use and lockout of each rule that applies.
    ///
    /// # Errors
    ///
    /// If the head lacks a peer address or a key that a rule requires.
    pub async fn explain(&self, request: &Parts) -> Result<Decision, Error> {
        let (rules, matches) = self.matches(request)?;
        Ok(self.limiter().peek_checks(&rules.checks(&matches)).await)
    }

    /// [Resets](Limiter::reset) every counter that a request with this head would be charged to,
    /// those that it shares with other clients included.
    ///
    /// # Errors
    ///
    /// As [`explain`](Self::explain), or if the backend fails.
    pub async fn reset(&self, request: &Parts) -> Result<(), Error> {
        let (rules, matches) = self.matches(request)?;
        let mut result = Ok(());
        for check in rules.checks(&matches) {
            result = result.and(self.limiter().reset(check.limit, check.key).await);
        }
        result
    }

    fn matches(&self, request: &Parts) -> Result<(Arc<Rules>, Matches), Error> {
        let (rules, mut matches) = (self.0.rules.load().clone(), Matches::new());
        let found = self.0.find_matches(&rules, request, &mut matches);
        found.map_err(|refusal| Error::invalid(refusal.message()))?;
        Ok((rules, matches))
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit::new(inner, self.0.clone())
    }
}
