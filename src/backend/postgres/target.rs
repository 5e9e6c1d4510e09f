//! Where to connect. It displays as the server's address, and never shows a password.

use std::{fmt, sync::Arc};

use sqlx::postgres::PgConnectOptions;
use sqlx::{ConnectOptions, PgConnection, PgPool};

use crate::backend::StoreError;
use crate::error::{Error, quoted, redacted};

#[derive(Clone)]
pub(super) enum Target {
    Options(Arc<PgConnectOptions>),
    /// Only its options are used, since its own connections belong to the application's runtime.
    Pool(PgPool),
}

impl Target {
    pub(super) fn from_url(url: &str) -> Result<Self, Error> {
        let url = url.trim();
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let invalid = |cause: &str| {
            // A password could be anywhere in `host=db password=secret`, or in a login with no host.
            let is_sound =
                |rest: &str| !rest.contains(' ') && (rest.contains('@') || !rest.contains(':'));
            let shown =
                if !rest.is_empty() && is_sound(rest) { redacted(url) } else { "***".into() };
            Error::invalid(format!(
                "invalid Postgres URL {}: {cause}; write it like \
                 postgres://user:password@host:5432/database, with the password percent-encoded",
                quoted(&shown)
            ))
        };
        if !["postgres", "postgresql"].iter().any(|known| known.eq_ignore_ascii_case(scheme)) {
            return Err(invalid("it does not begin with postgres://"));
        }
        // A password that is cut short there would be taken for the port and the database, and shown.
        let after_host = rest.find(['/', '?', '#']).map_or("", |end| &rest[end..]);
        let is_in_a_value =
            |at| after_host[..at].split_once('?').is_some_and(|(_, query)| query.contains('='));
        if after_host.find('@').is_some_and(|at| !is_in_a_value(at)) {
            return Err(invalid("it has a `/`, `?` or `#` before its `@`"));
        }
        let options = url.parse().map_err(|cause| invalid(&innermost(&cause)))?;
        Ok(Self::Options(Arc::new(options)))
    }

    fn options(&self) -> Arc<PgConnectOptions> {
        match self {
            Self::Options(options) => options.clone(),
            Self::Pool(pool) => pool.connect_options(),
        }
    }

    pub(super) async fn connect(&self) -> Result<PgConnection, StoreError> {
        // PgBouncer refuses `extra_float_digits`, and the statements are too long to log.
        let options = PgConnectOptions::clone(&self.options());
        let options = options.extra_float_digits(None).disable_statement_logging();
        let name = options.get_application_name().unwrap_or("tower-quota").to_owned();
        options.application_name(&name).connect().await.map_err(|cause| match cause {
            sqlx::Error::Tls(cause) if cause.to_string().contains("built without TLS") => {
                "the URL asks for TLS; turn on the feature postgres-rustls or postgres-native-tls"
                    .into()
            }
            cause => cause.into(),
        })
    }
}

/// sqlx wraps the reason in words of its own, sometimes twice.
fn innermost(error: &(dyn std::error::Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), innermost)
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let options = self.options();
        let socket = options.get_socket().map(|directory| directory.to_string_lossy());
        let host = socket.as_deref().unwrap_or(options.get_host());
        write!(f, "Postgres at {host}:{}", options.get_port())
    }
}
