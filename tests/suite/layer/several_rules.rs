//! What a layer's rules share, and what they must not.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use tower::{Layer, ServiceExt};
use tower_quota::key::{self, Extractor, Proxies};
use tower_quota::test_util::RequestExt;
use tower_quota::{Limiter, ManualClock, MemoryBackend, Quota, RateLimitLayer, Rule};

use super::{Tester, builder, get, global, layer, request, status_service};
use crate::support::quota;

#[tokio::test]
async fn rules_with_one_extractor_run_it_once() {
    let runs = Arc::new(AtomicUsize::new(0));
    let counted = runs.clone();
    let key = key::from_fn(move |_| Some(counted.fetch_add(1, Relaxed)));
    let rules = ["a", "b", "c"].map(|name| Rule::new(name, quota("1/60s"), key.clone()));
    let layer = builder().rules(rules).build().unwrap();
    assert_eq!(layer.statuses(&["/", "/"]).await, [200, 200]);
    assert_eq!(runs.load(Relaxed), 2);
}

#[tokio::test]
async fn each_of_many_rules_has_its_own_key_and_its_own_plan() {
    let (a, b) = (|| key::header("a"), || key::header("b"));
    let extractors = [
        a(),
        b(),
        a(),
        key::query("a"),
        key::query("b"),
        a().or(b()),
        b().or(a()),
        a().and(b()),
        key::peer_ip(),
        key::client_network(Proxies::none(), 48),
        key::client_ip(Proxies::hops(1)),
        key::client_ip(Proxies::hops(1).header("x-real-ip").unwrap()),
        key::client_ip(Proxies::none().peer_from(|own: &IpAddr| *own)),
        key::constant("a"),
        key::constant("b"),
    ];
    let rule = |(number, key): (u64, &Extractor)| {
        Rule::new(format!("rule-{number}"), quota("1/60s"), key.clone())
            .quota_from(move |_, _| Quota::per_minute(number))
    };
    let layer = builder().rules((10..).zip(&extractors).map(rule)).build().unwrap();

    let headers =
        [("a", "1"), ("b", "2"), ("x-forwarded-for", "192.0.2.1"), ("x-real-ip", "192.0.2.2")];
    let peer = Ipv6Addr::new(0x2001, 0xdb8, 1, 2, 0, 0, 0, 3);
    let (mut head, _) = request("/?a=3&b=4", &headers).with_peer(peer).into_parts();
    head.extensions.insert(IpAddr::from([192, 0, 2, 3]));

    let decision = layer.explain(&head).await.unwrap();
    let found: Vec<_> =
        decision.outcomes().iter().map(|it| (it.quota().limit(), it.key_id())).collect();
    let keys = extractors.iter().map(|it| it.extract(&head).unwrap().unwrap().id());
    assert_eq!(found, (10..).zip(keys).collect::<Vec<_>>());
}

#[tokio::test]
async fn replaced_rules_are_freed_while_their_service_lives() {
    let owned_by_hook = Arc::new(());
    let rule = || {
        let owned = owned_by_hook.clone();
        global("rule", "9/60s").when(move |_| Arc::strong_count(&owned) > 0)
    };
    let layer = layer(rule());
    let mut service = layer.layer(status_service());
    for _ in 0..3 {
        assert_eq!((&mut service).oneshot(get("/")).await.unwrap().status(), 200);
        layer.replace_rules([rule()]).unwrap();
        assert_eq!(Arc::strong_count(&owned_by_hook), 2);
    }
}

#[tokio::test]
async fn a_request_that_may_wait_and_has_room_passes_no_waiter() {
    let clock = ManualClock::new();
    let limiter = Limiter::new(MemoryBackend::new().clock(clock.clone()));
    let rule = global("rule", "1/s burst 5")
        .cost_from(|request| request.uri.query().unwrap().parse().unwrap())
        .max_wait(Duration::from_secs(60));
    let layer = RateLimitLayer::builder(limiter).rule(rule).build().unwrap();

    assert_eq!(layer.send(get("/?4")).await.status, 200);
    let [mut large, mut small] = ["/?5", "/?1"].map(|path| Box::pin(layer.send(get(path))));
    assert!((&mut large).now_or_never().is_none() && (&mut small).now_or_never().is_none());
    clock.advance(Duration::from_secs(4));
    assert_eq!(large.await.status, 200);
    clock.advance(Duration::from_secs(1));
    assert_eq!(small.await.status, 200);
}
