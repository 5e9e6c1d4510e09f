//! A Redis that is well, and has too much to do.

use std::time::Duration;

use futures_util::{FutureExt, future::join_all};
use tower_quota::{Charge, Limiter, OnFailure};

use crate::drill::DEADLINE;
use crate::load::{Distant, fallbacks, offer, until_it_decides_all};
use crate::support::{Logs, PATIENCE, Server, limit, named, seconds, until};

/// A check on a key of its own is about 110 bytes, so this is some 450 of them a second.
const SLOW_REDIS_BYTES_PER_SECOND: u64 = 50_000;

async fn slow_redis() -> (Distant, Limiter) {
    let redis = Distant::at(Duration::ZERO);
    let limiter = redis.slow_limiter().await;
    redis.relay.set_bytes_per_second(SLOW_REDIS_BYTES_PER_SECOND);
    (redis, limiter)
}

/// The simulator checks how much of its capacity an overloaded backend still uses, and how little it is
/// charged for beside that.
#[tokio::test]
async fn an_overloaded_redis_goes_on_deciding_and_says_so_once() {
    let (logs, (redis, limiter), limit) = (Logs::capture(), slow_redis().await, limit("9/h"));
    assert!(!limiter.check(&limit, -1).await.is_fallback() && !limiter.health().is_overloaded());

    // A busy machine can stall the relay for a deadline, which shows as failed calls for a moment.
    let mut offered = 0;
    until("some are shed, some are decided, and it shows", async || {
        let request = |key| vec![Charge::new(&limit, offered + key)];
        let decisions = offer(&limiter, 900, seconds(2.0), request).await;
        let health = limiter.health();
        offered += decisions.len() as u32;
        (1..900).contains(&fallbacks(&decisions[900..]))
            && health.is_overloaded()
            && !health.is_degraded()
    })
    .await;
    assert!(redis.server.keys().len() < offered as usize, "what is shed is not sent");
    let lines =
        ["overloaded", "out of use"].map(|it| logs.backend_lines_with(&redis.relay.port, it));
    assert_eq!(lines, [1, 0]);
    until("the overload ends", async || !limiter.health().is_overloaded()).await;
}

#[tokio::test]
async fn other_clients_are_back_on_redis_when_a_burst_ends_though_a_flood_goes_on() {
    let ((_redis, limiter), limit) = (slow_redis().await, limit("1/h"));
    let others = named("others", "1000/h");
    assert!(limiter.check(&limit, "flood").await.is_admitted());
    let flood = offer(&limiter, 2_000, seconds(4.5), |_| vec![Charge::new(&limit, "flood")]);
    let burst_then_others = async {
        let burst =
            offer(&limiter, 1_500, seconds(1.5), |key| vec![Charge::new(&limit, key)]).await;
        assert!(fallbacks(&burst) > 0, "the burst is an overload");
        until_it_decides_all(&limiter, 50, |key| vec![Charge::new(&others, key)]).await;
    };
    let (flood, ()) = tokio::join!(flood, burst_then_others);
    assert!(!flood.iter().any(|decision| decision.is_admitted()));
}

#[tokio::test]
async fn a_full_queue_is_limited_or_rejected_never_allowed_and_opens_no_breaker() {
    for (policy, admitted) in
        [(OnFailure::allow(), 10), (OnFailure::local(), 10), (OnFailure::reject(), 5)]
    {
        let (server, limit) = (Server::start(), limit("5/day"));
        // The queue does not drain until the first connection is proved.
        server.signal("STOP");
        let backend = server.backend().queue_length(8).deadline(PATIENCE).connect_lazy().unwrap();
        let limiter = Limiter::builder(backend).on_failure(policy).build();
        let checks = (0..30).map(|_| limiter.check(&limit, "flood").shared());
        let checks: Vec<_> = checks.inspect(|check| drop(check.clone().now_or_never())).collect();
        server.signal("CONT");

        let decisions = join_all(checks).await;
        assert_eq!(fallbacks(&decisions), 30 - 8);
        assert_eq!(decisions.iter().filter(|it| it.is_admitted()).count(), admitted, "{policy:?}");
        assert!(!limiter.health().is_degraded());
        assert!(!limiter.check(&limit, "other").await.is_fallback());
    }
}

#[tokio::test]
async fn requests_that_timed_out_in_the_queue_are_never_sent() {
    let (server, limit) = (Server::start(), limit("100000/day fixed-window"));
    // Nothing is sent until the first connection is proved.
    server.signal("STOP");
    let backend = server.backend().deadline(DEADLINE).connect_lazy().unwrap();
    let limiter = Limiter::builder(backend).on_failure(OnFailure::allow()).build();
    let decisions = join_all((0..8_000).map(|_| limiter.check(&limit, 1))).await;
    assert!(decisions.iter().all(|it| it.is_fallback() && it.is_admitted()));
    server.signal("CONT");

    let is_unused = async || limiter.usage(&limit, 1).await.is_ok_and(|it| it.used() == 0);
    until("Redis answers, and has counted nothing", is_unused).await;
}
