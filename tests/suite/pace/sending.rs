//! A call takes its units as it is sent, however slow its client is to be ready.

use std::convert::Infallible;
use std::future::ready;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use axum::{Router, routing};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, MaybeDone, maybe_done};
use http::{Request, Response};
use http_body_util::BodyExt;
use tokio::{net::TcpListener, sync::oneshot};
use tower::util::BoxCloneService;
use tower::{BoxError, Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_quota::{Denial, Hold, ManualClock, PaceLayer};

use super::{get, reply, start};
use crate::support::seconds;

type Outcome = Result<Response<()>, BoxError>;
/// When the upstream got a request, in milliseconds, and the request.
type Seen = (u128, Request<()>);

/// Calls through a client that sends one at a time. The upstream answers at once, except the first.
pub(super) struct OneAtATime {
    client: BoxCloneService<Request<()>, Response<()>, BoxError>,
    clock: ManualClock,
    calls: Vec<MaybeDone<BoxFuture<'static, Outcome>>>,
    seen: Arc<Mutex<Vec<Seen>>>,
    first_answer: Option<oneshot::Sender<Response<()>>>,
}

impl OneAtATime {
    pub(super) fn new(pace: PaceLayer, clock: ManualClock) -> Self {
        let (seen, (first_answer, first)) = (Arc::new(Mutex::new(Vec::new())), oneshot::channel());
        let (log, time, began) = (seen.clone(), clock.clone(), clock.now());
        let first = Arc::new(Mutex::new(Some(first)));
        let upstream = move |request| {
            let at = time.now().duration_since(began).unwrap().as_millis();
            log.lock().unwrap().push((at, request));
            let first = first.lock().unwrap().take();
            first.map_or(ready(Ok(reply(200, &[]))).right_future(), FutureExt::left_future)
        };
        let client = ServiceBuilder::new().layer(pace).concurrency_limit(1).service_fn(upstream);
        let (client, first_answer) = (BoxCloneService::new(client), Some(first_answer));
        Self { client, clock, calls: Vec::new(), seen, first_answer }
    }

    pub(super) fn call(&mut self, requests: impl IntoIterator<Item = Request<()>>) {
        for request in requests {
            self.calls.push(maybe_done(self.client.call(request)));
            self.poll();
        }
    }

    pub(super) fn answer_the_first(&mut self, response: Response<()>) {
        self.first_answer.take().unwrap().send(response).unwrap();
        self.poll();
    }

    pub(super) fn run_for(&mut self, millis: u32) {
        for _ in 0..millis / 10 {
            self.clock.advance(seconds(0.01));
            self.poll();
        }
    }

    /// A call can hand its permit to an earlier one, so one round is not enough.
    fn poll(&mut self) {
        for _ in 0..self.calls.len() + 2 {
            self.calls.iter_mut().for_each(|call| _ = call.now_or_never());
        }
    }

    pub(super) fn outcome(&mut self, call: usize) -> Option<Outcome> {
        std::pin::Pin::new(&mut self.calls[call]).take_output()
    }

    pub(super) fn seen(&self) -> Vec<Seen> {
        self.seen.lock().unwrap().clone()
    }

    fn times(&self) -> Vec<u128> {
        self.seen().into_iter().map(|(at, _)| at).collect()
    }
}

fn sixteen_behind_a_slow_answer(answer: Response<()>) -> OneAtATime {
    let (pace, _, clock) = start("10/s burst 1");
    let mut calls = OneAtATime::new(pace, clock);
    calls.call((0..16).map(|number| get(&format!("http://a/{number}"))));
    calls.run_for(2_000);
    calls.answer_the_first(answer);
    calls.run_for(1_500);
    calls
}

#[test]
fn calls_that_a_slow_answer_held_up_still_go_at_the_pace_and_in_order() {
    let calls = sixteen_behind_a_slow_answer(reply(200, &[]));
    let expected: Vec<_> = [0].into_iter().chain((2_000..=3_400).step_by(100)).collect();
    assert_eq!(calls.times(), expected);
    let paths = calls.seen().into_iter().map(|(_, request)| request.uri().path().to_owned());
    assert!(paths.eq((0..16).map(|number| format!("/{number}"))));
}

#[test]
fn they_obey_a_pause_that_the_slow_answer_asks_for() {
    let mut calls = sixteen_behind_a_slow_answer(reply(429, &[("retry-after", "600")]));
    assert_eq!(calls.times(), [0]);
    assert!((1..16).all(|call| calls.outcome(call).unwrap().unwrap_err().is::<Denial>()));
}

#[test]
fn a_call_that_waits_for_its_limit_leaves_the_client_to_others() {
    let (pace, _, clock) = start("1/30s");
    let mut calls = OneAtATime::new(pace, clock);
    calls.call(["http://a/", "http://a/", "http://b/"].map(get));
    calls.answer_the_first(reply(200, &[]));
    assert!(calls.outcome(1).is_none() && calls.outcome(2).unwrap().is_ok());
}

#[test]
fn time_behind_a_busy_client_is_no_part_of_the_longest_wait() {
    let (pace, _, clock) = start("10/s burst 1");
    let mut calls = OneAtATime::new(pace.max_wait(seconds(0.5)), clock);
    calls.call((0..3).map(|_| get("http://a/")));
    calls.run_for(2_000);
    calls.answer_the_first(reply(200, &[]));
    calls.run_for(100);
    assert_eq!(calls.times(), [0, 2_000, 2_100]);
}

#[test]
fn a_call_whose_turn_is_far_off_is_refused_without_waiting_for_the_client() {
    let (pace, _, clock) = start("1/hour");
    let mut calls = OneAtATime::new(pace, clock);
    calls.call((0..2).map(|_| get("http://a/")));
    assert!(calls.outcome(1).unwrap().unwrap_err().is::<Denial>());
}

#[test]
fn a_client_that_fails_to_be_ready_costs_nothing() {
    #[derive(Clone)]
    struct Closed;

    impl Service<Request<()>> for Closed {
        type Response = Response<()>;
        type Error = &'static str;
        type Future = std::future::Ready<Result<Response<()>, &'static str>>;

        fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), &'static str>> {
            Poll::Ready(Err("closed"))
        }

        fn call(&mut self, _: Request<()>) -> Self::Future {
            unreachable!("it is never ready")
        }
    }

    let pace = start("1/hour").0;
    let error = pace.layer(Closed).oneshot(get("/")).now_or_never().unwrap().unwrap_err();
    assert_eq!(error.to_string(), "closed");
    assert!(pace.admit(Request::get("/")).now_or_never().unwrap().is_ok());
}

#[test]
fn a_hold_that_is_moved_to_the_body_lasts_until_that_ends() {
    let upstream = service_fn(|_| ready(Ok::<_, Infallible>(Response::new(String::from("long")))));
    let pace = start("1 in flight").0;
    let client =
        ServiceBuilder::new().map_response(Hold::move_to_body).layer(pace).service(upstream);
    let call = || Box::pin(client.clone().oneshot(get("/")));
    let (mut body, mut second) = (call().now_or_never().unwrap().unwrap().into_body(), call());
    assert!((&mut second).now_or_never().is_none());
    while body.frame().now_or_never().unwrap().is_some() {}
    assert!(second.now_or_never().unwrap().is_ok());
}

#[tokio::test]
async fn a_call_that_reqwest_sends_keeps_its_url_holds_its_slot_and_is_obeyed() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/issues", listener.local_addr().unwrap());
    let forbidden = (http::StatusCode::FORBIDDEN, [("retry-after", "45")]);
    let app = Router::new().route("/issues", routing::get(forbidden));
    tokio::spawn(axum::serve(listener, app).into_future());
    let pace = start("1 in flight").0.max_wait(seconds(0.0));
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let wait = async || {
        let error = pace.admit(Request::get(&url)).await.unwrap_err();
        error.downcast::<Denial>().unwrap().retry_after().unwrap()
    };

    let call = pace.admit(Request::get(&url)).await.unwrap();
    let response = client.get(&url).send().await.unwrap();
    assert_eq!(wait().await, seconds(1.0), "the slot is taken");
    call.report(response.status(), response.headers()).await;
    drop(call);

    assert_eq!(wait().await, seconds(45.0));
    assert_eq!(response.url().as_str(), url);
    assert!(response.error_for_status().unwrap_err().to_string().contains(&url));
}
