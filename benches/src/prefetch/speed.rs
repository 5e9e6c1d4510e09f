//! Callers that ask again as soon as they hear. Every request is admitted.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{FutureExt, try_join_all};
use tower_quota::{Limiter, MemoryBackend};

use super::{AMPLE, LIFETIME, TRYPEMA, Trypema, ample};
use crate::http::{Server, keys_read};
use crate::on_redis::Redis;
use crate::servers::Postgres;
use crate::sibling;
use crate::table::{self, Unit::PerSecond, medians};

const ROUND: Duration = Duration::from_millis(500);
const ROUNDS: usize = 7;
/// A caller reads the clock after this many requests.
const STRETCH: usize = 64;

pub fn run(redis: &Redis) {
    redis.get::<()>("FLUSHALL");
    table::comparison();
    one_caller(redis);
    many_callers(redis);
    playground(redis);
}

/// Nothing is boxed or formatted, which would hide the difference from memory.
fn one_caller(redis: &Redis) {
    fn rate(redis: &Redis, is_admitted: impl AsyncFn() -> bool) -> f64 {
        let (started, mut requests) = (Instant::now(), 0);
        redis.runtime.block_on(async {
            while requests % STRETCH > 0 || started.elapsed() < ROUND {
                assert!(is_admitted().await);
                requests += 1;
            }
        });
        requests as f64 / started.elapsed().as_secs_f64()
    }
    let (postgres, limit) = (Postgres::with(""), ample(LIFETIME));
    let backend = postgres.backend().deadline(Duration::from_secs(5)).connect();
    let limiters = [
        redis.limiter(|backend| backend),
        Limiter::new(redis.runtime.block_on(backend).unwrap()),
        Limiter::new(MemoryBackend::new()),
    ];
    let on = |index: usize| {
        rate(redis, async || {
            let decision = limiters[index].check(&limit, "user-0").await;
            decision.is_admitted() && !decision.is_fallback()
        })
    };
    let (trypema, key) = (Trypema::new(redis, &redis.url, AMPLE), "user-0".try_into().unwrap());
    let mut theirs = || rate(redis, async || trypema.admits(&key).await);
    let [on_redis, on_postgres, in_memory, theirs] =
        medians(ROUNDS, [&mut || on(0), &mut || on(1), &mut || on(2), &mut theirs]);
    let work = |backend| format!("Prefetch on {backend}, one caller, one key");
    table::row(&work("Redis"), PerSecond, on_redis, ("our memory backend", in_memory), 0.5);
    table::row(&work("Postgres"), PerSecond, on_postgres, ("our memory backend", in_memory), 0.5);
    table::row(&work("Redis"), PerSecond, on_redis, (TRYPEMA, theirs), 0.0);
}

/// The rate of 256 tasks, each of which makes its own copies of what it needs with `caller`.
fn rate_of_many<F>(redis: &Redis, caller: impl Fn(Instant) -> F) -> f64
where
    F: Future<Output = usize> + Send + 'static,
{
    let started = Instant::now();
    let callers = (0..256).map(|_| redis.runtime.spawn(caller(started + ROUND)));
    let requests: usize = redis.runtime.block_on(try_join_all(callers)).unwrap().iter().sum();
    requests as f64 / started.elapsed().as_secs_f64()
}

/// A caller that is answered at once would never let the others run, so it yields after each stretch.
async fn ask_until<F: Future<Output = bool>>(end: Instant, is_admitted: impl Fn() -> F) -> usize {
    let mut requests = 0;
    while Instant::now() < end {
        for _ in 0..STRETCH {
            assert!(is_admitted().await);
        }
        requests += STRETCH;
        tokio::task::yield_now().await;
    }
    requests
}

fn many_callers(redis: &Redis) {
    let limiters = [(); 2].map(|()| redis.limiter(|backend| backend));
    let ours = |lifetime: Duration, keys: u32| {
        rate_of_many(redis, |end| {
            let (limiter, limit) =
                (limiters[usize::from(lifetime.is_zero())].clone(), ample(lifetime));
            async move {
                let check = || limiter.check(&limit, fastrand::u32(..keys));
                ask_until(end, || check().map(|it| it.is_admitted() && !it.is_fallback())).await
            }
        })
    };
    let (incr, trypema) =
        (redis.pooled_incr(u32::MAX), Arc::new(Trypema::new(redis, &redis.url, AMPLE)));
    let mut incr = || {
        rate_of_many(redis, |end| {
            let incr = incr.clone();
            ask_until(end, move || incr(0))
        })
    };
    let mut trypema = || {
        rate_of_many(redis, |end| {
            let (trypema, key) = (trypema.clone(), "0".try_into().unwrap());
            async move { ask_until(end, || trypema.admits(&key)).await }
        })
    };
    let work = "Prefetch, 256 callers, one key";
    let [busy, incr, trypema] =
        medians(ROUNDS, [&mut || ours(LIFETIME, 1), &mut incr, &mut trypema]);
    table::row(work, PerSecond, busy, ("pooled INCR", incr), 100.0);
    table::row(work, PerSecond, busy, (TRYPEMA, trypema), 0.0);

    let [quiet, plain] = medians(
        3 * ROUNDS,
        [&mut || ours(LIFETIME, 100_000), &mut || ours(Duration::ZERO, 100_000)],
    );
    let work = "Prefetch, 256 callers, 100,000 quiet keys";
    table::row(work, PerSecond, quiet, ("no prefetch", plain), 0.95);
}

fn playground(redis: &Redis) {
    const KEYS: u32 = 10;
    let start = |backend: &[&str]| {
        let flags =
            "--listen 127.0.0.1:0 --key header:x-api-key --on-failure reject --quota 1000M/day";
        Server::start(sibling("playground").args(flags.split(' ')).args(backend))
    };
    let servers = [
        start(&["--redis", &redis.url, "--prefetch", "100ms"]),
        start(&["--redis", &redis.url]),
        start(&[]),
    ];
    let (requests, reached) = (Cell::new(0.0), Cell::new(0.0));
    let rate = |index: usize| {
        let (before, run) = (keys_read(redis), servers[index].wrk("/", KEYS));
        assert!(run.refused == 0.0);
        if index == 0 {
            // The last lots go back a lifetime later.
            std::thread::sleep(2 * LIFETIME);
            requests.set(requests.get() + run.requests);
            reached.set(reached.get() + keys_read(redis) - before);
        }
        run.per_second
    };
    let [prefetching, plain, in_memory] =
        medians(ROUNDS, [&mut || rate(0), &mut || rate(1), &mut || rate(2)]);
    let work = "Playground with prefetch, 10 busy keys";
    table::row(work, PerSecond, prefetching, ("itself in memory", in_memory), 0.9);
    table::row(work, PerSecond, prefetching, ("no prefetch", plain), 0.0);
    let share = 100.0 * reached.get() / requests.get();
    let verdict = if share < 1.0 { "met" } else { "**missed**" };
    println!(
        "| Counters that Redis reads, for those requests | {share:.2}% | | | under 1%, {verdict} |"
    );
}
