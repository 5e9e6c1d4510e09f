//! Paced clients on several replicas call one upstream, which notes what it sees.
//!
//! A seed picks the backend, its distance and its faults as for any script. It then picks the quotas,
//! the calls, and how many of them each replica's client can send at once.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use http::{Request, Response, request::Parts};
use tower::{ServiceBuilder, ServiceExt};

use super::api::{Denial, LimiterBuilder, PaceLayer, Rule, key};
use super::gate::Gate;
use super::history::{Algorithm, Backend, FaultKind, History, Limit, MS, Micros, Plan, Policy};
use super::history::{SECOND, Setup};
use super::recorder::{self, now, sleep_until};
use super::script::Script;
use super::{replica, world};

const REQUESTS: usize = 0;
const TOKENS: usize = 1;

#[derive(Clone, Copy, Debug, Default)]
struct Call {
    replica: usize,
    at: Micros,
    tokens: u64,
    /// How long the upstream takes to answer it.
    takes: Micros,
    /// The wait that the upstream refuses it with, or 0.
    pause: Micros,
    leaves_after: Option<Micros>,
}

/// A call, and when the upstream got it.
type Seen = (Micros, Call);

fn pick<T: Copy>(choices: &[T]) -> T {
    choices[fastrand::usize(..choices.len())]
}

/// Without the backend nothing is admitted, so the quotas hold through any fault.
fn setup(seed: u64, period: Micros, plans: [Plan; 2]) -> Setup {
    let mut setup = Script::new(seed).setup;
    let bucket = |plan| Limit {
        algorithm: Algorithm::Bucket,
        period,
        plans: vec![plan],
        keys: 1,
        lockout: 0,
        is_shadow: false,
        policy: Policy::Reject,
        ..setup.limits[0].clone()
    };
    setup.limits = plans.map(bucket).into();
    // These move the moment of sending, or of refilling, by any amount.
    setup.faults.retain(|it| !matches!(it.kind, FaultKind::Frozen | FaultKind::ClockStep { .. }));
    setup
}

/// Returns what the upstream saw, in order.
fn run(setup: &Setup, at_once: usize, calls: Vec<Call>) -> Vec<Seen> {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let upstream = move |request: Request<()>| {
        let (call, sent): (Call, _) = (*request.extensions().get().unwrap(), now());
        log.lock().unwrap().push((sent, call));
        async move {
            sleep_until(sent + call.takes).await;
            let response = Response::builder().status(if call.pause > 0 { 429 } else { 200 });
            Ok::<_, Infallible>(
                response.header("retry-after-ms", call.pause / MS).body(()).unwrap(),
            )
        }
    };
    world::in_virtual_time(async {
        recorder::begin(History::new(setup.clone()));
        let limits = replica::limits(setup);
        let cost = |head: &Parts| head.extensions.get::<Call>().unwrap().tokens;
        let tokens =
            Rule::from_limit(limits[TOKENS][0].clone(), key::constant(0_u32)).cost_from(cost);
        let client = |_, limiter: LimiterBuilder, _| {
            let pace = PaceLayer::new(limiter.build(), limits[REQUESTS][0].clone());
            let pace = pace.key(key::constant(0_u32)).rules([tokens.clone()]).unwrap();
            ServiceBuilder::new()
                .layer(pace)
                .concurrency_limit(at_once)
                .service_fn(upstream.clone())
        };
        let (_, clients) = world::start(setup, client);
        let make = |call: Call| {
            let request = Request::builder().extension(call).body(()).unwrap();
            let response = clients[call.replica].clone().oneshot(request);
            tokio::spawn(Gate::default().pass(async move {
                sleep_until(call.at).await;
                let patience = Duration::from_micros(call.leaves_after.unwrap_or(600 * SECOND));
                match tokio::time::timeout(patience, response).await {
                    Ok(result) => assert!(result.err().is_none_or(|error| error.is::<Denial>())),
                    Err(_) => assert!(call.leaves_after.is_some(), "{call:?} never ends"),
                }
            }))
        };
        join_all(calls.into_iter().map(make)).await.into_iter().for_each(Result::unwrap);
    });
    recorder::end();
    seen.lock().unwrap().clone()
}

/// Checks every interval. A call reaches the upstream up to `lateness` after it took its units.
fn assert_within_quotas(seed: u64, setup: &Setup, seen: &[Seen], lateness: Micros) {
    for (position, limit) in setup.limits.iter().enumerate() {
        let Plan { limit: rate, burst } = limit.plans[0];
        for (first, (from, _)) in seen.iter().enumerate() {
            let mut units = 0;
            for (to, call) in &seen[first..] {
                units += if position == TOKENS { call.tokens } else { 1 };
                let allowed = burst + rate * (to - from + lateness) / limit.period;
                assert!(units <= allowed, "seed {seed}: {units} from {from} to {to}, in {setup:?}");
            }
        }
    }
}

/// A replica obeys its own pause from the moment that it hears of it, and another's once it is `stored`.
/// Returns how many pauses there were.
fn assert_pauses_obeyed(seed: u64, seen: &[Seen], stored: Option<Micros>) -> usize {
    let refusals = seen.iter().filter(|(_, call)| call.pause > 0 && call.leaves_after.is_none());
    for (sent, refused) in refusals.clone() {
        let heard = sent + refused.takes;
        for (at, call) in seen.iter().filter(|(at, _)| *at < heard + refused.pause) {
            let delay = if call.replica == refused.replica { Some(0) } else { stored };
            let is_in_pause = delay.is_some_and(|delay| *at > heard + delay);
            assert!(
                !is_in_pause,
                "seed {seed}: {call:?} went at {at}, after {refused:?} at {heard}"
            );
        }
    }
    refusals.count()
}

/// Returns how many calls were sent, and how many of them paused.
fn check(seed: u64) -> [usize; 2] {
    fastrand::seed(seed);
    let requests = Plan { limit: pick(&[5, 10, 100]), burst: pick(&[1, 1, 3, 10]) };
    let tokens = Plan { limit: pick(&[100, 1_000]), burst: pick(&[20, 100]) };
    let setup = setup(seed, SECOND, [requests, tokens]);
    let (spread, is_paused) = (pick(&[0, 1_000, 8_000]), fastrand::bool());
    let call = |_| Call {
        replica: fastrand::usize(..setup.replicas),
        at: fastrand::u64(..=spread) * MS,
        tokens: fastrand::u64(1..=20),
        takes: pick(&[0, 1, 1, 20, 20, 150, 150, 2_000]) * MS,
        pause: if is_paused { pick(&[0, 0, 0, 0, 0, 0, 300, 2_000]) * MS } else { 0 },
        leaves_after: (fastrand::u8(..10) == 0).then(|| fastrand::u64(..3_000) * MS),
    };
    let calls = (0..fastrand::usize(10..50)).map(call).collect();
    let seen = run(&setup, pick(&[1, 1, 3, 100]), calls);

    // Timers tick each millisecond. Where the backend is troubled, an answer can take until the deadline.
    let is_steady = setup.faults.is_empty() && setup.check_time == 0 && setup.queue_length >= 1_000;
    let lateness = match setup.backend {
        Backend::Memory => 0,
        _ if is_steady => setup.round_trip / 2 + 2 * MS,
        _ => setup.deadline + setup.round_trip,
    };
    assert_within_quotas(seed, &setup, &seen, lateness);
    let stored = is_steady.then_some(3 * setup.round_trip + 5 * MS);
    [seen.len(), assert_pauses_obeyed(seed, &seen, stored)]
}

#[test]
fn the_upstream_never_sees_more_than_the_quota_nor_a_call_in_a_pause() {
    let seeds = std::env::var("PACING_SEEDS").map_or(40, |count| count.parse().unwrap());
    let [sent, paused] = (0..seeds).map(check).fold([0, 0], |a, b| [a[0] + b[0], a[1] + b[1]]);
    assert!(sent as u64 > 10 * seeds && paused as u64 > seeds, "{sent} sent, {paused} paused");
}

#[test]
fn two_replicas_spend_an_upstreams_tokens_within_a_twentieth_of_the_ideal_time() {
    let plans = [Plan { limit: 400, burst: 400 }, Plan { limit: 20_000, burst: 20_000 }];
    let setup = Setup {
        backend: Backend::Pipelined { partitions: 1 },
        replicas: 2,
        round_trip: 2 * MS,
        check_time: 0,
        deadline: 100 * MS,
        queue_length: 10_000,
        faults: Vec::new(),
        ..setup(0, 4 * SECOND, plans)
    };
    let call = |number: usize| Call {
        replica: number % 2,
        tokens: 330,
        takes: 50 * MS,
        ..Call::default()
    };
    let seen = run(&setup, 16, (0..300).map(call).collect());

    assert_eq!(seen.len(), 300);
    assert_within_quotas(0, &setup, &seen, 0);
    let (took, ideal) = (seen[299].0, (300 * 330 - 20_000) * 4 * SECOND / 20_000);
    println!("it took {took} µs, where the ideal is {ideal}");
    assert!(took < ideal + ideal / 20);
}
