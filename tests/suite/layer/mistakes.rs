//! Each mistake is logged once, with its rule and its fix. Its sound twin is not logged at all.

use axum::{Extension, Router};
use http::StatusCode;
use tower::ServiceExt;
use tower_quota::test_util::RequestExt;
use tower_quota::{Admission, Rule, key};
use tower_quota::{Allowance, Charge, Key, Limiter, MemoryBackend, OnMissingKey, RateLimitLayer};

use super::{Tester, builder, get, global, layer, request};
use crate::support::{Logs, limit, quota};

#[derive(Clone)]
struct Account(u64);

fn by_account() -> Rule {
    Rule::new("per-account", quota("1000/s"), key::extension(|account: &Account| account.0))
}

#[test]
fn two_layers_with_one_rule_name_and_two_quotas() {
    let logs = Logs::capture();
    let limiter = Limiter::new(MemoryBackend::new());
    let layer = |name, text| {
        RateLimitLayer::builder(limiter.clone()).rule(global(name, text)).build().unwrap()
    };

    drop(layer("ip", "9/minute"));
    let loose = layer("ip", "60/minute");
    loose.replace_rules([global("ip", "6000/minute")]).unwrap();
    let _sound = [layer("ip", "6000/minute"), layer("login", "3/minute"), layer("ip", "3/hour")];
    assert_eq!(logs.lines_with("WARN"), 0);

    let _strict = [layer("ip", "3/minute"), layer("ip", "4/minute")];
    assert_eq!(
        ["WARN", r#"its own name rule="ip""#, "6000/minute and at 3/minute"]
            .map(|it| logs.lines_with(it)),
        [1; 3]
    );
}

#[test]
fn new_rules_that_clash_with_a_layer_that_was_built_later() {
    let (logs, limiter) = (Logs::capture(), Limiter::new(MemoryBackend::new()));
    let layers = [(); 2].map(|()| {
        RateLimitLayer::builder(limiter.clone()).rule(global("ip", "60/minute")).build().unwrap()
    });
    layers[0].replace_rules([global("ip", "3/minute")]).unwrap();
    assert_eq!(logs.lines_with("60/minute and at 3/minute"), 1);
}

#[tokio::test]
async fn a_route_without_its_prefix_on_a_layer_outside_the_nest() {
    for (route, status, warnings) in [("/login", 200, 1), ("/api/login", 429, 0), ("/in", 200, 0)] {
        let logs = Logs::capture();
        let nested = Router::new().route("/login", axum::routing::get("ok"));
        let app =
            Router::new().nest("/api", nested).layer(layer(global("logins", "0/s").route(route)));
        for _ in 0..2 {
            assert_eq!(app.clone().oneshot(get("/api/login")).await.unwrap().status(), status);
        }
        assert_eq!(["WARN", "the route /api/login"].map(|it| logs.lines_with(it)), [warnings; 2]);
    }
}

#[tokio::test]
async fn the_limiter_outside_authentication() {
    let credentials = [("authorization", "Bearer token")];
    for (action, headers, requests, effect) in [
        (OnMissingKey::Share, &credentials[..], 5, "all share one counter"),
        (OnMissingKey::Share, &[], 100, "all share one counter"),
        (OnMissingKey::Skip, &credentials, 5, "limits nobody"),
    ] {
        let (logs, layer) = (Logs::capture(), layer(by_account().on_missing_key(action)));
        for round in 1..=3 * requests {
            layer.send(request("/", headers)).await;
            assert_eq!(logs.lines_with("WARN"), usize::from(round >= requests));
        }
        assert_eq!(
            [effect, "per-account", "outside the limiter"].map(|it| logs.lines_with(it)),
            [1; 3]
        );
    }
}

#[tokio::test]
async fn anonymous_requests_beside_authenticated_ones_are_sound() {
    let logs = Logs::capture();
    let (sharing, skipping) =
        (layer(by_account()), layer(by_account().on_missing_key(OnMissingKey::Skip)));
    let mut known = get("/");
    known.extensions_mut().insert(Account(7));
    sharing.statuses(&["/"; 50]).await;
    sharing.send(known).await;
    for _ in 0..300 {
        sharing.send(request("/", &[("authorization", "Bearer expired")])).await;
        skipping.send(get("/")).await;
    }
    assert_eq!(logs.lines_with("WARN"), 0);
}

#[tokio::test]
async fn exempt_keys_that_the_extractor_can_never_give() {
    let exempting =
        |extractor, key: Key| layer(Rule::new("api", quota("0/s"), extractor).exempt_keys([key]));
    let api_key = || key::header("x-api-key");
    let address = std::net::Ipv4Addr::new(10, 0, 0, 1);
    for (extractor, key, advice) in [
        (api_key(), "internal".into(), "Key::header"),
        (api_key().or(key::peer_ip()), "internal".into(), "Key::header"),
        (api_key(), address.into(), "Key::header"),
        (key::bearer_token(), "internal".into(), "Key::bearer_token"),
        (key::peer_ip(), "10.0.0.1".into(), "IpAddr"),
    ] {
        let logs = Logs::capture();
        let spoof = request("/", &[("x-api-key", "10.0.0.1")]).with_peer([192, 0, 2, 1]);
        assert_eq!(exempting(extractor, key).send(spoof).await.status, 429);
        assert_eq!(["WARN", r#"rule="api""#, advice].map(|it| logs.lines_with(it)), [1; 3]);
    }

    let logs = Logs::capture();
    let named = exempting(api_key(), Key::header("x-api-key", "internal"));
    assert_eq!(named.send(request("/", &[("x-api-key", "internal")])).await.status, 200);
    let _sound = exempting(api_key().or(key::peer_ip()), address.into());
    let _sound = exempting(key::from_fn(|_| Some("internal")).or(api_key()), "internal".into());
    assert_eq!(logs.lines_with("WARN"), 0);
}

#[tokio::test]
async fn a_layer_that_was_never_given_a_rule() {
    let logs = Logs::capture();
    let (off, narrow) = (builder().build().unwrap(), layer(global("rule", "1/s").route("/other")));
    off.replace_rules([]).unwrap();
    for sound in [off, narrow] {
        sound.send(get("/")).await;
    }
    assert_eq!(logs.lines_with("WARN"), 0);
    builder().build().unwrap().statuses(&["/", "/"]).await;
    assert_eq!(logs.lines_with("limits nobody"), 1);
}

#[tokio::test]
async fn a_shadow_rule_with_no_peer_address() {
    let logs = Logs::capture();
    let layer = layer(Rule::new("trial", quota("1/s"), key::peer_ip()).shadow());
    assert_eq!(layer.statuses(&["/", "/"]).await, [200, 200]);
    assert_eq!(logs.lines_with("needs the peer address"), 1);
}

#[tokio::test]
async fn a_check_of_a_charge_that_needs_a_receipt() {
    let (logs, limiter) = (Logs::capture(), Limiter::new(MemoryBackend::new()));
    let afterwards = || [Charge::new(&limit("9/s"), 1).afterwards()];
    assert!(
        limiter.reserve(afterwards()).await.is_ok()
            && limiter.peek_all(afterwards()).await.is_admitted()
    );
    assert_eq!(logs.lines_with("WARN"), 0);
    assert!(limiter.check_all(afterwards()).await.is_admitted());
    assert!(limiter.check_all_sync(afterwards()).unwrap().is_admitted());
    assert_eq!(logs.lines_with("call `reserve`"), 1);
}

/// Sends a request to a handler that takes the meter of this name, and answers with this status.
async fn meter(layer: &RateLimitLayer, name: &'static str, status: StatusCode) {
    let handler = async move |admission: Extension<Admission>| {
        admission.take_joint_meter([name]).add(1);
        status
    };
    let app = Router::new().fallback(handler).layer(layer.clone());
    assert_eq!(app.oneshot(get("/")).await.unwrap().status(), status);
}

#[tokio::test]
async fn a_metered_rule_whose_meter_is_never_taken() {
    let logs = Logs::capture();
    let [sound, misspelt] =
        [0, 1].map(|_| layer(global("tokens", "9/s").cost_from(|_| 0).metered()));
    meter(&sound, "tokens", StatusCode::OK).await;
    for _ in 0..50 {
        meter(&sound, "another route's", StatusCode::OK).await;
        meter(&misspelt, "tokns", StatusCode::UNAUTHORIZED).await;
    }
    for round in 1..=50 {
        meter(&misspelt, "tokns", StatusCode::OK).await;
        assert_eq!(logs.lines_with("WARN"), usize::from(round >= 20));
    }
    assert_eq!(["take_meter", r#"rule="tokens""#].map(|it| logs.lines_with(it)), [1; 2]);
}

#[test]
fn an_allowance_reads_from_text() {
    for (text, allowance) in [
        (" UNLIMITED ", Allowance::Unlimited),
        ("default", Allowance::Default),
        ("5 per minute", quota("5/1m").into()),
    ] {
        assert_eq!(serde_json::from_value::<Allowance>(text.into()).unwrap(), allowance);
        assert_eq!(
            serde_json::from_value::<Allowance>(serde_json::json!(allowance)).unwrap(),
            allowance
        );
    }
    assert!("infinite".parse::<Allowance>().unwrap_err().to_string().contains("unlimited"));
}
