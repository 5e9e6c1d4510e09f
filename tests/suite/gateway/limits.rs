//! Each limit holds across replicas, and each refusal is in the gateway's own words.

use std::time::Instant;

use futures_util::future::join_all;
use jiff::{Timestamp, ToSpan, tz::TimeZone};
use serde_json::json;

use super::{Backend, Gateway, PROMPT, error, number};
use crate::support::{Example, Reply, until};

/// A limit's refusal, which has the headers of all four limits and none of the default ones.
#[track_caller]
fn assert_refused(reply: &Reply, code: &str, limit: &str) {
    assert!(error(reply, 429, code).ends_with(&format!(": {limit}")), "{reply:?}");
    for name in ["requests", "streams", "tokens", "budget"] {
        let field = |field| number(reply, &format!("x-ratelimit-{field}-{name}"));
        assert!(field("remaining") <= field("limit"));
    }
    assert_eq!(reply.header("x-ratelimit-limit"), "");
}

on_backends! {
    async fn an_organisations_keys_share_its_requests_and_plans_differ(backend) {
        let (gateway, started) = (Gateway::start(backend), Instant::now());
        let mut admitted = 0;
        let refusal = loop {
            let key = ["free-key", "second-free-key"][admitted % 2];
            let reply = gateway.count(admitted, key, 0, 1).await;
            if reply.status != 200 {
                break reply;
            }
            admitted += 1;
            // One more request is earned every 12 seconds.
            assert!(admitted as u64 <= 5 + started.elapsed().as_secs() / 12);
            gateway.until_used("free-key", "streams", 0).await;
        };
        assert!(admitted >= 5);
        assert_refused(&refusal, "rate_limited", "requests");
        assert_eq!(number(&refusal, "x-ratelimit-remaining-requests"), 0);
        assert!((1..=12).contains(&number(&refusal, "retry-after")));

        for reply in join_all((0..12).map(|n| gateway.count(n, "pro-key", 2, 2_000))).await {
            assert_eq!((reply.status, &*reply.body), (200, "1\n2\n"));
            assert_eq!(number(&reply, "x-ratelimit-limit-requests"), 600);
        }
    }

    async fn a_running_streams_estimate_counts_against_the_minute(backend) {
        let gateway = Gateway::start(backend);
        let running = gateway.stream(0, "free-key", 990).await;
        let refusal = gateway.count(1, "free-key", 1, 900).await;
        assert_refused(&refusal, "rate_limited", "tokens");
        assert!((1..=54).contains(&number(&refusal, "retry-after")));
        assert_eq!(gateway.used(1, "free-key", "budget").await, PROMPT + 990);

        // Refilling would take longer than a test waits, so only the settlement can make room.
        drop(running);
        until("there is room", async || gateway.count(1, "free-key", 1, 900).await.status == 200).await;

        let too_large = gateway.count(0, "pro-key", 1, 100_000).await;
        assert_refused(&too_large, "request_too_large", "tokens");
        assert_eq!(too_large.header("retry-after"), "");
    }

    async fn streams_in_flight_are_counted_until_their_clients_leave(backend) {
        let gateway = Gateway::start(backend);
        let first = gateway.stream(0, "free-key", 450).await;
        let _second = gateway.stream(1, "free-key", 450).await;
        for replica in 0..2 {
            let refusal = gateway.count(replica, "free-key", 1, 1).await;
            assert_refused(&refusal, "rate_limited", "streams");
            assert_eq!(number(&refusal, "retry-after"), 1);
        }
        assert_eq!(gateway.used(0, "free-key", "budget").await, 2 * (PROMPT + 450));

        drop(first);
        until("a slot is free", async || gateway.count(1, "free-key", 1, 1).await.status == 200).await;
        gateway.until_used("free-key", "streams", 1).await;
    }

    async fn the_budget_lasts_from_one_billing_day_to_the_next(backend) {
        let (gateway, before) = (Gateway::start(backend), Timestamp::now());
        let fifty_tokens = json!({ "prompt": "0 ".repeat(50), "max_tokens": 0 });
        let replies = join_all((0..10).map(|n| gateway.post(n, "thrifty-key", &fifty_tokens))).await;
        let refusals: Vec<_> = replies.iter().filter(|reply| reply.status != 200).collect();
        assert_eq!(refusals.len(), 6);

        let budget = &gateway.usage(1, "thrifty-key").await["budget"];
        assert_eq!([&budget["limit"], &budget["used"]], [200, 200]);
        let renews: Timestamp = budget["renews"].as_str().unwrap().parse().unwrap();
        assert!(renews.to_string().ends_with("-15T09:30:00Z"), "{renews}");
        let began = (renews.to_zoned_datetime(TimeZone::UTC) - 1.month()).timestamp();
        assert!(began <= Timestamp::now() && before < renews);

        let seconds_from = |time: Timestamp| (renews.as_second() - time.as_second()) as u64;
        for refusal in refusals {
            assert_refused(refusal, "over_budget", "budget");
            let wait = seconds_from(Timestamp::now()) - 1..=seconds_from(before) + 1;
            assert!(wait.contains(&number(refusal, "retry-after")));
            assert!(wait.contains(&number(refusal, "x-ratelimit-reset-budget")));
        }
    }
}

#[tokio::test]
async fn a_bad_key_or_body_gets_the_gateways_error_and_costs_nothing() {
    let gateway = Gateway::start(Backend::memory());
    error(&gateway.count(0, "wrong-key", 1, 1).await, 401, "unknown_key");
    error(&gateway.replica(0).get("/v1/usage", &[]).await, 401, "unknown_key");
    for (body, cause) in [
        (json!({ "text": "hello" }), "prompt"),
        (json!({ "prompt": "hello", "max_tokens": u64::MAX }), "max_tokens"),
    ] {
        let reply = gateway.post(0, "free-key", &body).await;
        assert!(error(&reply, 422, "invalid_request").contains(cause), "{reply:?}");
    }

    let mut usage = gateway.usage(0, "free-key").await;
    let renews = usage["budget"].as_object_mut().unwrap().remove("renews").unwrap();
    assert!(renews.as_str().unwrap().ends_with("-08T00:00:00Z"));
    let unused = |limit| json!({ "limit": limit, "used": 0 });
    let expected = json!({
        "plan": "free",
        "requests": unused(5),
        "streams": unused(2),
        "tokens": unused(1_000),
        "budget": unused(100_000),
    });
    assert_eq!(usage, expected);
}

#[test]
fn bad_flags_are_refused_with_advice() {
    for (flags, advice) in [
        ("--redis localhost", "redis://"),
        ("--postgres localhost", "postgres://"),
        ("--redis a --postgres b", "cannot be used with"),
        ("--model 127.0.0.1:4000", "http://127.0.0.1:4000"),
    ] {
        let output = Example::command("gateway").args(flags.split(' ')).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && message.contains(advice), "{flags}: {message}");
    }
}
