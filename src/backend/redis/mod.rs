//! Counters in Redis.
//!
//! The remote pipeline's batches come to the [`driver`], which makes them script [`call`]s ([`wire`],
//! [`reply`]) on a [`node`] of the [`deployment`].

mod access;
mod builder;
mod call;
#[cfg(feature = "redis-cluster")]
mod cluster;
mod credentials;
mod deployment;
mod driver;
mod group;
mod node;
#[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
mod race;
mod reply;
mod routing;
mod script;
#[cfg(feature = "redis-sentinel")]
mod sentinel;
mod settings;
#[cfg(feature = "redis-cluster")]
mod slots;
mod url;
mod wire;

use std::sync::Arc;

pub use builder::RedisBuilder;
pub use credentials::RedisCredentials;
use deployment::Target;
use driver::RedisDriver;
#[cfg(fuzzing)]
pub(crate) use reply::exercise_reply;

use super::remote::{Pipeline, RemoteCounters};
use super::{Backend, Built, Counters, IntoCounters};
use crate::error::Error;

/// Counts in Redis 6.2 or later, or in Valkey, so that every replica shares one budget.
///
/// A decision takes one round trip, however many limits it has, and decisions that arrive together
/// share it. Clones share the connection and the denial cache. The I/O runs on one thread that all
/// backends share, so a limiter works on any runtime, or on none.
///
/// URLs take the forms `redis://[user][:password@]host[:port][/db]`, `rediss://…` for TLS, and
/// `redis+unix:///path[?db=1&user=name&pass=secret]`.
///
/// ```no_run
/// use tower_quota::{Limiter, OnFailure, RedisBackend};
///
/// # async fn start() -> Result<(), tower_quota::Error> {
/// let backend = RedisBackend::connect("redis://cache").await?;
/// let limiter = Limiter::builder(backend).on_failure(OnFailure::local().replicas(3)).build();
/// assert!(!limiter.health().is_degraded());
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct RedisBackend(Arc<Pipeline<RedisDriver>>);

impl RedisBackend {
    /// Connects to one server, with the default settings.
    ///
    /// Dropping the future abandons the attempt.
    ///
    /// # Errors
    ///
    /// As [`RedisBuilder::connect`].
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, Error> {
        Self::builder(url).connect().await
    }

    /// Settings for one server.
    pub fn builder(url: impl AsRef<str>) -> RedisBuilder {
        RedisBuilder::new(Target::Url(url.as_ref().to_owned()))
    }

    /// Settings for the server of the application's deadpool-redis 0.23 pool.
    ///
    /// The pool's manager makes one connection, which is kept and does not count towards the pool's
    /// size.
    pub fn deadpool(pool: &deadpool_redis::Pool) -> RedisBuilder {
        RedisBuilder::new(Target::Pool(pool.clone()))
    }

    /// Settings for a Redis Cluster, given the URLs of some of its nodes.
    ///
    /// Limits on one key are charged atomically. Limits on different keys are charged key by key, a
    /// round trip for each, and given back on a denial: never too many, but a concurrent request may
    /// be refused meanwhile.
    #[cfg(feature = "redis-cluster")]
    pub fn cluster(urls: impl IntoIterator<Item: AsRef<str>>) -> RedisBuilder {
        RedisBuilder::new(Target::Cluster(owned(urls)))
    }

    /// Settings for whichever server the sentinels at these URLs call the primary of `master_name`.
    ///
    /// Credentials in the URLs are the sentinels'. Give the data nodes' with
    /// [`username`](RedisBuilder::username) and [`password`](RedisBuilder::password). The data
    /// nodes are reached over TLS if the sentinels are.
    #[cfg(feature = "redis-sentinel")]
    pub fn sentinel(
        urls: impl IntoIterator<Item: AsRef<str>>,
        master_name: impl AsRef<str>,
    ) -> RedisBuilder {
        let master_name = master_name.as_ref().trim().to_owned();
        RedisBuilder::new(Target::Sentinel { urls: owned(urls), master_name })
    }
}

#[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
fn owned(urls: impl IntoIterator<Item: AsRef<str>>) -> Vec<String> {
    urls.into_iter().map(|url| url.as_ref().to_owned()).collect()
}

impl Backend for RedisBackend {}

impl IntoCounters for RedisBackend {
    fn into_counters(self) -> Built {
        Built(Counters::Remote(RemoteCounters::new(self.0)))
    }
}
