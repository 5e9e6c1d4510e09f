use tower_quota::{Limiter, RedisBackend};

use crate::drill::Drill;
use crate::support::{Logs, Port, Relay, Server, block_until, limit, until};

const SILENT: [&str; 2] = ["did not answer", "timed out"];

#[tokio::test(flavor = "multi_thread")]
async fn killed_and_restarted() {
    let mut server = Server::start();
    let drill = Drill::running(server.backend(), 0).await;
    server.kill();
    drill.endure(&["refused"]).await;
    server.restart();
    drill.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn frozen() {
    let server = Server::start();
    let drill = Drill::running(server.backend(), 0).await;
    server.signal("STOP");
    drill.endure(&SILENT).await;
    server.signal("CONT");
    drill.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn down_at_start_up() {
    let mut server = Server::stopped("");
    let drill = Drill::start(server.backend(), 0);
    drill.endure(&["refused"]).await;
    server.restart();
    drill.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_goes_silent_or_is_cut_in_mid_reply() {
    for spoil in [Relay::silence_open_connections, Relay::cut_next_script_reply] {
        let server = Server::start();
        let relay = Relay::start(Port::free(), server.port.number);
        let drill = Drill::running(RedisBackend::builder(relay.port.url()), 0).await;
        spoil(&relay);
        drill.suffer_a_failure().await;
        drill.finish().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn counts_stay_exact_through_script_flushes() {
    let server = Server::start();
    let drill = Drill::running(server.backend(), 0).await;
    for _ in 0..10 {
        server.run("SCRIPT FLUSH");
        drill.keep_going().await;
    }
    assert_eq!(drill.finish().await, 0);
    assert!(server.calls("eval") > 10);
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_are_damaged() {
    let server = Server::start();
    let drill = Drill::running(server.backend(), 0).await;
    let victims = || server.keys().into_iter().filter(|key| key.contains(":victim:"));
    until("each algorithm has a key", async || victims().count() == 5).await;
    for damage in ["SET _ junk", "SUNIONSTORE _ junk", "PERSIST _"] {
        server.run("SADD junk member");
        victims().for_each(|key| server.run(&damage.replace('_', &key)));
        let is_mended = |key| server.get::<i64>(&format!("PTTL {key}")) > 0;
        until("traffic mends them", async || victims().all(is_mended)).await;
    }
    assert_eq!(drill.finish().await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn maxmemory_is_reached() {
    let server = Server::start();
    let drill = Drill::running(server.backend(), 0).await;
    server.run("CONFIG SET maxmemory 1");
    drill.endure(&["OOM"]).await;
    server.run("CONFIG SET maxmemory 0");
    drill.finish().await;
}

/// Redis checks memory only at a script's first write, and trimming a log would pass that check.
#[tokio::test]
async fn a_log_does_not_grow_past_maxmemory() {
    let server = Server::start();
    let (limiter, log) =
        (crate::support::patient(server.backend()).await, limit("9/1h sliding-log"));
    assert!(!limiter.check(&log, 1).await.is_fallback());
    server.run("CONFIG SET maxmemory 1");
    for key in [1, 2] {
        assert!(limiter.check(&log, key).await.is_fallback());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn another_clients_script_is_busy() {
    let server = Server::with("lua-time-limit 10");
    let drill = Drill::running(server.backend(), 0).await;
    let mut hog = server.connection().unwrap();
    let hog = std::thread::spawn(move || {
        redis::cmd("EVAL").arg("while true do end").arg(0).exec(&mut hog)
    });
    drill.endure(&["BUSY"]).await;
    server.run("SCRIPT KILL");
    assert!(hog.join().unwrap().is_err());
    drill.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_password_is_wrong_for_a_while() {
    let server = Server::start();
    server.run("ACL SETUSER app on >first ~* +@all");
    let drill = Drill::running(server.backend().username("app").password("first"), 0).await;
    server.run("ACL SETUSER app resetpass >second");
    server.run("CLIENT KILL USER app");
    drill.endure(&["uthentication", "WRONGPASS"]).await;
    server.run("ACL SETUSER app >first");
    drill.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_primary_is_demoted_with_its_socket_open() {
    let (server, nowhere) = (Server::start(), Port::free());
    let drill = Drill::running(server.backend(), 0).await;
    server.run(&format!("REPLICAOF 127.0.0.1 {}", nowhere.number));
    drill.endure(&["ReadOnly", "READONLY"]).await;
    server.run("REPLICAOF NO ONE");
    block_until("it is a primary", || server.info_has("INFO replication", "role:master"));
    drill.finish().await;
}

#[tokio::test]
async fn each_change_of_state_is_logged_once_and_needs_no_traffic() {
    let (logs, mut server) = (Logs::capture(), Server::stopped("requirepass hunter2"));
    let url = format!("redis://:hunter2@127.0.0.1:{}", server.port.number);
    let limiter = Limiter::new(RedisBackend::builder(url).connect_lazy().unwrap());
    until("it is degraded", async || limiter.health().is_degraded()).await;
    for key in 0..100 {
        assert!(limiter.check(&limit("1/s"), key).await.is_fallback());
    }
    server.restart();
    until("it recovers", async || !limiter.health().is_degraded()).await;
    until("it says so", async || logs.backend_lines_with(&server.port, "back on") > 0).await;
    assert_eq!(
        ["out of use", "back on Redis", "hunter2"]
            .map(|text| logs.backend_lines_with(&server.port, text)),
        [1, 1, 0]
    );
}
