//! A store on SQLite.

use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use rusqlite::{Connection, OptionalExtension, TransactionBehavior};
use tower_quota::{Store, StoreBatch, StoreError};

pub(crate) struct SqliteStore(Connection);

impl SqliteStore {
    pub(crate) fn open(path: impl AsRef<Path>) -> rusqlite::Result<Self> {
        let connection = Connection::open(path)?;
        connection.execute_batch(
            "PRAGMA journal_mode = WAL;
             CREATE TABLE IF NOT EXISTS quota (key TEXT PRIMARY KEY, value BLOB NOT NULL, expires INTEGER NOT NULL);
             CREATE INDEX IF NOT EXISTS quota_by_expiry ON quota (expires);",
        )?;
        Ok(Self(connection))
    }
}

impl Store for SqliteStore {
    // It blocks, which is fine: a store has a thread to itself.
    async fn update(&mut self, batch: &StoreBatch) -> Result<(), StoreError> {
        // This locks the whole file, so keys that have no row yet are locked too.
        let transaction = self.0.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let now = SystemTime::now();

        let mut found = Vec::new();
        for key in batch.keys() {
            let mut select = transaction
                .prepare_cached("SELECT CAST(value AS BLOB) FROM quota WHERE key = ?")?;
            let value: Option<Vec<u8>> = select.query_row([key], |row| row.get(0)).optional()?;
            found.extend(value.map(|value| (key, value)));
        }
        for write in batch.apply(now, found)? {
            let mut replace = transaction.prepare_cached("REPLACE INTO quota VALUES (?, ?, ?)")?;
            replace.execute((write.key, write.value, micros(write.expires)?))?;
        }

        // Deleting more rows than a batch can add keeps the file from growing.
        let sweep =
            "DELETE FROM quota WHERE key IN (SELECT key FROM quota WHERE expires < ? LIMIT ?)";
        transaction.prepare_cached(sweep)?.execute((micros(now)?, 2 * batch.keys().len()))?;
        Ok(transaction.commit()?)
    }
}

fn micros(time: SystemTime) -> Result<i64, StoreError> {
    Ok(time.duration_since(UNIX_EPOCH)?.as_micros().try_into()?)
}
