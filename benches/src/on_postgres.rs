//! Decisions on Postgres, beside one upsert for each on a pool of 16. The server has its default
//! settings, so both wait for the disk at each commit.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use sqlx::postgres::PgPoolOptions;
use tower_quota::{Limit, Limiter, Quota};

use crate::on_redis::{Check, Redis};
use crate::servers::Postgres;
use crate::table::{self, Unit, medians, percentile};

const ROUND: Duration = Duration::from_millis(1_000);
const ROUNDS: usize = 5;
/// Longer than any stall, so that the failure policy takes no part.
const PATIENCE: Duration = Duration::from_secs(5);
const PER_DAY: u32 = 100_000_000;
const KEYS: u32 = 10_000;
const PEER: &str = "pooled upsert";

/// A fixed window, as the peer's is.
async fn ours(server: &Postgres) -> Check {
    let backend = server.backend().deadline(PATIENCE).connect().await.unwrap();
    let quota: Quota = format!("{PER_DAY}/day fixed-window").parse().unwrap();
    let shared = Arc::new((Limiter::new(backend), Limit::new("api", quota).unwrap()));
    Arc::new(move |key| {
        let shared = shared.clone();
        async move {
            let decision = shared.0.check(&shared.1, format!("user-{key}")).await;
            decision.is_admitted() && !decision.is_fallback()
        }
        .boxed()
    })
}

/// One prepared statement, with no ping before it.
async fn pooled_upsert(server: &Postgres) -> Check {
    const UPSERT: &str = "INSERT INTO windows AS w VALUES ($1, 1, now() + interval '1 day') \
        ON CONFLICT (key) DO UPDATE SET used = CASE WHEN w.ends > now() THEN w.used + 1 ELSE 1 END, \
        ends = CASE WHEN w.ends > now() THEN w.ends ELSE excluded.ends END RETURNING used";
    server.run(
        "CREATE TABLE windows (key text COLLATE \"C\" PRIMARY KEY, used int NOT NULL, \
         ends timestamptz NOT NULL) WITH (fillfactor = 80)",
    );
    let pool = PgPoolOptions::new().max_connections(16).test_before_acquire(false);
    let pool = pool.connect(&server.url()).await.unwrap();
    Arc::new(move |key| {
        let pool = pool.clone();
        async move {
            let used = sqlx::query_scalar::<_, i32>(UPSERT).bind(format!("user-{key}"));
            used.fetch_one(&pool).await.unwrap() as u32 <= PER_DAY
        }
        .boxed()
    })
}

/// It borrows only the runtime and the callers of the Redis benchmark.
pub fn run(callers: &Redis) {
    let server = Postgres::with("");
    let checks =
        callers.runtime.block_on(async { [ours(&server).await, pooled_upsert(&server).await] });
    println!(
        "\nPostgres {}, fsync {}",
        server.run("SHOW server_version"),
        server.run("SHOW fsync")
    );

    table::comparison();
    for (work, keys, target) in [
        ("Postgres, 256 callers, 10,000 keys", KEYS, 2.0),
        ("Postgres, 256 callers, one key", 1, 20.0),
    ] {
        let rate = |index: usize| {
            let started = Instant::now();
            callers.load(&checks[index], 256, keys, ROUND).len() as f64
                / started.elapsed().as_secs_f64()
        };
        let [ours, upsert] = medians(ROUNDS, [&mut || rate(0), &mut || rate(1)]);
        table::row(work, Unit::PerSecond, ours, (PEER, upsert), target);
    }

    let mut latencies = [Vec::new(), Vec::new()];
    for index in (0..2 * ROUNDS).map(|turn| turn % 2) {
        latencies[index].extend(callers.load(&checks[index], 1, KEYS, ROUND / 2));
    }
    table::heading(&["Postgres, one caller", "Median", "99th percentile"]);
    for (name, mut latencies) in ["ours", PEER].into_iter().zip(latencies) {
        let [median, tail] = [0.5, 0.99].map(|share| percentile(&mut latencies, share) / 1e3);
        println!("| {name} | {median:.2} ms | {tail:.2} ms |");
    }
}
