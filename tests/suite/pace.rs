//! A client's own calls, paced.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use axum::body::Body;
use futures_util::FutureExt;
use http::{Request, Response};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::{BoxError, Layer, ServiceBuilder, ServiceExt, retry, service_fn};
use tower_quota::{Denial, Limiter, ManualClock, MemoryBackend, PaceLayer, key};

use crate::support::{Example, Server, limit, seconds};

fn start(quota: &str) -> (PaceLayer, Limiter, ManualClock) {
    let clock = ManualClock::new();
    let limiter = Limiter::new(MemoryBackend::new().clock(clock.clone()));
    (PaceLayer::new(limiter.clone(), limit(quota)), limiter, clock)
}

fn get(url: &str) -> Request<()> {
    Request::get(url).body(()).unwrap()
}

/// The pause, in seconds, after one response. The clock stands at the start of 2030.
fn pause_after(status: u16, headers: &[(&str, &str)]) -> f64 {
    let (pace, limiter, _) = start("100/s");
    let response =
        headers.iter().fold(Response::builder().status(status), |it, (n, v)| it.header(*n, *v));
    let response = response.body(()).unwrap();
    let upstream = service_fn(move |_| ready(Ok::<_, Infallible>(response.clone())));
    pace.layer(upstream).oneshot(get("http://Upstream:8080/")).now_or_never().unwrap().unwrap();
    let decision = limiter.peek(&limit("100/s"), "upstream").now_or_never().unwrap();
    decision.retry_after().unwrap_or_default().as_secs_f64()
}

#[test]
fn retry_after_is_obeyed_ignored_or_capped() {
    for (value, pause) in [
        ("30", 30.0),
        (" 1.5 ", 1.5),
        ("Tue, 01 Jan 2030 00:00:45 GMT", 45.0),
        ("Tue Jan  1 00:00:45 2030", 45.0),
        ("Mon, 31 Dec 2029 23:00:00 GMT", 0.0),
        ("-5", 0.0),
        ("NaN", 0.0),
        ("inf", 0.0),
        ("", 0.0),
        ("31536000", 600.0),
        (&"9".repeat(400), 600.0),
        (&"9".repeat(9_000), 0.0),
    ] {
        assert_eq!(
            [429, 503, 200].map(|it| pause_after(it, &[("retry-after", value)])),
            [pause, pause, 0.0],
            "{value}"
        );
    }
    let skewed = [
        ("date", "Tue, 01 Jan 2030 01:00:00 GMT"),
        ("retry-after", "Tue, 01 Jan 2030 01:00:10 GMT"),
    ];
    assert_eq!(pause_after(429, &skewed), 10.0);
}

#[test]
fn pushback_and_quota_headers_with_nothing_left_pause_too() {
    for (headers, pause) in [
        (&[("grpc-retry-pushback-ms", "1500")][..], 1.5),
        (&[("grpc-retry-pushback-ms", "-1")], 0.0),
        (&[("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "1893456030")], 30.0),
        (&[("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "1893456000250")], 0.25),
        (&[("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "1893455000")], 0.0),
        (&[("x-ratelimit-remaining", "1"), ("x-ratelimit-reset", "30")], 0.0),
        (&[("x-rate-limit-remaining", "0.0"), ("x-rate-limit-reset", "30")], 30.0),
        (&[("x-ratelimit-remaining", "0")], 0.0),
        (&[("x-ratelimit-remaining-tokens", "0"), ("x-ratelimit-reset-tokens", "6m0s")], 360.0),
        (&[("x-ratelimit-remaining-tokens", "0"), ("x-ratelimit-reset-tokens", "-20ms")], 0.0),
        (
            &[
                ("a-ratelimit-requests-remaining", "0"),
                ("a-ratelimit-requests-reset", "2030-01-01T01:00:20+01:00"),
            ],
            20.0,
        ),
        (&[("ratelimit", r#""a";r=5;t=90, "b";r=0;t=7"#), ("ratelimit", r#""c";a=0;w=9"#)], 9.0),
        (&[("ratelimit", "limit=10, remaining=0, reset=4")], 4.0),
    ] {
        assert_eq!(pause_after(200, headers), pause, "{headers:?}");
    }
    let both = [("retry-after", "2"), ("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "60")];
    assert_eq!(pause_after(429, &both), 2.0);
}

#[test]
fn each_host_has_a_budget_and_a_call_past_the_longest_wait_fails_with_its_denial() {
    let upstream = service_fn(|request: Request<()>| {
        assert!(request.headers().keys().all(|name| name == "host"));
        ready(Ok::<_, Infallible>(Response::new(())))
    });
    let pace = start("1/1h").0.max_wait(seconds(1.0));
    let call =
        |pace: &PaceLayer, request| pace.layer(upstream).oneshot(request).now_or_never().unwrap();
    assert!(call(&pace, get("http://a/")).unwrap().headers().is_empty());
    assert!(call(&pace, get("http://b/")).is_ok());
    let error =
        call(&pace, Request::get("/").header("host", "A:80").body(()).unwrap()).unwrap_err();
    assert_eq!(error.downcast::<Denial>().unwrap().retry_after(), Some(seconds(3_600.0)));

    let by_path = pace.key(key::path());
    assert_eq!(
        ["http://a/1", "http://a/2", "http://b/2"].map(|it| call(&by_path, get(it)).is_ok()),
        [true, true, false]
    );
    assert!(
        call(&by_path.key(key::header("a b")), get("/")).unwrap_err().is::<tower_quota::Error>()
    );
}

#[derive(Clone)]
struct RetryRefusals;

impl retry::Policy<Request<()>, Response<()>, BoxError> for RetryRefusals {
    type Future = Ready<()>;

    fn retry(
        &mut self,
        _: &mut Request<()>,
        result: &mut Result<Response<()>, BoxError>,
    ) -> Option<Ready<()>> {
        result.as_ref().is_ok_and(|response| response.status() == 429).then(|| ready(()))
    }

    fn clone_request(&mut self, request: &Request<()>) -> Option<Request<()>> {
        Some(request.clone())
    }
}

#[test]
fn a_retry_outside_it_waits_out_the_upstreams_pause() {
    let ((pace, _, clock), calls) = (start("100/s"), Arc::new(AtomicUsize::new(0)));
    let counter = calls.clone();
    let upstream = service_fn(move |_| {
        let status = if counter.fetch_add(1, SeqCst) == 0 { 429 } else { 200 };
        ready(Response::builder().status(status).header("retry-after", 3).body(()))
    });
    let client = ServiceBuilder::new().retry(RetryRefusals).layer(pace).service(upstream);
    let mut call = Box::pin(client.oneshot(get("http://a/")));
    for _ in 0..3 {
        assert!((&mut call).now_or_never().is_none() && calls.load(SeqCst) == 1);
        clock.advance(seconds(1.0));
    }
    assert_eq!(call.now_or_never().unwrap().unwrap().status(), 200);
}

#[tokio::test]
async fn hypers_client_is_paced_and_paused_by_a_real_server() {
    let playground = Example::playground("--quota 4/1h");
    let pace = PaceLayer::new(Limiter::new(MemoryBackend::new()), limit("20/s burst 1"));
    let client = pace.layer(Client::builder(TokioExecutor::new()).build_http());
    let call = || {
        client.clone().oneshot(
            Request::get(format!("http://{}/", playground.address)).body(Body::empty()).unwrap(),
        )
    };
    let started = Instant::now();
    for _ in 0..4 {
        assert_eq!(call().await.unwrap().status(), 200);
    }
    assert!(started.elapsed() >= Duration::from_millis(149));
    assert!(call().await.unwrap_err().is::<Denial>(), "the last response had nothing left");
}

#[tokio::test]
async fn a_tonic_channel_is_paced_and_obeys_pushback() {
    let playground = Example::playground("--quota 2/1h --headers none");
    let channel = tonic::transport::Endpoint::new(format!("http://{}", playground.address))
        .unwrap()
        .connect_lazy();
    let pace = PaceLayer::new(Limiter::new(MemoryBackend::new()), limit("20/s burst 1"));
    let mut client = HealthClient::new(pace.layer(channel));
    let mut check = async || client.check(HealthCheckRequest::default()).await;
    let started = Instant::now();
    assert!(check().await.is_ok() && check().await.is_ok());
    assert_eq!(check().await.unwrap_err().code(), tonic::Code::ResourceExhausted);
    assert!(started.elapsed() >= Duration::from_millis(99));
    let held_back = check().await.unwrap_err();
    assert!(std::error::Error::source(&held_back).unwrap().is::<Denial>(), "{held_back:?}");
}

#[test]
fn the_pace_example_counts_refusals_and_shares_a_budget_on_redis() {
    let run = |playground: &Example, flags: &str| {
        let url = format!("http://{}/", playground.address);
        let output = Example::command("pace").arg(url).args(flags.split(' ')).output().unwrap();
        String::from_utf8(output.stdout).unwrap().lines().last().unwrap().to_owned()
    };
    let strict = Example::playground("--quota 2/h --headers none");
    assert!(
        run(&strict, "--quota 9/h --requests 3")
            .starts_with("3 sent: 2 admitted, 1 refused, 0 failed")
    );

    let (server, open) = (Server::start(), Example::playground("--quota 100/s"));
    let flags = format!("--quota 3/h --requests 2 --max-wait 1s --redis {}", server.url());
    assert!(run(&open, &flags).starts_with("2 sent: 2 admitted, 0 refused, 0 failed"));
    assert!(run(&open, &flags).starts_with("1 sent: 1 admitted, 0 refused, 0 failed; 1 held back"));
}
