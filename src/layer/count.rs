//! Which requests a rule counts.

use std::{fmt, sync::Arc};

use crate::response::ResponseStatus;

/// Which requests a [`Rule`](crate::Rule) counts, by how they end.
///
/// The rule charges each request as it arrives, and refunds those that it does not count, so
/// parallel guesses cannot slip past it. The response waits for the refund, so a client that sends
/// requests one after another never meets its own refunded charge. A refund also
/// [lifts a lockout](crate::Receipt::cancel) that its charge helped to begin.
///
/// A request with no status stays charged: the client disconnected, or the inner service returned an
/// error. gRPC-Web hides its status in the body, so put the limiter inside the gRPC-Web layer.
///
/// ```
/// use axum::http::{Request, StatusCode};
/// use axum::{Router, body::Body, routing::get};
/// use tower::ServiceExt;
/// use tower_quota::{Count, Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let guesses = Rule::new("guesses", Quota::per_hour(1), key::constant("all"))
///     .count(Count::when(|status| status.http() == 401));
/// let app = Router::new()
///     .route("/right", get(StatusCode::OK))
///     .route("/wrong", get(StatusCode::UNAUTHORIZED))
///     .layer(RateLimitLayer::builder(Limiter::new(MemoryBackend::new())).rule(guesses).build()?);
///
/// for (path, status) in [("/right", 200), ("/right", 200), ("/wrong", 401), ("/right", 429)] {
///     let response = app.clone().oneshot(Request::get(path).body(Body::empty())?).await?;
///     assert_eq!(response.status(), status);
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Count {
    only: Option<Arc<dyn Fn(ResponseStatus) -> bool + Send + Sync>>,
    pub(super) afterwards: bool,
}

impl Count {
    /// Every request. This is the default.
    pub fn all() -> Self {
        Self::default()
    }

    /// The requests that [fail](ResponseStatus::is_failure).
    pub fn failures() -> Self {
        Self::when(|status| status.is_failure())
    }

    /// The requests that do not [fail](ResponseStatus::is_failure).
    pub fn successes() -> Self {
        Self::when(|status| !status.is_failure())
    }

    /// The requests whose status passes `predicate`.
    pub fn when(predicate: impl Fn(ResponseStatus) -> bool + Send + Sync + 'static) -> Self {
        Self { only: Some(Arc::new(predicate)), afterwards: false }
    }

    /// Charges a request only once its status is known, and not as it arrives. A request is refused
    /// only when nothing remains.
    ///
    /// Requests that will not count then never hold each other up, but concurrent requests that do
    /// count can overshoot the limit.
    pub fn afterwards(mut self) -> Self {
        self.afterwards = true;
        self
    }

    #[inline]
    pub(super) fn needs_response(&self) -> bool {
        self.only.is_some() || self.afterwards
    }

    pub(super) fn includes(&self, status: ResponseStatus) -> bool {
        self.only.as_ref().is_none_or(|only| only(status))
    }
}

impl fmt::Debug for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut count = f.debug_struct("Count");
        count.field("all", &self.only.is_none()).field("afterwards", &self.afterwards).finish()
    }
}
