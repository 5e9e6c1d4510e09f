//! Steady traffic, and what must hold of it through any fault. The simulator checks how long things take.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::task::JoinSet;
use tower_quota::{Charge, Limit, Limiter, RedisBuilder};

use crate::support::{ALGORITHMS, named, until};

/// Above the default, so that a busy machine does not pass for a fault.
pub(crate) const DEADLINE: Duration = Duration::from_millis(400);
const CLIENTS: usize = 3;
/// Each client may wait once for each failed call that it takes to open the breaker, and once more
/// for the call under way.
const FIRST_FEW: usize = 4 * CLIENTS;
const FALLBACK_KEYS: usize = 20;
const HOT_QUOTA: usize = 5;

#[derive(Default)]
struct Record {
    on_redis: usize,
    fallbacks: usize,
    hot_admitted: usize,
    /// The meter's charges that were reported as made on Redis.
    metered: u64,
}

pub(crate) struct Drill {
    pub(crate) limiter: Limiter,
    key: u32,
    record: Arc<Mutex<Record>>,
    stop: tokio::sync::watch::Sender<bool>,
    clients: JoinSet<()>,
}

fn meter() -> Limit {
    named("meter", "1000000000/366d fixed-window")
}

impl Drill {
    /// All of the traffic uses `key`, so that in a cluster it goes to one shard. Its clients run on
    /// the runtime's workers, so the test itself may block.
    pub(crate) fn start(redis: RedisBuilder, key: u32) -> Self {
        let backend = redis.deadline(DEADLINE).connect_lazy().unwrap();
        let limiter = Limiter::builder(backend).fallback_max_keys(FALLBACK_KEYS).build();
        let (record, stop) =
            (Arc::<Mutex<Record>>::default(), tokio::sync::watch::Sender::new(false));
        let mut clients = JoinSet::new();
        for _ in 0..CLIENTS {
            clients.spawn(client(limiter.clone(), key, record.clone(), stop.subscribe()));
        }
        Self { limiter, key, record, stop, clients }
    }

    /// Starts, and waits until decisions are on Redis.
    pub(crate) async fn running(redis: RedisBuilder, key: u32) -> Self {
        let drill = Self::start(redis, key);
        drill.pass(|record| record.on_redis, 60).await;
        drill
    }

    async fn pass(&self, count: impl Fn(&Record) -> usize, more: usize) {
        let now = || count(&self.record.lock().unwrap());
        let goal = now() + more;
        until("the traffic passes", async || now() >= goal).await;
    }

    pub(crate) async fn keep_going(&self) {
        self.pass(|record| record.on_redis + record.fallbacks, 30).await;
    }

    /// Lets traffic run through an outage whose error holds one of `causes`.
    pub(crate) async fn endure(&self, causes: &[&str]) {
        self.pass(|record| record.fallbacks, 300).await;
        let error = self.limiter.health().last_error().expect("a degraded limiter").to_string();
        assert!(causes.iter().any(|cause| error.contains(cause)), "{error}");
        let at_once = self.limiter.peek(&meter(), self.key).now_or_never();
        assert!(at_once.is_some_and(|it| it.is_fallback()), "a request still waits for Redis");
    }

    pub(crate) async fn suffer_a_failure(&self) {
        until("a request fails", async || self.record.lock().unwrap().fallbacks > 0).await;
    }

    /// Call it as soon as Redis can serve. Returns how many decisions fell back in all.
    pub(crate) async fn finish(self) -> usize {
        let is_back =
            async || !self.limiter.charge(&named("write", "9/s"), self.key, 1).await.is_fallback();
        until("decisions are back on Redis", async || {
            is_back().await && !self.limiter.health().is_degraded()
        })
        .await;
        self.pass(|record| record.on_redis, 60).await;
        self.stop.send_replace(true);
        self.clients.join_all().await;

        let counted = self.limiter.peek(&meter(), self.key).await.outcomes()[0].used();
        let record = self.record.lock().unwrap();
        // Once on Redis, once in the fallback, and once more if Redis lost its data.
        assert!(record.hot_admitted <= 3 * HOT_QUOTA, "{} admitted", record.hot_admitted);
        assert!(self.limiter.health().keys_in_memory() <= FALLBACK_KEYS);
        // Only a call whose reply was lost may have counted without saying so.
        let doubtful = record.fallbacks.min(FIRST_FEW) as u64;
        assert!(counted <= record.metered + doubtful, "{counted} counted for {}", record.metered);
        if record.fallbacks == 0 {
            assert_eq!((counted, record.hot_admitted), (record.metered, HOT_QUOTA));
        }
        record.fallbacks
    }
}

async fn client(
    limiter: Limiter,
    key: u32,
    record: Arc<Mutex<Record>>,
    stop: tokio::sync::watch::Receiver<bool>,
) {
    let hot = named("hot", &format!("{HOT_QUOTA}/day sliding-log"));
    while !*stop.borrow() {
        let one_off = named(&format!("one-off-{}", fastrand::u64(..)), "9/60s");
        let algorithm = ALGORITHMS[fastrand::usize(..ALGORITHMS.len())];
        let victim = named("victim", &format!("1000000/366d {algorithm}"));
        for limit in [&hot, &meter(), &one_off, &victim] {
            let decision = limiter.check_all([Charge::new(limit, key)]).await;
            let mut record = record.lock().unwrap();
            *if decision.is_fallback() { &mut record.fallbacks } else { &mut record.on_redis } += 1;
            record.hot_admitted += usize::from(limit.name() == "hot" && decision.is_admitted());
            record.metered += u64::from(limit.name() == "meter" && !decision.is_fallback());
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
