//! A store that misbehaves is an outage, and nothing worse.

use futures_util::future::join_all;
use tower_quota::{Limiter, StoreBackend};

use super::map::{Flaw, Map};
use super::patient;
use crate::support::{PATIENCE, limit, seconds, until};

#[tokio::test]
async fn a_store_that_cannot_count_is_refused_at_the_start() {
    for (flaw, cause) in [
        (Flaw::Fails, "the disk is full"),
        (Flaw::Panics, "panicked"),
        (Flaw::WritesNothing, "not read back"),
        (Flaw::NeverApplies, "never called"),
        (Flaw::ReturnsKeysInUpperCase, "not asked for"),
    ] {
        let error =
            StoreBackend::builder(Map::with(flaw)).deadline(PATIENCE).connect().await.unwrap_err();
        let message = error.to_string();
        assert!(
            error.is_unavailable() && message.contains("the store Map") && message.contains(cause),
            "{error}"
        );
    }
}

#[tokio::test]
async fn the_fallback_limits_until_the_store_is_mended() {
    let (daily, bystander) = (limit("3/day"), patient(StoreBackend::builder(Map::default())).await);
    let outage = async |(flaw, cause): (Flaw, &str)| {
        let map = Map::default();
        let backend = StoreBackend::builder(map.clone()).deadline(seconds(0.5)).connect().await;
        let limiter = Limiter::new(backend.unwrap());
        until("the store counts", async || !limiter.check(&limit("9/s"), 0).await.is_fallback())
            .await;

        map.set_flaw(Some(flaw));
        let mut admitted = 0;
        for _ in 0..20 {
            let decision = limiter.check(&daily, "ada").await;
            assert!(decision.is_fallback());
            admitted += u32::from(decision.is_admitted());
        }
        let error = limiter.health().last_error().expect("an outage").to_string();
        assert!(admitted == 3 && error.contains(cause), "{flaw:?}: {admitted} admitted, {error}");
        assert!(!bystander.check(&daily, flaw as u8).await.is_fallback());

        map.set_flaw(None);
        until("the store counts again", async || !limiter.check(&daily, "bob").await.is_fallback())
            .await;
        assert!(!limiter.health().is_degraded());
    };
    let flaws = [
        (Flaw::Fails, "the disk is full"),
        (Flaw::Panics, "panicked"),
        (Flaw::Hangs, "did not answer"),
        (Flaw::BlocksItsThread, "did not answer"),
    ];
    join_all(flaws.map(outage)).await;
}

#[test]
fn settings_are_checked() {
    let error = StoreBackend::builder(Map::default()).prefix("a b").connect_lazy().unwrap_err();
    assert!(error.is_invalid() && error.to_string().contains("invalid prefix"));
}
