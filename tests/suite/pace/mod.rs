//! A client's own calls, paced.

mod grpc;
mod limits;
mod pauses;
mod reading;
mod sending;
mod upstreams;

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
use tower_quota::{Denial, Key, Limit, Limiter, ManualClock, MemoryBackend, PaceLayer, key};

use crate::support::{Example, Server, limit, seconds};

fn start(quota: &str) -> (PaceLayer, Limiter, ManualClock) {
    let clock = ManualClock::new();
    let limiter = Limiter::new(MemoryBackend::new().clock(clock.clone()));
    (PaceLayer::new(limiter.clone(), limit(quota)), limiter, clock)
}

fn get(url: &str) -> Request<()> {
    Request::get(url).body(()).unwrap()
}

/// The response with this status and these headers.
fn reply(status: u16, headers: &[(&str, &str)]) -> Response<()> {
    let response = Response::builder().status(status);
    headers.iter().fold(response, |it, (name, value)| it.header(*name, *value)).body(()).unwrap()
}

/// Makes a call that does not have to wait, to an upstream that gives this response.
fn exchange(
    pace: &PaceLayer,
    request: Request<()>,
    response: Response<()>,
) -> Result<Response<()>, BoxError> {
    let upstream = service_fn(move |_| ready(Ok::<_, Infallible>(response.clone())));
    pace.layer(upstream).oneshot(request).now_or_never().expect("the call waits")
}

/// In seconds.
fn pause_of(limiter: &Limiter, limit: &Limit, key: impl Into<Key>) -> f64 {
    let usage = limiter.usage(limit, key).now_or_never().unwrap().unwrap();
    usage.locked_for().unwrap_or_default().as_secs_f64()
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
