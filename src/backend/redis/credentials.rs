//! Credentials that change while the application runs.

use std::{fmt, sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, FutureExt};
use tokio::runtime::Handle;

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// What the hook of [`RedisBuilder::credentials`](crate::RedisBuilder::credentials) returns.
#[derive(Clone)]
pub struct RedisCredentials {
    pub(super) username: Option<String>,
    pub(super) password: String,
}

impl RedisCredentials {
    /// A password or a token, for the user that the builder or the URL names.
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

impl fmt::Debug for RedisCredentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisCredentials").field("username", &self.username).finish_non_exhaustive()
    }
}

#[derive(Clone)]
pub(super) struct Hook(
    Arc<dyn Fn() -> BoxFuture<'static, Result<RedisCredentials, Cause>> + Send + Sync>,
);

impl Hook {
    pub(super) fn new<F, E>(hook: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<RedisCredentials, E>> + Send + 'static,
        E: Into<Cause>,
    {
        Self(Arc::new(move || hook().map(|result| result.map_err(Into::into)).boxed()))
    }

    /// Runs on a thread apart, so that a hook which blocks or panics holds up no decision.
    pub(super) async fn call(&self, time_limit: Duration) -> Result<RedisCredentials, Cause> {
        let (hook, runtime) = (self.0.clone(), Handle::current());
        let call =
            move || runtime.block_on(async { tokio::time::timeout(time_limit, hook()).await });
        tokio::time::timeout(time_limit, tokio::task::spawn_blocking(call)).await???
    }
}
