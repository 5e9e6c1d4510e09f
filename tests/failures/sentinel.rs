use tower_quota::{Limiter, RedisBackend, RedisBuilder};

use crate::credentials::assert_rotation_is_followed;
use crate::drill::Drill;
use crate::support::{
    Example, Port, Server, block_until, closings_are_noticed, documented_acl, named, patient,
};

/// The data nodes have an ACL user, and the sentinel a password of its own.
struct Deployment {
    primary: Server,
    replica: Server,
    sentinel: Server,
}

impl Deployment {
    fn start() -> Self {
        let user = documented_acl().replace("ACL SETUSER", "user") + " +role +select";
        let primary = Server::with(&user);
        let address = format!("127.0.0.1 {}", primary.port.number);
        let replica = Server::with(&format!("{user}\nreplicaof {address}"));
        block_until("the replica is in step", || {
            replica.info_has("INFO replication", "master_link_status:up")
        });
        let sentinel = Server::with(&format!(
            "sentinel monitor main {address} 1\nsentinel down-after-milliseconds main 1500\n\
             user watcher on >sentinel-secret +sentinel|masters"
        ));
        let knows_replica = || {
            let replicas: Vec<Vec<String>> = sentinel.get("SENTINEL REPLICAS main");
            replicas.concat().windows(2).any(|pair| pair == ["master-link-status", "ok"])
        };
        block_until("the sentinel knows the replica", knows_replica);
        Self { primary, replica, sentinel }
    }

    /// The first sentinel is down.
    fn backend(&self, down: &Port) -> RedisBuilder {
        let url = |port| format!("redis://watcher:sentinel-secret@127.0.0.1:{port}");
        let sentinels = [url(down.number), url(self.sentinel.port.number)];
        RedisBackend::sentinel(sentinels, "main").username("limiter").password("secret").database(2)
    }

    fn wait_for_promotion(&self) {
        let named = format!("address=127.0.0.1:{}", self.replica.port.number);
        block_until("the replica is promoted", || self.sentinel.info_has("INFO sentinel", &named));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_primary_dies_and_the_replica_takes_over() {
    let (mut deployment, down) = (Deployment::start(), Port::free());
    let drill = Drill::running(deployment.backend(&down), 0).await;
    deployment.primary.kill();
    drill.suffer_a_failure().await;
    deployment.wait_for_promotion();
    drill.finish().await;
    assert!(deployment.replica.info_has("INFO keyspace", "db2:"));
}

/// The old primary goes on taking writes, so only the sentinels can tell that it is deposed.
#[tokio::test(flavor = "multi_thread")]
async fn a_planned_failover_is_followed_with_no_error_to_prompt_it() {
    let (deployment, down) = (Deployment::start(), Port::free());
    let drill = Drill::running(deployment.backend(&down), 0).await;
    deployment.sentinel.run("SENTINEL FAILOVER main");
    deployment.wait_for_promotion();
    block_until("the new primary decides", || deployment.replica.calls("evalsha") > 0);
    let is_still_writable = deployment.primary.info_has("INFO replication", "role:master");
    assert!(is_still_writable, "the limiter moved only once the old primary had been demoted");
    drill.keep_going().await;
}

#[tokio::test]
async fn the_playground_finds_the_primary_and_an_unknown_name_fails_at_start_up() {
    let deployment = Deployment::start();
    let url = deployment.sentinel.url();
    let playground = Example::playground(&format!(
        "--redis-sentinel {url} --sentinel-master main --key global --quota 9/h"
    ));
    assert_eq!(playground.get("/", &[]).await.status, 200);
    let direct = patient(deployment.primary.backend()).await;
    let limit = named("q0", "9/h");
    assert_eq!(direct.peek(&limit, "global").await.remaining(), Some(8));

    let error = RedisBackend::sentinel([url], "other").connect().await.unwrap_err();
    assert!(error.to_string().contains(r#""other""#), "{error}");
}

#[tokio::test]
async fn a_frozen_first_sentinel_delays_no_request() {
    let deployment = Deployment::start();
    let monitor = format!("sentinel monitor main 127.0.0.1 {} 2", deployment.primary.port.number);
    let first = Server::with(&monitor);
    let backend = || RedisBackend::sentinel([first.url(), deployment.sentinel.url()], "main");
    let (limiter, limit) = (Limiter::new(backend().connect().await.unwrap()), named("q", "99/h"));
    first.signal("STOP");
    deployment.primary.run("CLIENT KILL TYPE normal");
    closings_are_noticed().await;
    for remaining in (49..99).rev() {
        let decision = limiter.check(&limit, 1).await;
        assert_eq!((decision.remaining(), decision.is_fallback()), (Some(remaining), false));
    }
    backend().connect().await.unwrap();
}

#[tokio::test]
async fn the_credentials_hook_serves_the_primary_and_not_the_sentinels() {
    let (deployment, down) = (Deployment::start(), Port::free());
    assert_rotation_is_followed(deployment.backend(&down), &[&deployment.primary]).await;
}
