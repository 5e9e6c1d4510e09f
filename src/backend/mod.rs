//! The backends, each of which applies a set of charges atomically.

#[cfg(feature = "test-util")]
mod faulty;
#[cfg(feature = "test-util")]
mod faulty_leases;
mod memory;
#[cfg(feature = "redis")]
mod redis;
#[cfg_attr(not(feature = "redis"), allow(dead_code, reason = "no remote backend is built"))]
pub(crate) mod remote;

#[cfg(feature = "test-util")]
pub use faulty::FaultyBackend;
pub use memory::MemoryBackend;
pub(crate) use memory::{DEFAULT_MAX_KEYS, Found, MemoryCounters};
pub(crate) use sealed::{Built, Counters, IntoCounters};

#[cfg(all(feature = "redis", fuzzing))]
pub(crate) use self::redis::exercise_reply;
#[cfg(feature = "redis")]
pub use self::redis::{RedisBackend, RedisBuilder, RedisCredentials};

/// Where a [`Limiter`](crate::Limiter) keeps its counters: a [`MemoryBackend`] or, with the `redis`
/// feature, a `RedisBackend`.
///
/// The trait is sealed, so that operations can be added to it.
pub trait Backend: IntoCounters {}

#[allow(unreachable_pub, reason = "a supertrait of a public trait must be public")]
mod sealed {
    use super::MemoryCounters;
    use super::remote::RemoteCounters;

    pub trait IntoCounters {
        fn into_counters(self) -> Built;
    }

    /// Keeps [`Counters`] out of the public trait's signature.
    #[derive(Debug)]
    pub struct Built(pub(crate) Counters);

    #[derive(Debug)]
    pub(crate) enum Counters {
        Memory(MemoryCounters),
        #[cfg_attr(not(feature = "redis"), allow(dead_code, reason = "no remote backend is built"))]
        Remote(RemoteCounters),
    }
}
