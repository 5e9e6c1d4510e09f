//! A sliding log is a Redis list, which brings troubles that a string does not have.

use tower_quota::{Charge, Limit, Limiter, ManualClock, MemoryBackend, Receipt};

use crate::support::{Cluster, Server, limit, patient, seconds};

/// As `docs/algorithms.md` states it.
const REFUND_DEPTH: u64 = 3_000;

async fn reserve(limiter: &Limiter, limit: &Limit, key: u32, cost: u64) -> Receipt {
    let admission = limiter.reserve([Charge::new(limit, key).cost(cost)]).await.unwrap();
    admission.take_receipt(limit.name()).unwrap()
}

async fn used(limiter: &Limiter, limit: &Limit, key: u32) -> u64 {
    let decision = limiter.peek(limit, key).await;
    assert!(!decision.is_fallback());
    decision.outcomes()[0].used()
}

#[tokio::test]
async fn a_log_is_rewritten_whole_while_its_slot_is_migrating() {
    let (cluster, clock) = (Cluster::start(), ManualClock::new());
    let limiter = patient(cluster.backend().clock(clock.clone())).await;
    let (log, key) = (limit("100/hour sliding-log"), cluster.keys_on(0).next().unwrap());
    let receipt = reserve(&limiter, &log, key, 100).await;

    let ([source, target, _], slot) = (&cluster.nodes, cluster.slot_of(key));
    let [source_id, target_id] = [source, target].map(|node| node.get::<String>("CLUSTER MYID"));
    target.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {source_id}"));
    source.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {target_id}"));

    receipt.settle(90).await.unwrap();
    assert_eq!(used(&limiter, &log, key).await, 90);
    clock.advance(seconds(3_600.0));
    assert!(!limiter.check(&log, key).await.is_fallback(), "every old entry has expired");
    assert_eq!(used(&limiter, &log, key).await, 1);
    source.run(&format!("RPUSH {} junk", source.keys()[0]));
    assert!(!limiter.check(&log, key).await.is_fallback(), "the list is damaged");
    assert_eq!(used(&limiter, &log, key).await, 1);
    assert_eq!(source.get::<u64>(&format!("LLEN {}", source.keys()[0])), 2);
}

#[tokio::test]
async fn every_backend_refunds_down_to_the_stated_depth_and_no_further() {
    let (server, clock) = (Server::start(), ManualClock::new());
    let on_redis = patient(server.backend().clock(clock.clone())).await;
    for limiter in [Limiter::new(MemoryBackend::new().clock(clock.clone())), on_redis] {
        let log = limit("10000/hour sliding-log");
        let too_deep = reserve(&limiter, &log, 1, 100).await;
        clock.advance(seconds(0.001));
        let deepest = reserve(&limiter, &log, 1, 10).await;
        for _ in 0..REFUND_DEPTH {
            clock.advance(seconds(0.001));
            assert!(limiter.check(&log, 1).await.is_admitted());
        }
        too_deep.settle(0).await.unwrap();
        assert_eq!(used(&limiter, &log, 1).await, 100 + 10 + REFUND_DEPTH);
        deepest.settle(0).await.unwrap();
        assert_eq!(used(&limiter, &log, 1).await, 100 + REFUND_DEPTH);
    }
}

#[tokio::test]
async fn a_refund_behind_600_000_entries_reads_only_a_few() {
    const LATER: u64 = 600_000;
    let (server, clock) = (Server::start(), ManualClock::new());
    let limiter = patient(server.backend().clock(clock.clone())).await;
    let log = limit("1000000/hour sliding-log");
    let receipt = reserve(&limiter, &log, 1, 100).await;
    append_units(&server, LATER);
    clock.advance(seconds(1.0));

    server.run("CONFIG RESETSTAT");
    receipt.settle(0).await.unwrap();
    assert_eq!(server.calls("lrange"), 0);
    assert!((1..10).contains(&server.calls("lindex")));
    assert_eq!(used(&limiter, &log, 1).await, 100 + LATER);
}

/// Writes what one admission a microsecond would, in the format that `stored_format.rs` pins.
fn append_units(server: &Server, count: u64) {
    let pack = |numbers: &[f64]| numbers.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>();
    let key = &server.keys()[0];
    let trailer: Vec<u8> = server.get(&format!("RPOP {key}"));
    let number = |at: usize| f64::from_le_bytes(trailer[at..at + 8].try_into().unwrap());
    let (generation, written, total) = (&trailer[..4], number(4), number(20));

    let mut push = redis::cmd("RPUSH");
    push.arg(key);
    for index in (0..count).map(|index| index as f64) {
        push.arg(&pack(&[written + 1.0 + index, total + index])[..]);
    }
    let (newest, total) = (written + count as f64, total + count as f64);
    push.arg(&[generation, &pack(&[newest, 0.0, total, newest])].concat()[..]);
    push.exec(&mut server.connection().unwrap()).unwrap();
}
