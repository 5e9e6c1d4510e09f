//! The Postgres backend on a pool of sqlx 0.9. All but `client.rs` is the same code as on 0.8, so these
//! go once through each thing that the client does.

#![cfg(feature = "postgres-sqlx-09")]

mod support;

use sqlx_09::PgPool;
use support::{PATIENCE, Postgres, limit, patient_on, until};
use tower_quota::PostgresBackend;

#[tokio::test]
async fn it_creates_its_table_counts_beside_the_other_version_sweeps_and_explains() {
    let (server, daily) = (Postgres::shared(), limit("9/day"));
    let pool = PgPool::connect_lazy(&server.url()).unwrap();
    let (new, old) =
        (patient_on(PostgresBackend::sqlx_09(&pool)).await, patient_on(server.backend()).await);
    for (limiter, remaining) in [(&new, 8), (&old, 7), (&new, 6)] {
        let decision = limiter.check(&daily, "ada").await;
        assert_eq!((decision.remaining(), decision.is_fallback()), (Some(remaining), false));
    }

    let alone = patient_on(PostgresBackend::sqlx_09(&pool).table("swept")).await;
    assert!(alone.check(&limit("1/100ms"), "ada").await.is_admitted());
    until("it is swept", async || server.number("SELECT count(*) FROM swept") == 0).await;

    server.run("CREATE TABLE orders (id int)");
    let wrong = PostgresBackend::sqlx_09(&pool).table("orders").deadline(PATIENCE).connect().await;
    assert!(wrong.unwrap_err().to_string().contains("is not the one in docs/postgres.md"));
}
