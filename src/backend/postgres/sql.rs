//! Every statement that is sent.
//!
//! Several go in one message, so that a transaction takes two round trips. Such a message cannot have
//! parameters, and so carries literals: numbers, hex, and keys that go through [`text`]. It names no
//! prepared statement and relies on no setting beyond its transaction, as PgBouncer's transaction mode needs.

use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::backend::StoreWrite;
use crate::error::{Error, quoted};

/// Postgres cuts a longer name short.
const MAX_NAME_BYTES: usize = 63;
/// Far more than any real value. A larger one is damaged, and is not fetched.
const MAX_VALUE_BYTES: usize = 1 << 20;

/// The first message on a connection. Its last row is "0" if the server has no `tcp_user_timeout` there.
///
/// sqlx cannot turn on TCP's keepalive, so the server is asked to, unless its own is already as quick.
/// That keeps a NAT or a balancer from forgetting an idle connection, and takes no query.
pub(super) const GREETING: &str = "\
    SELECT set_config('tcp_keepalives_idle', '60', false) \
        WHERE current_setting('tcp_keepalives_idle')::int NOT BETWEEN 1 AND 60; \
    SELECT set_config('tcp_user_timeout', '1000', true)";

/// Displays as the statements that begin a transaction.
#[derive(Clone, Copy)]
pub(super) struct Begin {
    /// Whether the server has the setting `tcp_user_timeout`. One that lacks it, as on macOS and Windows,
    /// logs a line each time that it is set.
    pub(super) has_tcp_user_timeout: bool,
}

/// A replica that freezes holds its keys while its statement waits for others, and then while it is
/// idle or leaves the reply unread. The time-outs end that within two seconds. A stricter isolation level
/// would fail where this one waits, and with stale statistics the planner would scan the whole table.
impl fmt::Display for Begin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = 750; \
             SET LOCAL idle_in_transaction_session_timeout = 1000; SET LOCAL enable_seqscan = off",
        )?;
        f.write_str(if self.has_tcp_user_timeout {
            "; SET LOCAL tcp_user_timeout = 1000"
        } else {
            ""
        })
    }
}

/// Names a transaction to another connection.
#[derive(Clone, Copy)]
pub(super) struct Transaction {
    /// After a failover, the id alone could be that of another transaction.
    pub(super) process: i32,
    pub(super) id: u32,
}

impl Transaction {
    /// A query that gives a row for as long as this transaction runs, since every transaction holds a lock
    /// on its own id.
    pub(super) fn find(self) -> String {
        let Self { process, id } = self;
        format!("SELECT 1 FROM pg_locks WHERE pid = {process} AND transactionid = '{id}'")
    }
}

/// A table's name, which displays quoted.
#[derive(Clone)]
pub(super) struct Table(String);

impl Table {
    pub(super) fn new(name: &str) -> Result<Self, Error> {
        let parts: Option<Vec<_>> = name.split('.').map(identifier).collect();
        parts.filter(|parts| parts.len() <= 2).map(|parts| Self(parts.join("."))).ok_or_else(|| {
            Error::invalid(format!(
                "invalid table name {}: use 1 to {MAX_NAME_BYTES} ASCII letters, digits, '_' or '-', \
                 after any schema and a dot, as in \"limits.counters\"",
                quoted(name)
            ))
        })
    }

    /// Creates the table under a lock, since `IF NOT EXISTS` alone fails when two replicas start together.
    /// This commit does not wait for a synchronous standby, which might take for ever. The commit of the
    /// next batch does wait.
    pub(super) fn create(&self) -> String {
        format!(
            "BEGIN; SET LOCAL statement_timeout = 2000; SET LOCAL synchronous_commit = local; \
             SELECT pg_advisory_xact_lock(hashtext('tower-quota')); \
             CREATE TABLE IF NOT EXISTS {self} (\
                 key text COLLATE \"C\" PRIMARY KEY, value bytea NOT NULL, expires timestamptz NOT NULL\
             ) WITH (fillfactor = 80); COMMIT"
        )
    }

    /// Begins a transaction, and locks the keys in their order. The rows are each key that has a value,
    /// with that in hex, and then the time in microseconds with the [`Transaction`].
    ///
    /// A missing row cannot be locked, so it is inserted empty. `WHERE false` locks the others without
    /// rewriting them.
    pub(super) fn lock_and_read(&self, begin: Begin, keys: &[String]) -> String {
        let keys = array(keys.iter().map(String::as_str));
        format!(
            "{begin}; \
             INSERT INTO {self} (key, value, expires) SELECT unnest({keys}), '', now() \
                 ON CONFLICT (key) DO UPDATE SET value = '' WHERE false; \
             SELECT key, encode(value, 'hex') FROM {self} \
                 WHERE key = ANY ({keys}) AND length(value) BETWEEN 1 AND {MAX_VALUE_BYTES}; \
             SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint, \
                 pg_backend_pid(), pg_current_xact_id()::xid"
        )
    }

    /// Ends the transaction. Its rows are locked already, so nothing here waits for another replica.
    pub(super) fn write_and_commit(&self, writes: &[StoreWrite<'_>], removed: &[&str]) -> String {
        let mut sql = String::from("SET LOCAL statement_timeout = 5000; ");
        if !writes.is_empty() {
            let keys = array(writes.iter().map(|write| write.key));
            let values = array(writes.iter().map(|write| hex::encode(&write.value)));
            let expiries = array(writes.iter().map(|write| micros(write.expires)));
            sql += &format!(
                "INSERT INTO {self} (key, value, expires) \
                     SELECT key, decode(value, 'hex'), timestamptz 'epoch' + micros * interval '1 microsecond' \
                     FROM unnest({keys}, {values}, {expiries}::bigint[]) AS written (key, value, micros) \
                     ON CONFLICT (key) DO UPDATE SET value = excluded.value, expires = excluded.expires; "
            );
        }
        if !removed.is_empty() {
            sql += &format!("DELETE FROM {self} WHERE key = ANY ({}); ", array(removed));
        }
        sql + "COMMIT"
    }

    /// Looks at so many rows after a key, and deletes those that have expired. It never waits for a
    /// row, and so cannot deadlock. Its one row is the last key, the rows seen and the rows deleted.
    pub(super) fn sweep(&self, begin: Begin, after: &str, rows: usize) -> String {
        let after = text(after);
        format!(
            "{begin}; SET LOCAL synchronous_commit = off; \
             WITH seen AS (SELECT key, expires FROM {self} WHERE key > {after} ORDER BY key LIMIT {rows}), \
             expired AS (SELECT key FROM {self} \
                 WHERE key = ANY (ARRAY(SELECT key FROM seen WHERE expires < now())) AND expires < now() \
                 FOR UPDATE SKIP LOCKED), \
             deleted AS (DELETE FROM {self} WHERE key = ANY (ARRAY(SELECT key FROM expired)) RETURNING 1) \
             SELECT max(key), count(*), (SELECT count(*) FROM deleted) FROM seen; COMMIT"
        )
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn identifier(part: &str) -> Option<String> {
    let in_quotes = part.trim().strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    let name = in_quotes.map_or_else(|| part.trim().to_ascii_lowercase(), str::to_owned);
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    (is_plain && (1..=MAX_NAME_BYTES).contains(&name.len())).then(|| format!("\"{name}\""))
}

fn micros(time: SystemTime) -> String {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros().to_string()
}

/// A literal that reads the same under any `standard_conforming_strings`.
fn text(value: &str) -> String {
    format!("E'{}'", value.replace('\\', "\\\\").replace('\'', "''"))
}

/// An array of words that hold no space. One literal is far quicker to parse than one for each.
fn array(words: impl IntoIterator<Item: AsRef<str>>) -> String {
    let mut joined = String::new();
    words.into_iter().for_each(|word| joined.extend([word.as_ref(), " "]));
    format!("string_to_array({}, ' ')", text(joined.trim_end()))
}
