//! Stores that users write. What every backend does alike is in `conformance`.

mod check;
mod faults;
mod leases;
mod map;

use futures_util::future::join_all;
use map::{Flaw, Map};
use tower_quota::{Charge, Limiter, ManualClock, StoreBackend, StoreBuilder};

use crate::support::{Example, PATIENCE, limit, named, seconds, until};

async fn patient(store: StoreBuilder) -> Limiter {
    let backend = store.deadline(PATIENCE).connect().await.unwrap();
    Limiter::builder(backend).denial_cache(seconds(0.0)).build()
}

#[tokio::test]
async fn requests_that_come_during_an_update_share_the_next() {
    let map = Map::default();
    let (limiter, hot) = (patient(StoreBackend::builder(map.clone())).await, limit("150/day"));
    let (before, held) = (map.updates(), map.hold());
    let checks = join_all((0..200).map(|_| limiter.check(&hot, "ada")));
    let (decisions, ()) = tokio::join!(biased; checks, async { drop(held) });
    assert_eq!(decisions.iter().filter(|decision| decision.is_admitted()).count(), 150);
    assert!(map.updates() - before <= 2, "{} updates", map.updates() - before);
}

#[tokio::test]
async fn a_denial_stores_nothing_and_is_repeated_without_the_store() {
    let (map, closed) = (Map::default(), limit("1/day"));
    let backend = StoreBackend::builder(map.clone()).deadline(PATIENCE).clock(ManualClock::new());
    let limiter = Limiter::new(backend.connect().await.unwrap());
    let both = [Charge::new(&named("open", "9/day"), "ada"), Charge::new(&closed, "ada").cost(2)];
    assert!(!limiter.check_all(both).await.is_admitted());
    assert_eq!(map.values(), []);

    assert!(limiter.check(&closed, "ada").await.is_admitted());
    let before = map.updates();
    for _ in 0..100 {
        assert!(!limiter.check(&closed, "ada").await.is_admitted());
    }
    assert_eq!(map.updates() - before, 1);
}

#[tokio::test]
async fn a_store_may_apply_a_batch_again_after_a_conflict() {
    let limiter = patient(StoreBackend::builder(Map::with(Flaw::FirstTriesStaleValues))).await;
    for remaining in [Some(2), Some(1), Some(0)] {
        assert_eq!(limiter.check(&limit("3/day"), "ada").await.remaining(), remaining);
    }
}

#[tokio::test]
async fn a_long_log_is_merged_which_delays_a_little_and_grants_nothing() {
    let (map, clock, log) = (Map::default(), ManualClock::new(), limit("5000/2048s sliding-log"));
    let limiter = patient(StoreBackend::builder(map.clone()).clock(clock.clone())).await;
    assert!(limiter.check(&log, "ada").await.is_admitted());
    // The longest log that is exact: a unit every tenth of a second.
    let [(key, value)] = &map.values()[..] else { panic!("not one key") };
    let start = f64::from_le_bytes(value[4..12].try_into().unwrap());
    let entries = (0..4_096).flat_map(|entry| [start + f64::from(entry) * 1e5, 1.0]);
    let numbers = [start + 4_095e5, 0.0].into_iter().chain(entries);
    map.put(key, [0; 4].into_iter().chain(numbers.flat_map(f64::to_le_bytes)).collect());

    clock.advance(seconds(410.0));
    let first_expiry = async |cost| {
        limiter.peek_all([Charge::new(&log, "ada").cost(cost)]).await.retry_after().unwrap()
    };
    assert_eq!(first_expiry(905).await, seconds(1_638.0));
    assert_eq!(limiter.check(&log, "ada").await.remaining(), Some(903));
    assert_eq!(map.values()[0].1.len(), 20 + 16 * 411, "an entry for each 2,048th of the period");
    assert_eq!(limiter.peek(&log, "ada").await.remaining(), Some(903));
    assert_eq!(first_expiry(904).await, seconds(1_638.9));
}

#[tokio::test]
async fn the_store_is_dropped_with_the_last_handle() {
    let map = Map::default();
    drop(patient(StoreBackend::builder(map.clone())).await);
    until("the store is dropped", async || map.is_alone()).await;
}

#[tokio::test]
async fn the_sqlite_example_remembers_through_a_crash() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("quota");
    for expected in [[200, 200, 200], [200, 200, 429]] {
        let example = Example::start(Example::command("sqlite").arg(&file).arg("127.0.0.1:0"));
        for status in expected {
            assert_eq!(example.get("/", &[]).await.status, status);
        }
    }
}
