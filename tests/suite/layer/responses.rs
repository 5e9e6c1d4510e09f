use std::convert::Infallible;

use axum::body::{Body, Bytes};
use axum::response::IntoResponse;
use futures_util::{FutureExt, stream};
use http::{HeaderMap, Method, Response, StatusCode};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};
use serde_json::{Value, json};
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_http::cors::CorsLayer;
use tower_quota::test_util::RequestExt;
use tower_quota::{Quota, RateLimitLayer};

use super::{Tester, builder, get, global, layer, request, second, status_service};
use crate::support::{Logs, Reply, named, quota};

#[tokio::test]
async fn a_denial_is_a_problem_that_names_the_violated_rules() {
    let rules = [global("minute", "1/60s"), global("wide", "9/60s"), global("hour", "1/1h")];
    let shadow = global("shadow", "0/1h").shadow();
    let reply = second(&builder().rules(rules).rule(shadow).build().unwrap(), &[]).await;
    assert_eq!((reply.status, &*reply.header("retry-after")), (429, "3600"));
    assert_eq!(reply.header("content-type"), "application/problem+json");
    assert_eq!(
        serde_json::from_str::<Value>(&reply.body).unwrap(),
        json!({
            "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
            "title": "Too Many Requests",
            "status": 429,
            "detail": "quota exceeded: minute, hour",
            "violated-policies": ["minute", "hour"],
        })
    );
}

#[tokio::test]
async fn retry_after_rounds_up_and_is_left_out_for_never() {
    for (text, retry_after) in [("1/1ms", "1"), ("1/1s", "1"), ("1/1200ms", "2"), ("0/1s", "")] {
        let reply = second(&layer(global("rule", text)), &[]).await;
        assert_eq!((reply.status, &*reply.header("retry-after")), (429, retry_after), "{text}");
    }
}

#[tokio::test]
async fn the_hook_replaces_status_and_body_and_keeps_the_headers() {
    let hook = |request: &http::request::Parts, denial: &tower_quota::Denial| {
        let body = format!("{} {denial}", request.method);
        Response::builder().status(StatusCode::FORBIDDEN).header("x-own", "1").body(body).unwrap()
    };
    let layer = builder().rule(global("rule", "1/60s")).denial_response(hook).build().unwrap();
    let reply = second(&layer, &[]).await;
    assert_eq!((reply.status, &*reply.body), (403, "GET quota exceeded: rule"));
    let headers = ["retry-after", "x-ratelimit-remaining", "x-own", "content-type"];
    assert_eq!(headers.map(|name| reply.header(name)), ["60", "0", "1", ""]);

    let grpc = layer.send(request("/", &[("content-type", "application/grpc")])).await;
    assert_eq!((grpc.status, &*grpc.header("grpc-status")), (200, "8"));
}

#[tokio::test]
async fn a_direct_denial_renders_as_the_layers() {
    let layer = layer(global("rule", "1/60s"));
    let from_layer = second(&layer, &[]).await;
    let denial =
        layer.limiter().check(&named("rule", "1/60s"), "all").await.into_result().unwrap_err();
    let direct = Reply::read(denial.into_response()).await;
    assert_eq!(
        (direct.status, direct.headers, direct.body),
        (429, from_layer.headers, from_layer.body)
    );
}

#[tokio::test]
async fn a_missing_peer_address_is_a_500_that_names_the_fix() {
    let logs = Logs::capture();
    let reply = second(&RateLimitLayer::per_ip(Quota::per_minute(60)), &[]).await;
    let problem: Value = serde_json::from_str(&reply.body).unwrap();
    assert_eq!(reply.status, 500);
    assert!(problem["detail"].as_str().unwrap().contains("into_make_service_with_connect_info"));
    assert_eq!(logs.lines_with("into_make_service_with_connect_info"), 1);
}

#[tokio::test]
async fn per_ip_names_its_rule_after_the_quota() {
    let head = get("/").with_peer([203, 0, 113, 7]).into_parts().0;
    for (text, name) in [
        ("60/minute", "ip-60-per-60s"),
        ("5/500ms", "ip-5-per-500ms"),
        ("999999999999999/31622399999999us", "ip-999999999999999-per-31622399999999us"),
    ] {
        let decision = RateLimitLayer::per_ip(quota(text)).explain(&head).await.unwrap();
        assert_eq!(decision.outcomes()[0].name(), name);
    }
}

#[tokio::test]
async fn cors_outside_passes_preflights_and_decorates_denials() {
    let limit = layer(global("rule", "0/60s"));
    let service =
        ServiceBuilder::new().layer(CorsLayer::permissive()).layer(limit).service(status_service());
    let headers = [("origin", "https://example.com"), ("access-control-request-method", "GET")];
    for (method, status) in [(Method::OPTIONS, 200), (Method::GET, 429)] {
        let mut request = request("/", &headers);
        *request.method_mut() = method;
        let response = service.clone().oneshot(request).await.unwrap();
        assert_eq!(response.status(), status);
        assert_eq!(response.headers()["access-control-allow-origin"], "*");
    }
}

#[tokio::test]
async fn a_stream_passes_through_unbuffered_with_its_trailers() {
    let (sender, mut frames) = tokio::sync::mpsc::unbounded_channel::<Result<_, Infallible>>();
    let body = Body::new(StreamBody::new(stream::poll_fn(move |cx| frames.poll_recv(cx))));
    let body = std::sync::Mutex::new(Some(body));
    let inner = service_fn(|_| async {
        Ok::<_, Infallible>(Response::new(body.lock().unwrap().take().unwrap()))
    });
    let response = layer(global("rule", "1/60s")).layer(inner).oneshot(get("/")).await.unwrap();
    let mut body = response.into_body();

    assert!(body.frame().now_or_never().is_none());
    sender.send(Ok(Frame::data(Bytes::from("first")))).unwrap();
    assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), "first");
    let trailers = HeaderMap::from_iter([(http::header::ETAG, "sum".parse().unwrap())]);
    sender.send(Ok(Frame::trailers(trailers.clone()))).unwrap();
    assert_eq!(body.frame().await.unwrap().unwrap().into_trailers().unwrap(), trailers);
}

#[tokio::test]
async fn a_body_keeps_its_length_and_an_error_its_type() {
    let inner = service_fn(async |request: http::Request<Body>| match request.uri().path() {
        "/" => Ok(Response::new(Body::from("four"))),
        _ => Err("the inner error"),
    });
    let service = layer(global("rule", "9/60s")).layer(inner);
    assert_eq!(
        service.clone().oneshot(get("/")).await.unwrap().body().size_hint().exact(),
        Some(4)
    );
    assert_eq!(service.oneshot(get("/fail")).await.unwrap_err(), "the inner error");
}
