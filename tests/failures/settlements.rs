//! A settlement has no caller's deadline, and a cancelled call leaves the right count.

use std::time::Duration;

use futures_util::FutureExt;
use tower_quota::{Charge, Limit, Limiter, Receipt};

use crate::load::Distant;
use crate::support::{
    Cluster, Example, Logs, PATIENCE, Server, block_until, limit, named, patient, seconds, until,
};

fn tokens() -> Limit {
    limit("1000000/day fixed-window")
}

async fn reserve(limiter: &Limiter, charge: Charge) -> Receipt {
    let admission = limiter.reserve([charge]).await.unwrap();
    assert!(!admission.decision().is_fallback());
    admission.take_receipt("limit").unwrap()
}

async fn reserve_100(limiter: &Limiter, key: u32) -> Receipt {
    reserve(limiter, Charge::new(&tokens(), key).cost(100)).await
}

async fn used(limiter: &Limiter, key: u32) -> u64 {
    let decision = limiter.peek(&tokens(), key).await;
    assert!(!decision.is_fallback());
    decision.outcomes()[0].used()
}

#[tokio::test]
async fn a_refund_lands_after_redis_has_closed_the_idle_connection() {
    let server = Server::with("timeout 1");
    let limiter = patient(server.backend()).await;
    let receipt = reserve_100(&limiter, 1).await;
    block_until("Redis closes it", || server.info_has("INFO clients", "connected_clients:1\r"));
    receipt.settle(10).await.unwrap();
    assert_eq!(used(&limiter, 1).await, 10);
}

#[tokio::test]
async fn a_refund_lands_after_one_node_of_a_busy_cluster_has_closed_its_connection() {
    let cluster = Cluster::start();
    let limiter = patient(cluster.backend()).await;
    let [quiet, busy] = [0, 1].map(|node| cluster.keys_on(node).next().unwrap());
    let receipt = reserve_100(&limiter, quiet).await;
    cluster.nodes[0].run("CONFIG SET timeout 1");
    until("Redis closes it", async || {
        assert!(!limiter.check(&tokens(), busy).await.is_fallback());
        cluster.nodes[0].info_has("INFO clients", "connected_clients:1\r")
    })
    .await;
    receipt.settle(10).await.unwrap();
    assert_eq!(used(&limiter, quiet).await, 10);
}

#[tokio::test]
async fn an_unawaited_settlement_outlasts_a_stall_on_either_side_and_the_last_handle() {
    let server = Server::start();
    let observer = patient(server.backend()).await;
    let stalls: [&dyn Fn(); 2] = [&|| {}, &|| server.run("CLIENT PAUSE 250")];
    for (key, stall_redis) in (0..).zip(stalls) {
        let limiter = Limiter::new(server.backend().connect().await.unwrap());
        let receipt = reserve_100(&limiter, key).await;
        stall_redis();
        drop((receipt.settle(900), limiter));
        std::thread::sleep(seconds(0.25));
        until("it lands", async || used(&observer, key).await == 900).await;
    }
}

#[tokio::test]
async fn twenty_thousand_receipts_dropped_at_once_all_count() {
    const RECEIPTS: u32 = 20_000;
    let server = Server::start();
    let (limiter, limit) = (patient(server.backend()).await, tokens());
    // Half can be merged, and half are on keys of their own: more than the queue of decisions holds.
    let key = |number| if number % 2 == 0 { 0 } else { number };
    let mut receipts = Vec::new();
    for first in (0..RECEIPTS).step_by(500) {
        let afterwards = |number| reserve(&limiter, Charge::new(&limit, key(number)).afterwards());
        receipts.extend(futures_util::future::join_all((first..first + 500).map(afterwards)).await);
    }
    server.signal("STOP");
    drop(receipts);
    server.signal("CONT");
    limiter.flush().await.unwrap();
    assert_eq!(server.keys().len() as u32, 1 + RECEIPTS / 2);
    assert_eq!(used(&limiter, 0).await, u64::from(RECEIPTS / 2));
    assert_eq!(limiter.health().lost_settlements(), 0);
}

#[tokio::test]
async fn flush_waits_for_every_earlier_settlement() {
    let redis = Distant::at(Duration::ZERO);
    let (limiter, observer) =
        (patient(redis.backend()).await, patient(redis.server.backend()).await);
    let receipts =
        futures_util::future::join_all((0..50).map(|key| reserve_100(&limiter, key))).await;
    redis.relay.set_round_trip(seconds(0.3));
    for (receipt, cost) in receipts.into_iter().zip([10, 900].into_iter().cycle()) {
        drop(receipt.settle(cost));
    }
    assert!(limiter.flush().now_or_never().is_none(), "a cancelled flush changes nothing");
    limiter.flush().await.unwrap();
    for (key, cost) in (0..50).zip([10, 900].into_iter().cycle()) {
        assert_eq!(used(&observer, key).await, cost);
    }
}

#[tokio::test]
async fn settlements_that_are_lost_are_counted_and_logged_once() {
    let (logs, mut server) = (Logs::capture(), Server::start());
    let limiter = patient(server.backend()).await;
    let receipts = futures_util::future::join_all((0..5).map(|_| reserve_100(&limiter, 1))).await;
    server.signal("STOP");
    // Refunds, since a charge that has not been sent yet is kept.
    receipts.into_iter().for_each(|receipt| drop(receipt.settle(10)));
    let (flushed, ()) = futures_util::future::join(limiter.flush(), async { server.kill() }).await;
    assert!(flushed.unwrap_err().is_unavailable());
    assert_eq!(limiter.health().lost_settlements(), 5);
    assert_eq!(logs.backend_lines_with(&server.port, "being lost"), 1);
}

#[tokio::test]
async fn a_cancelled_reservation_is_given_back_wherever_it_was() {
    let (redis, limit) = (Distant::at(seconds(0.1)), tokens());
    let (limiter, observer) =
        (patient(redis.backend()).await, patient(redis.server.backend()).await);
    // Before it is sent, on its way, and with its answer waiting to be read.
    for (key, cancel_after) in [(0, 0.0), (1, 0.05), (2, 0.3)] {
        let mut reserving = Box::pin(limiter.reserve([Charge::new(&limit, key).cost(100)]));
        assert!((&mut reserving).now_or_never().is_none());
        tokio::time::sleep(seconds(cancel_after)).await;
        drop(reserving);
        limiter.flush().await.unwrap();
        assert_eq!(used(&observer, key).await, 0);
    }
    assert!(redis.server.calls("evalsha") >= 3 + 2 * 2, "the last two were charged");
}

#[tokio::test]
async fn a_cancelled_request_across_shards_leaves_no_part_charged() {
    let (cluster, limit) = (Cluster::start(), tokens());
    let limiter = patient(cluster.backend()).await;
    let keys = [0, 1].map(|node| cluster.keys_on(node).next().unwrap());
    cluster.nodes[1].signal("STOP");
    let mut reserving = Box::pin(limiter.reserve(keys.map(|key| Charge::new(&limit, key))));
    assert!((&mut reserving).now_or_never().is_none());
    until("the first is charged", async || used(&limiter, keys[0]).await == 1).await;
    drop(reserving);
    cluster.nodes[1].signal("CONT");
    limiter.flush().await.unwrap();
    assert_eq!([used(&limiter, keys[0]).await, used(&limiter, keys[1]).await], [0, 0]);
}

#[tokio::test]
async fn a_cancelled_charge_still_lands() {
    let server = Server::start();
    server.signal("STOP");
    let limiter = Limiter::new(server.backend().deadline(PATIENCE).connect_lazy().unwrap());
    assert!(limiter.charge(&tokens(), 1, 70).now_or_never().is_none());
    server.signal("CONT");
    limiter.flush().await.unwrap();
    assert_eq!(used(&limiter, 1).await, 70);
}

#[tokio::test]
async fn the_playground_answers_and_settles_what_is_under_way_before_it_exits() {
    let redis = Distant::at(seconds(0.05));
    let mut playground = Example::playground(&format!(
        "--redis {} --key global --quota 1000/day --algorithm fixed-window --settle-header cost \
         --on-failure reject",
        redis.relay.port.url()
    ));
    until("Redis counts", async || playground.get("/", &[]).await.status == 200).await;
    let (observer, limit) =
        (patient(redis.server.backend()).await, named("q0", "1000/day fixed-window"));
    let used = async || observer.peek(&limit, "global").await.outcomes()[0].used();
    let before = used().await;

    let terminate = async {
        until("it is admitted", async || used().await > before).await;
        playground.terminate();
    };
    let (reply, ()) = tokio::join!(playground.get("/", &[("cost", "900")]), terminate);
    assert_eq!(reply.status, 200);
    assert!(playground.wait().success());
    assert_eq!(used().await, before + 900);
}

#[tokio::test]
async fn the_playground_frees_the_slot_of_a_stream_that_outlasts_its_grace_period() {
    let server = Server::start();
    let flags = format!("--redis {} --key global --quota 1-in-flight", server.url());
    let mut playground = Example::playground(&flags);
    let (observer, slots) = (patient(server.backend()).await, named("q0", "1 in flight"));
    let used = async || observer.usage(&slots, "global").await.unwrap().used();

    let mut client = std::net::TcpStream::connect(&playground.address).unwrap();
    std::io::Write::write_all(&mut client, b"GET /stream/60000 HTTP/1.1\r\nhost: x\r\n\r\n")
        .unwrap();
    until("it holds the slot", async || used().await == 1).await;
    playground.terminate();
    assert!(playground.wait().success());
    assert_eq!(used().await, 0);
}
