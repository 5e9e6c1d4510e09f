//! The promises that programs rely on at compile time.

use std::fmt::Debug;

use axum::{Router, body::Body};
use http::Request;
use tower_quota::key::{Extractor, Networks, PeerAddr, Proxies};
use tower_quota::test_util::FaultyBackend;
use tower_quota::*;

/// Names each type in a field, with nothing to infer, and so proves the traits of all of them.
macro_rules! nameable {
    ($holder:ident: $($derive:ident),+; $($kind:ty),+ $(,)?) => {
        #[derive($($derive),+)]
        #[allow(dead_code, reason = "only the types matter")]
        struct $holder($($kind),+);
    };
}

nameable!(Copied: Clone, Copy, Debug, PartialEq, Eq;
    Algorithm, Allowance, HeaderStyle, KeyId, Mode, OnFailure, OnMissingKey, PeerAddr, Quota, ResponseStatus, Unblocked, Verdict);
nameable!(Compared: Clone, Debug, PartialEq, Eq; Charge, Decision, Denial, Key, KeyOrId, Limit, Networks, Outcome, Settings);
nameable!(Cloned: Clone, Debug;
    Admission, Clock, Count, Error, Extractor, FaultyBackend, Health, Limiter, ManualClock, Pace<Router>, PaceLayer, Proxies,
    PostgresBackend, StoreBackend, StoreWrite<'static>, RateLimit<Router>, RateLimitLayer, RedisBackend, Refusal, RedisCredentials, Rule, TopKey);
nameable!(Owned: Debug;
    LimiterBuilder, MemoryBackend, Meter, PacedCall, RateLimitLayerBuilder, PostgresBuilder, StoreBatch, StoreBuilder, Receipt, RedisBuilder, ResponseBody<String>, Settlement);
nameable!(Polled: Debug; ResponseFuture<Router, Body>);

#[test]
fn every_type_is_nameable_and_crosses_threads() {
    fn shared<T: Debug + Send + Sync + 'static>() {}
    fn sent<T: Send + 'static>() {}
    fn error<T: std::error::Error + Send + Sync + 'static>() {}
    shared::<(Copied, Compared, Cloned, Owned)>();
    sent::<Polled>();
    error::<Error>();
    error::<Denial>();
    fn unwinds<T: std::panic::UnwindSafe + std::panic::RefUnwindSafe>() {}
    unwinds::<Denial>();
}

#[tokio::test]
async fn every_future_can_be_spawned() {
    let layer = RateLimitLayer::per_ip(Quota::per_hour(9));
    let (limiter, limit) =
        (layer.limiter().clone(), Limit::new("limit", Quota::per_hour(9)).unwrap());
    let remaining = tokio::spawn(async move {
        let names = [String::from("ada")];
        let head = Request::new(()).into_parts().0;
        assert!(layer.explain(&head).await.is_err() && layer.reset(&head).await.is_err());
        assert!(RedisBackend::connect("no URL").await.is_err());
        assert!(PostgresBackend::connect("no URL").await.is_err());
        limiter.reset(&limit, &names[0]).await.unwrap();
        limiter.flush().await.unwrap();
        limiter.unblock(limiter.peek(&limit, 1).await.outcomes(), &[]).await.unwrap();
        limiter.charge(&limit, &names[0], 1).await;
        assert!(limiter.check(&limit, &names[0]).await.is_admitted());
        assert!(
            limiter
                .check_all(names.iter().map(|name| Charge::new(&limit, name)))
                .await
                .is_admitted()
        );
        assert!(
            limiter
                .peek_all(names.iter().map(|name| Charge::new(&limit, name)))
                .await
                .is_admitted()
        );
        limiter.check_each(names.iter().map(|name| Charge::new(&limit, name))).await;
        limiter.reserve(names.iter().map(|name| Charge::new(&limit, name))).await.unwrap();
        limiter.peek(&limit, &names[0]).await.remaining()
    });
    assert_eq!(remaining.await.unwrap(), Some(4));
}
