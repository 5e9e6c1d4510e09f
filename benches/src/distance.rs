//! How much Redis decides under the default settings, far away or overloaded.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tower_quota::{Charge, Limit, Limiter, RedisBackend};

use crate::on_redis::Redis;
use crate::servers::{Port, Relay};
use crate::table;

const TIME: Duration = Duration::from_secs(3);
const CHARGES: u32 = 150_000;

/// A limiter, and the rules of its requests.
struct Client {
    limiter: Limiter,
    limits: Vec<Limit>,
    _relay: Option<Relay>,
}

impl Client {
    fn new(redis: &Redis, away: Duration, rules: usize, quota: &str) -> Arc<Self> {
        redis.get::<()>("FLUSHALL");
        let relay = (!away.is_zero()).then(|| {
            let relay = Relay::start(Port::free(), redis.statistic("tcp_port:") as u16);
            relay.set_round_trip(away);
            relay
        });
        let url = relay.as_ref().map_or(redis.url.clone(), |relay| relay.port.url());
        let limiter = Limiter::new(redis.runtime.block_on(RedisBackend::connect(url)).unwrap());
        let limit = |rule| Limit::new(format!("rule-{rule}"), quota.parse().unwrap()).unwrap();
        Arc::new(Self { limiter, limits: (0..rules).map(limit).collect(), _relay: relay })
    }

    async fn is_decided_by_redis(self: Arc<Self>) -> bool {
        let key = fastrand::u32(..10_000);
        let charges = self.limits.iter().map(|limit| Charge::new(limit, key));
        !self.limiter.check_all(charges).await.is_fallback()
    }

    /// Offers requests at this rate, whatever their answers take, and returns the rate that Redis decided.
    async fn offer(self: &Arc<Self>, per_second: f64) -> f64 {
        let (started, mut requests) = (tokio::time::Instant::now(), JoinSet::new());
        let total = (per_second * TIME.as_secs_f64()) as usize;
        while requests.len() < total {
            tokio::time::sleep(Duration::from_millis(1)).await;
            let due = (per_second * started.elapsed().as_secs_f64()) as usize;
            for _ in requests.len()..due.min(total) {
                requests.spawn(self.clone().is_decided_by_redis());
            }
        }
        assert!(started.elapsed() < TIME * 11 / 10, "this machine cannot offer the load");
        let decided = requests.join_all().await.into_iter().filter(|&on_redis| on_redis).count();
        decided as f64 / TIME.as_secs_f64()
    }
}

pub fn run(redis: &Redis) {
    table::heading(&["Work", "Decided by Redis", "Target"]);
    let row = |work: &str, decided: f64, target: f64, why: &str| {
        let verdict = if decided >= target { "met" } else { "**missed**" };
        println!("| {work} | {decided:.0}/s | {target:.0}/s{why}, {verdict} |");
    };

    let client = Client::new(redis, Duration::from_millis(50), 1, "1000/day");
    let charges = (0..CHARGES).map(|key| Charge::new(&client.limits[0], key % 10_000));
    let started = Instant::now();
    let decisions = redis.runtime.block_on(client.limiter.check_each(charges));
    let decided = decisions.iter().filter(|decision| !decision.is_fallback()).count();
    row("50 ms away, `check_each`", decided as f64 / started.elapsed().as_secs_f64(), 5e4, "");

    for (millis, rules, per_second) in [(50, 1, 5e4), (20, 4, 4e3), (150, 1, 1e2)] {
        let client = Client::new(redis, Duration::from_millis(millis), rules, "1000/day");
        let work = format!("{millis} ms away, {per_second} requests a second, rules: {rules}");
        row(&work, redis.runtime.block_on(client.offer(per_second)), per_second, "");
    }

    // Logs are dear for Redis and cheap for this process, which can then offer twice as many.
    let client = Client::new(redis, Duration::ZERO, 8, "1000/day sliding-log");
    let closed_loop = client.clone();
    let check: crate::on_redis::Check =
        Arc::new(move |_| Box::pin(closed_loop.clone().is_decided_by_redis()));
    let best = redis.load(&check, 64, 1, TIME).len() as f64 / TIME.as_secs_f64();
    let work = format!("Twice the {best:.0} a second that it can decide, under 8 logs");
    row(&work, redis.runtime.block_on(client.offer(2.0 * best)), 0.8 * best, " (80%)");
}
