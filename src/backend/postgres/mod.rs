//! Counters in Postgres, which is a [`store`] like any other.
//!
//! The [`target`] says where to connect, from a [`url`] or a pool. [`sql`] holds every statement, and the
//! [`sweeper`] deletes rows that have expired. They see sqlx only as a [`connection`], which `client.rs`
//! provides for each version.

mod builder;
mod connection;
mod credentials;
mod sql;
mod store;
mod sweeper;
mod target;
mod url;

#[cfg(feature = "postgres")]
#[path = "."]
mod on_sqlx_08 {
    pub(super) mod client;

    use ::sqlx;

    const TLS_ADVICE: &str = "turn on the feature postgres-rustls or postgres-native-tls";

    fn statement(sql: &str) -> &str {
        sql
    }
}

#[cfg(feature = "postgres-sqlx-09")]
#[path = "."]
mod on_sqlx_09 {
    #[allow(clippy::duplicate_mod, reason = "one source serves both versions")]
    pub(super) mod client;

    use ::sqlx_09 as sqlx;

    const TLS_ADVICE: &str =
        "turn on one of sqlx's own TLS features, such as tls-rustls-ring-native-roots";

    /// `sql.rs` says why its statements are safe.
    fn statement(sql: &str) -> sqlx::AssertSqlSafe<&str> {
        sqlx::AssertSqlSafe(sql)
    }
}

pub use builder::PostgresBuilder;
pub use credentials::PostgresCredentials;
// With both versions a URL goes to 0.8, since this crate's TLS features are for that one.
#[cfg(feature = "postgres")]
use on_sqlx_08::client as url_client;
#[cfg(not(feature = "postgres"))]
use on_sqlx_09::client as url_client;
use target::Target;

use super::{Backend, Built, IntoCounters, StoreBackend};
use crate::error::Error;

/// Counts in a table in Postgres 13 or later, so that every replica shares one budget, and a crash
/// forgets nothing.
///
/// Decisions that arrive together share a transaction. It keeps two connections, whatever the load: one
/// decides, and one deletes expired rows. It creates its table if that is missing. Clones share the
/// connections and the denial cache. The [guide](crate::guide::postgres) has the rest.
///
/// ```no_run
/// use tower_quota::{Limiter, OnFailure, PostgresBackend};
///
/// # async fn start() -> Result<(), tower_quota::Error> {
/// let backend = PostgresBackend::connect("postgres://shop:secret@db/shop").await?;
/// let limiter = Limiter::builder(backend).on_failure(OnFailure::local().replicas(3)).build();
/// assert!(!limiter.health().is_degraded());
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct PostgresBackend(StoreBackend);

impl PostgresBackend {
    /// Connects, with the default settings.
    ///
    /// Dropping the future abandons the attempt, though the table may have been created.
    ///
    /// # Errors
    ///
    /// As [`PostgresBuilder::connect`].
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, Error> {
        Self::builder(url).connect().await
    }

    /// Settings for the database at a URL such as
    /// `postgres://user:password@host:5432/database?sslmode=verify-full`.
    ///
    /// What the URL leaves out comes from the usual `PG…` variables and `~/.pgpass`.
    pub fn builder(url: impl AsRef<str>) -> PostgresBuilder {
        PostgresBuilder::new(Target::from_url(url.as_ref()))
    }

    /// Settings for the database of the application's sqlx 0.8 pool.
    ///
    /// The backend makes its own connections, with the pool's options as they are at the time. So
    /// it uses none of the pool's connections, and follows a password that `set_connect_options`
    /// has changed. The pool's `after_connect` does not run.
    #[cfg(feature = "postgres")]
    pub fn sqlx(pool: &sqlx::PgPool) -> PostgresBuilder {
        PostgresBuilder::new(Ok(Target::new(on_sqlx_08::client::of_pool(pool))))
    }

    /// Settings for the database of the application's sqlx 0.9 pool.
    ///
    /// As with a pool of sqlx 0.8, the backend uses only its options, as they are at each new connection.
    #[cfg(feature = "postgres-sqlx-09")]
    pub fn sqlx_09(pool: &sqlx_09::PgPool) -> PostgresBuilder {
        PostgresBuilder::new(Ok(Target::new(on_sqlx_09::client::of_pool(pool))))
    }
}

impl Backend for PostgresBackend {}

impl IntoCounters for PostgresBackend {
    fn into_counters(self) -> Built {
        self.0.into_counters()
    }
}
