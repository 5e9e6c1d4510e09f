//! The settings of a layer.

use std::sync::Arc;

use bytes::Bytes;
use http::{Response, request::Parts};

use super::rules::{Replaceable, Rules};
use super::{Config, RateLimitLayer, Rule};
use crate::decision::Denial;
use crate::error::Error;
use crate::key::{Networks, Proxies};
use crate::limiter::Limiter;
use crate::response::HeaderStyle;

/// The settings of a [`RateLimitLayer`].
#[derive(Debug)]
#[must_use]
pub struct RateLimitLayerBuilder {
    config: Config,
    rules: Vec<Rule>,
}

impl RateLimitLayerBuilder {
    pub(super) fn new(limiter: Limiter) -> Self {
        Self { config: Config::new(limiter), rules: Vec::new() }
    }

    /// Adds a rule. A request is charged to all the rules that apply to it, or to none.
    pub fn rule(self, rule: Rule) -> Self {
        self.rules([rule])
    }

    /// Adds several rules.
    pub fn rules(mut self, rules: impl IntoIterator<Item = Rule>) -> Self {
        self.rules.extend(rules);
        self
    }

    /// Lets through, uncounted, the requests that pass `predicate` or any other one given here.
    pub fn skip(mut self, predicate: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        self.config.skips.push(Arc::new(predicate));
        self
    }

    /// [Skips](Self::skip) the clients in `networks`, as `proxies` report them.
    ///
    /// A request from a trusted proxy that names no client counts as the proxy's own.
    pub fn exempt(self, networks: Networks, proxies: Proxies) -> Self {
        self.skip(move |request| {
            proxies.client_address(request).is_some_and(|client| networks.contains(client))
        })
    }

    /// Which quota headers to send.
    pub fn headers(mut self, style: HeaderStyle) -> Self {
        self.config.style = style;
        self
    }

    /// Has `hook` make the status and the body of each HTTP denial, in place of the 429 or 503 and
    /// its problem body. `Retry-After` and the quota headers are added unless the hook sets them.
    ///
    /// It is not called for gRPC, whose clients need a gRPC status.
    ///
    /// ```
    /// use axum::http::{Request, Response, StatusCode};
    /// use axum::{Router, body::Body, routing::get};
    /// use tower::ServiceExt;
    /// use tower_quota::{Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new()))
    ///     .rule(Rule::new("closed", Quota::per_hour(0), key::constant("all")))
    ///     .denial_response(|request, _denial| {
    ///         let mut response = Response::new(format!("Not now: {}", request.uri.path()));
    ///         *response.status_mut() = StatusCode::TOO_MANY_REQUESTS;
    ///         response
    ///     })
    ///     .build()?;
    /// let app = Router::new().route("/", get("ok")).layer(layer);
    ///
    /// let response = app.oneshot(Request::new(Body::empty())).await?;
    /// assert_eq!(axum::body::to_bytes(response.into_body(), 100).await?, "Not now: /");
    /// # Ok(())
    /// # }
    /// ```
    pub fn denial_response<B: Into<Bytes>>(
        mut self,
        hook: impl Fn(&Parts, &Denial) -> Response<B> + Send + Sync + 'static,
    ) -> Self {
        let hook = move |request: &Parts, denial: &Denial| hook(request, denial).map(Into::into);
        self.config.denial_response = Some(Box::new(hook));
        self
    }

    /// Makes the layer.
    ///
    /// # Errors
    ///
    /// If a rule's name or extractor is invalid, two names differ only in case or not at all, or
    /// there are more than 64 rules.
    pub fn build(mut self) -> Result<RateLimitLayer, Error> {
        self.config.rules = Replaceable::new(Rules::new(self.rules)?);
        Ok(RateLimitLayer(Arc::new(self.config)))
    }
}
