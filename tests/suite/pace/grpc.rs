//! A paced gRPC call keeps to its time-out.

use std::convert::Infallible;
use std::error::Error;
use std::future::ready;

use futures_util::FutureExt;
use http::{Request, Response};
use tonic::{Code, Status};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::{Layer, service_fn};
use tower_quota::Denial;

use super::sending::OneAtATime;
use super::{exchange, get, reply, start};
use crate::support::seconds;

fn call_of(content_type: &str, timeout: &str) -> Request<()> {
    let request = Request::post("/").header("content-type", content_type);
    request.header("grpc-timeout", timeout).body(()).unwrap()
}

fn grpc(timeout: &str) -> Request<()> {
    call_of("application/grpc", timeout)
}

#[test]
fn a_tonic_call_that_would_wait_past_its_time_out_is_exhausted_at_once() {
    let pace = start("1/3s").0;
    exchange(&pace, get("/"), reply(200, &[])).unwrap();
    let upstream = service_fn(|_| ready(Ok::<_, Infallible>(Response::new(String::new()))));
    let mut request = tonic::Request::new(HealthCheckRequest::default());
    request.set_timeout(seconds(0.1));
    let mut client = HealthClient::new(pace.layer(upstream));
    let status = client.check(request).now_or_never().unwrap().unwrap_err();

    assert_eq!(status.code(), Code::ResourceExhausted);
    assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), "3000");
    let denial: &Denial = status.source().unwrap().downcast_ref().unwrap();
    assert_eq!(denial.retry_after(), Some(seconds(3.0)));
    // A layer between the two sees the denial itself.
    assert!(exchange(&pace, grpc("100m"), reply(200, &[])).unwrap_err().is::<Denial>());
}

#[test]
fn a_call_is_sent_with_what_is_left_of_its_time_out() {
    let (pace, _, clock) = start("1/s");
    let mut calls = OneAtATime::new(pace, clock);
    calls.call([grpc("99999999H")]);
    calls.answer_the_first(reply(200, &[]));
    calls.call([grpc("5S"), grpc("10M"), call_of("text/plain", "1m")]);
    calls.run_for(3_000);
    let timeouts = calls.seen().into_iter().map(|(_, it)| it.headers()["grpc-timeout"].clone());
    assert_eq!(Vec::from_iter(timeouts), ["99999999H", "4000000u", "598000m", "1m"]);
}

#[test]
fn a_call_does_not_wait_past_its_time_out_for_a_busy_client() {
    let (pace, _, clock) = start("100/s");
    let mut calls = OneAtATime::new(pace, clock);
    calls.call([get("/"), grpc("100m")]);
    calls.run_for(90);
    assert!(calls.outcome(1).is_none());
    calls.run_for(10);
    let error = calls.outcome(1).unwrap().unwrap_err();
    assert_eq!(Status::from_error(error).code(), Code::Cancelled, "as for a channel's time-out");
}

#[test]
fn time_behind_a_busy_client_is_part_of_the_time_out() {
    let (pace, _, clock) = start("1/s");
    let mut calls = OneAtATime::new(pace, clock);
    calls.call([get("/"), get("/"), grpc("2500m")]);
    calls.run_for(2_000);
    calls.answer_the_first(reply(200, &[]));
    assert!(calls.outcome(2).unwrap().unwrap_err().is::<Denial>());
}
