//! The settings of a backend on a store.

use std::fmt;
use std::sync::{Mutex, PoisonError};

use super::driver::StoreDriver;
use super::thread::{AnyStore, StoreThread};
use super::{Store, StoreBackend};
use crate::backend::remote::{Pipeline, Settings, shared_options};
use crate::error::Error;

/// The settings of a [`StoreBackend`]. They are checked by [`connect`](Self::connect) or
/// [`connect_lazy`](Self::connect_lazy).
#[must_use]
pub struct StoreBuilder {
    name: String,
    /// The mutex is never locked. It makes the builder `Sync`, which a store need not be.
    store: Mutex<Box<dyn AnyStore>>,
    settings: Settings,
}

impl StoreBuilder {
    /// `name` is what messages call the store.
    pub(in crate::backend) fn new(name: String, store: impl Store, settings: Settings) -> Self {
        Self { name, store: Mutex::new(Box::new(store)), settings }
    }

    shared_options! {
        deadline: "A request may wait for the batch before its own, so make this at least two and a half \
            times as long as a small update takes.",
        clock: "Expiries are still in the store's time.",
    }

    /// Proves that the store can count, by writing a value and reading it back.
    ///
    /// Dropping the future abandons the attempt, though an update that has begun goes on.
    ///
    /// # Errors
    ///
    /// If a setting is invalid, or the store fails, is too slow or does not keep the value.
    pub async fn connect(self) -> Result<StoreBackend, Error> {
        let backend = self.connect_lazy()?;
        backend.0.connect().await?;
        Ok(backend)
    }

    /// Leaves the store alone until its first use, so that the service can start during an outage.
    ///
    /// # Errors
    ///
    /// If a setting is invalid, or no thread can be started.
    pub fn connect_lazy(self) -> Result<StoreBackend, Error> {
        let Self { name, store, settings } = self;
        settings.check()?;
        let store = store.into_inner().unwrap_or_else(PoisonError::into_inner);
        let thread = StoreThread::start(name, store, settings.deadline)?;
        Pipeline::new(StoreDriver { thread, settings }).map(StoreBackend)
    }
}

impl fmt::Debug for StoreBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreBuilder").field("settings", &self.settings).finish_non_exhaustive()
    }
}
