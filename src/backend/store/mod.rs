//! Counters in any [`Store`], which keeps bytes and knows nothing of what they mean.
//!
//! The remote pipeline's batches come to the [`driver`]. It makes each a [`batch`] for the store's own
//! [`thread`]. There the store reads the values, the [`checks`] run on them as a [`rate`] or as units
//! [`in_flight`], and the store writes back what changed.

mod batch;
mod builder;
mod checks;
#[cfg(feature = "test-util")]
mod conformance;
mod driver;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod in_flight;
mod rate;
mod thread;
mod value;

use std::sync::Arc;

pub use batch::{StoreBatch, StoreWrite};
pub use builder::StoreBuilder;
#[cfg(test)]
pub(crate) use checks::BatchChecks;
#[cfg(feature = "test-util")]
pub use conformance::check_store;
use driver::StoreDriver;
#[cfg(fuzzing)]
pub(crate) use fuzz::exercise_store;
#[cfg(feature = "test-util")]
pub(super) use {in_flight::Holders, value::Value};

use super::remote::{Pipeline, RemoteCounters};
use super::{Backend, Built, Counters, IntoCounters};
use crate::error::Error;

/// Why a [`Store`] failed. Its message is logged and shown by `health()`, so it must hold no password.
pub type StoreError = Box<dyn std::error::Error + Send + Sync>;

/// A place that keeps bytes under text keys, and can change several keys atomically.
///
/// That is enough for a [`StoreBackend`] to count every kind of quota. The [guide](crate::guide::stores) shows how,
/// and `test_util::check_store` tests an implementation.
///
/// ```
/// use std::{collections::HashMap, time::SystemTime};
/// use tower_quota::{Limit, Limiter, Quota, Store, StoreBackend, StoreBatch, StoreError};
///
/// /// It needs no lock, since nobody else can reach the map.
/// struct Map(HashMap<String, (Vec<u8>, SystemTime)>);
///
/// impl Store for Map {
///     async fn update(&mut self, batch: &StoreBatch) -> Result<(), StoreError> {
///         let now = SystemTime::now();
///         self.0.retain(|_, (_, expires)| *expires > now);
///         let found = batch.keys().iter().filter_map(|key| Some((key, &self.0.get(key)?.0)));
///         for write in batch.apply(now, found)? {
///             self.0.insert(write.key.into(), (write.value, write.expires));
///         }
///         Ok(())
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower_quota::Error> {
/// let limiter = Limiter::new(StoreBackend::connect(Map(HashMap::new())).await?);
/// let exports = Limit::new("exports", Quota::per_day(1))?;
/// assert!(limiter.check(&exports, "ada").await.is_admitted());
/// assert!(!limiter.check(&exports, "ada").await.is_admitted());
/// # Ok(())
/// # }
/// ```
pub trait Store: Send + 'static {
    /// Reads the batch's keys, gives their values to [`StoreBatch::apply`], and stores the writes that
    /// it returns.
    ///
    /// - **It is atomic.** Nobody may write any of the keys between the reading and the writing, even
    ///   one that has no value yet, and either all of the writes land or none. Lock the keys in their
    ///   order, or detect a conflict and start again.
    /// - **It writes at most once.** If it is not known whether the writes landed, return an error.
    /// - **Values last** until their expiry. From then on they may be removed at any time.
    ///
    /// It runs on a thread that belongs to this store, in a Tokio runtime of its own, so it may block.
    /// If it has not ended two seconds after the backend's deadline, the future is dropped.
    ///
    /// # Errors
    ///
    /// An error, a panic and a late answer all leave the batch's requests to the
    /// [failure policy](crate::OnFailure). The store is then called again as usual, and should reconnect.
    fn update(&mut self, batch: &StoreBatch) -> impl Future<Output = Result<(), StoreError>>;
}

/// Counts in a [`Store`].
///
/// The store gets one batch at a time, made of the requests that came while it worked on the last.
/// Outages and overload are handled as on [every shared backend](crate::guide::operations). Clones
/// share the store.
#[derive(Clone, Debug)]
pub struct StoreBackend(Arc<Pipeline<StoreDriver>>);

impl StoreBackend {
    /// Starts on the store, with the default settings.
    ///
    /// Dropping the future abandons the attempt, though an update that has begun goes on.
    ///
    /// # Errors
    ///
    /// As [`StoreBuilder::connect`].
    pub async fn connect(store: impl Store) -> Result<Self, Error> {
        Self::builder(store).connect().await
    }

    /// Settings for the store.
    pub fn builder(store: impl Store) -> StoreBuilder {
        StoreBuilder::new(name_of(&store), store, Default::default())
    }
}

/// What messages call a store: its type, without the path or the parameters.
fn name_of(store: &impl Store) -> String {
    let path = std::any::type_name_of_val(store).split('<').next().unwrap_or_default();
    format!("the store {}", path.rsplit("::").next().unwrap_or(path))
}

impl Backend for StoreBackend {}

impl IntoCounters for StoreBackend {
    fn into_counters(self) -> Built {
        Built(Counters::Remote(RemoteCounters::new(self.0)))
    }
}
