//! What a layer adds to a service that does nothing, beside tower_governor.

use std::convert::Infallible;
use std::future::ready;
use std::hint::black_box;
use std::net::SocketAddr;
use std::time::Duration;

use axum::http::{Request, Response};
use axum::{body::Body, extract::ConnectInfo};
use futures_util::FutureExt;
use tower::{Layer, Service, service_fn};
use tower_governor::{GovernorLayer, governor::GovernorConfigBuilder};
use tower_quota::{HeaderStyle, Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};

use crate::memory::{self, BURST};
use crate::table::{self, Unit, medians, nanos_each};

/// Few enough to stay in the processor's cache, as a server's current request does.
const REQUESTS: usize = 200;
const ROUNDS: usize = 501;

fn time<S, B>(service: &mut S, status: u16) -> f64
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible>,
{
    let peer = ConnectInfo(SocketAddr::from(([203, 0, 113, 7], 1)));
    let request = |_| Request::get("/users/7").extension(peer).body(Body::empty()).unwrap();
    let requests: Vec<_> = (0..REQUESTS).map(request).collect();
    nanos_each(REQUESTS, || {
        for request in requests {
            let response = service.call(request).now_or_never().unwrap().unwrap();
            assert_eq!(black_box(&response).status(), status);
        }
    })
}

pub fn run() {
    let mut bare =
        service_fn(|_: Request<Body>| ready(Ok::<_, Infallible>(Response::new(Body::empty()))));
    let ours = |quota, style| {
        let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new())).headers(style);
        layer.rule(Rule::new("api", quota, key::peer_ip())).build().unwrap().layer(bare)
    };
    let mut our_one = ours(memory::quota(), HeaderStyle::None);
    let mut our_headers = ours(memory::quota(), HeaderStyle::default());
    let mut our_denying = ours(Quota::per_hour(1), HeaderStyle::default());

    let three = ["a", "b", "c"].map(|name| Rule::new(name, memory::quota(), key::peer_ip()));
    let three = RateLimitLayer::builder(Limiter::new(MemoryBackend::new())).rules(three);
    let mut our_three = three.headers(HeaderStyle::None).build().unwrap().layer(bare);

    let without_headers = |rule| {
        let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new()));
        layer.headers(HeaderStyle::None).rule(rule)
    };
    let rule = || Rule::new("api", memory::quota(), key::peer_ip());
    let plan = Quota::per_minute(2).with_burst(BURST.into());
    let with_options = without_headers(rule().route("/users/{id}").quota_from(move |_, _| plan))
        .refusal_response(|refusal| Response::new(refusal.to_string()));
    let mut our_options = with_options.build().unwrap().layer(bare);
    let may_wait = without_headers(rule().max_wait(Duration::from_secs(1)));
    let mut our_waiting = may_wait.build().unwrap().layer(bare);

    let config = |seconds, burst| {
        GovernorConfigBuilder::default().const_per_second(seconds).const_burst_size(burst)
    };
    let theirs = || GovernorLayer::new(config(60, BURST / 10).finish().unwrap());
    let mut their_one = theirs().layer(bare);
    let mut their_three = theirs().layer(theirs().layer(theirs().layer(bare)));
    let mut their_headers =
        GovernorLayer::new(config(60, BURST / 10).use_headers().finish().unwrap()).layer(bare);
    let mut their_denying =
        GovernorLayer::new(config(3_600, 1).use_headers().finish().unwrap()).layer(bare);
    let first =
        || Request::builder().extension(ConnectInfo(SocketAddr::from(([203, 0, 113, 7], 1))));
    drop(our_denying.call(first().body(Body::empty()).unwrap()));
    drop(their_denying.call(first().body(Body::empty()).unwrap()));

    let [baseline, options, waiting, times @ ..] = medians(
        ROUNDS,
        [
            &mut || time(&mut bare, 200),
            &mut || time(&mut our_options, 200),
            &mut || time(&mut our_waiting, 200),
            &mut || time(&mut our_one, 200),
            &mut || time(&mut their_one, 200),
            &mut || time(&mut our_headers, 200),
            &mut || time(&mut their_headers, 200),
            &mut || time(&mut our_three, 200),
            &mut || time(&mut their_three, 200),
            &mut || time(&mut our_denying, 429),
            &mut || time(&mut their_denying, 429),
        ],
    );
    let [one, their_one, headers, their_headers, three, their_three, denied, their_denied] =
        times.map(|time| time - baseline);
    let peer = "tower_governor";
    table::comparison();
    table::row("Layer, admitted, no headers", Unit::Nanos, one, (peer, their_one), 0.85);
    table::row("Layer, admitted, with headers", Unit::Nanos, headers, (peer, their_headers), 1.2);
    let stack = ("three tower_governors", their_three);
    table::row("Layer, three rules, no headers", Unit::Nanos, three, stack, 1.0);
    for (work, time, target) in [
        ("Layer, a route, a plan hook and refusal_response", options, 0.8),
        ("Layer, a rule that may wait and has room", waiting, 1.0 / 1.2),
    ] {
        table::row(work, Unit::Nanos, time - baseline, ("our rule with no options", one), target);
    }
    table::row("Layer, denied", Unit::Nanos, denied, (peer, their_denied), 1.0);
    let admitted = ("our admitted path with headers", headers);
    table::row("Layer, denied", Unit::Nanos, denied, admitted, 0.5);
}
