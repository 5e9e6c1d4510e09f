//! Rate limiting as a Tower layer for axum, tonic and hyper. It counts exactly, in memory, on Redis or
//! on Postgres, and goes on limiting when those fail.
//!
//! This page is a short tutorial. The [`guide`] has a page for each subject.
//!
//! # Limit an axum server by address
//!
//! ```
//! use axum::{Router, routing::get};
//! use tower_quota::{Quota, RateLimitLayer};
//!
//! // 60 requests a minute for each client address, counted in this process.
//! let app: Router = Router::new()
//!     .route("/", get("Hello"))
//!     .layer(RateLimitLayer::per_ip(Quota::per_minute(60)));
//! // Serve `app.into_make_service_with_connect_info::<SocketAddr>()`, so that the address is known.
//! #
//! # use axum::{body::Body, extract::ConnectInfo, http::Request};
//! # let peer = ConnectInfo(std::net::SocketAddr::from(([192, 0, 2, 1], 80)));
//! # let request = Request::get("/").extension(peer).body(Body::empty()).unwrap();
//! # let runtime = tokio::runtime::Runtime::new().unwrap();
//! # let response = runtime.block_on(tower::ServiceExt::oneshot(app, request)).unwrap();
//! # assert_eq!(response.headers()["x-ratelimit-remaining"], "59");
//! ```
//!
//! A client that is over its limit gets 429 with `Retry-After`, and the handler does not run. Behind a
//! load balancer every request comes from one address, so [name your proxies](guide::keys#behind-a-proxy).
//!
//! # Limit a tonic server
//!
//! The same layer answers a gRPC request with `RESOURCE_EXHAUSTED`. Turn on the `tonic` feature.
//!
//! ```no_run
//! use tower_quota::{Quota, RateLimitLayer};
//!
//! # async fn serve() -> Result<(), Box<dyn std::error::Error>> {
//! # let (_reporter, your_service) = tonic_health::server::health_reporter();
//! tonic::transport::Server::builder()
//!     .layer(RateLimitLayer::per_ip(Quota::per_second(100)))
//!     .add_service(your_service)
//!     .serve("127.0.0.1:50051".parse()?)
//!     .await?;
//! # Ok(())
//! # }
//! ```
//!
//! # Share the limit between replicas
//!
//! A [`Limiter`] keeps its counters in a [`Backend`]. With the `redis` feature, every replica that connects
//! to one Redis shares one budget. [Postgres](guide::postgres) and [a store of your own](guide::stores) work
//! the same way.
//!
//! ```no_run
//! use tower_quota::{Limiter, OnFailure, Quota, RateLimitLayer, RedisBackend, Rule, key};
//!
//! # async fn layer() -> Result<(), tower_quota::Error> {
//! let limiter = Limiter::builder(RedisBackend::connect("redis://127.0.0.1").await?)
//!     // While Redis is down, each of three replicas allows a third of the quota.
//!     .on_failure(OnFailure::local().replicas(3).carry_over())
//!     .build();
//! let layer = RateLimitLayer::builder(limiter)
//!     .rule(Rule::new("address", Quota::per_minute(60), key::peer_ip()))
//!     .build()?;
//! # Ok(())
//! # }
//! ```
//!
//! # Sell plans
//!
//! A layer can have several [`Rule`]s, and charges a request to all of them or to none. Here an
//! authentication layer in front has put the account in the request's extensions.
//!
//! ```
//! use tower_quota::{Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};
//!
//! #[derive(Clone)]
//! struct Account {
//!     id: u64,
//!     monthly: Quota,
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let account = key::extension(|account: &Account| account.id);
//! let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new()))
//!     .rule(Rule::new("rate", Quota::per_second(10), account.clone()))
//!     .rule(Rule::new("streams", Quota::in_flight(4), account.clone()))
//!     .rule(Rule::new("plan", Quota::per_month(1_000), account).quota_from(|request, _key| {
//!         request.extensions.get().map(|account: &Account| account.monthly)
//!     }))
//!     .build()?;
//!
//! let paying = Account { id: 7, monthly: "50000/month from 2026-01-31".parse()? };
//! let (head, ()) = http::Request::get("/").extension(paying).body(())?.into_parts();
//! assert_eq!(layer.explain(&head).await?.outcome("plan").unwrap().remaining(), 50_000);
//! # Ok(())
//! # }
//! ```
//!
//! The [recipes](guide::recipes) go on to costs that are known only afterwards, failed logins and routes.
//!
//! # Limit anything else, or wait for room
//!
//! The limiter needs no HTTP. [`check`](Limiter::check) answers at once, and [`acquire`](Limiter::acquire)
//! waits its turn. To pace a client's own calls, wrap it in a [`PaceLayer`].
//!
//! ```
//! use std::time::Duration;
//! use tower_quota::{Charge, Limit, Limiter, MemoryBackend, Quota};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let limiter = Limiter::new(MemoryBackend::new());
//!
//! let resets = Limit::new("password-resets", Quota::per_hour(1))?;
//! assert!(limiter.check(&resets, "ada@example.com").await.is_admitted());
//! assert!(!limiter.check(&resets, "ada@example.com").await.is_admitted());
//!
//! let emails = Limit::new("emails", Quota::per_second(100).with_burst(1))?;
//! for _ in 0..3 {
//!     let _admission = limiter.acquire([Charge::new(&emails, "example.com")], Duration::from_secs(5)).await?;
//!     // Send one. They go 10 ms apart. Under a quota in flight, `_admission` holds its place.
//! }
//! # Ok(())
//! # }
//! ```
//!
//! # The parts
//!
//! | Type | What it is |
//! |---|---|
//! | [`Quota`] | How much in what time, counted by which [`Algorithm`] |
//! | [`Key`] | Whom to count. The [`key`] module takes one from a request |
//! | [`Limit`] | A named quota, with a lockout, a shadow mode and a failure policy |
//! | [`Limiter`] | Makes a [`Decision`] on a [`Backend`], with no HTTP |
//! | [`Receipt`], [`Meter`] | Correct a charge once its true cost is known |
//! | [`Hold`] | Keeps a request's place under a quota [in flight](Quota::in_flight) |
//! | [`Rule`] | A limit, and how a request supplies its key, cost and quota |
//! | [`RateLimitLayer`] | Applies rules to requests, and holds back or answers those that are over |
//! | [`PaceLayer`] | Holds a client's own calls to an upstream's limits |
//! | [`Settings`] | Changes limits by name, and gives keys overrides, [without a deploy](guide::runbook) |
//!
//! # The answers
//!
//! | Type | What it is | It comes from |
//! |---|---|---|
//! | [`Decision`] | The whole answer to one request, admitted or not | `check`, `peek`, `explain` and hooks |
//! | [`Outcome`] | One limit's part in a decision, with its numbers | [`Decision::outcomes`], `usage` and `charge` |
//! | [`Verdict`] | Only the conclusion: admitted, retry after a time, never, or unavailable | A decision or an outcome |
//! | [`Admission`] | A decision that admitted, with the receipts that settle its charges | `reserve`, `acquire`, and a handler's request |
//! | [`Denial`] | A decision that refused, as an error that converts to a response | `reserve`, `acquire`, `hold`, and [`Decision::into_result`] |
//! | [`Refusal`] | Why a layer stopped a request: a denial, a missing key or a missing peer address | The hook of [`refusal_response`](RateLimitLayerBuilder::refusal_response) |
//!
//! # What it guarantees
//!
//! For every algorithm, on every backend:
//!
//! - **Never too many**, across any number of threads, tasks and replicas.
//! - **A denial is free.** It uses nothing and stores nothing, a lockout's start aside.
//! - **All or nothing.** A request under several limits is charged to all of them or to none.
//! - **The wait is exact.** With no other traffic, a request is denied one microsecond before
//!   [`retry_after`](Decision::retry_after) and admitted at it.
//! - **Backends agree.** The same calls at the same times give equal decisions.
//! - **Everything stored expires**, once it can no longer affect a decision.
//! - **Time going backwards grants nothing.**
//!
//! These are the exceptions.
//!
//! | When | What gives way | How |
//! |---|---|---|
//! | A [memory table is full](MemoryBackend::max_keys) | Never too many | A key whose counter is evicted starts afresh |
//! | The backend [fails](OnFailure), or is overloaded | Never too many | The failure policy decides, and each replica counts alone |
//! | The backend loses its data | Never too many | What it had counted is forgotten |
//! | A replica is cut off for longer than its [lease](guide::in_flight#on-a-shared-backend) | Never too many | Its requests in flight are forgotten. They count again when it returns, even over the limit |
//! | A request from before a [change of plan](guide::algorithms#changing-a-plan) is settled higher | Never too many | A bucket refills at the old, faster rate until its next charge |
//! | Callers of one bucket [prefetch differently](guide::prefetch#when-callers-differ) | Never too many | The burst can be passed by what refills in one lifetime |
//! | A request has several keys, on [Redis Cluster](guide::operations#what-is-atomic-on-cluster) or behind a sharding proxy | All or nothing | The keys are charged one by one, and given back on a denial |
//! | A request is refused [behind a queue](guide::waiting) | The wait is exact | The wait is an estimate |
//! | A quota is [in flight](Quota::in_flight) | The wait is exact | The wait is a guess, of one second by default |
//! | A sliding log in a [`Store`], Postgres included, passes 4,096 entries | The wait is exact; backends agree | Entries are merged, which can only delay a request |
//! | The [denial cache](LimiterBuilder::denial_cache) repeats a denial | Backends agree | Another replica's refund or reset is seen up to a second late |
//! | Units in flight are released on another replica | Backends agree | They are seen free about a round trip later |
//! | A limit [prefetches](guide::prefetch#what-it-costs) | Backends agree | What remains is an estimate, and a request near the limit can be refused |
//!
//! # Features
//!
//! | Feature | What it adds |
//! |---|---|
//! | `axum` (default) | axum's peer address and routes as keys, [`Admission`] as an extractor, and `IntoResponse` for [`Denial`] |
//! | `tonic` | tonic's peer address, `NamedService`, and `Status` from [`Denial`] |
//! | `redis` | `RedisBackend`, for one server |
//! | `redis-cluster`, `redis-sentinel` | Redis Cluster and Sentinel |
//! | `tokio-rustls-comp`, `tokio-native-tls-comp` | `rediss://` URLs. With rustls, the application installs the crypto provider |
//! | `postgres` | `PostgresBackend`, on sqlx 0.8 |
//! | `postgres-rustls`, `postgres-native-tls` | TLS to Postgres |
//! | `postgres-sqlx-09` | `PostgresBackend` on sqlx 0.9, in place of those three. It needs Rust 1.94 |
//! | `time-zones` | Named zones, such as `Asia/Tokyo`, in calendar quotas |
//! | `serde` | [`Settings`] as a document, and [`Quota`] and the like in their text forms |
//! | `metrics` | Counts and latencies, through the `metrics` crate |
//! | `test-util` | A backend that fails on demand, a peer address for test requests, and a check for a store |

#![cfg_attr(docsrs, feature(doc_cfg))]

#[macro_use]
mod serde_as_text;

mod backend;
mod clock;
mod counter;
mod decision;
mod error;
#[cfg(any(doc, doctest))]
pub mod guide;
mod identity;
pub mod key;
mod layer;
mod limit;
mod limiter;
#[cfg(feature = "metrics")]
mod metric;
mod pace;
mod quota;
mod response;
mod settings;
#[cfg(test)]
#[path = "../tests/simulation/mod.rs"]
mod simulation;
#[cfg(feature = "test-util")]
pub mod test_util;
mod top_keys;

pub use backend::{Backend, MemoryBackend};
#[cfg(any(feature = "postgres", feature = "postgres-sqlx-09"))]
pub use backend::{PostgresBackend, PostgresBuilder, PostgresCredentials};
#[cfg(feature = "redis")]
pub use backend::{RedisBackend, RedisBuilder, RedisCredentials};
pub use backend::{Store, StoreBackend, StoreBatch, StoreBuilder, StoreError, StoreWrite};
pub use clock::{Clock, ManualClock};
pub use decision::{Decision, Denial, Outcome, Verdict};
pub use error::Error;
pub use identity::{Key, KeyId, KeyOrId};
pub use layer::{Count, OnMissingKey, Rule};
pub use layer::{RateLimit, RateLimitLayer, RateLimitLayerBuilder, ResponseBody, ResponseFuture};
pub use limit::{Allowance, Charge, Limit, OnFailure};
pub use limiter::{
    Admission, Health, Hold, Limiter, LimiterBuilder, Meter, Receipt, Settlement, Unblocked,
};
pub use pace::{Pace, PaceLayer, PacedCall};
pub use quota::{Algorithm, Quota};
pub use response::{HeaderStyle, Refusal, ResponseStatus};
pub use settings::{Mode, Settings};
pub use top_keys::TopKey;

/// Lets the fuzzer reach the reader of Redis's replies.
#[cfg(all(feature = "redis", fuzzing))]
#[doc(hidden)]
pub fn fuzz_reply(bytes: &[u8]) {
    backend::exercise_reply(bytes);
}

/// Lets the fuzzer reach the reader of a store's values.
#[cfg(fuzzing)]
#[doc(hidden)]
pub fn fuzz_store(bytes: &[u8]) {
    backend::exercise_store(bytes);
}

/// Compiles and runs the Rust in the README.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}
