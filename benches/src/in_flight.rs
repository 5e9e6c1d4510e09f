//! Slots in flight, beside a Tokio semaphore in memory and a bucket on Redis.

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{FutureExt, try_join_all};
use tokio::sync::Semaphore;
use tower_quota::{Hold, Limit, Limiter, MemoryBackend, Quota};

use crate::on_redis::{Check, Redis};
use crate::table::{self, Unit, medians, nanos_each, percentile};

const TAKES: usize = 500_000;
const ROUND: Duration = Duration::from_millis(400);
const ROUNDS: usize = 5;
const RENEWED_SLOTS: u32 = 100_000;
/// A fifth of the default, so that a short run sees two rounds of renewals.
const LEASE: Duration = Duration::from_secs(6);

fn slots(limit: u64) -> Limit {
    Limit::new("streams", Quota::in_flight(limit)).unwrap()
}

fn in_memory(redis: &Redis) {
    let (limiter, limit) = (Limiter::new(MemoryBackend::new()), slots(4));
    let semaphore = Arc::new(Semaphore::new(4));
    macro_rules! time {
        ($take:expr) => {
            &mut || {
                let takes = async {
                    for _ in 0..TAKES {
                        drop(black_box($take.await.unwrap()));
                    }
                };
                // Unconstrained, or the semaphore would also pay for yielding.
                nanos_each(TAKES, || redis.runtime.block_on(tokio::task::unconstrained(takes)))
            }
        };
    }
    let ours = time!(limiter.hold(&limit, black_box(7_u64)));
    let [ours, theirs] = medians(11, [ours, time!(semaphore.clone().acquire_owned())]);
    let work = "Memory, a slot taken and released";
    table::row(work, Unit::Nanos, ours, ("Tokio semaphore", theirs), 1.0 / 3.0);
}

/// Takes a slot and releases it.
fn cycle(limiter: &Limiter, limit: u64) -> Check {
    let shared = Arc::new((limiter.clone(), slots(limit)));
    Arc::new(move |key| {
        let shared = shared.clone();
        async move { shared.0.hold(&shared.1, format!("user-{key}")).await.is_ok() }.boxed()
    })
}

fn hold_all(redis: &Redis, limiter: &Limiter, limit: u64, keys: &[u32]) -> Vec<Hold> {
    let limit = slots(limit);
    let batch = |keys: &[u32]| {
        let takes = keys.iter().map(|key| limiter.hold(&limit, format!("user-{key}")));
        redis.runtime.block_on(try_join_all(takes)).unwrap()
    };
    keys.chunks(1_000).flat_map(batch).collect()
}

/// A limiter with a prefix of its own, which refuses rather than fall back.
fn limiter(redis: &Redis, prefix: &str, lease: Duration) -> Limiter {
    let backend = tower_quota::RedisBackend::builder(&redis.url).prefix(prefix).lease(lease);
    let backend = redis.runtime.block_on(backend.deadline(Duration::from_secs(5)).connect());
    Limiter::builder(backend.unwrap()).on_failure(tower_quota::OnFailure::reject()).build()
}

/// The time includes that of the last releases.
fn rate(redis: &Redis, limiter: &Limiter, check: &Check, callers: usize, keys: u32) -> f64 {
    let started = Instant::now();
    let decisions = redis.load(check, callers, keys, ROUND).len();
    redis.runtime.block_on(limiter.flush()).unwrap();
    decisions as f64 / started.elapsed().as_secs_f64()
}

fn beside_a_bucket(redis: &Redis) {
    let limiter = limiter(redis, "cycle", LEASE);
    let (ours, bucket) = (cycle(&limiter, 1_000), redis.ours(Quota::per_day(100_000_000)));
    for (work, callers, keys) in
        [("one caller", 1, 10_000), ("256 callers, 10,000 keys", 256, 10_000)]
    {
        let rate = |check| rate(redis, &limiter, check, callers, keys);
        let [ours, bucket] = medians(ROUNDS, [&mut || rate(&ours), &mut || rate(&bucket)]);
        let work = format!("Redis, a slot taken and released, {work}");
        table::row(&work, Unit::PerSecond, ours, ("our bucket", bucket), 0.5);
    }
}

/// Eight callers share the last eight slots of one key.
fn by_limit(redis: &Redis) {
    let nearly_full = |limit: u64| {
        let limiter = limiter(redis, &format!("limit-{limit}"), LEASE);
        let held = hold_all(redis, &limiter, limit, &vec![0; limit as usize - 8]);
        let check = cycle(&limiter, limit);
        move || {
            black_box(&held);
            rate(redis, &limiter, &check, 8, 1)
        }
    };
    let [large, small] = medians(ROUNDS, [&mut nearly_full(10_000), &mut nearly_full(10)]);
    table::row("Redis, 10,000 in flight", Unit::PerSecond, large, ("10 in flight", small), 1.0);
}

fn while_renewing(redis: &Redis) {
    let limiter = limiter(redis, "renewing", LEASE);
    let check = cycle(&limiter, 10);
    table::heading(&["One caller's slot on Redis", "Median", "99th percentile", "Worst"]);
    let row = |work: &str, time| {
        let mut latencies = redis.load(&check, 1, 1, time);
        let [median, p99, worst] = [0.5, 0.99, 1.0].map(|it| percentile(&mut latencies, it) / 1e3);
        println!("| {work} | {median:.2} ms | {p99:.2} ms | {worst:.1} ms |");
    };
    row("Nothing else held", LEASE / 6);
    let held = hold_all(redis, &limiter, 10, &Vec::from_iter(1..=RENEWED_SLOTS));
    row("100,000 other keys renewed every 2 s", LEASE * 7 / 6);
    // A lease has passed, so these are still there only if they were renewed.
    assert!(redis.get::<u32>("DBSIZE") >= RENEWED_SLOTS);
    drop(held);
    redis.runtime.block_on(limiter.flush()).unwrap();
}

pub fn run(redis: &Redis) {
    table::comparison();
    in_memory(redis);
    beside_a_bucket(redis);
    by_limit(redis);
    redis.get::<()>("FLUSHALL");
    while_renewing(redis);
}
