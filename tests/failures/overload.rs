use futures_util::future::join_all;
use tower_quota::{Limiter, OnFailure};

use crate::drill::DEADLINE;
use crate::support::{PATIENCE, Server, limit, until};

#[tokio::test]
async fn a_full_queue_is_limited_or_rejected_never_allowed_and_opens_no_breaker() {
    for (policy, admitted) in
        [(OnFailure::allow(), 10), (OnFailure::local(), 10), (OnFailure::reject(), 5)]
    {
        let (server, limit) = (Server::start(), limit("5/day"));
        let backend = server.backend().queue_length(8).deadline(PATIENCE).connect().await.unwrap();
        let limiter = Limiter::builder(backend).on_failure(policy).build();

        let decisions = join_all((0..30).map(|_| limiter.check(&limit, "flood"))).await;
        assert_eq!(decisions.iter().filter(|it| it.is_fallback()).count(), 30 - 8);
        assert_eq!(decisions.iter().filter(|it| it.is_admitted()).count(), admitted, "{policy:?}");
        assert!(!limiter.health().is_degraded());
        assert!(!limiter.check(&limit, "other").await.is_fallback());
    }
}

#[tokio::test]
async fn requests_that_timed_out_in_the_queue_are_never_sent() {
    let (server, limit) = (Server::start(), limit("100000/day fixed-window"));
    let backend = server.backend().deadline(DEADLINE).connect().await.unwrap();
    let limiter = Limiter::builder(backend).on_failure(OnFailure::allow()).build();
    server.signal("STOP");
    let decisions = join_all((0..3_000).map(|_| limiter.check(&limit, 1))).await;
    assert!(decisions.iter().all(|it| it.is_fallback() && it.is_admitted()));
    server.signal("CONT");

    until("Redis answers", async || !limiter.peek(&limit, 1).await.is_fallback()).await;
    let used = limiter.peek(&limit, 1).await.outcomes()[0].used();
    assert!(used <= 2 * 128, "{used} is more than the two calls in flight");
}
