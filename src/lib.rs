//! Rate limiting as a Tower layer for axum, tonic and hyper, in memory or on Redis.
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
//! # The parts
//!
//! | Type | What it is |
//! |---|---|
//! | [`Quota`] | How much in what time, counted by which [`Algorithm`] |
//! | [`Key`] | Whom to count. The [`key`] module takes one from a request |
//! | [`Limit`] | A named quota, with a lockout, a shadow mode and a failure policy |
//! | [`Limiter`] | Makes a [`Decision`] on a [`Backend`], with no HTTP |
//! | [`Hold`] | Keeps a request's place under a quota [in flight](Quota::in_flight) |
//! | [`Rule`] | A limit, and how a request supplies its key, cost and quota |
//! | [`RateLimitLayer`] | Applies rules to requests, and holds back or answers those that are over |
//! | [`PaceLayer`] | Holds a client's own calls to a limit |
//!
//! # What it guarantees
//!
//! For every algorithm, in memory and on Redis:
//!
//! 1. **Never too many**, across any number of threads, tasks and replicas.
//! 2. **A denial is free.** It uses nothing and stores nothing, a lockout's start aside.
//! 3. **All or nothing.** A request under several limits is charged to all of them or to none.
//! 4. **The wait is exact.** With no other traffic, a request is denied one microsecond before
//!    [`retry_after`](Decision::retry_after) and admitted at it.
//! 5. **Backends agree.** The same calls at the same times give equal decisions.
//! 6. **Everything stored expires**, once it can no longer affect a decision.
//! 7. **Time going backwards grants nothing.**
//!
//! The exceptions are a [full memory table](MemoryBackend::max_keys), different keys on Redis
//! Cluster, an [outage](OnFailure) and the [denial cache](LimiterBuilder::denial_cache). The wait
//! of a request that is refused [behind a queue](Limiter::acquire) is an estimate (4).
//!
//! A quota [in flight](Quota::in_flight) has three more. Its wait is a guess of one second (4). On
//! Redis, a replica that is cut off for longer than its lease is forgotten, and its requests count
//! again when it returns, even over the limit (1). And other replicas learn of a release a round trip
//! after it, or a little later if the take was cancelled or timed out (5).
//!
//! # Features
//!
//! | Feature | What it adds |
//! |---|---|
//! | `axum` (default) | axum's peer address and routes as keys, and `IntoResponse` for [`Denial`] |
//! | `tonic` | tonic's peer address, `NamedService`, and `Status` from [`Denial`] |
//! | `redis` | `RedisBackend`, for one server |
//! | `redis-cluster`, `redis-sentinel` | Redis Cluster and Sentinel |
//! | `tokio-rustls-comp`, `tokio-native-tls-comp` | `rediss://` URLs. With rustls, the application installs the crypto provider |
//! | `serde` | [`Quota`] and the other settings in configuration files, in their text forms |
//! | `metrics` | Counts and latencies, through the `metrics` crate |
//! | `test-util` | A backend that fails on demand, and a peer address for test requests |

#![cfg_attr(docsrs, feature(doc_cfg))]

#[macro_use]
mod serde_as_text;

mod backend;
mod clock;
mod counter;
mod decision;
mod error;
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
#[cfg(feature = "test-util")]
pub mod test_util;

pub use backend::*;
pub use clock::{Clock, ManualClock};
pub use decision::{Decision, Denial, Outcome, Verdict};
pub use error::Error;
pub use identity::{Key, KeyId};
pub use layer::{Allowance, Count, OnMissingKey, Rule};
pub use layer::{RateLimit, RateLimitLayer, RateLimitLayerBuilder, ResponseBody, ResponseFuture};
pub use limit::{Charge, Limit, OnFailure};
pub use limiter::{Admission, Health, Hold, Limiter, LimiterBuilder, Meter, Receipt, Settlement};
pub use pace::{Pace, PaceLayer};
pub use quota::*;
pub use response::{HeaderStyle, Refusal, ResponseStatus};

/// Lets the fuzzer reach the reader of Redis's replies.
#[cfg(all(feature = "redis", fuzzing))]
#[doc(hidden)]
pub fn fuzz_reply(bytes: &[u8]) {
    backend::exercise_reply(bytes);
}

/// Compiles and runs the Rust in the manual.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($page:ident: $path:literal,)*) => {$(#[doc = include_str!($path)] mod $page {})*};
    }

    pages! {
        readme: "../README.md",
        algorithms: "../docs/algorithms.md",
        calendar: "../docs/calendar.md",
        in_flight: "../docs/in-flight.md",
        keys: "../docs/keys.md",
        operations: "../docs/operations.md",
        recipes: "../docs/recipes.md",
        responses: "../docs/responses.md",
        stores: "../docs/stores.md",
        postgres: "../docs/postgres.md",
        waiting: "../docs/waiting.md",
        tower_governor: "../docs/tower-governor.md",
    }
}
