//! Who stands in a queue, and what a queue learns, in the cases that seldom come up.

use std::time::Duration;

use futures_util::FutureExt;
use tower_quota::test_util::FaultyBackend;
use tower_quota::{Charge, Limit, Limiter, ManualClock, MemoryBackend};

use crate::support::{limit, named, seconds};

fn start() -> (Limiter, ManualClock) {
    let clock = ManualClock::new();
    (Limiter::new(MemoryBackend::new().clock(clock.clone())), clock)
}

fn charge(limit: &Limit, cost: u64) -> Charge {
    Charge::new(limit, "ada").cost(cost)
}

fn spend(limiter: &Limiter, limit: &Limit, cost: u64) {
    assert!(limiter.check_all([charge(limit, cost)]).now_or_never().unwrap().is_admitted());
}

#[test]
fn a_shadow_a_cost_of_nothing_and_a_call_with_no_time_stand_in_no_queue() {
    let ((limiter, _), limit) = (start(), limit("10/10s"));
    spend(&limiter, &limit, 8);
    let mut first = Box::pin(limiter.acquire([charge(&limit, 5)], Duration::MAX));
    assert!((&mut first).now_or_never().is_none());
    for (charge, max_wait) in [
        (charge(&limit.clone().shadow(), 1), Duration::MAX),
        (charge(&limit, 0), Duration::MAX),
        (charge(&limit, 1), Duration::ZERO),
    ] {
        let asked = limiter.acquire([charge.clone()], max_wait).now_or_never();
        assert!(asked.is_some_and(|it| it.is_ok()), "{charge:?}");
    }
}

#[test]
fn a_turn_in_one_queue_passes_nobody_in_another() {
    let (limiter, clock) = start();
    let (slow, quick) = (named("slow", "10/100s"), named("quick", "1/s"));
    spend(&limiter, &quick, 1);
    let mut older = Box::pin(limiter.acquire([charge(&slow, 5)], Duration::MAX));
    spend(&limiter, &slow, 8);
    let mut ahead_on_quick = Box::pin(limiter.acquire([charge(&quick, 1)], Duration::MAX));
    let mut both = Box::pin(limiter.acquire([charge(&quick, 1), charge(&slow, 1)], Duration::MAX));
    assert!(
        (&mut older).now_or_never().is_none() && (&mut ahead_on_quick).now_or_never().is_none()
    );
    drop((&mut both).now_or_never());
    drop(ahead_on_quick);
    clock.advance(seconds(1.0));
    assert!((&mut both).now_or_never().is_none(), "it took a unit that an older request waits for");
}

#[test]
fn the_wait_behind_a_queue_on_a_log_ends_with_the_right_entry() {
    let ((limiter, clock), log) = (start(), limit("3/10s sliding-log"));
    for _ in 0..3 {
        spend(&limiter, &log, 1);
        clock.advance(seconds(1.0));
    }
    let mut first = Box::pin(limiter.acquire([charge(&log, 1)], Duration::MAX));
    assert!((&mut first).now_or_never().is_none());
    let refused = limiter.acquire([charge(&log, 1)], seconds(7.5)).now_or_never().unwrap();
    assert_eq!(refused.unwrap_err().retry_after(), Some(seconds(8.0)));
}

#[test]
fn a_request_that_waits_for_the_local_share_finds_the_backend_again_within_a_second() {
    let clock = ManualClock::new();
    let backend = FaultyBackend::new(MemoryBackend::new().clock(clock.clone()));
    let (limiter, hourly) = (Limiter::new(backend.clone()), limit("1/hour"));
    backend.fail();
    spend(&limiter, &hourly, 1);
    let mut waiter = Box::pin(limiter.acquire([charge(&hourly, 1)], Duration::MAX));
    assert!((&mut waiter).now_or_never().is_none());
    backend.recover();
    clock.advance(seconds(1.0));
    assert!(!waiter.now_or_never().expect("it still sleeps").unwrap().decision().is_fallback());
}
