//! The Postgres backend, while Postgres is well. What every backend does alike is in `conformance`.

mod start_up;
mod stored_format;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use sqlx::postgres::PgPoolOptions;
use tower_quota::{Charge, PostgresBackend};

use crate::support::{Example, Port, Postgres, limit, patient_on, postgres_url, until};

#[tokio::test]
async fn it_keeps_two_connections_and_replaces_one_that_was_closed() {
    let (server, daily) = (Postgres::shared(), limit("9/day"));
    let url = format!("{}?application_name=counted", server.url());
    let limiter = patient_on(PostgresBackend::builder(url).table("connections")).await;
    let ours = "FROM pg_stat_activity WHERE application_name = 'counted'";
    let processes = || server.run(&format!("SELECT pid {ours} ORDER BY pid"));
    until("the sweeper connects", async || processes().lines().count() == 2).await;

    let before = processes();
    let decisions = join_all((0..3_000).map(|key| limiter.check(&daily, key))).await;
    assert!(decisions.iter().all(|decision| !decision.is_fallback()));
    assert_eq!(processes(), before);

    server.run(&format!("SELECT pg_terminate_backend(pid) {ours}"));
    until("they have ended", async || processes().is_empty()).await;
    let decision = limiter.check(&daily, 0).await;
    assert_eq!((decision.remaining(), decision.is_fallback()), (Some(7), false));
}

#[test]
fn a_pool_lends_only_its_options_and_its_runtime_may_end() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (limiter, _every_place) = runtime().block_on(async {
        let pool = PgPoolOptions::new()
            .max_connections(1)
            .connect(&Postgres::shared().url())
            .await
            .unwrap();
        let every_place = pool.acquire().await.unwrap().leak();
        (patient_on(PostgresBackend::sqlx(&pool).prefix("pool")).await, every_place)
    });
    let decision = runtime().block_on(limiter.check(&limit("9/day"), "ada"));
    assert_eq!((decision.remaining(), decision.is_fallback()), (Some(8), false));
}

#[tokio::test]
async fn any_prefix_and_any_session_settings_count_alike() {
    let settings = "options[default_transaction_isolation]=serializable&options[bytea_output]=escape\
                    &options[standard_conforming_strings]=off&options[backslash_quote]=off";
    let url = format!("{}?{settings}", Postgres::shared().url());
    let replica = |_| patient_on(PostgresBackend::builder(&url).prefix(r#"it's\';--"$1"\"#));
    let (replicas, daily) = (join_all((0..2).map(replica)).await, limit("30/day"));
    let client = async |limiter| {
        let checks =
            stream::iter(0..20).then(|_| tower_quota::Limiter::check(limiter, &daily, "ada"));
        checks.collect::<Vec<_>>().await
    };
    let decisions = join_all(replicas.iter().map(client)).await.concat();
    assert!(decisions.iter().all(|decision| !decision.is_fallback()));
    assert_eq!(decisions.iter().filter(|decision| decision.is_admitted()).count(), 30);
}

#[tokio::test]
async fn expired_rows_are_deleted_and_no_others() {
    let server = Postgres::shared();
    let limiter = patient_on(server.backend().table("swept")).await;
    let (brief, lasting) = (limit("1/100ms"), limit("1/day"));
    let charges =
        (0..3_000).map(|key| Charge::new(if key % 10 == 0 { &lasting } else { &brief }, key));
    assert!(limiter.check_each(charges).await.iter().all(|decision| decision.is_admitted()));
    until("they are deleted", async || server.number("SELECT count(*) FROM swept") <= 300).await;
    assert_eq!(server.number("SELECT count(*) FROM swept WHERE key LIKE '%:86400000000'"), 300);
}

#[tokio::test]
async fn the_playground_starts_before_postgres_and_shares_its_clock_and_lease() {
    let closed = Port::free();
    let early = Example::playground(&format!("--quota 1/h --postgres {}", postgres_url(&closed)));
    assert_eq!([early.get("/", &[]).await.status, early.get("/", &[]).await.status], [200, 429]);

    let server = Postgres::shared();
    let playground = |now: &str| {
        let flags =
            format!("--quota 1/h --key header:who --on-failure reject --lease 1s --now {now}");
        Example::playground(&format!("{flags} --postgres {}", server.url()))
    };
    let (first, later) = (playground("2031-01-01T00:00:00Z"), playground("2031-01-01T00:45:00Z"));
    let who = [("who", "playground")];
    until("the quota is spent", async || first.get("/", &who).await.status == 429).await;
    until("the other replica agrees", async || {
        later.get("/", &who).await.header("retry-after") == "900"
    })
    .await;

    let output = Example::command("playground")
        .args(["--postgres", &server.url(), "--lease", "1ms"])
        .output()
        .unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("invalid lease"));
}
