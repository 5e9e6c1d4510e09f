//! A calendar quota while its backend is down.

use tower_quota::test_util::FaultyBackend;
use tower_quota::{Charge, Limit, Limiter, ManualClock, MemoryBackend, OnFailure};

use super::{DAY, HOUR};
use crate::support::{limit, seconds};

fn down(replicas: u32) -> (Limiter, ManualClock) {
    let clock = ManualClock::new();
    let backend = FaultyBackend::new(MemoryBackend::new().clock(clock.clone()));
    backend.fail();
    (Limiter::builder(backend).on_failure(OnFailure::local().replicas(replicas)).build(), clock)
}

async fn admitted(limiter: &Limiter, limit: &Limit) -> u64 {
    let mut count = 0;
    while limiter.check(limit, "ada").await.is_admitted() {
        count += 1;
    }
    count
}

#[tokio::test]
async fn a_replica_that_restarts_in_an_outage_admits_an_hours_share() {
    let (limiter, clock) = down(1);
    assert_eq!(admitted(&limiter, &limit("1000000/month")).await, 1_370);
    clock.advance(seconds(60.0));
    assert_eq!(admitted(&limiter, &limit("1000000/month")).await, 22);

    for (text, replicas, at_once) in [
        ("1000000/month", 10, 137),
        ("1000/month", 1, 10),
        ("30/month", 1, 3),
        ("5/month", 1, 1),
        ("0/month", 1, 0),
        ("480/day in Asia/Tokyo", 1, 20),
    ] {
        assert_eq!(admitted(&down(replicas).0, &limit(text)).await, at_once, "{text}");
    }
}

#[tokio::test]
async fn a_long_outage_admits_at_the_months_mean_rate() {
    let ((limiter, clock), limit) = (down(1), limit("100/month"));
    let mut total = 0;
    for _ in 0..7 * 24 {
        total += admitted(&limiter, &limit).await;
        clock.advance(HOUR);
    }
    // 10 at once, and 167 of a month's 730 hours.
    assert_eq!(total, 10 + 22);
}

#[tokio::test]
async fn receipts_resets_and_pauses_reach_the_local_share() {
    let ((limiter, _), limit) = (down(1), limit("1000/month"));
    let admission = limiter.reserve([Charge::new(&limit, "ada").cost(10)]).await.unwrap();
    admission.take_receipt("limit").unwrap().settle(4).await.unwrap();
    assert_eq!(admitted(&limiter, &limit).await, 6);

    assert!(limiter.reset(&limit, "ada").await.is_err());
    assert_eq!(admitted(&limiter, &limit).await, 10);
    assert!(limiter.pause(&limit, "bob", DAY).await.is_err());
    assert_eq!(limiter.check(&limit, "bob").await.retry_after(), Some(DAY));
    assert!(limiter.usage(&limit, "ada").await.is_err());
}

#[tokio::test]
async fn a_key_that_was_denied_stays_denied_to_the_end_of_its_month() {
    let clock = ManualClock::new();
    let backend = FaultyBackend::new(MemoryBackend::new().clock(clock.clone()));
    let (limiter, limit) = (Limiter::new(backend.clone()), limit("3/month"));
    assert_eq!(admitted(&limiter, &limit).await, 3);
    backend.fail();
    clock.advance(30 * DAY);
    assert_eq!(limiter.check(&limit, "ada").await.retry_after(), Some(DAY));
}
