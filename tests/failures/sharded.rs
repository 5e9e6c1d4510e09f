//! One address in front of several shards.

use tower_quota::{Charge, Limiter, OnFailure, RedisBackend};

use crate::support::{Cluster, Example, Logs, PATIENCE, Server, Twemproxy};
use crate::support::{documented_acl, limit, named, patient, until};

/// Offers 30 keys 25 requests each under `10/hour`, in batches that begin with different keys.
async fn admitted_of_300(limiter: &Limiter) -> usize {
    let (limit, mut admitted) = (limit("10/hour"), 0);
    for round in 0..25 {
        let charges = (0..30).map(|key| Charge::new(&limit, (key + round) % 30));
        let decisions = limiter.check_each(charges).await;
        assert!(!decisions.iter().any(|decision| decision.is_fallback()));
        admitted += decisions.iter().filter(|decision| decision.is_admitted()).count();
    }
    admitted
}

async fn assert_requests_are_all_or_nothing(limiter: &Limiter) {
    let wide: Vec<_> = (0..8).map(|rule| named(&format!("wide-{rule}"), "9/h")).collect();
    let narrow = named("narrow", "1/h");
    for (key, other) in [("ada", "ada"), ("bob", "eve")] {
        let charges = wide.iter().map(|limit| Charge::new(limit, key));
        let charges: Vec<_> = charges.chain([Charge::new(&narrow, other)]).collect();
        for is_admitted in [true, false] {
            let decision = limiter.check_all(charges.clone()).await;
            assert_eq!((decision.is_admitted(), decision.is_fallback()), (is_admitted, false));
        }
        for limit in &wide {
            assert_eq!(limiter.peek(limit, key).await.remaining(), Some(8));
        }
    }
}

#[tokio::test]
async fn a_proxy_that_routes_by_first_key_is_found_out_and_exact_in_the_sharded_mode() {
    for setting in [Twemproxy::HASH_TAGS, "hash: murmur", ""] {
        let proxy = Twemproxy::with(setting);
        let error = proxy.backend().connect().await.unwrap_err();
        assert!(error.to_string().contains("RedisBuilder::sharded"), "{error}");

        let limiter = patient(proxy.backend().sharded()).await;
        assert_eq!(admitted_of_300(&limiter).await, 300);
        assert_eq!(proxy.shards.iter().map(|shard| shard.keys().len()).sum::<usize>(), 30);
        assert_requests_are_all_or_nothing(&limiter).await;
    }
}

#[tokio::test]
async fn a_lazy_connection_names_the_mode_and_counts_nothing_wrongly() {
    let (logs, proxy) = (Logs::capture(), Twemproxy::with(Twemproxy::HASH_TAGS));
    let limiter = Limiter::new(proxy.backend().deadline(PATIENCE).connect_lazy().unwrap());
    let limit = limit("10/hour");
    let decisions = limiter.check_each((0..750).map(|key| Charge::new(&limit, key % 30))).await;
    assert_eq!(decisions.iter().filter(|it| it.is_admitted() && it.is_fallback()).count(), 300);
    assert!(proxy.shards.iter().all(|shard| shard.keys().is_empty()));
    assert!(limiter.health().last_error().unwrap().to_string().contains("sharded"));
    assert_eq!(logs.backend_lines_with(&proxy.port, "sharded"), 1);
}

#[tokio::test]
async fn an_address_that_enforces_slots_and_refuses_cluster_commands_works_in_the_sharded_mode() {
    let node = Server::with(Cluster::CONFIG);
    Cluster::of_one(&node);
    node.run(documented_acl());
    for redis in [node.backend(), RedisBackend::cluster([node.url()])] {
        let error = redis.username("limiter").password("secret").connect().await.unwrap_err();
        assert!(error.to_string().contains("RedisBuilder::sharded"), "{error}");
    }
    let limiter = patient(node.backend().username("limiter").password("secret").sharded()).await;
    assert_eq!(admitted_of_300(&limiter).await, 300);
    assert_requests_are_all_or_nothing(&limiter).await;
}

#[tokio::test]
async fn a_dead_shard_behind_a_proxy_shows_in_health_until_it_is_back() {
    let (mut proxy, limit) = (Twemproxy::with(Twemproxy::HASH_TAGS), limit("1000000/h"));
    let backend = proxy.backend().sharded().connect().await.unwrap();
    let limiter = Limiter::builder(backend).on_failure(OnFailure::allow()).build();
    let traffic = || limiter.check_each((0..60).map(|key| Charge::new(&limit, key)));
    proxy.shards[1].kill();
    until("it is degraded", async || !traffic().await.is_empty() && limiter.health().is_degraded())
        .await;
    proxy.shards[1].restart();
    until("it recovers", async || !traffic().await.iter().any(|it| it.is_fallback())).await;
}

#[tokio::test]
async fn the_playground_counts_through_a_proxy() {
    let proxy = Twemproxy::with(Twemproxy::HASH_TAGS);
    let flags = format!("--redis-sharded {} --on-failure reject --quota 1/h", proxy.port.url());
    let playground = Example::playground(&flags);
    until("Redis denies", async || playground.get("/", &[]).await.status == 429).await;
}
