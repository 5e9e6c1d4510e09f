//! One transaction for each batch.

use std::collections::HashSet;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sqlx::postgres::PgRow;
use sqlx::{Executor, PgConnection, Row};

use super::sql::Table;
use super::sweeper::Sweeper;
use super::target::Target;
use crate::backend::{Store, StoreBatch, StoreError};

// Postgres's codes for its errors.
const STATEMENT_TIMED_OUT: &str = "57014";
const NO_SUCH_TABLE: &str = "42P01";
const NOT_PERMITTED: &str = "42501";
/// The class of a missing column, a wrong type and a missing primary key.
const STATEMENT_DOES_NOT_FIT: &str = "42";

pub(super) struct PostgresStore {
    target: Target,
    table: Table,
    /// Only while it is outside a transaction. An update that fails or is dropped closes it, which rolls
    /// back, and has the next one resolve the address afresh.
    connection: Option<PgConnection>,
    sweeper: Option<Sweeper>,
}

impl PostgresStore {
    pub(super) fn new(target: Target, table: Table) -> Self {
        Self { target, table, connection: None, sweeper: None }
    }

    /// Nothing has been written yet, so this can safely start again.
    async fn lock(&mut self, keys: &[String]) -> Result<(PgConnection, Vec<PgRow>), StoreError> {
        let sql = self.table.lock_and_read(keys);
        let (mut may_be_stale, mut has_created) = (self.connection.is_some(), false);
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.target.connect().await?,
        };
        loop {
            let error = match connection.fetch_all(&*sql).await {
                Ok(rows) => return Ok((connection, rows)),
                Err(error) => error,
            };
            match code(&error).as_str() {
                // The keys that were locked so far have been let go, for others to use meanwhile.
                STATEMENT_TIMED_OUT => {
                    connection.execute("ROLLBACK").await?;
                }
                NO_SUCH_TABLE if !has_created => {
                    connection.execute("ROLLBACK").await?;
                    self.create_table(&mut connection).await?;
                    has_created = true;
                }
                // It may have been closed while idle, or lead to a primary that has been demoted.
                _ if std::mem::take(&mut may_be_stale) => {
                    drop(connection);
                    connection = self.target.connect().await?;
                }
                _ => return Err(self.explain(error)),
            }
        }
    }

    async fn create_table(&self, connection: &mut PgConnection) -> Result<(), StoreError> {
        let table = &self.table;
        connection.execute(&*table.create()).await.map(drop).map_err(|error| {
            let cause = message(&error);
            let advice = "create it with the SQL in docs/postgres.md";
            format!("the table {table} is missing, and cannot be created: {cause}; {advice}").into()
        })
    }

    fn explain(&self, error: sqlx::Error) -> StoreError {
        let (table, cause) = (&self.table, message(&error));
        match code(&error).as_str() {
            NOT_PERMITTED => {
                format!("{cause}; the role needs SELECT, INSERT, UPDATE and DELETE on {table}")
                    .into()
            }
            code if code.starts_with(STATEMENT_DOES_NOT_FIT) => {
                format!("the table {table} is not the one in docs/postgres.md: {cause}").into()
            }
            _ => error.into(),
        }
    }
}

impl Store for PostgresStore {
    async fn update(&mut self, batch: &StoreBatch) -> Result<(), StoreError> {
        let (mut connection, rows) = self.lock(batch.keys()).await?;
        let (time, rows) = rows.split_last().ok_or("it did not tell the time")?;
        let found = rows.iter().map(key_and_value).collect::<Result<Vec<_>, _>>()?;
        let mut empty: HashSet<_> = batch.keys().iter().map(String::as_str).collect();
        for (key, _) in &found {
            empty.remove(key);
        }
        let new_rows = empty.len();

        let mut writes = batch.apply(read_time(time)?, found)?;
        let end = if writes.is_empty() {
            // So a batch of denials does not wait for the disk.
            "ROLLBACK".into()
        } else {
            empty.extend(writes.extract_if(.., |write| write.value.is_empty()).map(|it| it.key));
            for write in &writes {
                empty.remove(write.key);
            }
            self.table.write_and_commit(&writes, &Vec::from_iter(empty))
        };
        // This is never repeated, since a commit that fails may still have happened.
        connection.execute(&*end).await.map_err(|error| self.explain(error))?;
        self.connection = Some(connection);

        let start = || Sweeper::start(self.target.clone(), self.table.clone(), &batch.keys()[0]);
        self.sweeper.get_or_insert_with(start).note_new_rows(new_rows);
        Ok(())
    }
}

fn key_and_value(row: &PgRow) -> Result<(&str, Vec<u8>), StoreError> {
    Ok((row.try_get(0)?, hex::decode(row.try_get::<&str, _>(1)?)?))
}

fn read_time(row: &PgRow) -> Result<SystemTime, StoreError> {
    Ok(UNIX_EPOCH + Duration::from_micros(row.try_get::<i64, _>(0)?.try_into()?))
}

/// Empty unless the error is the server's.
fn code(error: &sqlx::Error) -> String {
    error.as_database_error().and_then(|error| error.code()).unwrap_or_default().into_owned()
}

fn message(error: &sqlx::Error) -> String {
    error.as_database_error().map_or_else(|| error.to_string(), |error| error.message().into())
}
