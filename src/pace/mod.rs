//! Pacing an HTTP or gRPC client's own calls.
//!
//! A [`call`] waits for its [`turn`], and takes its units once its [`client`] is ready. Its response
//! is read for what the [`upstream`] asks, which leads to [`pauses`]. The [`service`] does all that
//! around another service.

mod call;
mod client;
mod pauses;
mod service;
mod turn;
mod upstream;

use std::{fmt, sync::Arc, time::Duration};

pub use call::PacedCall;
use http::header::HOST;
use http::request::{self, Parts};
use http::{Response, uri::Authority};
use pauses::Pauses;
pub use service::Pace;
use tower_layer::Layer;
use turn::Turn;

use crate::error::Error;
use crate::identity::Key;
use crate::key::{self, Extractor};
use crate::layer::{OutgoingRules, Rule};
use crate::limit::Limit;
use crate::limiter::Limiter;

type BoxError = Box<dyn std::error::Error + Send + Sync>;
type PauseHook =
    Arc<dyn Fn(&Response<()>, &str, Option<Duration>) -> Option<Duration> + Send + Sync>;

/// Holds a client's calls to an upstream's limits, and obeys an upstream that asks it to slow down.
///
/// Each call waits its turn, as in [`Limiter::acquire`], and costs one unit of the layer's limit.
/// [`rules`](Self::rules) add limits with their own costs, keys and routes. On a shared backend all
/// replicas draw on one budget. The layer adds no headers and never retries, so put a retry layer
/// outside it. For a client that is no Tower service of `http`'s types, such as reqwest, call
/// [`admit`](Self::admit).
///
/// A response [pauses](Limiter::pause) the key if it is an error that names a wait, has gRPC
/// pushback, or has quota headers with nothing left. A 429 that names no wait starts a pause that
/// grows. An upstream can never raise the quota. The [guide](crate::guide::pacing) lists the headers.
///
/// Under a quota [in flight](crate::Quota::in_flight), the call's [`Hold`](crate::Hold) is in the
/// response's extensions. To count the call until its body ends, use
/// [`Hold::move_to_body`](crate::Hold::move_to_body).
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
#[derive(Clone)]
#[must_use]
pub struct PaceLayer {
    limiter: Limiter,
    limit: Limit,
    key: Extractor,
    rules: Arc<OutgoingRules>,
    max_wait: Duration,
    max_pause: Duration,
    pause_from: Option<PauseHook>,
    pauses: Arc<Pauses>,
}

impl PaceLayer {
    /// Paces the calls to each host by `limit`.
    ///
    /// The key is the host's name as lower-case text, without the port. Calls that name no host, as
    /// on a tonic `Channel`, share one counter, so give each such upstream a limit of its own name.
    pub fn new(limiter: Limiter, limit: Limit) -> Self {
        let rules =
            OutgoingRules::new(&limiter, &limit, []).expect("a limit alone is a valid rule");
        Self {
            limiter,
            limit,
            key: key::from_fn(host),
            rules: Arc::new(rules),
            max_wait: Duration::from_secs(60),
            max_pause: Duration::from_secs(600),
            pause_from: None,
            pauses: Arc::default(),
        }
    }

    /// Counts the layer's own limit by this key, in place of the host. Calls that lack it share one
    /// counter, and an invalid extractor fails every call with its [`Error`].
    pub fn key(mut self, key: Extractor) -> Self {
        self.key = key;
        self
    }

    /// Also counts each call under those of `rules` that apply to it, in place of any given before.
    /// A call takes its units from all of its limits at once.
    ///
    /// An upstream's pause falls on the last limit that the call counts under, so list the rules from
    /// the widest to the narrowest. One spent route or tenant then holds up no other.
    ///
    /// A rule waits as long as the layer, unless it has a [`max_wait`](Rule::max_wait) of its own above
    /// zero. One that is [`metered`](Rule::metered) or [has a receipt](Rule::with_receipt) puts an
    /// [`Admission`](crate::Admission) in the response's extensions, to correct its cost with.
    ///
    /// ```
    /// # use tower::{Layer, ServiceExt, service_fn};
    /// # use tower_quota::{Admission, Limit, Limiter, MemoryBackend, PaceLayer, Quota, Rule, key};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower::BoxError> {
    /// # let limiter = Limiter::new(MemoryBackend::new());
    /// let tokens = Limit::new("tokens", Quota::per_day(20_000))?;
    /// let estimate = Rule::from_limit(tokens.clone(), key::constant("all")).cost_from(|_| 500).metered();
    /// let pace = PaceLayer::new(limiter.clone(), Limit::new("requests", Quota::per_minute(60))?).rules([estimate])?;
    ///
    /// let model = service_fn(async |_| http::Response::builder().body(()));
    /// let response = pace.layer(model).oneshot(http::Request::new(())).await?;
    /// let admission: &Admission = response.extensions().get().unwrap();
    /// admission.take_receipt("tokens").unwrap().settle(120).await?;
    /// assert_eq!(limiter.usage(&tokens, "all").await?.used(), 120);
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// If a rule is invalid, if two limits have one name, or if there are more than 63 rules.
    pub fn rules(mut self, rules: impl IntoIterator<Item = Rule>) -> Result<Self, Error> {
        self.rules = Arc::new(OutgoingRules::new(&self.limiter, &self.limit, rules)?);
        Ok(self)
    }

    /// The longest that a call waits for its limits: a minute by default. One that would wait longer
    /// fails, with the [`Denial`](crate::Denial) as its boxed error.
    ///
    /// The time that the inner service takes to be ready does not count. A gRPC call never waits past
    /// its `grpc-timeout`, for either.
    pub fn max_wait(mut self, max_wait: Duration) -> Self {
        self.max_wait = max_wait;
        self
    }

    /// The longest pause that a response can cause: ten minutes by default. With zero, none does.
    pub fn max_pause(mut self, max_pause: Duration) -> Self {
        self.max_pause = max_pause;
        self
    }

    /// Has `hook` decide the pauses, to read a header that the layer does not know, or to choose the
    /// limit that a pause falls on.
    ///
    /// After each response it is called once for each of the call's limits. It gets the response's
    /// head, the limit's name, and the pause that the layer would give that limit. It returns the pause
    /// to give, which [`max_pause`](Self::max_pause) still caps.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_quota::{Limit, Limiter, MemoryBackend, PaceLayer, Quota};
    /// let upstream = Limit::new("upstream", Quota::per_second(10))?;
    /// let pace = PaceLayer::new(Limiter::new(MemoryBackend::new()), upstream).pause_from(|response, _limit, pause| {
    ///     let seconds = response.headers().get("backoff").and_then(|it| it.to_str().ok()?.parse().ok());
    ///     seconds.map(Duration::from_secs).or(pause)
    /// });
    /// # Ok::<(), tower_quota::Error>(())
    /// ```
    pub fn pause_from(
        mut self,
        hook: impl Fn(&Response<()>, &str, Option<Duration>) -> Option<Duration> + Send + Sync + 'static,
    ) -> Self {
        self.pause_from = Some(Arc::new(hook));
        self
    }

    /// Waits for the turn of a call that the caller then sends itself, at once, with any client.
    ///
    /// `request` describes the call to the keys and the rules, so it needs only what they read.
    /// [Report](PacedCall::report) the response, or the upstream's pauses are not obeyed.
    ///
    /// ```
    /// use tower_quota::PaceLayer;
    ///
    /// async fn fetch(pace: &PaceLayer, client: &reqwest::Client, url: &str) -> Result<String, tower::BoxError> {
    ///     let call = pace.admit(http::Request::get(url)).await?;
    ///     let response = client.get(url).send().await?;
    ///     call.report(response.status(), response.headers()).await;
    ///     Ok(response.error_for_status()?.text().await?)
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// As for a call through the layer: a [`Denial`](crate::Denial) if its turn is too far off, a
    /// [`Refusal`](crate::Refusal) if a rule rejects it for a missing key, or an [`Error`] if the key's
    /// extractor is invalid. It is an `http::Error` if `request` is invalid.
    ///
    /// # Cancelling
    ///
    /// Gives up its place, and leaves nothing charged.
    pub async fn admit(&self, request: request::Builder) -> Result<PacedCall, BoxError> {
        let (head, ()) = request.body(())?.into_parts();
        let layer = Arc::new(self.clone());
        let turn = Turn::new(layer, &head)?;
        Ok(turn.wait(None).await?)
    }
}

impl<S> Layer<S> for PaceLayer {
    type Service = Pace<S>;

    fn layer(&self, inner: S) -> Pace<S> {
        Pace::new(inner, Arc::new(self.clone()))
    }
}

impl fmt::Debug for PaceLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PaceLayer")
            .field("limiter", &self.limiter)
            .field("limit", &self.limit)
            .field("rules", &self.rules)
            .field("max_wait", &self.max_wait)
            .field("max_pause", &self.max_pause)
            .finish_non_exhaustive()
    }
}

fn host(request: &Parts) -> Option<Key> {
    let from_header = || Authority::try_from(request.headers.get(HOST)?.as_bytes()).ok();
    let authority = request.uri.authority().cloned().or_else(from_header)?;
    Some(authority.host().to_ascii_lowercase().into())
}
