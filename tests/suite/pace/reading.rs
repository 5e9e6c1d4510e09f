//! The pause that each form of response asks for.

use super::{exchange, get, pause_of, reply, start};
use crate::support::limit;

/// Stands for the first pause after a 429 that names no wait, which has jitter. No wait here is near it.
const BACK_OFF: f64 = -1.0;

/// The pause, in seconds, after one response. The clock stands at the start of 2030, which is the Unix
/// time 1893456000.
fn pause_after(status: u16, headers: &[(&str, &str)]) -> f64 {
    let (pace, limiter, _) = start("100/s");
    exchange(&pace, get("http://Upstream:8080/"), reply(status, headers)).unwrap();
    match pause_of(&limiter, &limit("100/s"), "upstream") {
        0.75..=1.0 => BACK_OFF,
        pause => pause,
    }
}

/// Each row is a status, the pause, and the headers.
fn assert_pauses(table: &[(&str, u16, f64, &str)]) {
    for &(case, status, pause, headers) in table {
        let headers: Vec<_> =
            headers.split('|').filter_map(|line| line.trim().split_once(": ")).collect();
        assert_eq!(pause_after(status, &headers), pause, "{case}: {headers:?}");
    }
}

#[test]
#[rustfmt::skip]
fn the_forms_that_vendors_send_are_read() {
    assert_pauses(&[
        ("GitHub, with quota left", 200, 0.0, "x-ratelimit-remaining: 4999 | x-ratelimit-reset: 1893456300"),
        ("GitHub's primary limit", 403, 300.0, "x-ratelimit-remaining: 0 | x-ratelimit-reset: 1893456300"),
        ("GitHub's secondary limit", 403, 45.0, "retry-after: 45 | x-ratelimit-remaining: 4000 | x-ratelimit-reset: 1893456300"),
        ("GitHub's, with no wait", 429, BACK_OFF, "x-ratelimit-remaining: 4000 | x-ratelimit-reset: 1893456300"),
        ("GitHub, forbidden", 403, 0.0, "x-ratelimit-remaining: 4000 | x-ratelimit-reset: 1893456300"),
        ("OpenAI's requests", 200, 0.02, "x-ratelimit-remaining-requests: 0 | x-ratelimit-reset-requests: 20ms
            | x-ratelimit-remaining-tokens: 149984 | x-ratelimit-reset-tokens: 6m0s"),
        ("OpenAI, both spent", 429, 360.0, "x-ratelimit-remaining-requests: 0 | x-ratelimit-reset-requests: 1s
            | x-ratelimit-remaining-tokens: 0 | x-ratelimit-reset-tokens: 6m0s"),
        ("Azure OpenAI, in milliseconds", 429, 2.5, "retry-after-ms: 2500"),
        ("Azure OpenAI, in both units", 429, 3.0, "retry-after-ms: 2500 | retry-after: 3"),
        ("Azure OpenAI, only a reset", 429, 40.0, "x-rate-limit-reset-tokens: 40"),
        ("Anthropic's refusal", 429, 7.0, "retry-after: 7 | anthropic-ratelimit-input-tokens-remaining: 0
            | anthropic-ratelimit-input-tokens-reset: 2030-01-01T00:01:00Z"),
        ("Anthropic's last request", 200, 12.0, "anthropic-ratelimit-requests-remaining: 0
            | anthropic-ratelimit-requests-reset: 2030-01-01T00:00:12Z"),
        ("Anthropic, overloaded", 529, 45.0, "retry-after: 45"),
        ("Discord's route", 200, 1.25, "x-ratelimit-remaining: 0 | x-ratelimit-reset: 1893456002.5
            | x-ratelimit-reset-after: 1.25 | x-ratelimit-bucket: abcd1234"),
        ("Discord's global limit", 429, 65.0, "retry-after: 65 | x-ratelimit-global: true | x-ratelimit-scope: global"),
        ("Slack", 429, 30.0, "retry-after: 30"),
        ("Shopify, with room", 200, 0.0, "x-shopify-shop-api-call-limit: 32/40"),
        ("Shopify's refusal", 429, 2.0, "x-shopify-shop-api-call-limit: 40/40 | retry-after: 2.0"),
        ("Stripe", 429, BACK_OFF, "stripe-rate-limited-reason: global-rate"),
        ("X's window", 429, 500.0, "x-rate-limit-remaining: 0 | x-rate-limit-reset: 1893456500"),
        ("X's day, capped", 429, 600.0, "x-rate-limit-remaining: 42 | x-rate-limit-reset: 1893456500
            | x-user-limit-24hour-remaining: 0 | x-user-limit-24hour-reset: 1893500000"),
    ]);
}

#[test]
#[rustfmt::skip]
fn the_principles_decide_between_waits() {
    assert_pauses(&[
        ("a span beats an instant", 503, 2.5, "retry-after: Tue, 01 Jan 2030 00:00:45 GMT | x-ms-retry-after-ms: 2500"),
        ("the longest of two", 503, 9.0, "retry-after: 4 | retry-after: 9"),
        ("at once", 429, 0.0, "retry-after: 0"),
        ("at once, with nothing left", 429, 5.0, "retry-after: 0 | ratelimit-remaining: 0 | ratelimit-reset: 5"),
        ("a reset in milliseconds", 200, 2.5, "x-ratelimit-remaining: 0 | x-ratelimit-reset-ms: 2500"),
        ("a lone reset, outside a refusal", 404, 0.0, "x-ratelimit-reset: 40"),
        ("an error that names no wait", 503, 0.0, ""),
        ("cached", 200, 0.0, "age: 7200 | date: Mon, 31 Dec 2029 22:00:00 GMT
            | x-ratelimit-remaining: 0 | x-ratelimit-reset: 1893449100"),
        ("a cached refusal", 429, 0.0, "age: 5 | retry-after: 30"),
        ("fresh from a cache", 429, 30.0, "age: 0 | retry-after: 30"),
    ]);
}

#[test]
fn retry_after_is_obeyed_ignored_or_capped() {
    for (value, pause) in [
        ("30", 30.0),
        (" 1.5 ", 1.5),
        ("Tue, 01 Jan 2030 00:00:45 GMT", 45.0),
        ("Tue Jan  1 00:00:45 2030", 45.0),
        ("1893456020", 20.0),
        ("1893456020500", 20.5),
        ("1893455000", 0.0),
        ("Mon, 31 Dec 2029 23:00:00 GMT", 0.0),
        ("-5", 0.0),
        ("NaN", 0.0),
        ("inf", 0.0),
        ("", 0.0),
        ("31536000", 600.0),
        (&"9".repeat(400), 600.0),
        (&"9".repeat(9_000), 0.0),
    ] {
        let on_refusal = if pause == 0.0 { BACK_OFF } else { pause };
        assert_eq!(
            [429, 503, 403, 529, 200, 301].map(|it| pause_after(it, &[("retry-after", value)])),
            [on_refusal, pause, pause, pause, 0.0, 0.0],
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
