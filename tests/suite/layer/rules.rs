use axum::body::Body;
use http::Request;
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::key::{self, Networks, Proxies};
use tower_quota::test_util::RequestExt;
use tower_quota::{Admission, Allowance, Count, Key, OnMissingKey, Rule};

use super::{Tester, builder, get, global, layer, request, second, status_service};
use crate::support::{Logs, named, quota};

fn by_header(text: &str) -> Rule {
    Rule::new("rule", quota(text), key::header("x-key"))
}

#[tokio::test]
async fn skip_and_when_choose_the_requests() {
    let rule =
        global("rule", "1/60s").when(|it| it.uri.path() != "/a").when(|it| it.uri.path() != "/b");
    let layer =
        builder().rule(rule).skip(|it| it.uri.path() == "/c").skip(|it| it.uri.path() == "/d");
    let paths = ["/a", "/c", "/", "/", "/a", "/b", "/c", "/d"];
    assert_eq!(
        layer.build().unwrap().statuses(&paths).await,
        [200, 200, 200, 429, 200, 200, 200, 200]
    );
}

#[tokio::test]
async fn requests_without_a_key_share_a_counter_by_default() {
    let layer = layer(by_header("1/60s"));
    assert_eq!(layer.send(get("/")).await.status, 200);
    for headers in [&[][..], &[("x-key", " ")], &[("x-key", "a"), ("x-key", "b")]] {
        assert_eq!(layer.send(request("/", headers)).await.status, 429);
    }
    assert_eq!(layer.send(request("/", &[("x-key", "a")])).await.status, 200);
}

#[tokio::test]
async fn a_missing_key_can_be_skipped_or_rejected() {
    let skipping = layer(by_header("0/60s").on_missing_key(OnMissingKey::Skip));
    assert_eq!(skipping.send(get("/")).await.status, 200);

    let rules = [global("all", "1/60s"), by_header("9/60s").on_missing_key(OnMissingKey::Reject)];
    let rejecting = builder().rules(rules).build().unwrap();
    assert_eq!(rejecting.send(get("/")).await.status, 400);
    assert_eq!(rejecting.send(request("/", &[("x-key", "a")])).await.status, 200);
}

#[tokio::test]
async fn a_shadow_refuses_for_no_reason_at_all() {
    let keyless = by_header("0/60s").on_missing_key(OnMissingKey::Reject);
    let peerless = Rule::new("peer", quota("0/60s"), key::peer_ip());
    let layer = builder().rules([keyless.shadow(), peerless.shadow()]).build().unwrap();
    assert_eq!(layer.send(get("/")).await.status, 200);
}

#[tokio::test]
async fn the_quota_hook_sees_the_key_and_may_say_unlimited() {
    let layer = layer(by_header("1/60s").quota_from(|_, key| match key {
        key if *key == Key::header("X-Key", "pro") => quota("5/60s").into(),
        key if *key == Key::header("X-Key", "staff") => Allowance::Unlimited,
        _ => Allowance::Default,
    }));
    for (key, status, remaining) in [("free", 429, "0"), ("pro", 200, "3"), ("staff", 200, "")] {
        let reply = second(&layer, &[("x-key", key)]).await;
        assert_eq!((reply.status, &*reply.header("x-ratelimit-remaining")), (status, remaining));
    }
}

#[tokio::test]
async fn keys_can_be_exempt() {
    let layer = layer(by_header("0/60s").exempt_keys([Key::header("x-key", "staff")]));
    assert_eq!(second(&layer, &[("x-key", "staff")]).await.status, 200);
    assert_eq!(second(&layer, &[("x-key", "other")]).await.status, 429);
}

#[tokio::test]
async fn an_exempt_network_cannot_be_claimed_from_outside() {
    let (internal, proxies) =
        (Networks::cidrs(["10.0.0.0/8"]).unwrap(), Proxies::cidrs(["10.0.0.1"]).unwrap());
    let layer = builder().rule(global("rule", "0/60s")).exempt(internal, proxies).build().unwrap();
    for (peer, forwarded, status) in [
        ([10, 9, 9, 9], "", 200),
        ([10, 0, 0, 1], "10.9.9.9", 200),
        ([10, 0, 0, 1], "10.9.9.9, 203.0.113.7", 429),
        ([10, 0, 0, 1], "unknown", 429),
        ([192, 0, 2, 5], "10.9.9.9", 429),
    ] {
        let request = request("/", &[("x-forwarded-for", forwarded)]).with_peer(peer);
        assert_eq!(layer.send(request).await.status, status, "{peer:?} {forwarded}");
    }
}

#[tokio::test]
async fn a_layer_and_direct_calls_share_counters() {
    let limit = named("rule", "2/60s");
    let layer = layer(Rule::from_limit(limit.clone(), key::peer_ip().and(key::constant(7))));
    let address = std::net::Ipv4Addr::new(203, 0, 113, 7);
    layer.send(get("/").with_peer(address)).await;
    assert_eq!(layer.limiter().check(&limit, (address, 7_u8)).await.remaining(), Some(0));
}

#[tokio::test]
async fn only_rules_with_a_receipt_add_an_extension_and_outer_receipts_are_found() {
    let taken = async |outer: Rule, inner: Rule| {
        let handler = service_fn(async |request: Request<Body>| {
            let admission = request.extensions().get::<Admission>().cloned();
            let taken =
                admission.map(|it| ["outer", "inner"].map(|name| it.take_receipt(name).is_some()));
            let mut response = status_service().oneshot(request).await?;
            response.extensions_mut().insert(taken);
            Ok::<_, std::convert::Infallible>(response)
        });
        let response =
            layer(outer).layer(layer(inner).layer(handler)).oneshot(get("/")).await.unwrap();
        *response.extensions().get::<Option<[bool; 2]>>().unwrap()
    };
    let (outer, inner) = (global("outer", "9/s"), global("inner", "9/s"));
    assert_eq!(taken(outer.clone(), inner.clone().count(Count::failures())).await, None);
    assert_eq!(taken(outer.with_receipt(), inner.with_receipt()).await, Some([true, true]));
}

#[tokio::test]
async fn a_denial_is_traced_by_key_id_and_not_by_key() {
    let logs = Logs::capture();
    second(&layer(by_header("1/60s")), &[("x-key", "secret")]).await;
    assert_eq!(logs.lines_with(&Key::header("x-key", "secret").id().to_string()), 1);
    assert_eq!(logs.lines_with("secret"), 0);
}

#[test]
fn bad_rules_are_refused_when_the_layer_is_built() {
    let keyed = |key| vec![Rule::new("rule", quota("1/s"), key)];
    for (rules, message) in [
        (vec![global("my rule", "1/s")], r#"invalid name "my rule""#),
        (vec![global("", "1/s")], "1 to 64"),
        (vec![global(&"n".repeat(65), "1/s")], "1 to 64"),
        (vec![global("a\"\r\n", "1/s")], r#""a\"\r\n""#),
        (vec![global("api", "1/s"), global("API", "2/s")], r#"two rules are named "API""#),
        ((0..65).map(|n| global(&format!("r{n}"), "1/s")).collect(), "at most 64 rules"),
        (keyed(key::method().or(key::path().and(key::header("x key")))), r#"header name "x key""#),
        (keyed(key::client_network(Proxies::none(), 129)), "prefix 129"),
    ] {
        let error = builder().rules(rules).build().unwrap_err();
        assert!(error.is_invalid() && error.to_string().contains(message), "{error}");
    }
    assert!(builder().rules((0..64).map(|n| global(&format!("{n:064}"), "1/s"))).build().is_ok());
}
