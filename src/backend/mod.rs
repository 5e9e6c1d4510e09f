//! The backends, each of which applies a set of charges atomically.

#[cfg(any(feature = "redis", feature = "postgres", feature = "postgres-sqlx-09"))]
mod address;
#[cfg(any(feature = "redis", feature = "postgres", feature = "postgres-sqlx-09"))]
mod credentials;
#[cfg(feature = "test-util")]
mod faulty;
mod memory;
#[cfg(any(feature = "postgres", feature = "postgres-sqlx-09"))]
mod postgres;
#[cfg(feature = "redis")]
mod redis;
pub(crate) mod remote;
mod room;
pub(crate) mod store;

#[cfg(feature = "test-util")]
pub use faulty::FaultyBackend;
pub use memory::MemoryBackend;
pub(crate) use memory::{DEFAULT_MAX_KEYS, MemoryCounters};
#[cfg(any(feature = "postgres", feature = "postgres-sqlx-09"))]
pub use postgres::{PostgresBackend, PostgresBuilder, PostgresCredentials};
pub(crate) use room::RoomListener;
pub(crate) use sealed::{Built, Counters, IntoCounters};
#[cfg(fuzzing)]
pub(crate) use store::exercise_store;
pub use store::{Store, StoreBackend, StoreBatch, StoreBuilder, StoreError, StoreWrite};

#[cfg(all(feature = "redis", fuzzing))]
pub(crate) use self::redis::exercise_reply;
#[cfg(feature = "redis")]
pub use self::redis::{RedisBackend, RedisBuilder, RedisCredentials};

/// Where a [`Limiter`](crate::Limiter) keeps its counters: a [`MemoryBackend`], a [`StoreBackend`]
/// or, with their features, a `RedisBackend` or a `PostgresBackend`.
///
/// All but the first are *shared* backends: replicas count in them together, and they can fail. The
/// [guide](crate::guide::operations) says what happens then.
///
/// The trait is sealed, so that operations can be added to it. To count somewhere else, implement
/// [`Store`].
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
        Remote(RemoteCounters),
    }
}
