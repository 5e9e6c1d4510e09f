//! What an outage or an overload must not forget, on real servers.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use futures_util::future::{FutureExt, join_all};
use tower_quota::{Charge, Limit, Limiter, LimiterBuilder, OnFailure};
use tower_quota::{Store, StoreBackend, StoreBatch, StoreError};

use crate::support::{Cluster, PATIENCE, Postgres, Server, limit, seconds, until};

fn daily() -> Limit {
    limit("1000/366d fixed-window")
}

/// A map that replicas share, and that fails or is slow when told to.
#[derive(Clone, Default)]
struct Map {
    values: Arc<Mutex<HashMap<String, Vec<u8>>>>,
    calls: Arc<AtomicUsize>,
    fails_every_other: Arc<AtomicBool>,
    is_slow: bool,
}

impl Store for Map {
    async fn update(&mut self, batch: &StoreBatch) -> Result<(), StoreError> {
        if self.fails_every_other.load(SeqCst) && self.calls.fetch_add(1, SeqCst).is_multiple_of(2)
        {
            return Err("it was told to fail".into());
        }
        std::thread::sleep(
            Duration::from_millis(u64::from(self.is_slow)) * batch.keys().len() as u32,
        );
        let mut values = self.values.lock().unwrap();
        let writes = batch.apply(
            SystemTime::now(),
            batch.keys().iter().filter_map(|key| values.get_key_value(key)),
        )?;
        values.extend(writes.into_iter().map(|write| (write.key.into(), write.value)));
        Ok(())
    }
}

async fn used(limiter: &Limiter, key: u32) -> u64 {
    limiter.usage(&daily(), key).await.unwrap().used()
}

#[tokio::test]
async fn charges_that_are_shed_all_land() {
    let backend =
        Server::shared().backend().prefix("shed-charges").deadline(PATIENCE).queue_length(100);
    let (limiter, daily) = (Limiter::new(backend.connect().await.unwrap()), daily());
    join_all((0..1_000).map(|number| limiter.charge(&daily, number % 500_u32, 1))).await;
    limiter.flush().await.unwrap();
    for key in 0..500 {
        assert_eq!(used(&limiter, key).await, 2);
    }
}

/// `down` and `up` take the server away and bring it back with its data.
async fn carry_over<S>(
    mut server: S,
    limiter: impl Fn(&S) -> LimiterBuilder,
    down: fn(&mut S),
    up: fn(&mut S),
) {
    let policy = OnFailure::local().replicas(2).carry_over();
    let replicas = [(); 2].map(|()| limiter(&server).on_failure(policy).build());
    let (daily, strict) = (daily(), daily().on_failure(OnFailure::reject()));
    for replica in &replicas {
        until("it counts", async || replica.usage(&daily, 1_u32).await.is_ok()).await;
        assert!(!replica.charge(&daily, 1_u32, 400).await.is_fallback());
    }
    drop(replicas[0].peek(&daily, 1_u32).await);
    down(&mut server);
    let mut admitted = 0;
    for replica in &replicas {
        until("it is out of use", async || {
            drop(replica.peek(&daily, 0_u32).await);
            replica.health().is_degraded()
        })
        .await;
        let decisions = replica.check_each(vec![Charge::new(&daily, 1_u32); 500]).await;
        admitted += decisions.iter().filter(|decision| decision.is_admitted()).count();
        assert!(replica.charge(&strict, 2_u32, 250).await.is_fallback());
        assert!(replica.flush().await.is_err() && replica.health().pending_settlements() > 0);
    }
    assert_eq!(admitted, 200);
    up(&mut server);
    for replica in &replicas {
        until("all is written", async || replica.flush().await.is_ok()).await;
        assert_eq!(
            (replica.health().pending_settlements(), replica.health().lost_settlements()),
            (0, 0)
        );
    }
    assert_eq!([used(&replicas[0], 1).await, used(&replicas[0], 2).await], [1_000, 500]);
}

fn save_and_kill(server: &mut Server) {
    server.run("SAVE");
    server.kill();
}

#[tokio::test]
async fn an_outage_of_redis_gives_one_quota_and_loses_no_charge() {
    let limiter =
        |it: &Server| Limiter::builder(it.backend().deadline(PATIENCE).connect_lazy().unwrap());
    carry_over(Server::start(), limiter, save_and_kill, Server::restart).await;
}

#[tokio::test]
async fn an_outage_of_a_cluster_gives_one_quota_and_loses_no_charge() {
    let (cluster, daily) = (Cluster::start(), daily());
    let backend = cluster.backend().deadline(PATIENCE).connect().await.unwrap();
    let limiter = Limiter::builder(backend).on_failure(OnFailure::local().carry_over()).build();
    let on_each_node = |command| cluster.nodes.iter().for_each(|node| node.run(command));
    let keys = [0, 1].map(|node| cluster.keys_on(node).next().unwrap());
    let both = || limiter.check_all(keys.map(|key| Charge::new(&daily, key).cost(100)));
    assert!(!both().await.is_fallback());
    on_each_node("CONFIG SET maxmemory 1");
    // Three failed writes open each shard's breaker.
    for _ in 0..6 {
        drop(limiter.check_all(keys.map(|key| Charge::new(&limit("1000/s"), key))).await);
    }
    assert_eq!(
        join_all((0..20).map(|_| both())).await.iter().filter(|it| it.is_admitted()).count(),
        9
    );
    on_each_node("CONFIG SET maxmemory 0");
    until("all is written", async || limiter.flush().await.is_ok()).await;
    assert_eq!([used(&limiter, keys[0]).await, used(&limiter, keys[1]).await], [1_000; 2]);
}

#[tokio::test]
async fn an_outage_of_postgres_gives_one_quota_and_loses_no_charge() {
    let limiter =
        |it: &Postgres| Limiter::builder(it.backend().deadline(PATIENCE).connect_lazy().unwrap());
    carry_over(Postgres::with(""), limiter, Postgres::crash, Postgres::restart).await;
}

#[tokio::test]
async fn an_answer_that_is_read_late_does_not_undo_the_later_ones() {
    let (mut server, daily) = (Server::start(), daily());
    let backend = server.backend().deadline(PATIENCE).connect().await.unwrap();
    let limiter = Limiter::builder(backend).on_failure(OnFailure::local().carry_over()).build();
    server.run("CLIENT PAUSE 60000 WRITE");
    let mut first = Box::pin(limiter.check(&daily, 1_u32));
    assert!((&mut first).now_or_never().is_none());
    server.run("CLIENT UNPAUSE");
    assert!(limiter.check_all([Charge::new(&daily, 1_u32).cost(999)]).await.is_admitted());
    assert_eq!(first.await.remaining(), Some(999));
    server.kill();
    let decision = limiter.check(&daily, 1_u32).await;
    assert!(decision.is_fallback() && !decision.is_admitted(), "{decision:?}");
}

#[tokio::test]
async fn what_is_admitted_while_redis_is_full_is_carried_over() {
    let (server, daily) = (Server::start(), daily());
    let backend = server.backend().deadline(PATIENCE).connect().await.unwrap();
    let limiter = Limiter::builder(backend).on_failure(OnFailure::local().carry_over()).build();
    server.run("CONFIG SET maxmemory 1");
    assert!(limiter.check_all([Charge::new(&daily, 1_u32).cost(600)]).await.is_fallback());
    server.run("CONFIG SET maxmemory 0");
    until("all is written", async || limiter.flush().await.is_ok()).await;
    until("it counts", async || limiter.usage(&daily, 1_u32).await.is_ok()).await;
    assert_eq!((used(&limiter, 1).await, limiter.health().lost_settlements()), (600, 0));
}

#[tokio::test]
async fn calls_that_fail_without_opening_the_breaker_show_and_lose_no_charge() {
    let (map, daily) = (Map::default(), daily());
    let backend = StoreBackend::builder(map.clone()).deadline(PATIENCE).connect().await.unwrap();
    let limiter = Limiter::builder(backend).on_failure(OnFailure::allow()).build();
    map.fails_every_other.store(true, SeqCst);
    until("it shows", async || {
        limiter.check(&daily, 0_u32).await.is_fallback() && limiter.health().is_degraded()
    })
    .await;
    assert!(limiter.health().last_error().is_none_or(|it| it.to_string().contains("told to fail")));
    for _ in 0..20 {
        limiter.charge(&daily, 1_u32, 1).await;
    }
    map.fails_every_other.store(false, SeqCst);
    until("all is written", async || limiter.flush().await.is_ok()).await;
    assert_eq!(used(&limiter, 1).await, 20);
}

#[tokio::test]
async fn a_lease_is_renewed_ahead_of_a_backlog_of_settlements() {
    let (map, slots) = (Map { is_slow: true, ..Map::default() }, limit("1 in flight"));
    let connect = async || {
        let backend = StoreBackend::builder(map.clone())
            .deadline(seconds(1.0))
            .lease(seconds(3.0))
            .queue_length(1);
        Limiter::builder(backend.connect().await.unwrap()).on_failure(OnFailure::reject()).build()
    };
    let (holder, other, daily) = (connect().await, connect().await, daily());
    let _held = holder.hold(&slots, 0).await.unwrap();
    join_all((0..6_000_u32).map(|key| holder.charge(&daily, key, 1))).await;
    until("the backlog has gone", async || {
        assert!(other.hold(&slots, 0).await.is_err(), "the lease ran out");
        holder.health().pending_settlements() == 0
    })
    .await;
}
