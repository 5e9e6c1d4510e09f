//! The size of the Postgres table under keys that never come back, with every setting at its default.
//!
//! `POSTGRES_SIZE_SECONDS` sets how long it runs, in place of ten minutes.

use std::time::Duration;

use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tower_quota::{Charge, Limit, Limiter};

use crate::servers::Postgres;
use crate::table;

const KEYS_PER_TICK: u64 = 20;
const TICKS_PER_SECOND: u64 = 50;
const QUOTA: &str = "100/minute fixed-window";
const SIZES: &str = "SELECT count(*), count(*) FILTER (WHERE expires < now()), \
    round(pg_total_relation_size('tower_quota') / 1e6, 1) || ' MB' FROM tower_quota";

pub fn run() {
    let seconds =
        std::env::var("POSTGRES_SIZE_SECONDS").map_or(Ok(600), |text| text.trim().parse());
    let seconds: u64 = seconds.expect("POSTGRES_SIZE_SECONDS is a whole number of seconds");
    let (server, runtime) = (Postgres::with(""), Runtime::new().unwrap());
    let limiter = Limiter::new(runtime.block_on(server.backend().connect()).unwrap());
    let traffic = runtime.spawn(offer_new_keys(limiter, seconds));

    println!("\n{} new keys a second, under {QUOTA}", KEYS_PER_TICK * TICKS_PER_SECOND);
    table::heading(&["After", "Rows", "Expired", "Table and index"]);
    let started = std::time::Instant::now();
    for time in (1..=10).map(|tenth| Duration::from_secs(seconds) * tenth / 10) {
        std::thread::sleep(time.saturating_sub(started.elapsed()));
        println!("| {time:?} | {} |", server.run(SIZES).replace('|', " | "));
    }
    println!("\n{} decisions fell back", runtime.block_on(traffic).unwrap());
}

/// Returns how many were not decided by Postgres.
async fn offer_new_keys(limiter: Limiter, seconds: u64) -> usize {
    let limit = Limit::new("api", QUOTA.parse().unwrap()).unwrap();
    let (started, mut ticks) = (Instant::now(), JoinSet::new());
    for tick in 0..seconds * TICKS_PER_SECOND {
        sleep_until(started + Duration::from_secs(tick) / TICKS_PER_SECOND as u32).await;
        let keys = tick * KEYS_PER_TICK..(tick + 1) * KEYS_PER_TICK;
        let (limiter, charges): (_, Vec<_>) =
            (limiter.clone(), keys.map(|key| Charge::new(&limit, key)).collect());
        ticks.spawn(async move {
            limiter.check_each(charges).await.iter().filter(|it| it.is_fallback()).count()
        });
    }
    ticks.join_all().await.into_iter().sum()
}
