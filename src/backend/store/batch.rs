//! What a store is asked to do.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::StoreError;
use crate::clock::{self, Micros};
use crate::error::quoted;

/// In the year 2255, which any store's type for a time can hold. Only a damaged value comes near it.
const LATEST_EXPIRY: Micros = 1 << 53;

/// The keys of one [`Store::update`](super::Store::update), and the work to be done on their values.
pub struct StoreBatch {
    keys: Vec<String>,
    work: Box<Work>,
}

/// From the store's time and a value for each key, which is empty if there is none.
type Work = dyn Fn(Micros, &[&[u8]]) -> Vec<Change> + Send + Sync;

/// A value for a store to keep, in place of any that its key has.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreWrite<'a> {
    /// One of the batch's keys.
    pub key: &'a str,
    /// Any bytes, up to about 64 KiB. An empty value means the same as none, so a store may delete
    /// the key in place of writing it.
    pub value: Vec<u8>,
    /// When the value may be removed. It is later than the time that the store gave.
    pub expires: SystemTime,
}

/// A [`StoreWrite`], as the work gives it.
#[derive(Clone)]
pub(crate) struct Change {
    pub(crate) key_index: usize,
    pub(crate) value: Vec<u8>,
    /// From the store's time.
    pub(super) lifetime: Micros,
}

/// What the work found the last time that it was applied, which is the time that counts.
pub(super) struct Finding<T>(Arc<Mutex<Option<T>>>);

impl<T> Finding<T> {
    pub(super) fn take(&self) -> Option<T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl StoreBatch {
    /// The keys must be sorted and distinct.
    pub(super) fn new<T: Send + 'static>(
        keys: Vec<String>,
        work: impl Fn(Micros, &[&[u8]]) -> (Vec<Change>, T) + Send + Sync + 'static,
    ) -> (Self, Finding<T>) {
        let latest = Arc::new(Mutex::new(None));
        let finding = Finding(latest.clone());
        let work = Box::new(move |now, values: &[&[u8]]| {
            let (changes, found) = work(now, values);
            *latest.lock().unwrap_or_else(PoisonError::into_inner) = Some(found);
            changes
        });
        (Self { keys, work }, finding)
    }

    /// The keys to lock and read: from 1 to 2,111 distinct ones, sorted by their bytes. Each names
    /// one counter.
    ///
    /// Each is at most 300 visible ASCII characters. Letter case matters.
    pub fn keys(&self) -> &[String] {
        &self.keys
    }

    /// Decides the batch's requests, and returns what to write, in the order of the keys.
    ///
    /// `found` is the keys that have a value, with that value, in any order. One that has expired may
    /// be given or left out. `now` is the store's time, read after any locks were taken. A store that
    /// has no clock gives the system's.
    ///
    /// It does no I/O, and may be called again after a conflict. Then store only the writes of the
    /// last call, since its decisions are the ones that the requests get.
    ///
    /// # Errors
    ///
    /// If a key is not one of the batch's, as when the store has padded it or changed its case.
    pub fn apply<K: AsRef<str>, V: AsRef<[u8]>>(
        &self,
        now: SystemTime,
        found: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Vec<StoreWrite<'_>>, StoreError> {
        let found: Vec<_> = found.into_iter().collect();
        let mut values = vec![&[][..]; self.keys.len()];
        for (key, value) in &found {
            let key = key.as_ref();
            let index = self.keys.binary_search_by(|known| known.as_str().cmp(key));
            let unknown = |_| format!("it read the key {}, which was not asked for", quoted(key));
            values[index.map_err(unknown)?] = value.as_ref();
        }
        let now = clock::since_epoch(now);
        let write = |Change { key_index, value, lifetime }| {
            let expires = now.saturating_add(lifetime).min(LATEST_EXPIRY);
            let expires = UNIX_EPOCH + Duration::from_micros(expires);
            StoreWrite { key: &self.keys[key_index], value, expires }
        };
        Ok((self.work)(now, &values).into_iter().map(write).collect())
    }
}

impl Change {
    /// Its lifetime is not 0, which a store that expires keys by itself might refuse.
    pub(super) fn removal(key_index: usize) -> Self {
        Self { key_index, value: Vec::new(), lifetime: clock::SECOND }
    }
}

impl fmt::Debug for StoreBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreBatch").field("keys", &self.keys).finish_non_exhaustive()
    }
}
