//! One transaction for each batch.

use std::collections::HashSet;
use std::time::{Duration, UNIX_EPOCH};

use super::connection::{Failure, Row, last_row};
use super::sql::{Table, Transaction};
use super::sweeper::Sweeper;
use super::target::{Session, Target};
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
    /// The connection is kept here only between transactions. So an update that fails or is dropped closes
    /// it, which rolls back and makes the next update resolve the address afresh.
    session: Option<Session>,
    /// A transaction whose commit was sent and not answered.
    unanswered: Option<Transaction>,
    sweeper: Option<Sweeper>,
}

impl PostgresStore {
    pub(super) fn new(target: Target, table: Table) -> Self {
        Self { target, table, session: None, unanswered: None, sweeper: None }
    }

    async fn take_session(&mut self) -> Result<Session, StoreError> {
        match self.session.take() {
            Some(session) => Ok(session),
            None => self.target.connect().await,
        }
    }

    /// Fails for as long as the server is still working on a commit that was given up on.
    ///
    /// A commit that waits for a standby has no time-out, and does not notice that its client has gone.
    /// So each further one would keep another of the server's connections.
    async fn check_last_commit_has_ended(&mut self) -> Result<(), StoreError> {
        let Some(transaction) = self.unanswered else { return Ok(()) };
        // The sweeper gives up its connection, to make up for the one that the server may be keeping.
        self.sweeper = None;
        let mut session = self.take_session().await?;
        let is_running = match session.run(&transaction.find()).await {
            Ok(rows) => !rows.is_empty(),
            Err(failure) if failure.code == NOT_PERMITTED => false,
            Err(failure) => return Err(failure.into()),
        };
        self.session = Some(session);
        if is_running {
            return Err(
                "an earlier commit has not ended, as when a synchronous standby is missing".into(),
            );
        }
        self.unanswered = None;
        Ok(())
    }

    /// Nothing has been written yet, so this can safely start again.
    async fn lock(&mut self, keys: &[String]) -> Result<(Session, Vec<Row>), StoreError> {
        let (mut may_be_stale, mut has_created) = (self.session.is_some(), false);
        let mut session = self.take_session().await?;
        loop {
            let failure = match session.run(&self.table.lock_and_read(session.begin, keys)).await {
                Ok(rows) => return Ok((session, rows)),
                Err(failure) => failure,
            };
            match failure.code.as_str() {
                // The keys that were locked so far have been let go, for others to use meanwhile.
                STATEMENT_TIMED_OUT => {
                    session.run("ROLLBACK").await?;
                }
                NO_SUCH_TABLE if !has_created => {
                    session.run("ROLLBACK").await?;
                    self.create_table(&mut session).await?;
                    has_created = true;
                }
                // The connection may have been closed while idle, or may lead to a primary that has been
                // demoted.
                _ if std::mem::take(&mut may_be_stale) => {
                    drop(session);
                    session = self.target.connect().await?;
                }
                _ => return Err(self.explain(failure)),
            }
        }
    }

    async fn create_table(&self, session: &mut Session) -> Result<(), StoreError> {
        let table = &self.table;
        session.run(&table.create()).await.map(drop).map_err(|Failure { message, .. }| {
            let advice = "create it with the SQL in docs/postgres.md";
            format!("the table {table} is missing, and cannot be created: {message}; {advice}")
                .into()
        })
    }

    fn explain(&self, Failure { code, message, cause }: Failure) -> StoreError {
        let table = &self.table;
        match code.as_str() {
            NOT_PERMITTED => format!(
                "{message}; the role needs SELECT, INSERT, UPDATE and DELETE on {table}, and USAGE \
                 on its schema"
            )
            .into(),
            code if code.starts_with(STATEMENT_DOES_NOT_FIT) => {
                format!("the table {table} is not the one in docs/postgres.md: {message}").into()
            }
            _ => cause,
        }
    }
}

impl Store for PostgresStore {
    async fn update(&mut self, batch: &StoreBatch) -> Result<(), StoreError> {
        self.check_last_commit_has_ended().await?;
        let (mut session, mut rows) = self.lock(batch.keys()).await?;
        let [micros, process, id] = last_row(&mut rows)?;
        let now = UNIX_EPOCH + Duration::from_micros(micros.parse()?);
        let transaction = Transaction { process: process.parse()?, id: id.parse()? };

        let found = rows.iter().map(key_and_value).collect::<Result<Vec<_>, _>>()?;
        let mut empty: HashSet<_> = batch.keys().iter().map(String::as_str).collect();
        for (key, _) in &found {
            empty.remove(key);
        }
        let new_rows = empty.len();

        let mut writes = batch.apply(now, found)?;
        let end = if writes.is_empty() {
            // A batch of denials writes nothing, and rolling back spares it the wait for the disk.
            "ROLLBACK".into()
        } else {
            empty.extend(writes.extract_if(.., |write| write.value.is_empty()).map(|it| it.key));
            for write in &writes {
                empty.remove(write.key);
            }
            self.unanswered = Some(transaction);
            self.table.write_and_commit(&writes, &Vec::from_iter(empty))
        };
        // This is never repeated, since a commit that fails may still have happened.
        let ended = session.run(&end).await;
        let is_answered = ended.as_ref().err().is_none_or(|failure| !failure.code.is_empty());
        if is_answered {
            self.unanswered = None;
        }
        ended.map_err(|failure| self.explain(failure))?;
        self.session = Some(session);

        let start = || Sweeper::start(self.target.clone(), self.table.clone(), &batch.keys()[0]);
        self.sweeper.get_or_insert_with(start).note_batch(new_rows);
        Ok(())
    }
}

fn key_and_value(row: &Row) -> Result<(&str, Vec<u8>), StoreError> {
    let [key, value] = &row[..] else { return Err("a row lacks its key or its value".into()) };
    Ok((key, hex::decode(value)?))
}
