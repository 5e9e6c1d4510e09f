//! Waiters on a shared backend, under the default settings.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tower_quota::{Charge, Limit, Limiter, PostgresBackend, RedisBackend};

use crate::on_redis::Redis;
use crate::servers::{Port, Postgres, Relay};
use crate::table;

const AWAY: Duration = Duration::from_millis(20);
const RATE: u64 = 5_000;
const CALLERS: usize = 600;
const TIME: Duration = Duration::from_secs(3);

fn limit(quota: &str) -> Limit {
    Limit::new(format!("limit-{}", fastrand::u64(..)), quota.parse().unwrap()).unwrap()
}

/// Callers wait up to 200 ms on one key, again and again. The burst is spent first.
async fn admitted_each_second(limiter: &Limiter) -> f64 {
    let limit = limit(&format!("{RATE}/s"));
    limiter.charge(&limit, 0, RATE).await;
    let end = Instant::now() + TIME;
    let caller = |_| {
        let (limiter, charge) = (limiter.clone(), Charge::new(&limit, 0));
        tokio::spawn(async move {
            let mut admitted = 0;
            while Instant::now() < end {
                let result = limiter.acquire([charge.clone()], Duration::from_millis(200)).await;
                let is_counted = result.is_ok_and(|it| !it.decision().is_fallback());
                admitted += usize::from(is_counted && Instant::now() < end);
                tokio::task::yield_now().await;
            }
            admitted
        })
    };
    let admitted: usize = join_all((0..CALLERS).map(caller)).await.into_iter().flatten().sum();
    admitted as f64 / TIME.as_secs_f64()
}

/// How long until `count` waiters on one key are all admitted, from when `make_room` is called.
async fn time_to_drain(
    limiter: &Limiter,
    limit: &Limit,
    count: usize,
    make_room: impl FnOnce(),
) -> Duration {
    let wait = |_| limiter.acquire([Charge::new(limit, 0)], Duration::from_secs(60));
    let start = async {
        while limit.quota().algorithm() == tower_quota::Algorithm::InFlight
            && limiter.health().waiters() < count
        {
            tokio::time::sleep(5 * AWAY).await;
        }
        make_room();
        Instant::now()
    };
    let (admissions, started) = tokio::join!(join_all((0..count).map(wait)), start);
    assert!(admissions.iter().all(Result::is_ok));
    started.elapsed()
}

/// Of one waiter on each of many keys whose only slot another replica holds.
async fn admitted_past_held_slots(holder: &Limiter, waiting: &Limiter, keys: u32) -> usize {
    let slots = limit("1 in flight");
    let mut held = Vec::new();
    for batch in Vec::from_iter(0..keys).chunks(200) {
        held.extend(
            join_all(batch.iter().map(|&key| holder.reserve([Charge::new(&slots, key)]))).await,
        );
    }
    assert!(held.iter().all(|it| it.as_ref().is_ok_and(|it| !it.decision().is_fallback())));
    let wait = |key| {
        let (limiter, charge) = (waiting.clone(), Charge::new(&slots, key));
        tokio::spawn(async move { limiter.acquire([charge], Duration::from_secs(8)).await.is_ok() })
    };
    join_all((0..keys).map(wait)).await.into_iter().flatten().filter(|&admitted| admitted).count()
}

pub fn run(redis: &Redis) {
    let relay = Relay::start(Port::free(), redis.statistic("tcp_port:") as u16);
    relay.set_round_trip(AWAY);
    let server = Postgres::with("");
    redis.runtime.block_on(async {
        let far = Limiter::new(RedisBackend::connect(relay.port.url()).await.unwrap());
        let connect = async || Limiter::new(PostgresBackend::connect(server.url()).await.unwrap());
        let (postgres, other) = (connect().await, connect().await);

        table::comparison();
        for (place, limiter) in [("Redis 20 ms away", &far), ("Postgres", &postgres)] {
            let (work, quota) =
                (format!("{CALLERS} waiters on one key, {place}"), ("the quota", RATE as f64));
            table::row(
                &work,
                table::Unit::PerSecond,
                admitted_each_second(limiter).await,
                quota,
                0.95,
            );
        }

        table::heading(&["Work", "Result"]);
        let rate = limit("1000/s");
        far.charge(&rate, 0, 1_000).await;
        let time = time_to_drain(&far, &rate, 200, || ()).await;
        println!("| 200 waiters on a spent `1000/s`, Redis 20 ms away | all in after {time:.0?} |");
        let slots = limit("150 in flight");
        let held = far.reserve([Charge::new(&slots, 0).cost(150)]).await.unwrap();
        let time = time_to_drain(&far, &slots, 150, || drop(held)).await;
        println!("| 150 slots come free together, Redis 20 ms away | all taken after {time:.0?} |");
        let admitted = admitted_past_held_slots(&other, &postgres, 9_000).await;
        println!("| 9,000 waiters on 9,000 held slots, Postgres | {admitted} admitted |");
    });
}
