//! A layer renders its own refusals, and what its handlers decide, in one way.

use std::convert::Infallible;

use axum::response::IntoResponse;
use axum::{Json, Router, body::Body, routing::any};
use futures_util::stream;
use http::{Response, StatusCode};
use serde_json::json;
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{Decision, Denial, HeaderStyle, Limiter, ManualClock, MemoryBackend};
use tower_quota::{OnMissingKey, RateLimitLayer, RateLimitLayerBuilder, Refusal, Rule, key};

use super::{Tester, builder, get, global, request, second};
use crate::support::{Logs, Reply, named, quota};

/// A handler's own decision on the last of `requests`, under a quota of 2 a minute.
fn decision(name: &str, requests: usize) -> Decision {
    let limiter = Limiter::new(MemoryBackend::new().clock(ManualClock::new()));
    let check = |_| limiter.check_sync(&named(name, "2/60s"), 1).unwrap();
    (0..requests).map(check).collect::<Vec<_>>().pop().unwrap()
}

fn denial() -> Denial {
    decision("emails", 3).into_result().unwrap_err()
}

async fn through<R: IntoResponse + 'static>(
    layer: RateLimitLayerBuilder,
    reply: fn() -> R,
) -> Reply {
    let layer = layer.rule(global("api", "100/100s")).build().unwrap();
    let app = Router::new().route("/", any(async move || reply())).layer(layer);
    Reply::read(app.oneshot(get("/")).await.unwrap()).await
}

fn api_error(refusal: &Refusal) -> axum::response::Response {
    Json(json!({ "error": refusal.status().as_u16(), "is_denial": refusal.denial().is_some() }))
        .into_response()
}

#[tokio::test]
async fn a_handlers_denial_takes_the_layers_style_and_body() {
    let styled = builder().headers(HeaderStyle::Draft11).refusal_response(api_error);
    let reply = through(styled, || ([("set-cookie", "kept")], denial())).await;
    assert_eq!((reply.status, &*reply.body), (429, r#"{"error":429,"is_denial":true}"#));
    let names = ["retry-after", "content-type", "set-cookie", "x-ratelimit-limit", "ratelimit"];
    let state = r#""emails";r=0;t=30, "api";r=99;t=1"#;
    assert_eq!(names.map(|name| reply.header(name)), ["30", "application/json", "kept", "", state]);
    assert_eq!(reply.header("content-length"), reply.body.len().to_string());
}

#[tokio::test]
async fn a_handlers_denial_reaches_the_hook_that_reads_the_request() {
    let hook = |request: &http::request::Parts, denial: &Denial| {
        Response::new(format!("{} {denial}", request.uri))
    };
    let layer = builder().headers(HeaderStyle::XRateLimitRelative).denial_response(hook);
    let reply = through(layer, denial).await;
    assert_eq!((reply.status, &*reply.body), (429, "/ quota exceeded: emails"));
    let names = ["x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset", "content-type"];
    assert_eq!(names.map(|name| reply.header(name)), ["2", "0", "30", ""]);
}

#[tokio::test]
async fn a_status_that_the_handler_chose_stays_with_its_body() {
    let layer = builder().headers(HeaderStyle::None).refusal_response(api_error);
    let reply = through(layer, || (StatusCode::FORBIDDEN, denial())).await;
    assert_eq!((reply.status, &*reply.header("x-ratelimit-limit")), (403, ""));
    assert!(reply.body.contains("quota exceeded"));
}

#[tokio::test]
async fn a_tonic_handlers_denial_takes_the_layers_style() {
    let handler = service_fn(async |_| {
        Ok::<_, Infallible>(tonic::Status::from(denial()).into_http::<Body>())
    });
    let layer = builder().headers(HeaderStyle::Draft12).refusal_response(api_error);
    let service = layer.rule(global("api", "100/100s")).build().unwrap().layer(handler);
    let reply = Reply::read(service.oneshot(get("/")).await.unwrap()).await;
    let names = ["grpc-status", "grpc-retry-pushback-ms", "x-ratelimit-limit", "ratelimit"];
    let state = r#""emails";a=0;w=30, "api";a=99;w=1"#;
    assert_eq!(names.map(|name| reply.header(name)), ["8", "30000", "", state]);
    assert_eq!((reply.status, &*reply.body), (200, ""));
}

#[tokio::test]
async fn a_handlers_own_decisions_join_the_layers_headers() {
    let both = || (decision("tokens", 1), decision("images", 2), "ok");
    let reply = through(builder().headers(HeaderStyle::Draft11), both).await;
    assert_eq!(
        reply.header("ratelimit"),
        r#""tokens";r=1;t=30, "images";r=0;t=60, "api";r=99;t=1"#
    );

    let reply = through(builder(), both).await;
    assert_eq!(
        ["x-ratelimit-limit", "x-ratelimit-remaining"].map(|it| reply.header(it)),
        ["2", "0"]
    );

    let by_extension = || (axum::Extension(decision("tokens", 1)), "ok");
    assert_eq!(through(builder(), by_extension).await.header("x-ratelimit-remaining"), "1");
}

#[tokio::test]
async fn own_headers_are_written_for_every_decision() {
    let own = || {
        builder().headers(HeaderStyle::None).headers_from(|decision, headers| {
            for outcome in decision.outcomes() {
                let name = http::HeaderName::try_from(format!("left-{}", outcome.name())).unwrap();
                headers.insert(name, outcome.remaining().into());
            }
        })
    };
    let reply = through(own(), || (decision("tokens", 1), "ok")).await;
    assert_eq!(["left-api", "left-tokens"].map(|name| reply.header(name)), ["99", "1"]);
    let reply = through(own(), denial).await;
    assert_eq!(["left-api", "left-emails"].map(|name| reply.header(name)), ["99", "0"]);

    let layer = own().rule(global("api", "1/60s")).build().unwrap();
    for headers in [&[][..], &[("content-type", "application/grpc")]] {
        assert_eq!(second(&layer, headers).await.header("left-api"), "0");
    }
}

#[tokio::test]
async fn one_hook_renders_every_refusal_under_its_own_status() {
    let keyless =
        Rule::new("rule", quota("1/s"), key::header("x-key")).on_missing_key(OnMissingKey::Reject);
    let peerless = Rule::new("rule", quota("1/s"), key::peer_ip());
    for (rule, status) in [(global("rule", "0/s"), 429), (keyless, 400), (peerless, 500)] {
        let layer = builder().rule(rule).refusal_response(api_error).build().unwrap();
        let reply = layer.send(get("/")).await;
        let body = json!({ "error": status, "is_denial": status == 429 });
        assert_eq!((reply.status, reply.body), (status, body.to_string()));
        assert_eq!(
            layer.send(request("/", &[("content-type", "application/grpc")])).await.body,
            ""
        );
    }
}

#[tokio::test]
async fn a_hook_that_makes_only_a_body_keeps_the_429() {
    let layer =
        builder().rule(global("rule", "1/60s")).denial_response(|_, _| Response::new("Slow down"));
    let reply = second(&layer.build().unwrap(), &[]).await;
    assert_eq!(
        (reply.status, &*reply.body, &*reply.header("retry-after")),
        (429, "Slow down", "60")
    );
}

#[tokio::test]
async fn a_body_that_is_not_ready_gives_way_to_the_default() {
    let logs = Logs::capture();
    let streaming = |_: &Refusal| {
        Response::new(Body::from_stream(stream::pending::<Result<&str, Infallible>>()))
    };
    let layer = builder().rule(global("rule", "0/60s")).refusal_response(streaming);
    let reply = second(&layer.build().unwrap(), &[]).await;
    assert_eq!((reply.status, &*reply.header("content-type")), (429, "application/problem+json"));
    assert_eq!(logs.lines_with("not a stream"), 1);
}

#[tokio::test]
async fn a_layer_for_any_key_takes_one_line_and_gives_its_service_back() {
    let layer = RateLimitLayer::per_key(quota("1/1h"), key::header("x-key")).unwrap();
    assert!(second(&layer, &[("x-key", "a")]).await.body.contains("key-1-per-3600s"));
    assert_eq!(layer.send(request("/", &[("x-key", "b")])).await.status, 200);

    let mut service = layer.layer(1);
    *service.get_mut() += 1;
    assert_eq!((*service.get_ref(), service.into_inner()), (2, 2));
}
