//! Seeded histories of several replicas, against a plain list of who holds what.

use futures_util::future::join_all;
use tower_quota::RedisBuilder;
use tower_quota::test_util::FaultyBackend;
use tower_quota::{Admission, Charge, Limit, Limiter, ManualClock, MemoryBackend, Quota};

use crate::support::{Cluster, Postgres, Server, Twemproxy};
use crate::support::{named, patient, patient_on, seconds, seeds};

const KEYS: usize = 3;
/// So long that only a history renews a lease, and only its clock ends one.
const LEASE_SECONDS: f64 = 3_600.0;
const RATE: u64 = 10;

/// A request that is running, and the units on each key that still count.
struct Running {
    _admission: Admission,
    replica: usize,
    units: [u64; KEYS],
}

struct History<'a> {
    seed: u64,
    rng: fastrand::Rng,
    replicas: &'a [Limiter],
    /// The backend's clock, if it has leases.
    clock: Option<&'a ManualClock>,
    running: Vec<Running>,
    /// For each replica that is frozen, how many half leases it has been silent.
    silences: Vec<Option<u32>>,
    /// What the rate beside the slots has used.
    spent: u64,
}

impl History<'_> {
    fn slots(&self, limit: u64) -> Limit {
        Limit::new(format!("slots-{}", self.seed), Quota::in_flight(limit)).unwrap()
    }

    /// No history is as long as its window.
    fn rate(&self) -> Limit {
        named(&format!("rate-{}", self.seed), &format!("{RATE}/30d fixed-window"))
    }

    fn used(&self, key: usize) -> u64 {
        let is_leased = |it: &&Running| self.silences[it.replica].is_none_or(|halves| halves < 2);
        self.running.iter().filter(is_leased).map(|it| it.units[key]).sum()
    }

    async fn take(&mut self, replica: usize, step: usize) {
        let (limiter, limit, cost) =
            (&self.replicas[replica], self.rng.u64(..8), self.rng.u64(..3));
        let units = [(); KEYS].map(|()| if self.rng.bool() { self.rng.u64(..4) } else { 0 });
        let mut charges = Vec::from_iter(
            (0..KEYS).map(|key| Charge::new(&self.slots(limit), key).cost(units[key])),
        );
        charges.insert(self.rng.usize(..=KEYS), Charge::new(&self.rate(), 0).cost(cost));
        let has_room = (0..KEYS).all(|key| units[key] == 0 || self.used(key) + units[key] <= limit);

        let admitted = limiter.reserve(charges).await.ok();
        let fits = has_room && self.spent + cost <= RATE;
        assert_eq!(admitted.is_some(), fits, "seed {}, step {step}", self.seed);
        if let Some(_admission) = admitted {
            self.running.push(Running { _admission, replica, units });
            self.spent += cost;
        }
        // On several shards, a denied request gives back what its first keys took.
        limiter.flush().await.unwrap();
    }

    /// Any take renews its counter's lease, without the wait for a third of an hour.
    async fn renew(&self, replica: usize) {
        let charges = (0..KEYS).map(|key| Charge::new(&self.slots(999), key));
        drop(self.replicas[replica].reserve(charges).await.unwrap());
        self.replicas[replica].flush().await.unwrap();
    }

    async fn pass_half_a_lease(&mut self, clock: &ManualClock) {
        clock.advance(seconds(LEASE_SECONDS / 2.0));
        for replica in 0..self.replicas.len() {
            match &mut self.silences[replica] {
                Some(halves) => *halves += 1,
                None => self.renew(replica).await,
            }
        }
    }

    async fn compare(&self, replica: usize, step: usize) {
        let used =
            async |limit, key| self.replicas[replica].usage(&limit, key).await.unwrap().used();
        for key in 0..KEYS {
            assert_eq!(
                used(self.slots(1), key).await,
                self.used(key),
                "seed {}, step {step}",
                self.seed
            );
        }
        assert_eq!(used(self.rate(), 0).await, self.spent, "seed {}, step {step}", self.seed);
    }

    async fn step(&mut self, step: usize) {
        let replica = self.rng.usize(..self.replicas.len());
        let (limiter, is_frozen) = (&self.replicas[replica], self.silences[replica].is_some());
        let own_request = self.running.iter().position(|it| it.replica == replica);
        match (self.rng.u8(..24), self.clock, own_request) {
            (0..3, Some(clock), _) => self.pass_half_a_lease(clock).await,
            (3..5, Some(_), _) => {
                self.renew(replica).await;
                self.silences[replica] = (!is_frozen).then_some(0);
            }
            _ if is_frozen => {}
            // A replica that is forgotten never hears of a reset.
            (5..7, ..) if self.silences.iter().all(Option::is_none) => {
                let key = self.rng.usize(..KEYS);
                limiter.reset(&self.slots(1), key).await.unwrap();
                self.running.iter_mut().for_each(|it| it.units[key] = 0);
            }
            (7, ..) => {
                limiter.reset(&self.rate(), 0).await.unwrap();
                self.spent = 0;
            }
            (8..12, _, Some(request)) => {
                self.running.swap_remove(request);
                limiter.flush().await.unwrap();
            }
            (12..16, ..) => self.compare(replica, step).await,
            _ => self.take(replica, step).await,
        }
    }
}

/// Returns at how many steps a request ran with no lease.
async fn run_history(seed: u64, replicas: &[Limiter], clock: Option<&ManualClock>) -> usize {
    const STEPS: usize = 200;
    let (rng, silences) = (fastrand::Rng::with_seed(seed), vec![None; replicas.len()]);
    let mut history =
        History { seed, rng, replicas, clock, running: Vec::new(), silences, spent: 0 };
    let mut forgotten = 0;
    for step in 0..STEPS {
        history.step(step).await;
        let is_forgotten = |it: &Running| history.silences[it.replica] >= Some(2);
        forgotten += usize::from(history.running.iter().any(is_forgotten));
    }
    history.running.clear();
    for limiter in replicas {
        limiter.flush().await.unwrap();
    }
    history.compare(0, STEPS).await;
    forgotten
}

async fn run_on_redis(backend: impl Fn() -> RedisBuilder) {
    let mut forgotten = 0;
    for seed in seeds(4) {
        let clock = ManualClock::new();
        let backend = || backend().prefix("histories").clock(clock.clone());
        let replicas = join_all((0..3).map(|_| patient(backend().lease(seconds(LEASE_SECONDS)))));
        forgotten += run_history(seed, &replicas.await, Some(&clock)).await;
    }
    assert!(forgotten > 0, "no lease ran out");
}

#[tokio::test]
async fn in_memory_and_on_the_faulty_backend() {
    for seed in seeds(10) {
        run_history(seed, &[Limiter::new(MemoryBackend::new())], None).await;
        let faulty = FaultyBackend::new(MemoryBackend::new());
        run_history(seed, &[Limiter::new(faulty.clone()), Limiter::new(faulty)], None).await;
    }
}

#[tokio::test]
async fn on_one_server() {
    run_on_redis(|| Server::shared().backend()).await;
}

#[tokio::test]
async fn on_a_cluster() {
    run_on_redis(|| Cluster::shared().backend()).await;
}

#[tokio::test]
async fn behind_a_sharding_proxy() {
    let proxy = Twemproxy::with("");
    run_on_redis(|| proxy.backend().sharded()).await;
}

#[tokio::test]
async fn on_postgres() {
    let backend = || Postgres::shared().backend().prefix("histories").lease(seconds(LEASE_SECONDS));
    for seed in seeds(4) {
        run_history(seed, &join_all((0..3).map(|_| patient_on(backend()))).await, None).await;
    }
}
