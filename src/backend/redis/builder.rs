//! The settings of a Redis backend.

use std::fmt;

use super::RedisBackend;
use super::access::Access;
use super::credentials::{Hook, RedisCredentials};
use super::deployment::{Deployment, Target};
use super::driver::RedisDriver;
use super::settings::RedisSettings;
use crate::backend::remote::{Pipeline, shared_options};
use crate::error::Error;

/// The settings of a [`RedisBackend`]. They are checked by [`connect`](Self::connect) or
/// [`connect_lazy`](Self::connect_lazy).
///
/// ```
/// use std::time::Duration;
/// use tower_quota::RedisBackend;
///
/// let backend = RedisBackend::builder("redis://127.0.0.1:6379/2")
///     .prefix("shop:limits")
///     .deadline(Duration::from_millis(50))
///     .connect_lazy();
/// assert!(backend.is_ok(), "no server need be up yet");
///
/// let mistyped = RedisBackend::builder("127.0.0.1:6379").connect_lazy().unwrap_err();
/// assert!(mistyped.is_invalid() && mistyped.to_string().contains("redis://"));
/// ```
#[must_use]
pub struct RedisBuilder {
    target: Target,
    access: Access,
    settings: RedisSettings,
}

impl RedisBuilder {
    pub(super) fn new(target: Target) -> Self {
        Self { target, access: Access::default(), settings: RedisSettings::default() }
    }

    shared_options! {
        deadline: "It must be longer than the round trip to Redis.",
        clock: "Use [`Clock::system`](crate::clock::Clock::system) for a server that refuses `TIME` in scripts, and \
            keep the replicas' clocks within a second of each other.",
    }

    /// The ACL user for the data nodes, in place of the URL's.
    pub fn username(mut self, username: impl Into<String>) -> Self {
        self.access.username = Some(username.into());
        self
    }

    /// The password for the data nodes, in place of the URL's. It needs no percent-encoding.
    pub fn password(mut self, password: impl Into<String>) -> Self {
        self.access.password = Some(password.into());
        self
    }

    /// Asks `hook` for the data nodes' credentials before each new connection, for a password that
    /// rotates or a token that expires. With [`RedisCredentials::renew_after`] it is also asked while a
    /// connection is open.
    ///
    /// It runs apart from the application's runtimes, in a Tokio context of the crate's own. If it
    /// fails, or takes more than 2 seconds, so does that connection, and its error is logged. A
    /// request may be waiting meanwhile, so have the hook cache a token until it expires.
    ///
    /// ```
    /// # use tower_quota::{RedisBackend, RedisCredentials};
    /// let backend = RedisBackend::builder("redis://limiter@cache")
    ///     .credentials(|| async {
    ///         let password = tokio::fs::read_to_string("/run/secrets/redis").await?;
    ///         Ok::<_, std::io::Error>(RedisCredentials::new(password.trim()))
    ///     })
    ///     .connect_lazy();
    /// assert!(backend.is_ok());
    /// ```
    pub fn credentials<F, E>(mut self, hook: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<RedisCredentials, E>> + Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        self.access.credentials = Some(Hook::new(hook));
        self
    }

    /// Says that the address is in front of several shards, as twemproxy, Envoy and a clustered Redis
    /// Enterprise database are.
    ///
    /// No script then touches the counters of two different keys, and a request's limits are
    /// charged as on a Redis Cluster: key by key, and given back on a denial. Where the mode is
    /// needed, the backend does not work without it, and its error says so.
    pub fn sharded(mut self) -> Self {
        self.settings.is_sharded = true;
        self
    }

    /// The database number, in place of the URL's.
    pub fn database(mut self, database: u32) -> Self {
        self.access.database = Some(database);
        self
    }

    /// Trusts these PEM certificates, in place of the system's, for `rediss://` URLs.
    #[cfg(feature = "tokio-rustls-comp")]
    pub fn tls_roots(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.access.certificates_mut().root_cert = Some(pem.into());
        self
    }

    /// Presents this PEM certificate chain and key to servers that ask for one.
    #[cfg(feature = "tokio-rustls-comp")]
    pub fn tls_identity(mut self, chain: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        let identity = redis::ClientTlsConfig { client_cert: chain.into(), client_key: key.into() };
        self.access.certificates_mut().client_tls = Some(identity);
        self
    }

    /// Checks every data node's certificate against this name, and not against the host that is
    /// dialled. A cluster or a sentinel often announces addresses that no certificate names.
    #[cfg(any(feature = "tokio-rustls-comp", feature = "tokio-native-tls-comp"))]
    pub fn tls_server_name(mut self, name: impl AsRef<str>) -> Self {
        self.access.tls_server_name = Some(name.as_ref().trim().to_owned());
        self
    }

    /// Connects, and proves with a write that the server can count. On a cluster, it is enough that
    /// one shard can.
    ///
    /// Dropping the future abandons the attempt.
    ///
    /// # Errors
    ///
    /// If a setting is invalid, or the server cannot be reached, refuses the password or the script,
    /// or needs another [mode](Self::sharded).
    pub async fn connect(self) -> Result<RedisBackend, Error> {
        let backend = self.connect_lazy()?;
        backend.0.connect().await?;
        Ok(backend)
    }

    /// Connects on first use, so that the service can start during an outage.
    ///
    /// # Errors
    ///
    /// If a setting is invalid.
    pub fn connect_lazy(self) -> Result<RedisBackend, Error> {
        let Self { target, access, settings } = self;
        settings.check()?;
        let (deployment, name) = Deployment::new(target, &access)?;
        let driver = RedisDriver::new(name, deployment, settings);
        Pipeline::new(driver).map(RedisBackend)
    }
}

// The target and the access hold passwords.
impl fmt::Debug for RedisBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisBuilder").field("settings", &self.settings).finish_non_exhaustive()
    }
}
