//! Limits that prefetch, beside those that do not, and beside trypema's hybrid mode.

mod speed;
mod traffic;

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tower_quota::{Limit, Limiter};
use trypema::hybrid::HybridRateLimiterProvider;
use trypema::redis::RedisKey;
use trypema::{RateLimit, RateLimitDecision, RateLimiterBuilder, WindowSize};

use crate::on_redis::{Check, Redis};

pub use speed::run as speed;
pub use traffic::run as traffic;

const LIFETIME: Duration = Duration::from_millis(100);
const TRYPEMA: &str = "trypema hybrid";
/// More a minute than any run can use.
const AMPLE: u64 = 100_000_000_000;

fn limit(quota: &str, lifetime: Duration) -> Limit {
    Limit::new("api", quota.parse().unwrap()).unwrap().prefetch(lifetime)
}

fn ample(lifetime: Duration) -> Limit {
    limit(&format!("{AMPLE}/minute"), lifetime)
}

fn ours(limiter: Limiter, limit: Limit) -> Check {
    let shared = Arc::new((limiter, limit));
    Arc::new(move |key| {
        let shared = shared.clone();
        async move {
            let decision = shared.0.check(&shared.1, format!("user-{key}")).await;
            assert!(!decision.is_fallback());
            decision.is_admitted()
        }
        .boxed()
    })
}

/// One replica, with its default settings and a window of a minute.
struct Trypema(Arc<HybridRateLimiterProvider>, RateLimit);

impl Trypema {
    fn new(redis: &Redis, url: &str, per_minute: u64) -> Self {
        let provider = redis.runtime.block_on(async {
            let connection = redis::Client::open(url).unwrap().get_connection_manager().await;
            let builder = HybridRateLimiterProvider::builder(connection.unwrap());
            builder.window_size(WindowSize::minutes_or_panic(1)).build().unwrap()
        });
        Self(provider, RateLimit::per_minute_or_panic(per_minute as f64))
    }

    /// By its quick way first, as its documentation advises.
    async fn admits(&self, key: &RedisKey) -> bool {
        let decision = match self.0.absolute().try_inc(key.as_key_ref(), 1).unwrap() {
            Some(decision) => decision,
            None => self.0.absolute().inc(key, &self.1, 1).await.unwrap(),
        };
        matches!(decision, RateLimitDecision::Allowed)
    }

    fn into_check(self) -> Check {
        let shared = Arc::new(self);
        Arc::new(move |key| {
            let shared = shared.clone();
            async move { shared.admits(&format!("user-{key}").try_into().unwrap()).await }.boxed()
        })
    }
}
