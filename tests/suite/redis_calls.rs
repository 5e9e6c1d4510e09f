//! What the Redis backend sends, and how it connects.

use std::time::Duration;

use futures_util::{FutureExt, future::join_all};
use tower_quota::{Charge, Clock, Limiter, RedisBackend};

use crate::support::{
    ALGORITHMS, PATIENCE, Port, Server, closings_are_noticed, documented_acl, limit, named, patient,
};

async fn exercise_every_command(limiter: &Limiter) -> Result<(), Box<dyn std::error::Error>> {
    for algorithm in ALGORITHMS {
        let limit = limit(&format!("5/1h {algorithm}"));
        let admission = limiter.reserve([Charge::new(&limit, "ada")]).await.unwrap();
        let later = [limiter.check(&limit, "ada").await, limiter.check(&limit, "ada").await];
        admission.take_receipt("limit").unwrap().settle(0).await?;
        limiter.reset(&limit, "ada").await?;
        if admission.decision().is_fallback() || later.iter().any(|it| it.is_fallback()) {
            return Err("a decision fell back".into());
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_decision_is_one_round_trip_however_many_limits() {
    let server = Server::start();
    let limiter = patient(server.backend()).await;
    let charges = ALGORITHMS.map(|it| Charge::new(&limit(&format!("99/1h {it}")), it.to_string()));
    server.run("CONFIG RESETSTAT");
    for _ in 0..10 {
        assert!(limiter.check_all(charges.clone()).await.is_admitted());
    }
    assert_eq!(["evalsha", "eval", "ping", "unwatch"].map(|it| server.calls(it)), [10, 0, 0, 0]);
}

/// A limiter whose queue does not drain until the server is continued.
fn held_up(server: &Server) -> Limiter {
    server.signal("STOP");
    Limiter::new(server.backend().deadline(PATIENCE).connect_lazy().unwrap())
}

#[tokio::test]
async fn waiting_decisions_share_a_call_that_reads_and_writes_each_key_once() {
    let counts = |server: &Server| ["evalsha", "time", "mget", "psetex"].map(|it| server.calls(it));
    let (connected_only, server) = (Server::start(), Server::start());
    let _limiter = patient(connected_only.backend()).await;

    let (limiter, limit) = (held_up(&server), limit("1000/1h"));
    let mut requests: Vec<_> = (0..100).map(|n| Box::pin(limiter.check(&limit, n % 2))).collect();
    assert!(requests.iter_mut().all(|request| request.now_or_never().is_none()));
    server.signal("CONT");
    join_all(requests).await;
    let (all, of_connecting) = (counts(&server), counts(&connected_only));
    assert_eq!([0, 1, 2, 3].map(|index| all[index] - of_connecting[index]), [1, 1, 1, 2]);
}

#[tokio::test]
async fn a_request_dropped_in_the_queue_is_not_sent_and_harms_no_other() {
    let server = Server::start();
    let (limiter, limit) = (held_up(&server), limit("1/1h sliding-log"));
    let mut requests: Vec<_> = (0..90).map(|key| Box::pin(limiter.check(&limit, key))).collect();
    assert!(requests.iter_mut().all(|request| request.now_or_never().is_none()));
    requests.truncate(60);
    server.signal("CONT");
    // These may be dropped in flight.
    requests.truncate(30);
    assert!(join_all(requests).await.iter().all(|it| it.is_admitted() && !it.is_fallback()));

    let keys = server.keys();
    assert!((30..=60).contains(&keys.len()), "{}", keys.len());
    assert!(keys.iter().all(|key| server.get::<i64>(&format!("PTTL {key}")) > 0));
}

#[tokio::test]
async fn a_connection_closed_while_idle_costs_no_request() {
    let server = Server::start();
    let (limiter, limit) = (patient(server.backend()).await, limit("9/1h"));
    assert_eq!(limiter.check(&limit, 1).await.remaining(), Some(8));
    server.run("CLIENT KILL TYPE normal");
    closings_are_noticed().await;
    let decision = limiter.check(&limit, 1).await;
    assert_eq!((decision.remaining(), decision.is_fallback()), (Some(7), false));
}

#[tokio::test]
async fn the_applications_pool_gives_a_connection_and_keeps_its_places() {
    let server = Server::start();
    let pool = deadpool_redis::Config::from_url(server.url())
        .builder()
        .unwrap()
        .max_size(1)
        .build()
        .unwrap();
    let _only_place = pool.get().await.unwrap();
    exercise_every_command(&patient(RedisBackend::deadpool(&pool)).await).await.unwrap();
}

#[tokio::test]
async fn databases_and_unix_sockets_are_honoured() {
    let server = Server::with("unixsocket redis.sock");
    let socket = format!("redis+unix://{}/redis.sock?db=3", server.directory().display());
    let by_number = RedisBackend::builder(format!(" {}/3\n", server.url()));
    for (redis, remaining) in
        [(by_number, 8), (RedisBackend::builder(socket), 7), (server.backend().database(3), 6)]
    {
        assert_eq!(
            patient(redis).await.check(&limit("9/1h"), 1).await.remaining(),
            Some(remaining)
        );
    }
    assert_eq!(server.keys(), [""; 0]);
}

#[tokio::test]
async fn the_documented_acl_is_enough_and_nothing_in_it_is_spare() {
    let (server, acl) = (Server::start(), documented_acl());
    let works = async |acl: &str| {
        ["FLUSHALL", "SCRIPT FLUSH", "ACL DELUSER limiter", acl]
            .iter()
            .for_each(|it| server.run(it));
        let redis = server.backend().username("limiter").password("secret").deadline(PATIENCE);
        exercise_every_command(&Limiter::new(redis.connect().await?)).await
    };
    works(acl).await.unwrap();
    for command in acl.split(' ').filter(|word| word.starts_with('+')) {
        let without = format!("{acl} {}", command.replace('+', "-"));
        assert!(works(&without).await.is_err(), "{command} is not needed");
    }
}

#[tokio::test]
async fn a_server_that_refuses_time_points_to_the_supplied_clock() {
    let server = Server::start();
    server.run("ACL SETUSER default -time");
    let error = server.backend().connect().await.unwrap_err();
    assert!(error.to_string().contains("clock(Clock::system())"), "{error}");

    let limiter = patient(server.backend().clock(Clock::system())).await;
    exercise_every_command(&limiter).await.unwrap();
    assert!(limiter.check(&named("kept", "1/1h"), 1).await.is_admitted());
    let expires_in: u64 = server.get(&format!("TTL {}", server.keys()[0]));
    assert!((3_570..=3_601).contains(&expires_in), "{expires_in}");
}

#[tokio::test]
async fn connect_names_a_wrong_address_or_password_and_never_shows_the_password() {
    let (server, closed) = (Server::with("requirepass right"), Port::free());
    for port in [server.port.number, closed.number] {
        let error =
            RedisBackend::connect(format!("redis://:hunter2@127.0.0.1:{port}")).await.unwrap_err();
        let message = format!("{error} {error:?}");
        assert!(error.is_unavailable() && std::error::Error::source(&error).is_some());
        assert!(
            message.contains(&format!("127.0.0.1:{port}")) && !message.contains("hunter2"),
            "{message}"
        );
    }
    let builder = server.backend().password("right");
    assert!(!format!("{builder:?}").contains("right"));
    assert!(!format!("{:?}", patient(builder).await).contains("right"));
}

#[test]
fn bad_settings_are_refused_by_name() {
    let local = || RedisBackend::builder("redis://127.0.0.1");
    let none: [&str; 0] = [];
    for (builder, message) in [
        (RedisBackend::builder("localhost:6379"), r#""localhost:6379""#),
        (RedisBackend::builder("http://:hunter2@127.0.0.1"), r#""http://***@127.0.0.1""#),
        (RedisBackend::builder("redis://:hunter2/@127.0.0.1"), "percent-encoded"),
        (RedisBackend::builder("redis://127.0.0.1/first"), "redis://127.0.0.1:6379"),
        (RedisBackend::builder("redis+unix:///socket?pass=hunter2&db=x"), "socket?***"),
        (RedisBackend::builder("redis+unix:///s?pass=a@hunter2&db=x"), "redis+unix://***"),
        (RedisBackend::builder("redis://:hunter2?x@127.0.0.1:x"), "redis://***"),
        (RedisBackend::builder("redis://:hunter2#@127.0.0.1:x"), "redis://***"),
        (RedisBackend::builder("redis://:hunter2"), "redis://***"),
        (RedisBackend::builder(":hunter2://@127.0.0.1"), r#""***@127.0.0.1""#),
        (RedisBackend::cluster(none), "empty"),
        (RedisBackend::sentinel(none, "main"), "needs a URL"),
        (local().prefix("a{b}"), r#""a{b}""#),
        (local().deadline(Duration::ZERO), "200ms"),
        (local().deadline(Duration::MAX), "200ms"),
        (local().queue_length(0), "8192"),
    ] {
        let error = builder.connect_lazy().unwrap_err();
        let text = error.to_string();
        assert!(
            error.is_invalid() && text.contains(message) && !text.contains("hunter2"),
            "{text}"
        );
    }
}

#[tokio::test]
async fn usage_names_the_cause_of_its_failure_before_an_outage_is_declared() {
    let mut server = Server::start();
    let limiter = patient(server.backend()).await;
    server.kill();
    let error = limiter.usage(&limit("9/day"), "ada").await.unwrap_err().to_string();
    assert!(error.contains(&server.port.number.to_string()), "{error}");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn an_idle_connection_has_a_keepalive() {
    let server = Server::start();
    let _limiter = patient(server.backend()).await;
    // A socket's line has its peer's address third, and its running timer sixth. Timer 2 is the keepalive.
    let (peer, sockets) =
        (format!(":{:04X}", server.port.number), || std::fs::read_to_string("/proc/net/tcp"));
    let has_keepalive = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        fields[2].ends_with(&peer) && fields[5].starts_with("02:")
    };
    crate::support::until("it has one", async || sockets().unwrap().lines().any(has_keepalive))
        .await;
}

#[tokio::test]
async fn a_cluster_node_with_no_host_is_named() {
    let node = Server::with(crate::support::Cluster::CONFIG);
    crate::support::Cluster::of_one(&node);
    let cluster =
        || RedisBackend::cluster([node.url()]).deadline(crate::support::PATIENCE).connect();
    cluster().await.unwrap();
    // Before Redis 7 every node has an address.
    if node.try_run::<()>("CONFIG SET cluster-preferred-endpoint-type hostname").is_ok() {
        let error = cluster().await.unwrap_err().to_string();
        assert!(error.contains("cluster-announce-hostname"), "{error}");
    }
}
