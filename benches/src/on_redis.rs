//! Decisions a second on Redis, beside pooled INCR and tower-rate-tier. Every one is admitted.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, FutureExt, try_join_all};
use redis::FromRedisValue;
use tokio::runtime::Runtime;
use tower_quota::{Limit, Limiter, Quota, RedisBackend, RedisBuilder};
use tower_rate_tier::{RateTier, RedisStorage};

use crate::table::{self, Unit, medians};

const ROUND: Duration = Duration::from_millis(700);
const ROUNDS: usize = 7;
/// Longer than any stall, so that no contender's failure policy takes part.
const PATIENCE: Duration = Duration::from_secs(5);

/// Decides for the key of this number, and says whether it was admitted on Redis.
pub type Check = Arc<dyn Fn(u32) -> BoxFuture<'static, bool> + Send + Sync>;

pub struct Redis {
    pub url: String,
    pub runtime: Runtime,
}

impl Redis {
    pub fn new(url: &str) -> Self {
        Self { url: url.to_owned(), runtime: Runtime::new().unwrap() }
    }

    pub fn connection(&self) -> redis::Connection {
        redis::Client::open(&*self.url).unwrap().get_connection().unwrap()
    }

    pub fn get<T: FromRedisValue>(&self, command: &str) -> T {
        let words: Vec<_> = command.split(' ').collect();
        redis::Cmd::new().arg(words).query(&mut self.connection()).unwrap()
    }

    /// The number that follows `label` in `INFO`, or 0.
    pub fn statistic(&self, label: &str) -> f64 {
        let info: String = self.get("INFO everything");
        let number = |rest: &str| rest.split(['\r', ',']).next().unwrap().parse().unwrap();
        info.split_once(label).map_or(0.0, |(_, rest)| number(rest))
    }

    pub fn cpu_seconds(&self) -> f64 {
        self.statistic("used_cpu_sys:") + self.statistic("used_cpu_user:")
    }

    pub fn limiter(&self, configure: impl FnOnce(RedisBuilder) -> RedisBuilder) -> Limiter {
        let backend = configure(RedisBackend::builder(&self.url).deadline(PATIENCE));
        Limiter::new(self.runtime.block_on(backend.connect()).unwrap())
    }

    pub fn ours(&self, quota: Quota) -> Check {
        let shared = Arc::new((self.limiter(|backend| backend), Limit::new("api", quota).unwrap()));
        Arc::new(move |key| {
            let shared = shared.clone();
            async move {
                let decision = shared.0.check(&shared.1, format!("user-{key}")).await;
                decision.is_admitted() && !decision.is_fallback()
            }
            .boxed()
        })
    }

    pub fn pooled_incr(&self, per_day: u32) -> Check {
        let pool =
            deadpool_redis::Config::from_url(&self.url).builder().unwrap().max_size(16).build();
        let script = "local n = redis.call('INCR', KEYS[1]) \
                      if n == 1 then redis.call('EXPIRE', KEYS[1], ARGV[1]) end return n";
        let shared = Arc::new((pool.unwrap(), redis::Script::new(script)));
        Arc::new(move |key| {
            let shared = shared.clone();
            async move {
                let mut connection = shared.0.get().await.unwrap();
                let mut call = shared.1.key(format!("incr:user-{key}"));
                call.arg(86_400).invoke_async::<u32>(&mut connection).await.unwrap() <= per_day
            }
            .boxed()
        })
    }

    pub fn tier(&self, per_day: u32) -> Check {
        let tier = Arc::new(self.runtime.block_on(async {
            let connection =
                redis::Client::open(&*self.url).unwrap().get_connection_manager().await;
            let storage = RedisStorage::new(connection.unwrap()).timeout(PATIENCE);
            let quota = tower_rate_tier::Quota::per_day(per_day);
            RateTier::builder().tier("free", quota).storage(Arc::new(storage)).build()
        }));
        Arc::new(move |key| {
            let tier = tier.clone();
            async move { tier.check(&format!("user-{key}"), "free", 1).await.unwrap().is_ok() }
                .boxed()
        })
    }

    /// Each decision's latency in microseconds, from callers that ask again as soon as they hear.
    pub fn load(&self, check: &Check, callers: usize, keys: u32, time: Duration) -> Vec<f64> {
        let end = Instant::now() + time;
        let caller = |_| {
            let check = check.clone();
            self.runtime.spawn(async move {
                let (mut latencies, mut asked) = (Vec::new(), Instant::now());
                while asked < end {
                    assert!(check(fastrand::u32(..keys)).await);
                    let heard = Instant::now();
                    latencies.push((heard - asked).as_secs_f64() * 1e6);
                    asked = heard;
                }
                latencies
            })
        };
        self.runtime.block_on(try_join_all((0..callers).map(caller))).unwrap().concat()
    }

    /// Ours, pooled INCR's and tower-rate-tier's.
    fn rates(&self, callers: usize, keys: u32, per_day: u32) -> [f64; 3] {
        self.get::<()>("FLUSHALL");
        let checks = [
            self.ours(Quota::per_day(per_day.into())),
            self.pooled_incr(per_day),
            self.tier(per_day),
        ];
        let rate = |index: usize| {
            let started = Instant::now();
            self.load(&checks[index], callers, keys, ROUND).len() as f64
                / started.elapsed().as_secs_f64()
        };
        medians(ROUNDS, [&mut || rate(0), &mut || rate(1), &mut || rate(2)])
    }
}

pub fn run(redis: &Redis) {
    table::comparison();
    for (work, callers, keys, per_day, targets) in [
        ("Redis, one caller", 1, 10_000, 10_000, [1.5, 0.9]),
        ("Redis, 256 callers, 10,000 keys", 256, 10_000, 10_000, [4.0, 1.7]),
        ("Redis, 256 callers, one key", 256, 1, 100_000_000, [10.0, 0.0]),
    ] {
        let [ours, incr, tier] = redis.rates(callers, keys, per_day);
        table::row(work, Unit::PerSecond, ours, ("pooled INCR", incr), targets[0]);
        table::row(work, Unit::PerSecond, ours, ("tower-rate-tier", tier), targets[1]);
    }
}
