//! The one file that knows sqlx. It is compiled once for each version of sqlx that is turned on.

use std::sync::Arc;

use futures_util::future::{BoxFuture, FutureExt};

use super::sqlx::postgres::{PgConnectOptions, PgRow, PgSslMode};
use super::sqlx::{ConnectOptions, Error, Executor, PgConnection, PgPool, Row as _};
use super::{TLS_ADVICE, statement};
use crate::backend::StoreError;
use crate::backend::postgres::PostgresCredentials;
use crate::backend::postgres::connection::{Connection, Failure, Row, Server};
use crate::backend::postgres::url::Url;

/// Gives the options as they are now, since a pool's can change.
struct Options(Box<dyn Fn() -> PgConnectOptions + Send + Sync>);

/// Only the pool's options are used, since its own connections belong to the application's runtime.
pub(in crate::backend::postgres) fn of_pool(pool: &PgPool) -> Arc<dyn Server> {
    let pool = pool.clone();
    Arc::new(Options(Box::new(move || {
        as_psql_reads(PgConnectOptions::clone(&pool.connect_options()))
    })))
}

/// The error is the reason why the URL is invalid.
#[allow(dead_code, reason = "where both versions are on, only one reads URLs")]
pub(in crate::backend::postgres) fn of_url(url: &Url) -> Result<Arc<dyn Server>, String> {
    let mut options: PgConnectOptions = url.text.parse().map_err(|cause| innermost(&cause))?;
    if url.needs_tls && may_be_plain(options.get_ssl_mode()) {
        options = options.ssl_mode(PgSslMode::Require);
    }
    let options = as_psql_reads(options);
    let (mode, address) = (options.get_ssl_mode(), address_of(&options));
    if url.needs_channel_binding && !matches!(mode, PgSslMode::VerifyFull) {
        tracing::warn!(
            target: "tower_quota",
            "channel_binding=require in the URL of Postgres at {address} cannot be obeyed; add \
             sslmode=verify-full, which also keeps an impostor out"
        );
    }
    if matches!(mode, PgSslMode::Allow | PgSslMode::Prefer) && url.names_root_certificate {
        tracing::warn!(
            target: "tower_quota",
            "sslrootcert in the URL of Postgres at {address} is not used, since TLS is optional; add \
             sslmode=verify-full"
        );
    }
    Ok(Arc::new(Options(Box::new(move || options.clone()))))
}

fn may_be_plain(mode: PgSslMode) -> bool {
    matches!(mode, PgSslMode::Disable | PgSslMode::Allow | PgSslMode::Prefer)
}

/// To psql a root certificate makes `require` check the server, and the one named `system` is no file.
/// sqlx knows neither rule.
fn as_psql_reads(options: PgConnectOptions) -> PgConnectOptions {
    // Only the URL form tells the root certificate, and making it panics on some hosts and users.
    let url = options.clone().host("host").username("user").to_url_lossy();
    let root = url.query_pairs().find(|(name, _)| name == "sslrootcert").map(|(_, root)| root);
    match (root.as_deref(), options.get_ssl_mode()) {
        (None | Some("file: "), _) | (_, PgSslMode::Disable) => options,
        (Some("file: system"), _) => {
            options.ssl_root_cert_from_pem(Vec::new()).ssl_mode(PgSslMode::VerifyFull)
        }
        (Some(_), PgSslMode::Require) => options.ssl_mode(PgSslMode::VerifyCa),
        (Some(_), _) => options,
    }
}

fn address_of(options: &PgConnectOptions) -> String {
    let socket = options.get_socket().map(|directory| directory.to_string_lossy());
    format!("{}:{}", socket.as_deref().unwrap_or(options.get_host()), options.get_port())
}

impl Server for Options {
    fn address(&self) -> String {
        address_of(&self.0())
    }

    fn connect(
        &self,
        credentials: Option<PostgresCredentials>,
    ) -> BoxFuture<'_, Result<Box<dyn Connection>, StoreError>> {
        // PgBouncer refuses `extra_float_digits`, and the statements are too long to log.
        let mut options = self.0().extra_float_digits(None).disable_statement_logging();
        if options.get_application_name().is_none() {
            options = options.application_name("tower-quota");
        }
        if let Some(PostgresCredentials { username, password }) = credentials {
            options =
                username.iter().fold(options.password(&password), |it, name| it.username(name));
        }
        Box::pin(async move {
            let connection = options.connect().await.map_err(|cause| explain(cause, &options))?;
            Ok(Box::new(connection) as _)
        })
    }
}

fn explain(cause: Error, options: &PgConnectOptions) -> StoreError {
    let text = cause.to_string();
    let is_over_tcp = options.get_socket().is_none() && !options.get_host().starts_with('/');
    match &cause {
        Error::Tls(_) if text.contains("built without TLS") => {
            format!("the URL asks for TLS; {TLS_ADVICE}").into()
        }
        Error::Io(error) if error.kind() == std::io::ErrorKind::NotFound && is_over_tcp => {
            format!("the file of sslrootcert, sslcert or sslkey cannot be read: {error}").into()
        }
        _ if text.contains("not valid for name")
            && matches!(options.get_ssl_mode(), PgSslMode::VerifyCa) =>
        {
            format!(
                "{text}; with rustls, sqlx 0.8 checks the name whenever it checks the certificate, so \
                 connect by that name, or use native-tls or sqlx 0.9"
            )
            .into()
        }
        _ => cause.into(),
    }
}

impl Connection for PgConnection {
    fn run<'a>(&'a mut self, sql: &'a str) -> BoxFuture<'a, Result<Vec<Row>, Failure>> {
        let read = |rows: Result<Vec<PgRow>, Error>| rows?.iter().map(columns).collect();
        self.fetch_all(statement(sql))
            .map(read)
            .map(|rows: Result<_, _>| rows.map_err(failure))
            .boxed()
    }
}

/// Statements that are not prepared get every column as text, whatever its type.
fn columns(row: &PgRow) -> Result<Row, Error> {
    let column = |index| row.try_get_unchecked::<Option<String>, usize>(index);
    (0..row.len()).map(|index| Ok(column(index)?.unwrap_or_default())).collect()
}

fn failure(error: Error) -> Failure {
    let servers = error.as_database_error();
    let code = servers.and_then(|it| it.code()).unwrap_or_default().into_owned();
    let message = servers.map_or_else(|| error.to_string(), |it| it.message().into());
    Failure { code, message, cause: error.into() }
}

/// sqlx wraps the reason in words of its own, sometimes twice.
fn innermost(error: &(dyn std::error::Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), innermost)
}
