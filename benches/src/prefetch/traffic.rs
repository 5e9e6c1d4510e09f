//! Requests that come at a set rate, whatever their answers take.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::task::JoinSet;

use super::{AMPLE, LIFETIME, TRYPEMA, Trypema, ample, limit, ours};
use crate::http::keys_read;
use crate::on_redis::{Check, Redis};
use crate::servers::{Port, Relay};
use crate::table::{self, medians, percentile};

const TIME: Duration = Duration::from_secs(2);

pub fn run(redis: &Redis) {
    zipf(redis);
    three_replicas(redis);
    far_away(redis);
}

/// Gives each request's verdict and its latency in milliseconds. `choose` picks its replica and its key.
fn offer<'a>(
    redis: &Redis,
    per_second: f64,
    time: Duration,
    mut choose: impl FnMut() -> (&'a Check, u32),
) -> Vec<(bool, f64)> {
    let (started, total) = (Instant::now(), (per_second * time.as_secs_f64()) as usize);
    redis.runtime.block_on(async {
        let mut requests = JoinSet::new();
        for number in 0..total {
            let due = started + time.mul_f64(number as f64 / total as f64);
            if due > Instant::now() {
                tokio::time::sleep_until(due.into()).await;
            }
            let (replica, key) = choose();
            let request = replica(key);
            requests.spawn(async move {
                let asked = Instant::now();
                (request.await, asked.elapsed().as_secs_f64() * 1e3)
            });
        }
        requests.join_all().await
    })
}

/// The key of rank n has a share of the requests in proportion to 1 / n.
fn zipf(redis: &Redis) {
    let mut sum = 0.0;
    let sums: Vec<_> = (1..=100_000).map(|rank| (sum += 1.0 / f64::from(rank), sum).1).collect();
    let key = || {
        let drawn = fastrand::f64() * sum;
        sums.partition_point(|&sum| sum < drawn) as u32
    };
    table::heading(&[
        "Zipf traffic on 100,000 keys",
        "Redis CPU for a request",
        "Without prefetch",
        "Counters read for 100 requests",
    ]);
    for per_second in [5_000.0, 50_000.0] {
        redis.get::<()>("FLUSHALL");
        let checks = [LIFETIME, Duration::ZERO].map(|it| ours(redis.limiter(|it| it), ample(it)));
        let read = std::cell::Cell::new(0.0);
        let micros = |index: usize| {
            let before = (redis.cpu_seconds(), keys_read(redis));
            let requests = offer(redis, per_second, TIME, || (&checks[index], key())).len() as f64;
            std::thread::sleep(2 * LIFETIME);
            if index == 0 {
                read.set(100.0 * (keys_read(redis) - before.1) / requests);
            }
            (redis.cpu_seconds() - before.0) * 1e6 / requests
        };
        let [with, without] = medians(3, [&mut || micros(0), &mut || micros(1)]);
        println!("| {per_second} a second | {with:.1} µs | {without:.1} µs | {:.0} |", read.get());
    }
}

/// Their traffic is as 100 to 10 to 1, on one key.
fn three_replicas(redis: &Redis) {
    table::heading(&[
        "Three replicas",
        "Admitted at twice the quota",
        "Refused at 90% of it",
        "Target",
    ]);
    // `allowed` is what the quota allows in a run that takes so many seconds.
    let row = |name: &str, time: Duration, allowed: fn(f64) -> f64, replica: &dyn Fn() -> Check| {
        let [(admitted, _, seconds), (_, refused, _)] = [2.0, 0.9].map(|load| {
            redis.get::<()>("FLUSHALL");
            let (replicas, started) = ([replica(), replica(), replica()], Instant::now());
            let choose = || {
                let drawn = fastrand::u32(..111);
                (&replicas[usize::from(drawn >= 100) + usize::from(drawn >= 110)], 0)
            };
            let verdicts = offer(redis, load * 10_000.0, time, choose);
            let (seconds, admitted) =
                (started.elapsed().as_secs_f64(), verdicts.iter().filter(|it| it.0).count());
            std::thread::sleep(2 * LIFETIME);
            (admitted as f64, verdicts.len() - admitted, seconds)
        });
        let percent = 100.0 * admitted / allowed(seconds);
        let target = match (97.0..=100.0).contains(&percent) && refused == 0 {
            _ if name.starts_with(TRYPEMA) => "none",
            true => "97% to 100%, and none, met",
            false => "97% to 100%, and none, **missed**",
        };
        println!("| {name}, for {time:?} | {admitted}, {percent:.1}% | {refused} | {target} |");
    };
    let on_redis = |quota| move || ours(redis.limiter(|it| it), limit(quota, LIFETIME));
    let window = "20000/minute fixed-window";
    row(window, TIME, |_| 20_000.0, &on_redis(window));
    // A bucket holds back a part of its first burst, which weighs less in a longer run.
    for time in [TIME, 4 * TIME] {
        row("10000/s", time, |seconds| 10_000.0 * (1.0 + seconds), &on_redis("10000/s"));
    }
    let trypema = || Trypema::new(redis, &redis.url, 20_000).into_check();
    row(&format!("{TRYPEMA}, 20,000 a minute"), TIME, |_| 20_000.0, &trypema);
    let at_once = |name: &str, replica: &dyn Fn() -> Check| {
        redis.get::<()>("FLUSHALL");
        let until_refused = async |replica: Check| {
            let mut admitted = 0;
            while replica(0).await {
                admitted += 1;
            }
            admitted
        };
        let replicas = [replica(), replica(), replica()];
        let admitted: u32 =
            redis.runtime.block_on(join_all(replicas.map(until_refused))).iter().sum();
        let percent = f64::from(admitted) / 200.0;
        println!("| {name}, each as fast as it can | {admitted}, {percent:.1}% | | none |");
    };
    at_once(window, &on_redis(window));
    at_once(&format!("{TRYPEMA}, 20,000 a minute"), &trypema);
}

fn far_away(redis: &Redis) {
    redis.get::<()>("FLUSHALL");
    let relay = Relay::start(Port::free(), redis.statistic("tcp_port:") as u16);
    relay.set_round_trip(Duration::from_millis(20));
    let url = relay.port.url();
    let far = |lifetime| {
        let backend = redis.runtime.block_on(tower_quota::RedisBackend::connect(&url));
        ours(tower_quota::Limiter::new(backend.unwrap()), ample(lifetime))
    };
    table::heading(&[
        "Redis 20 ms away, 5,000 a second on one key",
        "Median",
        "99th percentile",
        "Target",
    ]);
    for (name, check) in [
        ("Prefetch", far(LIFETIME)),
        ("No prefetch", far(Duration::ZERO)),
        (TRYPEMA, Trypema::new(redis, &url, AMPLE).into_check()),
    ] {
        // The first run makes the key busy.
        let mut runs = (0..3).map(|_| offer(redis, 5_000.0, TIME, || (&check, 0)));
        runs.next();
        let mut latencies: Vec<_> = runs.flatten().map(|(_, latency)| latency).collect();
        let [median, tail] = [0.5, 0.99].map(|share| percentile(&mut latencies, share));
        let target = match (name, tail < 1.0) {
            ("Prefetch", true) => "under 1 ms, met",
            ("Prefetch", false) => "under 1 ms, **missed**",
            _ => "none",
        };
        println!("| {name} | {median:.3} ms | {tail:.3} ms | {target} |");
    }
}
