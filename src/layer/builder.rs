//! The settings of a layer.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, Response, request::Parts};

use super::replaceable::Replaceable;
use super::rule::Predicate;
use super::rules::Rules;
use super::{Config, RateLimitLayer, Rule};
use crate::decision::{Decision, Denial};
use crate::error::Error;
use crate::key::{Networks, Proxies};
use crate::limiter::Limiter;
use crate::response::{HeaderStyle, Refusal, Renderer};

/// The settings of a [`RateLimitLayer`].
#[must_use]
pub struct RateLimitLayerBuilder {
    limiter: Limiter,
    rules: Vec<Rule>,
    skips: Vec<Predicate>,
    renderer: Renderer,
}

impl RateLimitLayerBuilder {
    pub(super) fn new(limiter: Limiter) -> Self {
        Self { limiter, rules: Vec::new(), skips: Vec::new(), renderer: Renderer::default() }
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
    ///
    /// ```
    /// # use http::Request;
    /// # use tower_quota::{Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new()))
    ///     .rule(Rule::new("closed", Quota::per_hour(0), key::constant("all")))
    ///     .skip(|request| request.uri.path() == "/healthz")
    ///     .build()?;
    ///
    /// let (head, ()) = Request::get("/healthz").body(())?.into_parts();
    /// assert!(layer.explain(&head).await?.is_admitted());
    /// # Ok(())
    /// # }
    /// ```
    pub fn skip(mut self, predicate: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        self.skips.push(Arc::new(predicate));
        self
    }

    /// [Skips](Self::skip) the clients in `networks`, as `proxies` report them.
    ///
    /// A request from a trusted proxy that names no client counts as the proxy's own.
    ///
    /// ```
    /// # use http::Request;
    /// # use tower_quota::key::{self, Networks, Proxies, PeerAddr};
    /// # use tower_quota::{Limiter, MemoryBackend, Quota, RateLimitLayer, Rule};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new()))
    ///     .rule(Rule::new("closed", Quota::per_hour(0), key::peer_ip()))
    ///     .exempt(Networks::cidrs(["10.0.0.0/8"])?, Proxies::none())
    ///     .build()?;
    ///
    /// let peer = PeerAddr::from(std::net::IpAddr::from([10, 0, 0, 5]));
    /// let (head, ()) = Request::get("/").extension(peer).body(())?.into_parts();
    /// assert!(layer.explain(&head).await?.is_admitted());
    /// # Ok(())
    /// # }
    /// ```
    pub fn exempt(self, networks: Networks, proxies: Proxies) -> Self {
        self.skip(move |request| {
            proxies.client_address(request).is_some_and(|client| networks.contains(client))
        })
    }

    /// Which quota headers to send.
    ///
    /// The default is `X-RateLimit-Limit`, `X-RateLimit-Remaining` and `X-RateLimit-Reset`. A
    /// denial has `Retry-After` in every style.
    ///
    /// ```
    /// # use axum::{Router, body::Body, routing::get};
    /// # use http::Request;
    /// # use tower::ServiceExt;
    /// # use tower_quota::{HeaderStyle, Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new()))
    ///     .rule(Rule::new("api", Quota::per_minute(60), key::constant("all")))
    ///     .headers(HeaderStyle::Draft11)
    ///     .build()?;
    /// # let app = Router::new().route("/", get("Hello")).layer(layer);
    ///
    /// let response = app.oneshot(Request::new(Body::empty())).await?;
    /// assert_eq!(response.headers()["ratelimit-policy"], r#""api";q=60;w=60"#);
    /// # Ok(())
    /// # }
    /// ```
    pub fn headers(mut self, style: HeaderStyle) -> Self {
        self.renderer.style = style;
        self
    }

    /// Has `hook` add the application's own headers, beside the [style's](Self::headers).
    ///
    /// It is called with the layer's decision on each request that a rule applied to, admitted or
    /// denied, and then with any that the handler [made itself](Decision#in-a-handler).
    ///
    /// ```
    /// # use axum::{Router, body::Body, http::Request, routing::get};
    /// # use tower::ServiceExt;
    /// # use tower_quota::{Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new()))
    ///     .rule(Rule::new("tokens", Quota::per_day(500), key::constant("all")).cost_from(|_| 80))
    ///     .headers_from(|decision, headers| {
    ///         if let Some(tokens) = decision.outcome("tokens") {
    ///             headers.insert("x-ratelimit-remaining-tokens", tokens.remaining().into());
    ///         }
    ///     })
    ///     .build()?;
    /// # let app = Router::new().route("/", get("ok")).layer(layer);
    ///
    /// let response = app.oneshot(Request::new(Body::empty())).await?;
    /// assert_eq!(response.headers()["x-ratelimit-remaining-tokens"], "420");
    /// # Ok(())
    /// # }
    /// ```
    pub fn headers_from(
        mut self,
        hook: impl Fn(&Decision, &mut HeaderMap) + Send + Sync + 'static,
    ) -> Self {
        self.renderer.headers_from = Some(Box::new(hook));
        self
    }

    /// Has `hook` make every HTTP refusal: the 429 and the 503, and also the 400 for a missing key
    /// and the 500 for a missing peer address. It is not called for gRPC.
    ///
    /// A status of 200 is taken as unset, and becomes the [refusal's](Refusal::status).
    /// `Retry-After` and the quota headers are added unless the hook sets them. The body must be
    /// ready at once, as text and JSON are, or the default refusal is sent and an error is logged.
    ///
    /// ```
    /// # use axum::response::IntoResponse;
    /// # use axum::{Json, Router, body::Body, http::Request, routing::get};
    /// # use tower::ServiceExt;
    /// # use tower_quota::{Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new()))
    ///     .rule(Rule::new("closed", Quota::per_hour(0), key::constant("all")))
    ///     // Or `ApiError::from(refusal).into_response()`, with the application's error type.
    ///     .refusal_response(|refusal| Json([refusal.to_string()]).into_response())
    ///     .build()?;
    /// # let app = Router::new().route("/", get("ok")).layer(layer);
    ///
    /// let response = app.oneshot(Request::new(Body::empty())).await?;
    /// assert_eq!(response.status(), 429);
    /// assert_eq!(response.headers()["content-type"], "application/json");
    /// # Ok(())
    /// # }
    /// ```
    pub fn refusal_response<B: http_body::Body>(
        mut self,
        hook: impl Fn(&Refusal) -> Response<B> + Send + Sync + 'static,
    ) -> Self {
        self.renderer.set_refusal_response(hook);
        self
    }

    /// Has `hook` make the status and the body of each HTTP denial, in place of the 429 or 503 and
    /// its problem body. `Retry-After` and the quota headers are added unless the hook sets them.
    ///
    /// A status of 200 is taken as unset. It is not called for gRPC, whose clients need a gRPC status.
    ///
    /// The hook also renders a [`Denial`] that a handler returns, so the layer keeps a copy of each
    /// request's head. [`refusal_response`](Self::refusal_response) needs none, and covers the other
    /// refusals too. If both are set, this one renders the denials.
    ///
    /// ```
    /// # use axum::http::{Request, Response, StatusCode};
    /// # use axum::{Router, body::Body, routing::get};
    /// # use tower::ServiceExt;
    /// # use tower_quota::{Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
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
    /// # let app = Router::new().route("/", get("ok")).layer(layer);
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
        self.renderer.denial_response = Some(Box::new(hook));
        self
    }

    /// Makes the layer.
    ///
    /// # Errors
    ///
    /// If a rule's name or extractor is invalid, two names differ only in case or not at all, or
    /// there are more than 64 rules.
    pub fn build(self) -> Result<RateLimitLayer, Error> {
        let Self { limiter, rules, skips, renderer } = self;
        let rules = Replaceable::new(Rules::new(rules)?, &limiter);
        Ok(RateLimitLayer(Arc::new(Config { limiter, rules, skips, renderer: Arc::new(renderer) })))
    }
}

impl fmt::Debug for RateLimitLayerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimitLayerBuilder")
            .field("limiter", &self.limiter)
            .field("rules", &self.rules)
            .field("style", &self.renderer.style)
            .finish_non_exhaustive()
    }
}
