//! Two limiters on one Redis call an upstream on loopback, which enforces its limit by its own code.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::{Router, extract::Path, response::IntoResponse, routing};
use futures_util::future::join_all;
use http::{Request, StatusCode};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::net::TcpListener;
use tower::{Layer, ServiceExt};
use tower_quota::{Limit, PaceLayer, Quota, Rule, key};

use crate::support::{Server, patient};

const CALLS: usize = 300;
/// Half of them are on each limiter.
const CALLERS: usize = 4;
const TOKENS: u64 = 20_000;
const COST: u64 = 330;

/// `PACE_MILLIS=4000` gives a run that is long enough to time.
fn period() -> Duration {
    Duration::from_millis(std::env::var("PACE_MILLIS").map_or(200, |it| it.parse().unwrap()))
}

/// From the time and the caller's number, the wait to refuse a call with.
type Judge = dyn FnMut(Duration, usize) -> Option<Duration> + Send;

/// Repeats each call until it is served, and returns how long they all took.
async fn run(tokens: Quota, judge: Box<Judge>) -> Duration {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, opened) = (listener.local_addr().unwrap(), Instant::now());
    let judge = Arc::new(Mutex::new(judge));
    let answer = async move |Path(caller)| {
        let mut judge = judge.lock().unwrap();
        let Some(wait) = judge(opened.elapsed(), caller) else { return ().into_response() };
        let millis = wait.as_millis() as u64 + 1;
        (StatusCode::TOO_MANY_REQUESTS, [("retry-after-ms", millis)]).into_response()
    };
    let app = Router::new().route("/{caller}", routing::get(answer));
    tokio::spawn(axum::serve(listener, app).into_future());

    let mut clients = Vec::new();
    for _ in 0..2 {
        // The port makes the names this run's own.
        let name = |name| format!("{name}-{}", address.port());
        let requests = Limit::new(name("requests"), Quota::per_second(10_000)).unwrap();
        let tokens = Rule::new(name("tokens"), tokens, key::constant("all")).cost_from(|_| COST);
        let pace = PaceLayer::new(patient(Server::shared().backend()).await, requests);
        let client = Client::builder(TokioExecutor::new()).build_http();
        clients.push(pace.rules([tokens]).unwrap().layer(client));
    }
    let (begun, started) = (AtomicUsize::new(0), Instant::now());
    let caller = async |number: usize| {
        let request = Request::get(format!("http://{address}/{number}")).body(String::new());
        let (client, request) = (&clients[number % 2], request.unwrap());
        while begun.fetch_add(1, SeqCst) < CALLS {
            while client.clone().oneshot(request.clone()).await.unwrap().status() != 200 {}
        }
    };
    join_all((0..CALLERS).map(caller)).await;
    started.elapsed()
}

#[tokio::test]
async fn under_the_right_quota_no_call_is_refused() {
    let (period, refusals) = (period(), Arc::new(AtomicUsize::new(0)));
    let (counter, mut level, mut filled_at) = (refusals.clone(), TOKENS as f64, Duration::ZERO);
    let bucket = move |now: Duration, _| {
        let earned = TOKENS as f64 * (now - filled_at).div_duration_f64(period);
        (level, filled_at) = ((level + earned).min(TOKENS as f64), now);
        if level < COST as f64 {
            counter.fetch_add(1, SeqCst);
            return Some(period);
        }
        level -= COST as f64;
        None
    };
    // Each caller's call may be late on its way, and arrive with later ones. The burst leaves room for that.
    let burst = TOKENS - CALLERS as u64 * COST;
    let took = run(Quota::new(TOKENS, period).unwrap().with_burst(burst), Box::new(bucket)).await;

    assert_eq!(refusals.load(SeqCst), 0);
    let ideal = period.mul_f64((CALLS as u64 * COST - TOKENS) as f64 / TOKENS as f64);
    println!("{CALLS} calls took {took:?}, where the ideal is {ideal:?}");
}

#[tokio::test]
async fn under_ten_times_the_quota_a_caller_is_refused_once_in_a_window_at_most() {
    let (period, refusals) = (period(), Arc::new(Mutex::new(Vec::new())));
    let (log, mut window, mut used) = (refusals.clone(), 0, 0);
    let fixed_window = move |now: Duration, caller| {
        let current = now.div_duration_f64(period) as u32;
        (window, used) = (current, if current == window { used + COST } else { COST });
        (used > TOKENS).then(|| {
            log.lock().unwrap().push((window, caller));
            (period * (window + 1)).saturating_sub(now)
        })
    };
    run(Quota::new(10 * TOKENS, period).unwrap(), Box::new(fixed_window)).await;

    let mut refusals = refusals.lock().unwrap();
    refusals.sort_unstable();
    println!("the refusals, by window and caller: {refusals:?}");
    assert!(refusals.windows(2).all(|pair| pair[0] != pair[1]));
}
