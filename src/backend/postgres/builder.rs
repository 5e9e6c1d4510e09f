//! The settings of a Postgres backend.

use std::fmt;

use super::sql::Table;
use super::store::PostgresStore;
use super::target::Target;
use super::{PostgresBackend, PostgresCredentials};
use crate::backend::StoreBuilder;
use crate::backend::credentials::Hook;
use crate::backend::remote::{Settings, shared_options};
use crate::error::Error;

/// The settings of a [`PostgresBackend`]. They are checked by [`connect`](Self::connect) or
/// [`connect_lazy`](Self::connect_lazy).
///
/// ```
/// use tower_quota::PostgresBackend;
///
/// let backend = PostgresBackend::builder("postgres://shop@db/shop").table("limits.counters").connect_lazy();
/// assert!(backend.is_ok(), "no server need be up yet");
///
/// let mistyped = PostgresBackend::builder("db:5432").connect_lazy().unwrap_err();
/// assert!(mistyped.is_invalid() && mistyped.to_string().contains("postgres://"));
/// ```
#[must_use]
pub struct PostgresBuilder {
    target: Result<Target, Error>,
    table: String,
    settings: Settings,
}

impl PostgresBuilder {
    pub(super) fn new(target: Result<Target, Error>) -> Self {
        Self { target, table: "tower_quota".into(), settings: Settings::default() }
    }

    /// The table's name, which may have a schema and a dot before it: `tower_quota` by default.
    ///
    /// It is read as SQL reads a name: in lower case, unless it is in double quotes.
    pub fn table(mut self, table: impl Into<String>) -> Self {
        self.table = table.into();
        self
    }

    /// Asks `hook` for credentials before each new connection, for a password that rotates or a token
    /// that expires. They replace those of the URL or the pool.
    ///
    /// It runs apart from the application's runtimes, in a Tokio context of the crate's own. If it
    /// fails, or takes more than 2 seconds, so does that connection, and its error is logged. A
    /// request may be waiting meanwhile, so have the hook cache a token until it expires.
    ///
    /// ```
    /// # use tower_quota::{PostgresBackend, PostgresCredentials};
    /// let backend = PostgresBackend::builder("postgres://limiter@db/shop")
    ///     .credentials(|| async {
    ///         let password = tokio::fs::read_to_string("/run/secrets/postgres").await?;
    ///         Ok::<_, std::io::Error>(PostgresCredentials::new(password.trim()))
    ///     })
    ///     .connect_lazy();
    /// assert!(backend.is_ok());
    /// ```
    pub fn credentials<F, E>(mut self, hook: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<PostgresCredentials, E>> + Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        if let Ok(target) = &mut self.target {
            target.credentials = Some(Hook::new(hook));
        }
        self
    }

    shared_options! {
        deadline: "A request may wait for the transaction before its own, so keep this above five round trips.",
        clock: "Rows still expire by the server's time.",
    }

    /// Connects, creates the table if it is missing, and proves with a write that the server can count.
    ///
    /// Dropping the future abandons the attempt, though the table may have been created.
    ///
    /// # Errors
    ///
    /// If a setting is invalid, the server cannot be reached or is read-only, the password is wrong, a
    /// permission is missing, or the table is not of the documented form.
    pub async fn connect(self) -> Result<PostgresBackend, Error> {
        self.into_store()?.connect().await.map(PostgresBackend)
    }

    /// Connects on first use, so that the service can start during an outage.
    ///
    /// # Errors
    ///
    /// If a setting is invalid.
    pub fn connect_lazy(self) -> Result<PostgresBackend, Error> {
        self.into_store()?.connect_lazy().map(PostgresBackend)
    }

    fn into_store(self) -> Result<StoreBuilder, Error> {
        let (target, table) = (self.target?, Table::new(&self.table)?);
        let (name, store) = (target.to_string(), PostgresStore::new(target, table));
        Ok(StoreBuilder::new(name, store, self.settings))
    }
}

// The target holds a password.
impl fmt::Debug for PostgresBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresBuilder")
            .field("table", &self.table)
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
