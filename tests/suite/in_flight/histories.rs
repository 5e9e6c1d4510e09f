//! Seeded histories of several replicas, against a plain list of who holds what.

use futures_util::FutureExt;
use futures_util::future::join_all;
use tower_quota::test_util::FaultyBackend;
use tower_quota::{Admission, Charge, Limit, Limiter, MemoryBackend, Quota, RedisBuilder};

use crate::support::{Cluster, Postgres, Server, Twemproxy, patient, patient_on, seconds, seeds};

const KEYS: usize = 3;

/// A request that is running, and the units on each key that still count.
struct Running {
    _admission: Admission,
    replica: usize,
    units: [u64; KEYS],
}

async fn run_history(seed: u64, replicas: &[Limiter]) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let plan = |limit| Limit::new(format!("seed-{seed}"), Quota::in_flight(limit)).unwrap();
    let mut running: Vec<Running> = Vec::new();
    for step in 0..150 {
        let used: [u64; KEYS] =
            std::array::from_fn(|key| running.iter().map(|it| it.units[key]).sum());
        let replica = rng.usize(..replicas.len());
        let (limiter, limit) = (&replicas[replica], rng.u64(..8));
        let units = [(); KEYS].map(|()| if rng.bool() { rng.u64(..4) } else { 0 });
        let charges = (0..KEYS).map(|key| Charge::new(&plan(limit), key).cost(units[key]));
        match rng.u8(..20) {
            0 => {
                let key = rng.usize(..KEYS);
                limiter.reset(&plan(limit), key).await.unwrap();
                running.iter_mut().for_each(|it| it.units[key] = 0);
            }
            1..7 if !running.is_empty() => {
                let replica = running.swap_remove(rng.usize(..running.len())).replica;
                replicas[replica].flush().await.unwrap();
            }
            7..10 => {
                for (key, used) in used.into_iter().enumerate() {
                    let usage = limiter.usage(&plan(limit), key).await.unwrap();
                    assert_eq!(usage.used(), used, "seed {seed}, step {step}");
                }
            }
            _ => {
                let fits = (0..KEYS).all(|key| units[key] == 0 || used[key] + units[key] <= limit);
                let admitted = limiter.reserve(charges).await.ok();
                assert_eq!(admitted.is_some(), fits, "seed {seed}, step {step}");
                running.extend(admitted.map(|_admission| Running { _admission, replica, units }));
                // On several shards, a denied request gives back what its first keys took.
                limiter.flush().await.unwrap();
            }
        }
    }

    // Requests that are given up, at any point, must leave nothing behind.
    running.clear();
    for limiter in replicas {
        for pause in 0..20 {
            let charges = (0..KEYS).map(|key| Charge::new(&plan(99), key));
            let mut taking = Box::pin(limiter.reserve(charges));
            drop(taking.as_mut().now_or_never());
            std::thread::sleep(seconds(f64::from(pause * pause) * 5e-6));
        }
        limiter.flush().await.unwrap();
    }
    for key in 0..KEYS {
        assert_eq!(replicas[0].usage(&plan(1), key).await.unwrap().used(), 0, "seed {seed}");
    }
}

async fn run_on_redis(backend: impl Fn() -> RedisBuilder) {
    // So long that no lease can run out, and hide a release that was lost.
    let replica = |_| patient(backend().prefix("histories").lease(seconds(3_600.0)));
    for seed in seeds(4) {
        run_history(seed, &join_all((0..3).map(replica)).await).await;
    }
}

#[tokio::test]
async fn in_memory_and_on_the_faulty_backend() {
    for seed in seeds(10) {
        run_history(seed, &[Limiter::new(MemoryBackend::new())]).await;
        let faulty = FaultyBackend::new(MemoryBackend::new());
        run_history(seed, &[Limiter::new(faulty.clone()), Limiter::new(faulty)]).await;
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
    let backend = || Postgres::shared().backend().prefix("histories").lease(seconds(3_600.0));
    for seed in seeds(4) {
        run_history(seed, &join_all((0..3).map(|_| patient_on(backend()))).await).await;
    }
}
