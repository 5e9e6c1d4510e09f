//! Pacing an HTTP or gRPC client's own calls.

mod upstream;

use std::task::{Context, Poll};
use std::{future::poll_fn, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use http::uri::Authority;
use http::{Request, Response, header::HOST, request::Parts};
use tower_layer::Layer;
use tower_service::Service;

use crate::counter::Check;
use crate::decision::Denial;
use crate::identity::Key;
use crate::key::{self, Extractor};
use crate::limit::Limit;
use crate::limiter::{self, Hold, Limiter};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Holds a client's calls to a limit, and obeys an upstream that asks it to slow down.
///
/// Each call waits its turn, as in [`Limiter::acquire`], and costs one unit. On a shared backend all
/// replicas draw on one budget. The layer adds no headers and never retries, so put a retry layer
/// outside it.
///
/// A response [pauses](Limiter::pause) the key if it is a 429 or a 503 with `Retry-After`, has gRPC
/// pushback, or has quota headers with nothing left. An upstream can never raise the quota.
///
/// Under a quota [in flight](crate::Quota::in_flight), the call's [`Hold`] is in the response's
/// extensions. Keep it, or the response, for as long as the body should count.
///
/// ```
/// use std::time::Duration;
/// use tower::{Layer, ServiceExt, service_fn};
/// use tower_quota::{Denial, Limit, Limiter, MemoryBackend, PaceLayer, Quota};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
/// let upstream = Limit::new("upstream", Quota::per_second(10))?;
/// let pace = PaceLayer::new(Limiter::new(MemoryBackend::new()), upstream).max_wait(Duration::from_secs(5));
///
/// // In place of hyper-util's `Client` or tonic's `Channel`.
/// let busy = service_fn(async |_| http::Response::builder().status(429).header("retry-after", 60).body(()));
/// let client = pace.layer(busy);
/// let request = || http::Request::get("https://api.example.com/").body(());
///
/// assert_eq!(client.clone().oneshot(request()?).await?.status(), 429);
/// assert!(client.oneshot(request()?).await.unwrap_err().is::<Denial>());
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct PaceLayer {
    limiter: Limiter,
    limit: Limit,
    key: Extractor,
    max_wait: Duration,
    max_pause: Duration,
}

impl PaceLayer {
    /// Paces the calls to each host by `limit`.
    ///
    /// The key is the host's name as lower-case text, without the port. Calls that name no host, as
    /// on a tonic `Channel`, share one counter, so give each such upstream a limit of its own name.
    pub fn new(limiter: Limiter, limit: Limit) -> Self {
        let (max_wait, max_pause) = (Duration::from_secs(60), Duration::from_secs(600));
        Self { limiter, limit, key: key::from_fn(host), max_wait, max_pause }
    }

    /// Counts by this key, in place of the host. Calls that lack it share one counter, and an
    /// invalid extractor fails every call with its [`Error`](crate::Error).
    pub fn key(mut self, key: Extractor) -> Self {
        self.key = key;
        self
    }

    /// The longest that a call waits: a minute by default. One that would wait longer fails, with
    /// the [`Denial`] as its boxed error.
    pub fn max_wait(mut self, max_wait: Duration) -> Self {
        self.max_wait = max_wait;
        self
    }

    /// The longest pause that an upstream can ask for: ten minutes by default. Zero ignores it.
    pub fn max_pause(mut self, max_pause: Duration) -> Self {
        self.max_pause = max_pause;
        self
    }

    async fn wait_for_turn(&self, key: &Key) -> Result<Option<Hold>, Denial> {
        let checks = [Check::one_unit(&self.limit, key)];
        let max_waits = [limiter::longest(self.max_wait)];
        let (statuses, waited) = self.limiter.ask_waiting(&checks, &max_waits).await;
        self.limiter.conclude(&checks, &statuses, waited)
    }
}

impl<S> Layer<S> for PaceLayer {
    type Service = Pace<S>;

    fn layer(&self, inner: S) -> Pace<S> {
        Pace { inner, settings: Arc::new(self.clone()) }
    }
}

/// The service that a [`PaceLayer`] makes.
///
/// It is always ready. A call readies a clone of the inner service once its turn has come, so it
/// holds none of that service's capacity while it waits.
#[derive(Clone, Debug)]
pub struct Pace<S> {
    inner: S,
    settings: Arc<PaceLayer>,
}

impl<S> Pace<S> {
    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// The inner service, to change.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// The inner service, without its pacing.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

impl<S, B, ResBody> Service<Request<B>> for Pace<S>
where
    S: Service<Request<B>, Response = Response<ResBody>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<BoxError>,
    B: Send + 'static,
    ResBody: Send,
{
    type Response = Response<ResBody>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (mut inner, settings) = (self.inner.clone(), self.settings.clone());
        Box::pin(async move {
            let (head, body) = request.into_parts();
            let key = settings.key.extract(&head)?.unwrap_or_else(Key::missing);
            let hold = settings.wait_for_turn(&key).await?;
            poll_fn(|cx| inner.poll_ready(cx)).await.map_err(Into::into)?;
            let mut response =
                inner.call(Request::from_parts(head, body)).await.map_err(Into::into)?;

            let PaceLayer { limiter, limit, max_pause, .. } = &*settings;
            if let Some(pause) =
                upstream::pause(response.status(), response.headers(), limiter.now())
            {
                // Awaited, so that a retry meets it. A failure is an outage, which is logged already.
                drop(limiter.pause(limit, key, pause.min(*max_pause)).await);
            }
            if let Some(hold) = hold {
                // An inner layer's hold stays too.
                let inner_hold = response.extensions_mut().remove::<Hold>();
                response.extensions_mut().insert(hold.and(inner_hold));
            }
            Ok(response)
        })
    }
}

fn host(request: &Parts) -> Option<Key> {
    let from_header = || Authority::try_from(request.headers.get(HOST)?.as_bytes()).ok();
    let authority = request.uri.authority().cloned().or_else(from_header)?;
    Some(authority.host().to_ascii_lowercase().into())
}
