//! Set-ups that look right, and so must limit and answer as they seem to.

use std::time::Duration;

use axum::{Router, body::Body, routing};
use http::{Request, StatusCode};
use hyper_util::service::TowerToHyperService;
use tower::{Layer, ServiceExt};
use tower_quota::key::{self, PeerAddr};
use tower_quota::test_util::{FaultyBackend, RequestExt};
use tower_quota::{
    Admission, Allowance, Charge, Count, Denial, Limiter, ManualClock, MemoryBackend,
};
use tower_quota::{OnFailure, OnMissingKey, Rule, Verdict};

use super::{Tester, builder, get, global, layer, request};
use crate::support::{Logs, Reply, limit, named, quota};

/// The manual's code, as the page has it.
mod manual {
    include!("unblock.rs");
}

#[tokio::test]
async fn a_key_that_is_sent_twice_is_not_skipped() {
    let (header, bearer) = (("x-key", "a"), ("authorization", "Bearer a"));
    for (extractor, path, headers) in [
        (key::header("x-key"), "/", &[header, header][..]),
        (key::header("x-key"), "/", &[header, ("x-key", "")]),
        (key::bearer_token(), "/", &[bearer, bearer]),
        (key::query("key"), "/?key=a&key=b", &[]),
        (key::query("key").or(key::header("x-key")), "/", &[header, header]),
        (key::method().and(key::header("x-key")), "/", &[header, header]),
    ] {
        let layer =
            layer(Rule::new("daily", quota("1/day"), extractor).on_missing_key(OnMissingKey::Skip));
        for status in [200, 429] {
            assert_eq!(layer.send(request(path, headers)).await.status, status, "{headers:?}");
        }
        assert_eq!(layer.statuses(&["/", "/"]).await, [200, 200]);
    }
}

#[tokio::test(start_paused = true)]
async fn admissions_in_flight_that_are_dropped_at_once_are_warned_of() {
    for (text, is_kept, warnings) in
        [("2 in flight", false, 1), ("2 in flight", true, 0), ("99/s", false, 0)]
    {
        let (logs, limiter, limit) =
            (Logs::capture(), Limiter::new(MemoryBackend::new()), limit(text));
        for _ in 0..50 {
            let admission = limiter.acquire([Charge::new(&limit, 1)], Duration::from_secs(5)).await;
            let _kept = is_kept.then_some(admission.unwrap());
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        assert_eq!(logs.lines_with("let _running"), warnings, "{text}");
    }
}

#[tokio::test]
async fn the_same_mistake_is_seen_by_the_real_clock() {
    let (logs, limiter) = (Logs::capture(), Limiter::new(MemoryBackend::new()));
    // On several limits, since a busy machine can make any one look sound.
    for limit in (0..20).map(|number| named(&number.to_string(), "2 in flight")) {
        for _ in 0..20 {
            limiter.acquire([Charge::new(&limit, 1)], Duration::from_secs(5)).await.unwrap();
        }
    }
    assert!(logs.lines_with("let _running") > 0);
}

#[tokio::test]
async fn a_metering_handler_serves_exempt_and_unlimited_requests() {
    let rule = global("limit", "1000/day").cost_from(|_| 100).metered();
    let rule =
        rule.quota_from(|request, _| (request.uri == "/staff").then_some(Allowance::Unlimited));
    let layer = builder().rule(rule).skip(|request| request.uri == "/exempt").build().unwrap();
    let handler = async |admission: Admission| admission.take_joint_meter(["limit"]).add(30);
    let app = Router::new().route("/{page}", routing::get(handler)).layer(layer.clone());
    for path in ["/limited", "/staff", "/exempt"] {
        assert_eq!(app.clone().oneshot(get(path)).await.unwrap().status(), 200);
    }
    assert_eq!(layer.limiter().usage(&limit("1000/day"), "all").await.unwrap().used(), 30);
}

#[tokio::test]
async fn count_and_metered_agree_in_either_order() {
    let rule = || global("limit", "1000/day").cost_from(|_| 100);
    for count in [Count::all(), Count::all().afterwards(), Count::failures()] {
        for layer in
            [rule().count(count.clone()).metered(), rule().metered().count(count)].map(layer)
        {
            layer.send(get("/404")).await;
            assert_eq!(layer.limiter().usage(&limit("1000/day"), "all").await.unwrap().used(), 100);
        }
    }
}

#[tokio::test]
async fn a_joint_meter_settles_every_charge_of_its_limits() {
    let (limiter, tokens) =
        (Limiter::new(MemoryBackend::new().clock(ManualClock::new())), limit("1000/day"));
    let estimates = ["ada", "team"].map(|key| Charge::new(&tokens, key).cost(500).metered());
    limiter.reserve(estimates).await.unwrap().take_joint_meter(["limit"]).add(120);
    for key in ["ada", "team"] {
        assert_eq!(limiter.usage(&tokens, key).await.unwrap().used(), 120);
    }
}

#[tokio::test]
async fn a_check_in_flight_is_denied_in_an_outage_too() {
    let backend = FaultyBackend::new(MemoryBackend::new());
    let limiter = Limiter::new(backend.clone());
    backend.fail();
    for policy in [OnFailure::allow(), OnFailure::local(), OnFailure::reject()] {
        let slots = limit("2 in flight").on_failure(policy);
        let decision = limiter.check(&slots, 1).await;
        assert_eq!(decision.verdict(), Verdict::Never);
    }
}

#[tokio::test]
async fn a_refused_head_request_over_http2_has_no_body() {
    let deny = async || -> Result<(), Denial> {
        let limiter = Limiter::new(MemoryBackend::new());
        limiter.check(&limit("0/day"), 1).await.into_result().map(drop)
    };
    let restyling = builder()
        .rule(global("open", "9/day"))
        .refusal_response(|_| http::Response::new(Body::from("no")));
    // The layer refuses in the first, and renders its handler's denial in the second.
    for layer in [layer(global("closed", "0/day")), restyling.build().unwrap()] {
        let service = layer.layer(Router::new().route("/", routing::get(deny)));
        let length = Reply::read(service.clone().oneshot(get("/")).await.unwrap()).await.body.len();

        let (near, far) = tokio::io::duplex(1 << 16);
        let server = hyper::server::conn::http2::Builder::new(hyper_util::rt::TokioExecutor::new());
        tokio::spawn(server.serve_connection(
            hyper_util::rt::TokioIo::new(far),
            TowerToHyperService::new(service),
        ));
        let (mut client, connection) = h2::client::handshake(near).await.unwrap();
        tokio::spawn(connection);
        let head = Request::head("http://localhost/").body(()).unwrap();
        let mut reply = client.send_request(head, true).unwrap().0.await.unwrap();
        assert_eq!(reply.status(), StatusCode::TOO_MANY_REQUESTS);
        assert_eq!(reply.headers()["content-length"], length.to_string());
        assert!(reply.body_mut().data().await.is_none());
    }
}

#[tokio::test]
async fn the_manuals_unblocking_keeps_the_months_count() {
    assert!(include_str!("../../../docs/runbook.md").contains(include_str!("unblock.rs")));
    let rule = |name, text| Rule::new(name, quota(text), key::peer_ip());
    let layer = builder()
        .rule(rule("hourly", "95/hour"))
        .rule(rule("monthly", "100/month"))
        .build()
        .unwrap();
    let address = std::net::IpAddr::from([192, 0, 2, 1]);
    for sent in 0..96 {
        assert_eq!(layer.send(get("/").with_peer(address)).await.status == 200, sent < 95);
    }
    manual::unblock(&layer, address).await.unwrap();

    let (head, ()) =
        Request::get("/").extension(PeerAddr::from(address)).body(()).unwrap().into_parts();
    let decision = layer.explain(&head).await.unwrap();
    assert_eq!(decision.outcomes().iter().map(|it| it.used()).collect::<Vec<_>>(), [0, 95]);
}
