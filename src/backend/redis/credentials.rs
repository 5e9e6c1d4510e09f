//! Credentials that change while the application runs, and their renewal on an open connection.

use std::{fmt, time::Duration};

use redis::aio::MultiplexedConnection;

use crate::backend::remote::reporter;

pub(super) type Hook = crate::backend::credentials::Hook<RedisCredentials>;

/// A hook that caches its token is asked again and again as that token ages, but no faster than this.
const SHORTEST_RENEWAL: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(5);

/// What the hook of [`RedisBuilder::credentials`](crate::RedisBuilder::credentials) returns.
#[derive(Clone)]
pub struct RedisCredentials {
    pub(super) username: Option<String>,
    pub(super) password: String,
    pub(super) renew_after: Option<Duration>,
}

impl RedisCredentials {
    /// A password or a token, for the user that the builder or the URL names.
    pub fn new(password: impl Into<String>) -> Self {
        Self { username: None, password: password.into(), renew_after: None }
    }

    /// Logs in as this user instead.
    #[must_use]
    pub fn username(mut self, username: impl Into<String>) -> Self {
        self.username = Some(username.into());
        self
    }

    /// Asks the hook again after this long (100 ms at least), and logs in afresh on the open
    /// connection. It is for a server that drops a connection as its token expires, as Azure's do
    /// under Entra, so leave some minutes to spare.
    ///
    /// Decisions go on meanwhile. A renewal that fails is logged, and tried again within 5 seconds.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_quota::RedisCredentials;
    /// fn credentials(object_id: &str, token: &str, expires_in: Duration) -> RedisCredentials {
    ///     let spare = Duration::from_secs(4 * 60);
    ///     RedisCredentials::new(token).username(object_id).renew_after(expires_in.saturating_sub(spare))
    /// }
    /// ```
    #[must_use]
    pub fn renew_after(mut self, time: Duration) -> Self {
        self.renew_after = Some(time.max(SHORTEST_RENEWAL));
        self
    }
}

impl fmt::Debug for RedisCredentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisCredentials").field("username", &self.username).finish_non_exhaustive()
    }
}

/// Keeps one open connection logged in.
pub(super) struct Renewal {
    pub(super) hook: Hook,
    pub(super) connection: MultiplexedConnection,
    /// The builder's or the URL's, for credentials that name no user.
    pub(super) username: Option<String>,
    /// For messages.
    pub(super) address: String,
}

impl Renewal {
    /// Renews the login until the hook gives credentials that need no renewing.
    pub(super) async fn run(mut self, mut wait: Duration) {
        let mut has_warned = false;
        loop {
            tokio::time::sleep(wait).await;
            match self.log_in().await {
                Ok(Some(next)) => (wait, has_warned) = (next, false),
                Ok(None) => return,
                Err(error) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        let address = self.address.clone();
                        reporter().report(move || {
                            tracing::warn!(target: "tower_quota", %error, "the login to Redis at {address} was not renewed");
                        });
                    }
                    wait = wait.min(LONGEST_RETRY);
                }
            }
        }
    }

    /// Returns how long until the next renewal.
    async fn log_in(&mut self) -> Result<Option<Duration>, String> {
        let hook_failed = |cause| format!("the credentials hook failed: {cause}");
        let credentials = self.hook.call().await.map_err(hook_failed)?;
        let mut command = redis::cmd("AUTH");
        command.arg(credentials.username.as_ref().or(self.username.as_ref()));
        // Only the error's code is shown, since a server that does not know AUTH quotes its arguments.
        let sent = command.arg(&credentials.password).exec_async(&mut self.connection).await;
        sent.map_err(|cause| format!("AUTH failed: {}", cause.code().unwrap_or("no reply")))?;
        Ok(credentials.renew_after)
    }
}
