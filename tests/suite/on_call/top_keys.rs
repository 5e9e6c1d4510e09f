use std::time::Duration;

use tower_quota::test_util::FaultyBackend;
use tower_quota::{Key, KeyOrId, Limiter, MemoryBackend, OnFailure, RateLimitLayer, Rule, key};

use super::in_memory;
use crate::layer::{Tester, request};
use crate::support::{limit, named, quota};

fn refused(limiter: &Limiter) -> Vec<(String, KeyOrId, u64)> {
    let refused = limiter.top_keys().into_iter().filter(|it| it.refused > 0);
    refused.map(|it| (it.limit, it.key, it.refused)).collect()
}

#[tokio::test]
async fn http_grpc_shadows_and_direct_calls_are_all_counted_and_peeks_are_not() {
    let limiter = in_memory().0.keep_top_keys().build();
    let rule = |name, text| Rule::new(name, quota(text), key::header("x-tenant"));
    let rules = [rule("api", "2/day"), rule("trial", "1/day").shadow(), rule("roomy", "8/day")];
    let layer = RateLimitLayer::builder(limiter.clone()).rules(rules).build().unwrap();
    for content_type in ["text/plain", "application/grpc"].repeat(3) {
        layer.send(request("/", &[("x-tenant", "acme"), ("content-type", content_type)])).await;
    }
    let jobs = named("jobs", "0/day");
    assert!(
        !limiter.check(&jobs, 7).await.is_admitted() && !limiter.peek(&jobs, 7).await.is_admitted()
    );

    let acme = KeyOrId::from(Key::header("x-tenant", "acme"));
    let expected = [
        ("trial".into(), acme.clone(), 5),
        ("api".into(), acme.clone(), 4),
        ("jobs".into(), 7.into(), 1),
    ];
    assert_eq!(refused(&limiter), expected);
    let last = limiter.top_keys().pop().unwrap();
    assert_eq!((last.limit.as_str(), last.key, last.share_used), ("roomy", acme, 0.25));
}

#[test]
fn nothing_is_kept_unless_asked_and_an_outage_is_not_the_clients_fault() {
    let plain = in_memory().0.build();
    assert!(!plain.check_sync(&limit("0/day"), 1).unwrap().is_admitted());
    assert_eq!(plain.top_keys(), []);

    let backend = FaultyBackend::new(MemoryBackend::new());
    let limiter =
        Limiter::builder(backend.clone()).on_failure(OnFailure::reject()).keep_top_keys().build();
    backend.fail();
    let decision = futures_util::FutureExt::now_or_never(limiter.check(&limit("9/day"), 1));
    assert!(!decision.unwrap().is_admitted());
    assert_eq!(limiter.top_keys(), []);
}

#[test]
fn a_refusal_is_listed_for_five_to_ten_minutes() {
    let (limiter, clock) = in_memory();
    let limiter = limiter.keep_top_keys().build();
    clock.advance(Duration::from_secs(299));
    drop(limiter.check_sync(&limit("0/day"), 1));
    clock.advance(Duration::from_secs(300));
    assert_eq!(refused(&limiter).len(), 1);
    clock.advance(Duration::from_secs(1));
    assert_eq!(limiter.top_keys(), []);
}

#[test]
fn ever_new_and_long_keys_neither_grow_the_list_nor_hide_the_worst_nor_inherit_its_count() {
    let (limiter, closed, open) =
        (in_memory().0.keep_top_keys().build(), limit("0/day"), named("open", "1000/day"));
    let long = |number: u32| Key::from(format!("{number:02000}"));
    // Few enough that every decision is noted.
    for number in 0..2_400 {
        drop(limiter.check_sync(&closed, long(number)));
        drop(limiter.check_sync(&open, number));
        if number % 30 == 0 {
            drop(limiter.check_sync(&closed, "worst"));
            drop(limiter.check_sync(&open, "fullest"));
        }
    }
    let top = limiter.top_keys();
    assert_eq!((&top[0].key, top[0].refused), (&"worst".into(), 80));
    assert!(top.len() <= 150, "{}", top.len());
    for other in top[1..].iter().filter(|it| it.limit == "limit") {
        assert_eq!((&other.key, other.refused), (&KeyOrId::Id(other.id), 1));
    }
    let fullest = top.iter().find(|it| it.limit == "open").unwrap();
    assert_eq!((&fullest.key, fullest.share_used), (&"fullest".into(), 0.08));
}

/// Whether this is sampled depends on the machine's speed. Either way the counts must be about right.
#[test]
fn the_counts_of_a_flood_on_several_threads_add_up() {
    let (limiter, closed) = (in_memory().0.keep_top_keys().build(), limit("0/day"));
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                (0..100_000).for_each(|n| drop(limiter.check_sync(&closed, u8::from(n % 4 == 0))))
            });
        }
    });
    let [(_, first, most), (_, second, fewer)] = &refused(&limiter)[..] else { panic!() };
    assert_eq!([first, second], [&0.into(), &1.into()]);
    assert!(
        (most + fewer).abs_diff(200_000) < 4_000 && fewer.abs_diff(50_000) < 25_000,
        "{most} {fewer}"
    );
}
