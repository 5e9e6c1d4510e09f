//! What each algorithm costs Redis, and how long its callers wait.

use std::time::Duration;

use tower_quota::{Algorithm, Quota};

use crate::on_redis::Redis;
use crate::table::{self, percentile};

const KEYS: u32 = 10_000;
const TIME: Duration = Duration::from_secs(3);

pub fn run(redis: &Redis) {
    table::heading(&[
        "Algorithm",
        "Callers",
        "Decisions",
        "Redis CPU each",
        "p50",
        "p99",
        "Worst",
        "Bytes a key",
    ]);
    for name in ["token-bucket", "fixed-window", "aligned-window", "sliding-window", "sliding-log"]
    {
        let check =
            redis.ours(Quota::per_day(1_000).with_algorithm(name.parse::<Algorithm>().unwrap()));
        redis.get::<()>("FLUSHALL");
        let empty = redis.statistic("used_memory:");
        redis.runtime.block_on(futures_util::future::join_all((0..KEYS / 2).map(&*check)));
        let bytes = (redis.statistic("used_memory:") - empty) / f64::from(KEYS / 2);

        for callers in [1, 256] {
            let cpu_before = redis.cpu_seconds();
            let mut latencies = redis.load(&check, callers, KEYS, TIME);
            let decisions = latencies.len() as f64;
            let cpu = (redis.cpu_seconds() - cpu_before) * 1e6 / decisions;
            let rate = decisions / TIME.as_secs_f64() / 1e3;
            let [p50, p99, worst] =
                [0.5, 0.99, 1.0].map(|share| percentile(&mut latencies, share) / 1e3);
            println!(
                "| {name} | {callers} | {rate:.0}k/s | {cpu:.1} µs | {p50:.2} ms | {p99:.2} ms | {worst:.1} ms | {bytes:.0} |"
            );
        }
    }
}
