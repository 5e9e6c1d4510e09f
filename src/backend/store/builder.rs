//! The settings of a backend on a store.

use std::sync::{Mutex, PoisonError};
use std::{fmt, time::Duration};

use super::driver::StoreDriver;
use super::thread::{AnyStore, StoreThread};
use super::{Store, StoreBackend};
use crate::backend::remote::{Pipeline, Settings};
use crate::clock::Clock;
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

    /// What the name of every stored counter begins with: `quota` by default. Backends with one
    /// prefix share counters.
    ///
    /// It is 1 to 128 visible ASCII characters, without braces.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.settings.prefix = prefix.into();
        self
    }

    /// The longest that a request waits for the store, queueing included: 200 ms by default, and
    /// from 1 ms to 1 minute. After that, the [failure policy](crate::OnFailure) decides.
    ///
    /// A request may wait for the batch before its own, so make this at least two and a half times
    /// as long as a small update takes.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.settings.deadline = deadline;
        self
    }

    /// How many decisions may wait for the store: 8,192 by default, and from 1 to 2^24. Requests
    /// past it are limited locally or rejected, and never allowed. [Settlements](crate::Settlement)
    /// have their own queue.
    pub fn queue_length(mut self, queue_length: usize) -> Self {
        self.settings.queue_length = queue_length;
        self
    }

    /// How long the store keeps this process's units [in flight](crate::Quota::in_flight) without
    /// hearing from it: 30 seconds by default, and from 100 ms to 24 hours.
    ///
    /// The lease is renewed, so it does not bound how long a request runs. It bounds how long a
    /// crashed replica's units stay held.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = lease;
        self
    }

    /// Decides by this clock, such as a test's [`ManualClock`](crate::ManualClock), and not by the time
    /// that the store gives. Expiries are still in the store's time.
    pub fn clock(mut self, clock: impl Into<Clock>) -> Self {
        self.settings.supplied_clock = Some(clock.into());
        self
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
