//! Where to connect, and as whom. It displays as the server's address, and never shows a password.

use std::{fmt, sync::Arc};

use super::connection::{Connection, Failure, Row, Server, last_row};
use super::sql::{self, Begin};
use super::url::Url;
use super::{PostgresCredentials, url_client};
use crate::backend::StoreError;
use crate::backend::address::redacted;
use crate::backend::credentials::Hook;
use crate::error::{Error, quoted};

#[derive(Clone)]
pub(super) struct Target {
    server: Arc<dyn Server>,
    pub(super) credentials: Option<Hook<PostgresCredentials>>,
}

/// An open connection, and how a transaction begins on it.
pub(super) struct Session {
    connection: Box<dyn Connection>,
    pub(super) begin: Begin,
}

impl Target {
    pub(super) fn new(server: Arc<dyn Server>) -> Self {
        Self { server, credentials: None }
    }

    pub(super) fn from_url(url: &str) -> Result<Self, Error> {
        let url = url.trim();
        let invalid = |cause: String| {
            Error::invalid(format!(
                "invalid Postgres URL {}: {cause}; write it like \
                 postgres://user:password@host:5432/database, with the password percent-encoded",
                quoted(&redacted(url))
            ))
        };
        let vetted = Url::vet(url).map_err(invalid)?;
        let target = Self::new(url_client::of_url(&vetted).map_err(invalid)?);
        for option in &vetted.ignored {
            tracing::warn!(
                target: "tower_quota",
                "the option {option} in the URL of {target} is ignored; only sslmode=verify-full, \
                 sslrootcert, sslcert and an unencrypted sslkey secure the connection"
            );
        }
        Ok(target)
    }

    /// Resolves the address, and asks the hook for credentials, afresh each time.
    pub(super) async fn connect(&self) -> Result<Session, StoreError> {
        let hook_failed = |cause| format!("the credentials hook failed: {cause}");
        let credentials = match &self.credentials {
            Some(hook) => Some(hook.call().await.map_err(hook_failed)?),
            None => None,
        };
        let mut connection = self.server.connect(credentials).await?;
        let [tcp_user_timeout] = last_row(&mut connection.run(sql::GREETING).await?)?;
        Ok(Session { connection, begin: Begin { has_tcp_user_timeout: tcp_user_timeout != "0" } })
    }
}

impl Session {
    pub(super) async fn run(&mut self, sql: &str) -> Result<Vec<Row>, Failure> {
        self.connection.run(sql).await
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Postgres at {}", self.server.address())
    }
}
