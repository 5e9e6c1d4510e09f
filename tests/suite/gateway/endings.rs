//! What is charged when a stream, a client, a replica or the backend ends.

use std::time::Instant;

use super::{Backend, Gateway, PROMPT, error, number};
use crate::support::{Postgres, Server, until};

on_backends! {
    async fn a_stream_that_ends_is_charged_what_it_used(backend) {
        let gateway = Gateway::start(backend);
        let reply = gateway.count(1, "free-key", 3, 900).await;
        assert_eq!(reply.body, "1\n2\n3\n");
        assert_eq!(number(&reply, "x-ratelimit-remaining-tokens"), 1_000 - PROMPT - 900);
        assert_eq!(number(&reply, "x-ratelimit-remaining-streams"), 1);

        gateway.until_used("free-key", "budget", PROMPT + 3).await;
        until("the minute is settled", async || gateway.used(0, "free-key", "tokens").await <= PROMPT + 3).await;
        gateway.until_used("free-key", "streams", 0).await;
    }

    async fn a_client_that_leaves_is_charged_what_was_sent(backend) {
        let (gateway, started) = (Gateway::start(backend), Instant::now());
        let read = gateway.stream(1, "pro-key", 9_000).await.read(3).await;
        until("it is settled", async || gateway.used(0, "pro-key", "budget").await < 9_000).await;
        let sent = gateway.used(0, "pro-key", "budget").await - PROMPT;
        assert!(read >= 3 && (read..=started.elapsed().as_millis() as u64 / 100).contains(&sent), "{sent}");
        gateway.until_used("pro-key", "streams", 0).await;
    }
}

on_backends! {
    [redis, postgres]

    async fn a_sigterm_loses_no_charge_and_frees_every_slot(backend) {
        let mut gateway = Gateway::start(backend);
        let mut endless = gateway.stream(1, "pro-key", 9_000).await;
        let mut short = gateway.stream(1, "pro-key", 5).await;
        gateway.replica(1).terminate();
        assert_eq!(short.read(u64::MAX).await, 5);
        let read = endless.read(u64::MAX).await;
        assert!(gateway.replicas[1].wait().success());

        // With no waiting, since the replica had the backend's word before it left.
        assert_eq!(gateway.used(0, "pro-key", "streams").await, 0);
        let sent = gateway.used(0, "pro-key", "budget").await - 2 * PROMPT - 5;
        // The last token may have been counted and not yet written.
        assert!(read > 0 && (read..=read + 1).contains(&sent), "{read} were read, of {sent}");
    }
}

#[tokio::test]
async fn with_no_server_a_sigterm_lets_a_stream_finish() {
    let mut gateway = Gateway::start(Backend::memory());
    let mut stream = gateway.stream(0, "free-key", 5).await;
    gateway.replica(0).terminate();
    assert_eq!(stream.read(u64::MAX).await, 5);
    assert!(gateway.replicas[0].wait().success());
}

async fn outage(backend: Backend, stop_the_server: impl FnOnce()) {
    let gateway = Gateway::start(backend);
    assert_eq!(gateway.count(0, "pro-key", 1, 1).await.status, 200);
    gateway.until_used("pro-key", "budget", PROMPT + 1).await;

    stop_the_server();
    for replica in 0..2 {
        error(&gateway.usage_reply(replica, "pro-key").await, 503, "unavailable");
    }
    // Each replica goes on at half of the plan, and claims to know no usage.
    let reply = gateway.count(0, "free-key", 1, 400).await;
    assert_eq!((&*reply.body, &*reply.header("x-ratelimit-remaining-budget")), ("1\n", ""));
    error(&gateway.count(0, "free-key", 1, 600).await, 503, "unavailable");
    let _running = gateway.stream(1, "free-key", 400).await;
    let refusal = gateway.count(1, "free-key", 1, 1).await;
    assert!(error(&refusal, 429, "rate_limited").ends_with("streams"));
}

#[tokio::test]
async fn without_redis_usage_fails_and_limits_go_on() {
    let mut server = Server::start();
    outage(Backend::at("--redis", server.url()), || server.kill()).await;
}

#[tokio::test]
async fn without_postgres_usage_fails_and_limits_go_on() {
    let mut server = Postgres::with("fsync = off");
    outage(Backend::at("--postgres", server.url()), || server.crash()).await;
}
