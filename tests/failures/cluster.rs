use tower_quota::{Charge, Limiter, RedisBackend};

use crate::drill::Drill;
use crate::support::{Cluster, Port, Relay, Server, documented_acl, limit, named, patient};

fn key_on(cluster: &Cluster, node: usize) -> u32 {
    cluster.keys_on(node).next().unwrap()
}

/// Moves a slot as `redis-cli --cluster reshard` does, with `pause` between the steps.
async fn move_slot(cluster: &Cluster, slot: u16, [from, to]: [usize; 2], pause: impl AsyncFn()) {
    let (source, target) = (&cluster.nodes[from], &cluster.nodes[to]);
    let [source_id, target_id] = [source, target].map(|node| node.get::<String>("CLUSTER MYID"));
    target.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {source_id}"));
    source.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {target_id}"));
    loop {
        pause().await;
        let keys: Vec<String> = source.get(&format!("CLUSTER GETKEYSINSLOT {slot} 100"));
        if keys.is_empty() {
            break;
        }
        let mut migrate = redis::cmd("MIGRATE");
        migrate
            .arg("127.0.0.1")
            .arg(target.port.number)
            .arg("")
            .arg(0)
            .arg(5_000)
            .arg("KEYS")
            .arg(keys);
        migrate.exec(&mut source.connection().unwrap()).unwrap();
    }
    for node in [target, source, &cluster.nodes[3 - from - to]] {
        node.run(&format!("CLUSTER SETSLOT {slot} NODE {target_id}"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn counts_stay_exact_while_a_slot_moves() {
    let cluster = Cluster::start();
    let key = key_on(&cluster, 0);
    let drill = Drill::running(cluster.backend(), key).await;
    for route in [[0, 1], [1, 2], [2, 0]] {
        move_slot(&cluster, cluster.slot_of(key), route, async || drill.keep_going().await).await;
        drill.keep_going().await;
    }
    assert_eq!(drill.finish().await, 0);
}

/// Redis refuses a script whose keys lie on both sides of a move, and refunds are never repeated.
#[tokio::test(flavor = "multi_thread")]
async fn several_limits_and_refunds_stay_exact_while_a_slot_moves() {
    let cluster = Cluster::start();
    let acl = format!("{} +asking +cluster|slots", documented_acl());
    cluster.nodes.iter().for_each(|node| node.run(&acl));
    let limiter = patient(cluster.backend().username("limiter").password("secret")).await;
    let key = key_on(&cluster, 0);
    let (old, new) = (named("old", "100/366d fixed-window"), named("new", "100/366d fixed-window"));
    let reserve = async |limit| {
        let admission = limiter.reserve([Charge::new(limit, key).cost(10)]).await.unwrap();
        admission.take_receipt(limit.name()).unwrap()
    };
    assert!(limiter.check(&old, key).await.is_admitted());
    move_slot(&cluster, cluster.slot_of(key), [0, 1], async || {
        let decision = limiter.check_all([Charge::new(&old, key), Charge::new(&new, key)]).await;
        assert!(decision.is_admitted() && !decision.is_fallback(), "{decision:?}");
        for limit in [&old, &new] {
            reserve(limit).await.settle(3).await.unwrap();
        }
    })
    .await;
    reserve(&new).await.settle(0).await.unwrap();
    assert_eq!(limiter.peek(&old, key).await.remaining(), Some(100 - 1 - 2 * 4));
    assert_eq!(limiter.peek(&new, key).await.remaining(), Some(100 - 2 * 4));
}

async fn assert_healthy_shards_stay_on_redis(limiter: &Limiter, [dead, healthy]: [u32; 2]) {
    let (wide, narrow) = (named("wide", "100000/366d fixed-window"), named("narrow", "1/day"));
    // Long enough for the dead shard to be probed twice.
    for used in 1..=250 {
        let decision = limiter.check(&wide, healthy).await;
        assert_eq!((decision.is_fallback(), decision.outcomes()[0].used()), (false, used));
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    for is_admitted in [true, false] {
        let decision =
            limiter.check_all([Charge::new(&wide, healthy), Charge::new(&narrow, dead)]).await;
        assert_eq!((decision.is_admitted(), decision.outcomes()[0].used()), (is_admitted, 251));
        assert_eq!([0, 1].map(|index| decision.outcomes()[index].is_fallback()), [false, true]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn one_shard_is_killed() {
    let mut cluster = Cluster::start();
    let keys = [key_on(&cluster, 1), key_on(&cluster, 0)];
    let drill = Drill::running(cluster.backend(), keys[0]).await;
    cluster.nodes[1].kill();
    drill.endure(&["Redis Cluster"]).await;
    assert_healthy_shards_stay_on_redis(&drill.limiter, keys).await;
    cluster.nodes[1].restart();
    cluster.wait_until_whole();
    drill.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_shard_is_frozen() {
    let cluster = Cluster::start();
    let keys = [key_on(&cluster, 1), key_on(&cluster, 0)];
    let drill = Drill::running(cluster.backend(), keys[0]).await;
    cluster.nodes[1].signal("STOP");
    drill.endure(&["Redis Cluster"]).await;
    assert_healthy_shards_stay_on_redis(&drill.limiter, keys).await;
    cluster.nodes[1].signal("CONT");
    drill.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_whole_cluster_is_down_at_start_up() {
    let mut cluster = Cluster::start();
    cluster.nodes.iter_mut().for_each(Server::kill);
    let drill = Drill::start(cluster.backend(), 0);
    drill.endure(&["refused"]).await;
    cluster.nodes.iter_mut().for_each(Server::restart);
    cluster.wait_until_whole();
    drill.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refund_whose_reply_is_lost_is_not_repeated() {
    let port = Port::free();
    let node = Server::with(&format!(
        "{}cluster-announce-ip 127.0.0.1\ncluster-announce-port {}",
        Cluster::CONFIG,
        port.number
    ));
    Cluster::of_one(&node);
    let relay = Relay::start(port, node.port.number);
    let (limiter, limit) =
        (patient(RedisBackend::cluster([relay.port.url()])).await, limit("100/day fixed-window"));

    let admission = limiter.reserve([Charge::new(&limit, 1).cost(50)]).await.unwrap();
    relay.cut_next_script_reply();
    assert!(admission.take_receipt("limit").unwrap().settle(40).await.is_err());
    assert_eq!(limiter.peek(&limit, 1).await.remaining(), Some(60));
}

#[tokio::test]
async fn a_cluster_node_taken_for_one_server_is_named_as_such() {
    let cluster = Cluster::shared();
    let mut errors = Vec::new();
    for node in &cluster.nodes {
        errors.push(node.backend().connect().await.unwrap_err().to_string());
    }
    assert!(errors.iter().all(|error| error.contains("RedisBackend::cluster")), "{errors:?}");
}
