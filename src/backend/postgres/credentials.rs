//! Credentials that change while the application runs.

use std::fmt;

/// What the hook of [`PostgresBuilder::credentials`](crate::PostgresBuilder::credentials) returns.
#[derive(Clone)]
pub struct PostgresCredentials {
    pub(super) username: Option<String>,
    pub(super) password: String,
}

impl PostgresCredentials {
    /// A password or a token, for the user that the URL or the pool names.
    pub fn new(password: impl Into<String>) -> Self {
        Self { username: None, password: password.into() }
    }

    /// Logs in as this user instead.
    #[must_use]
    pub fn username(mut self, username: impl Into<String>) -> Self {
        self.username = Some(username.into());
        self
    }
}

impl fmt::Debug for PostgresCredentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = f.debug_struct("PostgresCredentials");
        shown.field("username", &self.username).finish_non_exhaustive()
    }
}
