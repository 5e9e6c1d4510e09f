//! The replicas share one pace to the model, and obey its `Retry-After`.

use std::time::{Duration, Instant};

use futures_util::future::join_all;

use super::{Backend, Gateway, PROMPT, error, number};
use crate::support::{Port, until};

on_backends! {
    async fn calls_wait_for_their_turn(backend) {
        let gateway = Gateway::with(backend, &["--pace", "5/s burst 1"], &[]);
        let started = Instant::now();
        let replies = join_all((0..6).map(|n| gateway.count(n, "pro-key", 0, 1))).await;
        assert!(replies.iter().all(|reply| reply.status == 200), "{replies:?}");
        assert!(started.elapsed() >= Duration::from_secs(1));
    }

    async fn a_call_whose_turn_is_far_off_is_refused_and_costs_no_tokens(backend) {
        let gateway = Gateway::with(backend, &["--pace", "1/hour"], &[]);
        assert_eq!(gateway.count(0, "pro-key", 1, 500).await.status, 200);
        let refusal = gateway.count(1, "pro-key", 1, 500).await;
        error(&refusal, 503, "model_busy");
        assert!((3_500..=3_600).contains(&number(&refusal, "retry-after")));
        assert_eq!(number(&refusal, "x-ratelimit-limit-tokens"), 100_000);
        gateway.until_used("pro-key", "budget", PROMPT + 1).await;
    }

    async fn the_models_tokens_are_reserved_and_then_settled_to_what_was_used(backend) {
        let gateway = Gateway::with(backend, &["--pace-tokens", "1000/day"], &[]);
        let running = gateway.stream(0, "pro-key", 900).await;
        error(&gateway.count(1, "pro-key", 1, 500).await, 503, "model_busy");
        drop(running);
        until("there is room", async || gateway.count(1, "pro-key", 1, 500).await.status == 200).await;
    }

    async fn a_short_retry_after_is_waited_out(backend) {
        let gateway = Gateway::with(backend, &[], &["--mock-quota", "1/2s"]);
        let replies = join_all((0..2).map(|n| gateway.count(n, "pro-key", 1, 500))).await;
        assert!(replies.iter().all(|reply| reply.body == "1\n"), "{replies:?}");
        gateway.until_used("pro-key", "budget", 2 * (PROMPT + 1)).await;
    }
}

on_backends! {
    [redis, postgres]

    async fn a_retry_after_that_one_replica_gets_pauses_the_other(backend) {
        let mut gateway = Gateway::with(backend, &[], &["--mock-quota", "1/5m"]);
        assert_eq!(gateway.count(0, "pro-key", 1, 1).await.status, 200);
        error(&gateway.count(0, "pro-key", 1, 1).await, 503, "model_busy");

        // The model goes with the first replica, so a call from the second would end in a 502.
        gateway.replicas.remove(0);
        let refusal = gateway.count(0, "pro-key", 1, 1).await;
        error(&refusal, 503, "model_busy");
        assert!((200..=300).contains(&number(&refusal, "retry-after")));
    }
}

#[tokio::test]
async fn a_model_that_is_down_costs_no_tokens() {
    let closed = Port::free();
    let url = format!("http://127.0.0.1:{}", closed.number);
    let gateway = Gateway::with(Backend::memory(), &["--model", &url], &[]);
    error(&gateway.count(0, "free-key", 1, 500).await, 502, "model_failed");
    assert_eq!(gateway.used(0, "free-key", "budget").await, 0);
}

#[tokio::test]
async fn a_client_that_leaves_before_its_turn_pays_no_tokens() {
    let gateway = Gateway::with(Backend::memory(), &["--pace", "1/10s"], &[]);
    assert_eq!(gateway.count(0, "pro-key", 0, 0).await.status, 200);
    tokio::select! {
        _ = gateway.stream(0, "pro-key", 500) => panic!("it did not wait"),
        () = gateway.until_used("pro-key", "budget", 2 * PROMPT + 500) => {}
    }
    gateway.until_used("pro-key", "budget", PROMPT).await;
    gateway.until_used("pro-key", "streams", 0).await;
}
