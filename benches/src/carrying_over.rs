//! What `carry_over` costs while Redis is well, and how it writes a large outage back.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tower_quota::{Charge, Limit, Limiter, OnFailure, Quota, RedisBackend};

use crate::on_redis::{Check, Redis};
use crate::servers::Server;
use crate::table::{self, Unit, medians};

const ROUND: Duration = Duration::from_millis(700);
const COUNTERS: u32 = 1_000_000;

fn limit() -> Limit {
    Limit::new("api", Quota::per_day(1_000_000)).unwrap()
}

fn cost(redis: &Redis) {
    let [plain, carrying] = [OnFailure::local(), OnFailure::local().carry_over()].map(|policy| {
        let backend = RedisBackend::builder(&redis.url).deadline(Duration::from_secs(5)).connect();
        let limiter = Limiter::builder(redis.runtime.block_on(backend).unwrap());
        let shared = Arc::new((limiter.on_failure(policy.replicas(3)).build(), limit()));
        let check: Check = Arc::new(move |key| {
            let shared = shared.clone();
            async move { !shared.0.check(&shared.1, format!("user-{key}")).await.is_fallback() }
                .boxed()
        });
        check
    });
    let rate = |check| redis.load(check, 256, 10_000, ROUND).len() as f64 / ROUND.as_secs_f64();
    let [with, without] = medians(15, [&mut || rate(&carrying), &mut || rate(&plain)]);
    table::comparison();
    table::row(
        "Carrying over, 256 callers, 10,000 keys",
        Unit::PerSecond,
        with,
        ("ours without it", without),
        0.95,
    );
}

async fn write_back() {
    let (mut server, daily) = (Server::stopped(""), limit().with_quota(Quota::per_day(10)));
    let backend = server.backend().connect_lazy().unwrap();
    let limiter = Limiter::builder(backend).on_failure(OnFailure::local().carry_over());
    let limiter = limiter.fallback_max_keys(2 * COUNTERS as usize).build();
    for key in 0..COUNTERS {
        assert!(limiter.check(&daily, key).await.is_fallback());
    }
    server.restart();
    while limiter.health().is_degraded() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let (started, mut requests, mut by_policy) = (Instant::now(), 0, 0);
    while limiter.health().pending_settlements() > 0 {
        let charges = (0..100).map(|_| Charge::new(&daily, COUNTERS + fastrand::u32(..100_000)));
        by_policy += limiter.check_each(charges).await.iter().filter(|it| it.is_fallback()).count();
        requests += 100;
    }
    limiter.flush().await.unwrap();
    let (time, lost) = (started.elapsed(), limiter.health().lost_settlements());
    table::heading(&[
        "Counters written back",
        "Time",
        "Lost",
        "Requests meanwhile",
        "Decided by the policy",
    ]);
    println!("| {COUNTERS} | {time:.1?} | {lost} | {requests} | {by_policy} |");
}

pub fn run(redis: &Redis) {
    redis.get::<()>("FLUSHALL");
    cost(redis);
    redis.runtime.block_on(write_back());
}
