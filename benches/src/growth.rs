//! How time and memory grow with ten times the keys, and with ten times a log's length.

use std::time::{Duration, Instant};

use tower_quota::{Algorithm, Charge, Limit, Limiter, ManualClock, MemoryBackend, Quota};

use crate::memory::address;
use crate::on_redis::Redis;
use crate::table::{self, Unit, nanos_each, percentile};

const HOUR: Duration = Duration::from_secs(3_600);

fn micros(work: impl FnOnce()) -> f64 {
    nanos_each(1_000, work)
}

/// The worst is the least of three runs' worsts, which removes some of the machine's own stalls.
fn table_of(keys: usize) {
    let limit = Limit::new("api", Quota::per_hour(100)).unwrap();
    let (mut check_nanos, mut worsts) = (0.0, [f64::MAX; 3]);
    for _ in 0..3 {
        let clock = ManualClock::new();
        let limiter = Limiter::new(MemoryBackend::new().max_keys(keys).clock(clock.clone()));
        let check = |key| assert!(limiter.check_sync(&limit, address(key)).unwrap().is_admitted());
        let worst =
            |from: usize| (from..from + keys).map(|key| micros(|| check(key))).fold(0.0, f64::max);

        let growing = worst(0);
        check_nanos =
            nanos_each(1_000_000, || (0..1_000_000).for_each(|_| check(fastrand::usize(..keys))));
        let evicting = worst(keys);
        clock.advance(HOUR);
        let sweeping = worst(2 * keys);
        worsts = [worsts[0].min(growing), worsts[1].min(evicting), worsts[2].min(sweeping)];
    }
    let [growing, evicting, sweeping] = worsts.map(|worst| worst / 1e3);
    println!(
        "| {keys} | {check_nanos:.0} ns | {growing:.2} ms | {evicting:.2} ms | {sweeping:.2} ms |"
    );
}

/// Returns the size of the key in Redis, in megabytes.
fn log_of(redis: &Redis, backend: &str, entries: u32) -> f64 {
    let clock = ManualClock::new();
    let limiter = match backend {
        "memory" => Limiter::new(MemoryBackend::new().clock(clock.clone())),
        _ => redis.limiter(|backend| backend.clock(clock.clone())),
    };
    redis.get::<()>("FLUSHALL");
    let quota = Quota::per_hour(entries.into()).with_algorithm(Algorithm::SlidingLog);
    let (limit, step) = (Limit::new("log", quota).unwrap(), HOUR / entries);
    let timed = async |is_peek: bool, cost: u32, is_admitted: bool| {
        let (charges, started) = ([Charge::new(&limit, 1).cost(cost.into())], Instant::now());
        let decision = if is_peek {
            limiter.peek_all(charges).await
        } else {
            limiter.check_all(charges).await
        };
        assert!(decision.is_admitted() == is_admitted && !decision.is_fallback());
        started.elapsed().as_secs_f64() * 1e6
    };
    redis.runtime.block_on(async {
        let (mut worst, mut admissions, mut denials) = (0.0, Vec::new(), Vec::new());
        for _ in 0..entries {
            clock.advance(step);
            worst = timed(false, 1, true).await.max(worst);
        }
        for _ in 0..2_000 {
            clock.advance(step);
            admissions.push(timed(false, 1, true).await);
            // A peek, because the denial cache would answer a check.
            denials.push(timed(true, entries / 2, false).await);
        }
        let keys: Vec<String> = redis.get("KEYS *:log:*");
        let bytes: f64 = keys.iter().map(|key| redis.get::<f64>(&format!("MEMORY USAGE {key} SAMPLES 0"))).sum();
        clock.advance(HOUR - step / 2);
        let expiry = timed(false, 1, true).await;
        let [admission, denial] = [admissions, denials].map(|mut times| percentile(&mut times, 0.5));
        println!("| {backend} | {entries} | {admission:.1} µs | {denial:.1} µs | {expiry:.0} µs | {:.1} ms |", worst / 1e3);
        bytes / 1e6
    })
}

/// The usual log: a member for each request, of its time and a nonce, scored by its time.
fn sorted_set_megabytes(redis: &Redis, entries: u64) -> f64 {
    let mut adds = redis::pipe();
    for time in (0..entries).map(|entry| 1_893_456_000_000_000 + entry * 60_000) {
        adds.zadd("sorted", format!("{time}-{:08x}", fastrand::u32(..)), time);
    }
    adds.exec(&mut redis.connection()).unwrap();
    redis.get::<f64>("MEMORY USAGE sorted SAMPLES 0") / 1e6
}

pub fn run(redis: &Redis) {
    table::heading(&[
        "Keys in memory",
        "Check",
        "Worst while growing",
        "Worst while evicting",
        "Worst while sweeping",
    ]);
    table_of(1_000_000);
    table_of(10_000_000);

    table::heading(&[
        "Log in",
        "Entries",
        "Admission",
        "Denial of half the limit",
        "All but one entry expire",
        "Worst while filling",
    ]);
    log_of(redis, "memory", 60_000);
    log_of(redis, "memory", 600_000);
    let sizes = [60_000, 600_000].map(|entries| (entries, log_of(redis, "Redis", entries)));

    table::comparison();
    for (entries, ours) in sizes {
        let theirs = sorted_set_megabytes(redis, entries.into());
        redis.get::<()>("DEL sorted");
        table::row(
            &format!("Log in Redis, {entries} entries"),
            Unit::Megabytes,
            ours,
            ("sorted set", theirs),
            5.0,
        );
    }
}
