//! A cluster whose nodes come and go.

use tower_quota::{Charge, Limiter, RedisBackend};

use crate::drill::{DEADLINE, Drill};
use crate::support::{Cluster, Server, block_until, limit, patient, seconds, until};

fn id(node: &Server) -> String {
    node.get("CLUSTER MYID")
}

/// A new node, without slots, that every other knows.
fn join(cluster: &Cluster) -> Server {
    let new = Server::with(Cluster::CONFIG);
    for node in &cluster.nodes {
        node.run(&format!("CLUSTER MEET 127.0.0.1 {}", new.port.number));
    }
    block_until("they have met", || {
        cluster.nodes.iter().all(|node| {
            node.info_has("CLUSTER NODES", &id(&new)) && new.info_has("CLUSTER NODES", &id(node))
        }) && new.info_has("CLUSTER INFO", "cluster_slots_ok:16384")
            && new.info_has("CLUSTER INFO", "cluster_state:ok")
    });
    new
}

#[tokio::test(flavor = "multi_thread")]
async fn the_only_seed_dies_and_its_replica_is_promoted() {
    let mut cluster = Cluster::start();
    let (replica, key) = (join(&cluster), cluster.keys_on(0).next().unwrap());
    replica.run(&format!("CLUSTER REPLICATE {}", id(&cluster.nodes[0])));
    block_until("it is in step", || replica.info_has("INFO replication", "master_link_status:up"));
    let drill = Drill::running(RedisBackend::cluster([cluster.nodes[0].url()]), key).await;

    cluster.nodes[0].kill();
    drill.endure(&["refused"]).await;
    replica.run("CLUSTER FAILOVER TAKEOVER");
    let promoted = format!("int({})", replica.port.number);
    let has_heard = |node: &Server| {
        let slots: redis::Value = node.get("CLUSTER SLOTS");
        format!("{:?}", slots.as_sequence().unwrap()[0].as_sequence().unwrap()[2])
            .contains(&promoted)
    };
    block_until("the others have heard", || cluster.nodes[1..].iter().all(has_heard));
    drill.finish().await;
    assert!(replica.calls("evalsha") > 0);
}

#[tokio::test]
async fn a_refund_follows_its_key_to_a_node_that_owns_no_slot() {
    let (cluster, limit) = (Cluster::start(), limit("100/h fixed-window"));
    let (limiter, key) = (patient(cluster.backend()).await, cluster.keys_on(0).next().unwrap());
    let admission = limiter.reserve([Charge::new(&limit, key).cost(100)]).await.unwrap();

    let (source, target, slot) = (&cluster.nodes[0], join(&cluster), cluster.slot_of(key));
    target.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(source)));
    source.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(&target)));
    source.run(&format!("MIGRATE 127.0.0.1 {} {} 0 5000", target.port.number, source.keys()[0]));

    admission.take_receipt("limit").unwrap().settle(10).await.unwrap();
    let decision = limiter.check(&limit, key).await;
    assert_eq!((decision.remaining(), decision.is_fallback()), (Some(89), false));
    assert_eq!((source.keys().len(), target.keys().len()), (0, 1));
}

#[tokio::test]
async fn only_the_shard_that_is_out_of_memory_is_dialled_again() {
    let (cluster, limit) = (Cluster::start(), limit("1000000/h"));
    let limiter = Limiter::new(cluster.backend().deadline(DEADLINE).connect().await.unwrap());
    let key = cluster.keys_on(1).next().unwrap();
    // One connection is kept for counting, since each new one would count too.
    let mut watchers = cluster.nodes.each_ref().map(|node| node.connection().unwrap());
    let mut dialled = || {
        watchers.each_mut().map(|watcher| {
            let stats: redis::InfoDict = redis::cmd("INFO").arg("stats").query(watcher).unwrap();
            stats.get::<u64>("total_connections_received").unwrap()
        })
    };
    cluster.nodes[1].run("CONFIG SET maxmemory 1");
    let before = dialled();
    until("it is degraded", async || {
        limiter.check(&limit, key).await.is_fallback() && limiter.health().is_degraded()
    })
    .await;
    tokio::time::sleep(seconds(1.5)).await;

    let after = dialled();
    assert_eq!([after[0], after[2]], [before[0], before[2]]);
    assert!(after[1] > before[1]);
}
