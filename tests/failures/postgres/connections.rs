//! What the backend's connections ask of the server, and how many there are.

use std::sync::{Arc, Mutex};

use tower_quota::{Limiter, PostgresBackend, PostgresCredentials};

use crate::support::{PATIENCE, Postgres, limit, patient_on, seconds, until};

const OURS: &str = "FROM pg_stat_activity WHERE application_name = 'tower-quota'";

#[tokio::test]
async fn a_missing_synchronous_standby_costs_no_more_connections() {
    let (server, daily) = (Postgres::with("fsync = off\nlog_connections = on"), limit("999/day"));
    let backend = server.backend().connect_lazy().unwrap();
    let limiter = Limiter::new(backend);
    let count = |condition: &str| server.number(&format!("SELECT count(*) {OURS} {condition}"));
    until("it counts and sweeps", async || {
        !limiter.check(&daily, 0).await.is_fallback() && count("") == 2
    })
    .await;
    let require_standby = |name: &str| {
        server.run(&format!("ALTER SYSTEM SET synchronous_standby_names = '{name}'"));
        server.run("SELECT pg_reload_conf()");
    };

    require_standby("missing");
    let mut key = 0;
    until("the cause is named", async || {
        key += 1;
        let _ = limiter.check(&daily, key).await;
        format!("{:?}", limiter.health()).contains("synchronous standby")
    })
    .await;
    let connections_made = || server.log().matches("application_name=tower-quota").count();
    let (before, last_probe) = (connections_made(), format!("SELECT max(query_start) {OURS}"));
    for _ in 0..3 {
        let last = server.run(&last_probe);
        until("it probes again", async || server.run(&last_probe) != last).await;
        assert_eq!((count(""), count("AND wait_event = 'SyncRep'")), (2, 1));
    }
    assert_eq!(connections_made(), before);

    require_standby("");
    until("it counts again", async || !limiter.check(&daily, 0).await.is_fallback()).await;
    until("it sweeps again", async || {
        count("AND query LIKE '%SKIP LOCKED%'") == 1 && count("") == 2
    })
    .await;
}

#[tokio::test]
async fn an_idle_backend_stops_querying_until_its_next_decision() {
    let server = Postgres::with("fsync = off");
    let limiter = patient_on(server.backend()).await;
    let is_quiet = format!("SELECT now() - max(query_start) > interval '2.5 s' {OURS}");
    until("it rests", async || {
        tokio::time::sleep(seconds(0.5)).await;
        server.run(&is_quiet) == "t"
    })
    .await;

    server.run("INSERT INTO tower_quota VALUES ('expired', 'x', now() - interval '1 s')");
    assert!(!limiter.check(&limit("9/day"), 1).await.is_fallback());
    let left = "SELECT count(*) FROM tower_quota WHERE key = 'expired'";
    until("it sweeps again", async || server.number(left) == 0).await;
}

#[tokio::test]
async fn the_hook_supplies_a_rotated_password() {
    let server = Postgres::shared();
    server.run("CREATE ROLE rotated LOGIN SUPERUSER");
    let password = Arc::new(Mutex::new(""));
    let sessions = "FROM pg_stat_activity WHERE usename = 'rotated'";
    let rotate = |next| {
        *password.lock().unwrap() = next;
        server.run(&format!("ALTER ROLE rotated PASSWORD '{next}'"));
        server.run(&format!("SELECT pg_terminate_backend(pid) {sessions}"));
    };
    let current = password.clone();
    let hook = move || {
        let credentials = PostgresCredentials::new(*current.lock().unwrap()).username("rotated");
        async { Ok::<_, &str>(credentials) }
    };
    rotate("first");
    let limiter = patient_on(server.backend().table("rotated").credentials(hook)).await;
    for (next, remaining) in [("second", 8), ("third", 7)] {
        rotate(next);
        let decision = limiter.check(&limit("9/day"), 1).await;
        assert_eq!((decision.remaining(), decision.is_fallback()), (Some(remaining), false));
        assert!(server.number(&format!("SELECT count(*) {sessions}")) > 0);
    }

    let failing = || async { Err::<PostgresCredentials, _>("the vault is sealed") };
    let error =
        server.backend().credentials(failing).deadline(PATIENCE).connect().await.unwrap_err();
    assert!(error.to_string().contains("the vault is sealed"), "{error}");
    assert!(!format!("{:?}", PostgresCredentials::new("hunter2")).contains("hunter2"));
}

/// A Unix socket stands in for macOS and Windows, since it has no `tcp_user_timeout` either.
#[tokio::test]
async fn tcp_settings_are_asked_for_only_where_the_server_has_them() {
    let mut server =
        Postgres::stopped("fsync = off\nlog_statement = all\nunix_socket_directories = '.'");
    server.write("data/pg_hba.conf", "local all all trust\nhost all all 127.0.0.1/32 trust\n");
    server.restart();
    let (directory, port) = (server.path("data"), server.port.number);
    let socket = format!("postgres://postgres@/postgres?host={}&port={port}", directory.display());

    let _on_socket = patient_on(PostgresBackend::builder(socket)).await;
    assert!(
        server.log().contains("COMMIT") && !server.log().contains("SET LOCAL tcp_user_timeout")
    );

    // Each row notes the settings of the connection that wrote it.
    server.run(
        "ALTER TABLE tower_quota ADD settings text \
         DEFAULT current_setting('tcp_keepalives_idle') || ' ' || current_setting('tcp_user_timeout')",
    );
    assert!(patient_on(server.backend()).await.check(&limit("9/day"), 1).await.is_admitted());
    assert_eq!(
        server.run("SELECT settings FROM tower_quota WHERE key LIKE '%:limit:%'"),
        "60 1000"
    );
}
