//! Postgres crashes, freezes and turns read-only, and its replicas contend.

mod connections;
mod traffic;

use std::time::Duration;

use futures_util::future::join_all;
use sqlx::{Connection, Executor, PgConnection};
use tower_quota::{Charge, Limiter, PostgresBackend, PostgresBuilder};
use traffic::Traffic;

use crate::load::{SLOWER, fallbacks, offer};
use crate::support::{Example, PATIENCE, PgBouncer, Port, Postgres, Relay};
use crate::support::{limit, named, patient_on, postgres_url, seconds, until};

struct Site {
    bouncer: Option<PgBouncer>,
    server: Postgres,
}

impl Site {
    fn start(has_bouncer: bool) -> Self {
        // A deadlock would then be logged before any time-out could hide it.
        let server = Postgres::with("deadlock_timeout = 10ms");
        Self { bouncer: has_bouncer.then(|| PgBouncer::before(&server)), server }
    }

    fn port(&self) -> &Port {
        self.bouncer.as_ref().map_or(&self.server.port, |bouncer| &bouncer.port)
    }

    fn backend(&self) -> PostgresBuilder {
        PostgresBackend::builder(postgres_url(self.port()))
    }

    async fn replicas(&self) -> Vec<Limiter> {
        join_all((0..3).map(|_| patient_on(self.backend()))).await
    }

    async fn traffic(&self) -> Traffic {
        let traffic = Traffic::start(self.backend());
        traffic.run_on_postgres().await;
        traffic
    }

    fn has_session(&self, condition: &str) -> bool {
        let ours = "pg_stat_activity WHERE application_name = 'frozen'";
        self.server.number(&format!("SELECT count(*) FROM {ours} AND {condition}")) > 0
    }
}

/// Makes two tests of each function.
macro_rules! directly_and_through_pgbouncer {
    ($(async fn $name:ident($site:pat) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn run($site: Site) $body

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn directly() {
                run(Site::start(false)).await;
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn through_pgbouncer() {
                run(Site::start(true)).await;
            }
        }
    )*};
}

directly_and_through_pgbouncer! {
    async fn a_crash_loses_no_admitted_charge(mut site) {
        let traffic = site.traffic().await;
        site.server.crash();
        traffic.endure("Postgres at 127.0.0.1").await;
        site.server.restart();
        traffic.finish().await;
        assert!(site.server.log().contains("automatic recovery"));
    }

    async fn a_frozen_server_holds_up_only_the_first_few_requests(mut site) {
        let traffic = site.traffic().await;
        site.server.freeze();
        traffic.endure("did not answer").await;
        site.server.thaw();
        traffic.finish().await;
    }

    async fn a_read_only_standby_is_an_outage_until_it_is_promoted(mut site) {
        let traffic = site.traffic().await;
        site.server.write("data/standby.signal", "");
        site.server.restart();
        traffic.endure("read-only").await;
        let error = site.backend().deadline(seconds(5.0)).connect().await.unwrap_err();
        assert!(error.to_string().contains("read-only"), "{error}");
        site.server.run("SELECT pg_promote()");
        traffic.finish().await;
    }

    async fn a_replica_frozen_in_a_transaction_holds_its_keys_for_under_two_seconds(site) {
        let (other, shared) = (patient_on(site.backend()).await, named("q0", "1000/day"));
        assert!(other.check(&shared, "global").await.is_admitted());
        let url = postgres_url(site.port()) + "?application_name=frozen";
        let replica = Example::playground(&format!("--quota 1000/day --key global --postgres {url}"));

        let used = async || other.usage(&shared, "global").await.unwrap().used();
        until("the replica counts", async || replica.get("/", &[]).await.status == 200 && used().await > 1).await;

        // The replica is made to wait for the row, is frozen, and is then given the row.
        let mut holder = PgConnection::connect(&site.server.url()).await.unwrap();
        until("it is frozen inside a transaction", async || {
            replica.signal("CONT");
            holder.execute("BEGIN; SELECT FROM tower_quota FOR UPDATE").await.unwrap();
            replica.get("/", &[]).await;
            replica.signal("STOP");
            holder.execute("COMMIT").await.unwrap();
            site.has_session("state = 'idle in transaction' AND query LIKE '%session_timeout = 1000;%:q0:%'")
        })
        .await;

        assert!(!other.check(&shared, "global").await.is_fallback());
        assert!(site.server.log().contains("idle-in-transaction timeout"));
        replica.signal("CONT");
    }

    async fn limits_taken_in_opposite_orders_never_deadlock(site) {
        // The brief limit's rows keep expiring, so that they are also inserted and swept.
        let (replicas, lasting, brief) = (site.replicas().await, limit("1000/366d"), limit("1000/s"));
        let client = async |(number, limiter): (usize, &Limiter)| {
            for _ in 0..25 {
                let keys = [&lasting, &brief].into_iter().flat_map(|it| (0..20).map(|key| Charge::new(it, key)));
                let mut charges: Vec<_> = keys.collect();
                if number % 2 == 1 {
                    charges.reverse();
                }
                assert!(!limiter.check_all(charges).await.is_fallback());
            }
        };
        join_all(replicas.iter().cycle().take(6).enumerate().map(client)).await;
        assert_eq!(replicas[0].usage(&lasting, 7).await.unwrap().used(), 150);
        assert!(!site.server.log().contains("deadlock"));
    }

    async fn first_requests_on_a_new_key_get_exactly_the_quota(site) {
        let (replicas, daily) = (site.replicas().await, limit("50/day"));
        for key in 0..10 {
            let checks = replicas.iter().cycle().take(200).map(|limiter| limiter.check(&daily, key));
            let decisions = join_all(checks).await;
            let admitted = decisions.iter().filter(|decision| decision.is_admitted()).count();
            assert_eq!((admitted, fallbacks(&decisions)), (50, 0));
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_server_that_is_down_at_the_start_is_used_once_it_is_up() {
    let mut server = Postgres::stopped("");
    let traffic = Traffic::start(server.backend());
    traffic.endure("refused").await;
    server.restart();
    traffic.finish().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_silent_connection_is_replaced() {
    let relay = Relay::start(Port::free(), Postgres::shared().port.number);
    let traffic =
        Traffic::start(PostgresBackend::builder(postgres_url(&relay.port)).prefix("silent"));
    traffic.run_on_postgres().await;
    relay.silence_open_connections();
    until("requests fall back", async || traffic.has_fallen_back()).await;
    traffic.finish().await;
}

/// 20 ms away, with two rules and 1,000 requests a second.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_distant_server_decides_everything() {
    let relay = Relay::start(Port::free(), Postgres::shared().port.number);
    relay.set_round_trip(Duration::from_millis(20) * SLOWER);
    let backend = PostgresBackend::builder(postgres_url(&relay.port)).prefix("distant");
    let limiter = Limiter::new(backend.deadline(PATIENCE).connect().await.unwrap());
    let (each, all) = (named("each", "9/day"), named("all", "300/day"));
    let request = |number| vec![Charge::new(&each, number), Charge::new(&all, 0)];
    let decisions = offer(&limiter, 1_000 / SLOWER, seconds(3.0), request).await;
    let admitted = decisions.iter().filter(|decision| decision.is_admitted()).count();
    assert_eq!((admitted, fallbacks(&decisions)), (300, 0));
}
