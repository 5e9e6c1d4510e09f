//! A binary of its own, because counting allocations replaces the allocator.

use std::convert::Infallible;
use std::future::ready;
use std::time::Duration;

use futures_util::FutureExt;
use http::{Request, Response};
use tower::{Layer, Service, service_fn};
use tower_quota::test_util::RequestExt;
use tower_quota::{
    Algorithm, Charge, HeaderStyle, Limit, Limiter, ManualClock, MemoryBackend, Quota,
};
use tower_quota::{RateLimitLayer, Rule, key};

const CONSTANT_STATE: [Algorithm; 4] = [
    Algorithm::TokenBucket,
    Algorithm::FixedWindow,
    Algorithm::AlignedWindow,
    Algorithm::SlidingWindow,
];

fn limiter() -> Limiter {
    Limiter::new(MemoryBackend::new().clock(ManualClock::new()))
}

#[test]
fn a_check_on_an_existing_key_allocates_nothing() {
    for algorithm in CONSTANT_STATE {
        let (limiter, key) = (limiter(), "k".repeat(62));
        let limit = Limit::new("limit", Quota::per_day(1_000).with_algorithm(algorithm)).unwrap();
        let check = || {
            assert!(limiter.check_sync(&limit, &key).unwrap().is_admitted());
            assert!(limiter.check(&limit, &key).now_or_never().unwrap().is_admitted());
        };
        check();
        assert_eq!(allocation_counter::measure(|| (0..300).for_each(|_| check())).count_total, 0);
    }
}

/// Those of many admitted requests, after the first.
fn allocations_of_requests(rules: impl IntoIterator<Item = Rule>) -> u64 {
    let layer = RateLimitLayer::builder(limiter()).rules(rules).headers(HeaderStyle::None);
    let mut service =
        layer.build().unwrap().layer(service_fn(|_| ready(Ok::<_, Infallible>(Response::new(())))));
    let mut send =
        |request| assert_eq!(service.call(request).now_or_never().unwrap().unwrap().status(), 200);

    let mut requests = vec![Request::new(()).with_peer([203, 0, 113, 7]); 300];
    send(requests.pop().unwrap());
    allocation_counter::measure(|| requests.into_iter().for_each(send)).count_total
}

#[test]
fn a_request_under_four_rules_allocates_nothing() {
    let rule = |it: Algorithm| {
        Rule::new(it.to_string(), Quota::per_day(1_000).with_algorithm(it), key::peer_ip())
    };
    assert_eq!(allocations_of_requests(CONSTANT_STATE.map(rule)), 0);
}

#[test]
fn a_route_a_plan_and_a_rule_that_may_wait_but_has_room_allocate_nothing() {
    let rule = |name, key| Rule::new(name, Quota::per_day(1_000), key);
    let rules = [
        rule("route", key::path()).route("/"),
        rule("plan", key::peer_ip()).quota_from(|_, _| Quota::per_day(2_000)),
        rule("waits", key::method()).max_wait(Duration::from_secs(1)),
    ];
    assert_eq!(allocations_of_requests(rules), 0);
}

#[test]
fn a_key_takes_under_100_bytes_however_long() {
    const KEYS: u32 = 200_000;
    let (limiter, limit) = (limiter(), Limit::new("limit", Quota::per_day(9)).unwrap());
    let padding = "k".repeat(100);
    let fill = || {
        assert!(
            (0..KEYS).all(|key| limiter.check_sync(&limit, (&padding, key)).unwrap().is_admitted())
        )
    };
    let bytes = allocation_counter::measure(fill).bytes_current / i64::from(KEYS);
    assert!(bytes < 100, "{bytes}");
}

#[test]
fn a_key_takes_56_bytes_at_most_or_94_with_a_receipt() {
    const KEYS: u32 = 200_000;
    for (algorithm, has_receipt) in CONSTANT_STATE.into_iter().zip([true, false, true, false]) {
        let limit = Limit::new("limit", Quota::per_day(9).with_algorithm(algorithm)).unwrap();
        let limiter = limiter();
        let charge = |key| match has_receipt {
            true => limiter.reserve([Charge::new(&limit, key)]).now_or_never().unwrap().is_ok(),
            false => limiter.check_sync(&limit, key).unwrap().is_admitted(),
        };
        let filled = allocation_counter::measure(|| assert!((0..KEYS).all(charge)));
        let bytes = filled.bytes_current / i64::from(KEYS);
        assert!(bytes <= if has_receipt { 94 } else { 56 }, "{algorithm}: {bytes}");
    }
}
