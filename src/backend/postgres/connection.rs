//! What the backend needs of a Postgres client, in terms that no version of sqlx has a part in.

use futures_util::future::BoxFuture;

use super::PostgresCredentials;
use crate::backend::StoreError;

/// Each column as text. A null is empty.
pub(super) type Row = Vec<String>;

/// The settings of a URL or of a pool.
pub(super) trait Server: Send + Sync {
    /// The host or the socket, and the port.
    fn address(&self) -> String;

    fn connect(
        &self,
        credentials: Option<PostgresCredentials>,
    ) -> BoxFuture<'_, Result<Box<dyn Connection>, StoreError>>;
}

pub(super) trait Connection: Send {
    /// Sends the statements in one message, and returns the rows of them all.
    fn run<'a>(&'a mut self, sql: &'a str) -> BoxFuture<'a, Result<Vec<Row>, Failure>>;
}

pub(super) struct Failure {
    /// Postgres's code for the error. It is empty unless the error is the server's.
    pub(super) code: String,
    pub(super) message: String,
    pub(super) cause: StoreError,
}

impl From<Failure> for StoreError {
    fn from(failure: Failure) -> Self {
        failure.cause
    }
}

/// The columns of a reply's last row, which must be `N`.
pub(super) fn last_row<const N: usize>(rows: &mut Vec<Row>) -> Result<[String; N], StoreError> {
    rows.pop().and_then(|row| row.try_into().ok()).ok_or_else(|| "its reply lacks a row".into())
}
