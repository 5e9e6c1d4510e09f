//! Units in flight, held by several replicas on one store.

use tower_quota::{Limiter, ManualClock, StoreBackend};

use super::{Map, patient};
use crate::support::{limit, seconds};

async fn replicas(map: &Map, clock: &ManualClock) -> (Limiter, Limiter) {
    let replica =
        || patient(StoreBackend::builder(map.clone()).lease(seconds(3_600.0)).clock(clock.clone()));
    (replica().await, replica().await)
}

#[tokio::test]
async fn a_silent_holder_is_forgotten_exactly_at_its_leases_end() {
    let (clock, slots) = (ManualClock::new(), limit("1 in flight"));
    let (silent, other) = replicas(&Map::default(), &clock).await;
    let _held = silent.hold(&slots, "ada").await.unwrap();
    clock.advance(seconds(3_599.999_999));
    assert!(other.hold(&slots, "ada").await.is_err());
    clock.advance(seconds(0.000_001));
    let _taken = other.hold(&slots, "ada").await.unwrap();
    assert_eq!(
        silent.usage(&slots, "ada").await.unwrap().used(),
        2,
        "it counts again on its return"
    );
}

#[tokio::test]
async fn a_reset_frees_another_replicas_slots_and_the_last_release_removes_the_value() {
    let (map, slots) = (Map::default(), limit("1 in flight"));
    let (one, other) = replicas(&map, &ManualClock::new()).await;
    let before = one.hold(&slots, "ada").await.unwrap();
    other.reset(&slots, "ada").await.unwrap();
    let after = one.hold(&slots, "ada").await.unwrap();
    drop(before);
    one.flush().await.unwrap();
    assert!(other.hold(&slots, "ada").await.is_err());
    drop(after);
    one.flush().await.unwrap();
    assert_eq!(map.values(), []);
}
