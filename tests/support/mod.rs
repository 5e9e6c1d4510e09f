//! Servers and helpers that the test binaries share. Everything listens on loopback.

#![allow(dead_code, unused_imports, reason = "each binary uses a part")]

mod bouncer;
mod cluster;
mod example;
mod logs;
mod port;
mod postgres;
mod proxy;
mod relay;
mod server;
#[path = "../../examples/sqlite/store.rs"]
mod sqlite;
mod wait;

use std::time::{Duration, Instant};

pub(crate) use bouncer::PgBouncer;
pub(crate) use cluster::Cluster;
pub(crate) use example::{Example, Reply, send};
pub(crate) use logs::Logs;
pub(crate) use port::Port;
pub(crate) use postgres::{Postgres, postgres_url};
pub(crate) use proxy::Twemproxy;
pub(crate) use relay::Relay;
pub(crate) use server::Server;
pub(crate) use sqlite::SqliteStore;
use tower_quota::{Algorithm, Limit, Limiter, PostgresBuilder, Quota, RedisBuilder};
pub(crate) use wait::{PATIENCE, block_until, until};

pub(crate) const ALGORITHMS: [Algorithm; 5] = [
    Algorithm::TokenBucket,
    Algorithm::FixedWindow,
    Algorithm::AlignedWindow,
    Algorithm::SlidingWindow,
    Algorithm::SlidingLog,
];

pub(crate) fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

pub(crate) fn limit(text: &str) -> Limit {
    named("limit", text)
}

pub(crate) fn named(name: &str, text: &str) -> Limit {
    Limit::new(name, quota(text)).unwrap()
}

/// The command that the operations page gives for the user `limiter`, whose password is `secret`.
pub(crate) fn documented_acl() -> &'static str {
    let page = include_str!("../../docs/operations.md");
    page.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap()
}

pub(crate) fn seconds(seconds: f64) -> Duration {
    Duration::from_micros((seconds * 1e6).round() as u64)
}

/// A limiter that never falls back because the machine is busy, and always asks Redis.
pub(crate) async fn patient(redis: RedisBuilder) -> Limiter {
    let backend = redis.deadline(PATIENCE).connect().await.unwrap();
    Limiter::builder(backend).denial_cache(Duration::ZERO).build()
}

/// The same, on Postgres.
pub(crate) async fn patient_on(postgres: PostgresBuilder) -> Limiter {
    let backend = postgres.deadline(PATIENCE).connect().await.unwrap();
    Limiter::builder(backend).denial_cache(Duration::ZERO).build()
}

/// A request that races a connection's closing is in doubt, and falls back. All backends share one
/// thread, so once another has made some round trips, that thread has seen every earlier closing.
pub(crate) async fn closings_are_noticed() {
    patient(Server::shared().backend()).await;
}

/// Runs a seeded property `rounds` times or, if `FUZZ_SECONDS` is set, for that long.
pub(crate) fn seeds(rounds: u64) -> impl Iterator<Item = u64> {
    let long_run = std::env::var("FUZZ_SECONDS").ok().map(|time| seconds(time.parse().unwrap()));
    let started = Instant::now();
    (0..).take_while(move |&seed| long_run.map_or(seed < rounds, |time| started.elapsed() < time))
}
