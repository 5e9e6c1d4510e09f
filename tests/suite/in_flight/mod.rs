//! Requests in flight. What every backend does alike is in `conformance`.

mod cancelling;
mod histories;
mod layer;
mod leases;

use tower_quota::test_util::FaultyBackend;
use tower_quota::{Algorithm, Limiter, ManualClock, MemoryBackend, OnFailure, Quota};

use crate::support::{Logs, limit, quota, seconds};

#[test]
fn the_text_is_read_as_people_write_it() {
    let spellings = [
        "4 in flight",
        " 4  In-Flight",
        "4inflight",
        "4-in-flight",
        "4 requests in_flight",
        "4 concurrent requests",
    ];
    for text in spellings {
        assert_eq!(quota(text), Quota::in_flight(4), "{text}");
    }
    assert_eq!(quota("10k in flight").to_string(), "10000 in flight");
    for text in
        ["in flight", "4/s in flight", "4 in flight burst 2", "4 in flight/s", "1.5 in flight"]
    {
        let error = text.parse::<Quota>().unwrap_err().to_string();
        assert!(error.contains("only a number") || error.contains("whole number"), "{error}");
    }
    assert_eq!(Quota::in_flight(4).with_burst(9), Quota::in_flight(4));
    assert_eq!(Quota::per_day(4).with_algorithm(Algorithm::InFlight), Quota::in_flight(4));
    assert_eq!("in flight".parse::<Algorithm>().unwrap(), Algorithm::InFlight);
}

#[tokio::test]
async fn a_flood_of_keys_evicts_no_hold() {
    let limiter = Limiter::new(MemoryBackend::new().max_keys(4));
    let (slots, rate) = (limit("1 in flight"), limit("1/day"));
    let mut holds = Vec::new();
    for key in 0..500 {
        holds.push(limiter.hold(&slots, key).await.unwrap());
        assert!(limiter.check(&rate, key).await.is_admitted());
    }
    for key in 0..500 {
        assert!(limiter.hold(&slots, key).await.is_err());
    }
}

#[tokio::test]
async fn a_hold_in_memory_is_reported_and_obeys_a_lockout_and_a_pause() {
    let (clock, (heard, reports)) = (ManualClock::new(), std::sync::mpsc::channel());
    let limiter = Limiter::builder(MemoryBackend::new().clock(clock.clone()))
        .on_decision(move |it| heard.send((it.is_admitted(), it.outcomes()[0].used())).unwrap())
        .build();
    let slots = limit("2 in flight").lockout(seconds(60.0));
    let hold = async || limiter.hold(&slots, "ada").await;

    drop([hold().await, hold().await, hold().await]);
    drop(hold().await);
    clock.advance(seconds(60.0));
    drop(hold().await);
    limiter.pause(&slots, "ada", seconds(1.0)).await.unwrap();
    drop(hold().await);
    let expected = [(true, 1), (true, 2), (false, 2), (false, 0), (true, 1), (false, 0)];
    assert_eq!(Vec::from_iter(reports.try_iter()), expected);
}

#[tokio::test]
async fn a_check_that_cannot_hold_says_so_once() {
    let (logs, limiter) = (Logs::capture(), Limiter::new(MemoryBackend::new()));
    let slots = limit("9 in flight");
    for _ in 0..2 {
        assert!(!limiter.check(&slots, "ada").await.is_admitted());
    }
    assert_eq!(logs.lines_with("cannot hold units"), 1);
}

#[tokio::test]
async fn neither_an_outage_nor_its_end_forgets_a_hold() {
    let backend = FaultyBackend::new(MemoryBackend::new());
    let limiter =
        Limiter::builder(backend.clone()).on_failure(OnFailure::local().replicas(2)).build();
    let slots = limit("4 in flight");
    let used = async || limiter.usage(&slots, "ada").await.unwrap().used();

    let before = limiter.hold(&slots, "ada").await.unwrap();
    backend.fail();
    let during = limiter.hold(&slots, "ada").await.unwrap();
    assert!(limiter.hold(&slots, "ada").await.is_err(), "the share is 2");
    backend.recover();
    assert_eq!(used().await, 2);
    drop(during);
    assert_eq!(used().await, 1);
    backend.fail();
    drop(before);
    backend.recover();
    assert_eq!(used().await, 0);
}
