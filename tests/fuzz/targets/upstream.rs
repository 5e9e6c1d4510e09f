#![no_main]

use std::convert::Infallible;
use std::time::Duration;

use futures_util::FutureExt;
use http::{HeaderValue, Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{Limit, Limiter, ManualClock, MemoryBackend, PaceLayer, Quota, key};

const STATUSES: [u16; 5] = [200, 403, 429, 503, 529];
const CAPS: [Duration; 4] =
    [Duration::ZERO, Duration::from_millis(1), Duration::from_secs(600), Duration::MAX];
const NAMES: [&str; 12] = [
    "retry-after",
    "retry-after-ms",
    "age",
    "date",
    "grpc-retry-pushback-ms",
    "ratelimit",
    "x-ratelimit-remaining",
    "x-ratelimit-reset",
    "x-ratelimit-reset-after",
    "x-ratelimit-reset-ms",
    "x-rate-limit-remaining-tokens",
    "x-rate-limit-reset-tokens",
];

fn pick<T: Copy>(choices: &[T], byte: u8) -> T {
    choices[usize::from(byte) % choices.len()]
}

/// Each line is a header, whose first byte chooses its name.
fn response(status: u8, lines: &[u8]) -> Response<()> {
    let mut response = Response::builder().status(pick(&STATUSES, status));
    for (&name, value) in lines.split(|&byte| byte == b'\n').filter_map(<[u8]>::split_first) {
        if let Ok(value) = HeaderValue::from_bytes(value) {
            response = response.header(pick(&NAMES, name), value);
        }
    }
    response.body(()).unwrap()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let &[cap, status, ref lines @ ..] = bytes else { return };
    let cap = pick(&CAPS, cap);
    let limiter = Limiter::new(MemoryBackend::new().max_keys(4).clock(ManualClock::new()));
    // One call leaves room for the next, so any wait is the upstream's.
    let limit = Limit::new("upstream", Quota::per_second(10)).unwrap();
    let pace = PaceLayer::new(limiter.clone(), limit.clone()).key(key::constant("host"));
    let upstream = service_fn(async |_| Ok::<_, Infallible>(()));
    let response = response(status, lines);
    let client = pace.max_pause(cap).layer(upstream.map_response(move |()| response));
    client.oneshot(Request::new(())).now_or_never().unwrap().unwrap();

    let next = limiter.peek(&limit, "host").now_or_never().unwrap();
    assert!(next.is_admitted() || next.retry_after().unwrap() <= cap, "{next:?}");
});
