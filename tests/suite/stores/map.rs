//! A store in memory, which can be given a flaw.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tower_quota::{Store, StoreBatch, StoreError};

use crate::support::block_until;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Flaw {
    /// Allowed, since the last try counts.
    FirstTriesStaleValues,
    LocksNothing,
    LocksOnlyRowsThatExist,
    WritesOnlySomeKeys,
    WritesNothing,
    RoundsExpiriesDown,
    KeepsTheFirstExpiry,
    CutsValuesShort,
    CutsKeysShort,
    ReturnsKeysInUpperCase,
    CountsMillisAsMicros,
    NeverApplies,
    Fails,
    Panics,
    Hangs,
    BlocksItsThread,
}

type Rows = BTreeMap<String, (Vec<u8>, SystemTime)>;

/// Clones share everything.
#[derive(Clone, Default)]
pub(super) struct Map(Arc<Shared>);

#[derive(Default)]
struct Shared {
    rows: Mutex<Rows>,
    transaction: Arc<tokio::sync::Mutex<()>>,
    flaw: Mutex<Option<Flaw>>,
    updates: AtomicU32,
}

impl Map {
    pub(super) fn with(flaw: Flaw) -> Self {
        let map = Self::default();
        map.set_flaw(Some(flaw));
        map
    }

    pub(super) fn set_flaw(&self, flaw: Option<Flaw>) {
        *self.0.flaw.lock().unwrap() = flaw;
    }

    /// Updates wait until the guard is dropped.
    pub(super) fn hold(&self) -> impl Sized + use<> {
        self.0.transaction.clone().try_lock_owned().unwrap()
    }

    pub(super) fn updates(&self) -> u32 {
        self.0.updates.load(SeqCst)
    }

    pub(super) fn values(&self) -> Vec<(String, Vec<u8>)> {
        let rows = self.rows();
        let values = rows.iter().map(|(key, (value, _))| (key.clone(), value.clone()));
        values.filter(|(_, value)| !value.is_empty()).collect()
    }

    pub(super) fn put(&self, key: &str, value: Vec<u8>) {
        self.rows().get_mut(key).unwrap().0 = value;
    }

    pub(super) fn is_alone(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    fn has(&self, flaw: Flaw) -> bool {
        *self.0.flaw.lock().unwrap() == Some(flaw)
    }

    fn rows(&self) -> MutexGuard<'_, Rows> {
        self.0.rows.lock().unwrap()
    }

    fn row_key(&self, key: &str) -> String {
        key.chars().take(if self.has(Flaw::CutsKeysShort) { 255 } else { usize::MAX }).collect()
    }

    fn read(&self, key: &str, now: SystemTime) -> Option<(String, Vec<u8>)> {
        let (value, _) = self.rows().get(&self.row_key(key)).filter(|(_, end)| *end > now)?.clone();
        Some((
            if self.has(Flaw::ReturnsKeysInUpperCase) {
                key.to_uppercase()
            } else {
                key.to_owned()
            },
            value,
        ))
    }

    fn write(&self, key: &str, mut value: Vec<u8>, mut expires: SystemTime) {
        if self.has(Flaw::CutsValuesShort) {
            value.truncate(65_535);
        } else if self.has(Flaw::RoundsExpiriesDown) {
            expires = UNIX_EPOCH + Duration::from_secs(since_epoch(expires).as_secs());
        } else if self.has(Flaw::KeepsTheFirstExpiry) {
            expires = self.rows().get(key).map_or(expires, |(_, first)| *first);
        }
        self.rows().insert(self.row_key(key), (value, expires));
    }
}

fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap()
}

impl Store for Map {
    async fn update(&mut self, batch: &StoreBatch) -> Result<(), StoreError> {
        self.0.updates.fetch_add(1, SeqCst);
        block_until("the store is mended", || !self.has(Flaw::BlocksItsThread));
        let flaw = *self.0.flaw.lock().unwrap();
        let is_locking = match flaw {
            Some(Flaw::Fails) => return Err("the disk is full".into()),
            Some(Flaw::Panics) => panic!("as the test asked"),
            Some(Flaw::Hangs) => std::future::pending().await,
            Some(Flaw::NeverApplies) => return Ok(()),
            Some(Flaw::LocksNothing) => false,
            Some(Flaw::LocksOnlyRowsThatExist) => self.rows().contains_key(&batch.keys()[0]),
            _ => true,
        };
        let _lock = if is_locking { Some(self.0.transaction.lock().await) } else { None };

        let mut now = SystemTime::now();
        if self.has(Flaw::CountsMillisAsMicros) {
            now = UNIX_EPOCH + since_epoch(now) / 1_000;
        } else if self.has(Flaw::FirstTriesStaleValues) {
            batch.apply(now, [("", ""); 0])?;
        }
        let mut writes =
            batch.apply(now, batch.keys().iter().filter_map(|key| self.read(key, now)))?;
        match flaw {
            Some(Flaw::WritesOnlySomeKeys) => writes.truncate(1_000),
            Some(Flaw::WritesNothing) => writes.clear(),
            _ => {}
        }
        writes.into_iter().for_each(|write| self.write(write.key, write.value, write.expires));
        Ok(())
    }
}
