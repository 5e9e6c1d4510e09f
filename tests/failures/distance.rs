//! Distance costs latency, and not throughput.

use std::time::Duration;

use tower_quota::{Charge, Limiter, RedisBackend};

use crate::load::{Distant, SLOW_DEADLINE, SLOWER, fallbacks, offer, until_it_decides_all};
use crate::support::{Cluster, PATIENCE, Port, Relay, Server, limit, named, seconds};

fn rules(count: usize) -> impl Fn(u32) -> Vec<Charge> {
    let limits: Vec<_> = (0..count).map(|rule| named(&format!("rule-{rule}"), "9/h")).collect();
    move |key| limits.iter().map(|limit| Charge::new(limit, key)).collect()
}

#[tokio::test]
async fn redis_decides_all_at_a_distance() {
    let case = async |millis, count, per_second| {
        let redis = Distant::at(Duration::from_millis(millis) * SLOWER);
        let limiter = Limiter::new(redis.backend().deadline(PATIENCE).connect().await.unwrap());
        let decisions = offer(&limiter, per_second / SLOWER, seconds(3.0), rules(count)).await;
        assert_eq!(fallbacks(&decisions), 0, "{millis} ms away");
        assert_eq!(redis.server.keys().len(), decisions.len() * count);
    };
    tokio::join!(case(20, 4, 4_000), case(150, 1, 100));
}

#[tokio::test]
async fn the_default_settings_serve_at_a_distance() {
    let redis = Distant::at(seconds(0.02));
    let limiter = Limiter::new(redis.backend().connect().await.unwrap());
    until_it_decides_all(&limiter, 100, rules(4)).await;
}

#[tokio::test]
async fn a_redis_that_moves_further_away_is_followed() {
    let redis = Distant::at(Duration::ZERO);
    let limiter = redis.slow_limiter().await;
    redis.relay.set_round_trip(SLOW_DEADLINE * 2 / 5);
    until_it_decides_all(&limiter, 100, rules(1)).await;
}

#[tokio::test]
async fn a_request_with_many_keys_finishes_in_time_on_a_distant_cluster() {
    let port = Port::free();
    let announce = format!("cluster-announce-ip 127.0.0.1\ncluster-announce-port {}", port.number);
    let node = Server::with(&format!("{}{announce}", Cluster::CONFIG));
    Cluster::of_one(&node);
    let relay = Relay::start(port, node.port.number);
    relay.set_round_trip(seconds(0.02) * SLOWER);
    let backend = RedisBackend::cluster([relay.port.url()]).deadline(SLOW_DEADLINE);
    let (limiter, limit) = (Limiter::new(backend.connect().await.unwrap()), limit("1/h"));
    let request = |keys: std::ops::Range<u32>| keys.map(|key| Charge::new(&limit, key));

    let admitted = limiter.check_all(request(11..23)).await;
    assert!(admitted.is_admitted() && !admitted.is_fallback(), "{admitted:?}");
    // Only its last key is spent, so every other is given back.
    let denied = limiter.check_all(request(0..12)).await;
    assert!(!denied.is_admitted() && !denied.is_fallback(), "{denied:?}");
    let admitted = limiter.check_all(request(0..11).chain(request(100..153))).await;
    assert!(admitted.is_admitted() && !admitted.is_fallback(), "{admitted:?}");
}
