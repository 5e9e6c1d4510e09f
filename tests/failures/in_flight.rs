//! Slots in flight, while Redis, the network or a replica fails. Most leases here last an hour, so a
//! slot that comes back was released, and did not run out.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::{FutureExt, join_all, try_join_all};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tower_quota::{Charge, Limiter, OnFailure, RedisBackend, RedisBuilder};

use crate::support::{Cluster, Example, PATIENCE, Port, Relay, Server};
use crate::support::{limit, named, patient, until};

const KEY: &str = "ada";
const HOUR: Duration = Duration::from_secs(3_600);

async fn until_used(limiter: &Limiter, units: u64) {
    let used = async || limiter.usage(&limit("9 in flight"), KEY).await.map(|it| it.used());
    until(&format!("{units} are used"), async || used().await.ok() == Some(units)).await;
}

/// Three replicas whose callers give up at random, and must never be more than the limit.
async fn churn(backend: impl Fn() -> RedisBuilder) {
    let replicas = join_all((0..3).map(|_| patient(backend().lease(HOUR)))).await;
    let (running, admitted) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicU64::new(0)));
    let caller = |seed: usize| {
        let (limiter, running, admitted) =
            (replicas[seed % 3].clone(), running.clone(), admitted.clone());
        tokio::spawn(async move {
            let mut rng = fastrand::Rng::with_seed(seed as u64);
            let (rate, slots) = (named("rate", "1000000/s"), limit("9 in flight"));
            for _ in 0..100 {
                let cost = rng.u64(1..4);
                let charges = [Charge::new(&rate, seed), Charge::new(&slots, KEY).cost(cost)];
                let patience = if rng.u8(..4) == 0 {
                    Duration::from_micros(rng.u64(..4_000))
                } else {
                    PATIENCE
                };
                if let Ok(Ok(held)) = tokio::time::timeout(patience, limiter.reserve(charges)).await
                {
                    assert!(!held.decision().is_fallback());
                    assert!(running.fetch_add(cost, SeqCst) + cost <= 9);
                    admitted.fetch_add(1, SeqCst);
                    tokio::time::sleep(Duration::from_millis(rng.u64(..8))).await;
                    running.fetch_sub(cost, SeqCst);
                }
            }
        })
    };
    try_join_all((0..18).map(caller)).await.unwrap();
    assert!(admitted.load(SeqCst) > 9);
    until_used(&patient(backend()).await, 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn callers_that_give_up_far_from_redis_neither_overshoot_nor_leak() {
    let redis = Server::start();
    let relay = Relay::start(Port::free(), redis.port.number);
    relay.set_round_trip(Duration::from_millis(2));
    churn(|| RedisBackend::builder(relay.port.url())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn callers_that_give_up_on_a_cluster_neither_overshoot_nor_leak() {
    let cluster = Cluster::start();
    churn(|| cluster.backend()).await;
}

#[tokio::test]
async fn a_take_whose_reply_is_cut_is_released() {
    let (redis, slots) = (Server::start(), limit("9 in flight").on_failure(OnFailure::reject()));
    let relay = Relay::start(Port::free(), redis.port.number);
    let limiter = patient(RedisBackend::builder(relay.port.url()).lease(HOUR)).await;
    let other = patient(redis.backend()).await;
    let kept = limiter.hold(&slots, KEY).await.unwrap();

    relay.cut_next_script_reply();
    assert!(limiter.hold(&slots, KEY).await.unwrap_err().is_unavailable());
    until_used(&other, 1).await;
    relay.cut_next_script_reply();
    drop(kept);
    until_used(&other, 0).await;
}

#[tokio::test]
async fn what_is_taken_and_released_while_redis_is_frozen_is_right_when_it_thaws() {
    let (redis, slots) = (Server::start(), limit("3 in flight"));
    let limiter = Limiter::new(redis.backend().lease(HOUR).connect_lazy().unwrap());
    let other = patient(redis.backend()).await;
    let (kept, dropped) =
        (limiter.hold(&slots, KEY).await.unwrap(), limiter.hold(&slots, KEY).await.unwrap());
    until_used(&other, 2).await;

    redis.signal("STOP");
    let meanwhile = join_all((0..20).map(|_| limiter.hold(&slots, KEY))).await;
    assert_eq!(meanwhile.iter().flatten().count(), 1, "the fallback counts the first two");
    drop((kept, dropped));
    assert!(limiter.flush().await.is_err());
    redis.signal("CONT");

    until_used(&other, 1).await;
    drop(meanwhile);
    until_used(&other, 0).await;
    assert_eq!(limiter.health().lost_settlements(), 0);
}

#[tokio::test]
async fn a_frozen_replica_is_forgotten_and_counts_again_when_it_thaws() {
    let redis = Server::start();
    let flags = format!("--quota 1-in-flight --lease 500ms --redis {}", redis.url());
    let (frozen, other) = (Example::playground(&flags), Example::playground(&flags));
    let mut stream = TcpStream::connect(&frozen.address).await.unwrap();
    stream.write_all(b"GET /stream/600000 HTTP/1.1\r\nhost: test\r\n\r\n").await.unwrap();
    stream.readable().await.unwrap();
    let becomes = async |status| {
        until("the status changes", async || other.get("/", &[]).await.status == status).await
    };

    becomes(429).await;
    frozen.signal("STOP");
    becomes(200).await;
    frozen.signal("CONT");
    becomes(429).await;
    drop(stream);
    becomes(200).await;
}

#[tokio::test]
async fn a_burst_of_releases_lands_though_the_limiter_is_gone() {
    let (redis, slots) = (Server::start(), limit("1 in flight"));
    let limiter = patient(redis.backend().lease(HOUR).queue_length(100)).await;
    let mut holds = Vec::new();
    for batch in 0..50 {
        let takes = (0..100).map(|key| limiter.hold(&slots, batch * 100 + key));
        holds.extend(try_join_all(takes).await.unwrap());
    }
    let held = || redis.keys().iter().filter(|key| key.contains("in-flight")).count();
    assert_eq!(held(), 5_000);
    drop((holds, limiter));
    until("all are released", async || held() == 0).await;
}

#[tokio::test]
async fn a_release_lands_though_both_queues_are_full() {
    const QUEUE_LENGTH: usize = 500;
    /// A fifth more than may wait.
    const REFUNDS: usize = 120_000;
    let (redis, slots) = (Server::start(), limit("9 in flight").on_failure(OnFailure::reject()));
    let limiter = patient(redis.backend().lease(HOUR).queue_length(QUEUE_LENGTH)).await;
    let (other, rate) = (patient(redis.backend()).await, named("rate", "1000000/day fixed-window"));
    let hold = limiter.hold(&slots, KEY).await.unwrap();
    let mut receipts = Vec::new();
    while receipts.len() < REFUNDS {
        let batch = (0..QUEUE_LENGTH).map(|_| limiter.reserve([Charge::new(&rate, KEY)]));
        let admissions = try_join_all(batch).await.unwrap();
        receipts.extend(admissions.iter().map(|it| it.take_receipt("rate").unwrap()));
    }

    redis.signal("STOP");
    receipts.into_iter().for_each(|receipt| drop(receipt.settle(0)));
    assert!(limiter.health().lost_settlements() > 0, "the settlements' queue is full");
    let mut queued = Vec::from_iter((0..QUEUE_LENGTH).map(|_| limiter.peek(&rate, KEY).boxed()));
    assert!(queued.iter_mut().all(|peek| peek.now_or_never().is_none()));
    let refusal = limiter.hold(&slots, "bob").now_or_never().expect("the requests' queue is full");
    assert!(refusal.unwrap_err().is_unavailable());

    drop(hold);
    // Long enough for the release to be refused, and to be refused again.
    tokio::time::sleep(Duration::from_millis(300)).await;
    redis.signal("CONT");
    until_used(&other, 0).await;
}

#[tokio::test]
async fn a_lease_that_arrives_after_the_last_release_brings_nothing_back() {
    const DELAY: Duration = Duration::from_secs(3);
    let (redis, slots) = (Server::start(), limit("9 in flight"));
    let relay = Relay::start(Port::free(), redis.port.number);
    let backend = RedisBackend::builder(relay.port.url()).lease(HOUR).deadline(DELAY / 3);
    let (limiter, other) =
        (Limiter::new(backend.connect().await.unwrap()), patient(redis.backend()).await);
    let (first, last) =
        (limiter.hold(&slots, KEY).await.unwrap(), limiter.hold(&slots, KEY).await.unwrap());

    // The news that one is still held is delayed, and a new connection overtakes it.
    relay.set_round_trip(DELAY);
    drop(first);
    tokio::time::sleep(DELAY / 10).await;
    relay.silence_open_connections();
    relay.set_round_trip(Duration::ZERO);
    drop(last);
    tokio::time::sleep(DELAY).await;
    until_used(&other, 0).await;
}
