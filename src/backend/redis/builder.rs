//! The settings of a Redis backend.

use std::{fmt, time::Duration};

use super::RedisBackend;
use super::endpoint::Endpoint;
use super::store::{RedisStore, Settings};
use super::url::Access;
use crate::clock::Clock;
use crate::error::{Error, quoted};

const MAX_PREFIX_BYTES: usize = 128;
const MAX_DEADLINE: Duration = Duration::from_secs(60);
const MAX_QUEUE_LENGTH: usize = 1 << 24;

pub(super) enum Target {
    Url(String),
    Pool(deadpool_redis::Pool),
    #[cfg(feature = "redis-cluster")]
    Cluster(Vec<String>),
    #[cfg(feature = "redis-sentinel")]
    Sentinel {
        urls: Vec<String>,
        master_name: String,
    },
}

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
    settings: Settings,
}

impl RedisBuilder {
    pub(super) fn new(target: Target) -> Self {
        Self { target, access: Access::default(), settings: Settings::default() }
    }

    /// What every key begins with: `quota` by default. Backends with one prefix share counters.
    ///
    /// It is 1 to 128 visible ASCII characters, without braces.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.settings.prefix = prefix.into();
        self
    }

    /// The longest that a request waits for Redis, queueing and connecting included: 200 ms by
    /// default, and from 1 ms to 1 minute.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.settings.deadline = deadline;
        self
    }

    /// How many operations may wait for a server: 8,192 by default, and from 1 to 2^24. Requests
    /// past it are limited locally or rejected, and never allowed.
    pub fn queue_length(mut self, queue_length: usize) -> Self {
        self.settings.queue_length = queue_length;
        self
    }

    /// Decides by this clock and not by Redis's `TIME`.
    ///
    /// Use [`Clock::system`] for a server that refuses `TIME` in scripts, and keep the replicas'
    /// clocks within a second of each other. Use a [`ManualClock`](crate::ManualClock) in tests.
    pub fn clock(mut self, clock: impl Into<Clock>) -> Self {
        self.settings.supplied_clock = Some(clock.into());
        self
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

    /// Connects, and proves with a write that the server can count.
    ///
    /// # Errors
    ///
    /// If a setting is invalid, or the server cannot be reached or refuses the password or the script.
    pub async fn connect(self) -> Result<RedisBackend, Error> {
        let backend = self.connect_lazy()?;
        backend.0.probe(Default::default(), super::endpoint::CONNECT_TIMEOUT).await?;
        Ok(backend)
    }

    /// Connects on first use, so that the service can start during an outage.
    ///
    /// # Errors
    ///
    /// If a setting is invalid.
    pub fn connect_lazy(self) -> Result<RedisBackend, Error> {
        let Self { target, access, settings } = self;
        check(&settings)?;
        let endpoint = match target {
            Target::Url(url) => Endpoint::server(&url, &access)?,
            Target::Pool(pool) => Endpoint::pool(pool, &access)?,
            #[cfg(feature = "redis-cluster")]
            Target::Cluster(urls) => Endpoint::cluster(&urls, &access, settings.deadline)?,
            #[cfg(feature = "redis-sentinel")]
            Target::Sentinel { urls, master_name } => {
                Endpoint::sentinel(&urls, master_name, access)?
            }
        };
        Ok(RedisBackend(RedisStore::new(endpoint, settings)))
    }
}

fn check(Settings { prefix, deadline, queue_length, .. }: &Settings) -> Result<(), Error> {
    // A brace would move the hash tag, which keeps the limits of one key in one Cluster slot.
    let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"{}".contains(&byte);
    let fault = if !(1..=MAX_PREFIX_BYTES).contains(&prefix.len()) || !prefix.bytes().all(is_plain)
    {
        format!(
            "invalid prefix {}: use 1 to {MAX_PREFIX_BYTES} visible ASCII characters without \
             braces, as in \"shop:limits\"",
            quoted(prefix)
        )
    } else if !(Duration::from_millis(1)..=MAX_DEADLINE).contains(deadline) {
        format!("invalid deadline {deadline:?}: use 1ms to {MAX_DEADLINE:?}, such as 200ms")
    } else if !(1..=MAX_QUEUE_LENGTH).contains(queue_length) {
        format!("invalid queue length {queue_length}: use 1 to {MAX_QUEUE_LENGTH}, such as 8192")
    } else {
        return Ok(());
    };
    Err(Error::invalid(fault))
}

// The target and the access hold passwords.
impl fmt::Debug for RedisBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisBuilder").field("settings", &self.settings).finish_non_exhaustive()
    }
}
