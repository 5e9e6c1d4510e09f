//! From a URL and the builder's settings to an open connection.

use std::net::SocketAddr;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::io::AsyncDNSResolver;
use redis::{AsyncConnectionConfig, ConnectionAddr, ConnectionInfo, ErrorKind, RedisResult};
use tokio::task::JoinSet;

use super::credentials::{Hook, Renewal};
use crate::error::Error;

/// Long enough for TLS across regions, and short enough that an attempt which was lost in the
/// network does not delay recovery much.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// The name that a cluster gives a node when it is set to announce host names, and the node has none.
const UNKNOWN_HOST: &str = "?";

/// What the builder adds to, or overrides in, the data nodes' URLs.
#[derive(Clone, Default)]
pub(super) struct Access {
    pub(super) username: Option<String>,
    pub(super) password: Option<String>,
    pub(super) database: Option<u32>,
    pub(super) credentials: Option<Hook>,
    pub(super) tls_server_name: Option<String>,
    #[cfg(feature = "tokio-rustls-comp")]
    pub(super) certificates: Option<redis::TlsCertificates>,
}

/// All that it takes to connect to one server.
#[derive(Clone)]
pub(super) struct Dialer {
    server: ConnectionInfo,
    credentials: Option<Hook>,
    tls_server_name: Option<String>,
}

/// An open connection. Dropping it ends the task that keeps it logged in, if it has one.
pub(super) struct Connection {
    pub(super) handle: MultiplexedConnection,
    renewal: JoinSet<()>,
}

impl From<MultiplexedConnection> for Connection {
    fn from(handle: MultiplexedConnection) -> Self {
        Self { handle, renewal: JoinSet::new() }
    }
}

impl Access {
    #[cfg(feature = "tokio-rustls-comp")]
    pub(super) fn certificates_mut(&mut self) -> &mut redis::TlsCertificates {
        self.certificates
            .get_or_insert(redis::TlsCertificates { client_tls: None, root_cert: None })
    }

    pub(super) fn is_empty(&self) -> bool {
        #[cfg(feature = "tokio-rustls-comp")]
        if self.certificates.is_some() {
            return false;
        }
        [&self.username, &self.password, &self.tls_server_name].iter().all(|it| it.is_none())
            && self.database.is_none()
            && self.credentials.is_none()
    }

    /// The settings that also apply to sentinels, which are the certificates.
    #[cfg(feature = "redis-sentinel")]
    pub(super) fn certificates_only(&self) -> Self {
        Self {
            #[cfg(feature = "tokio-rustls-comp")]
            certificates: self.certificates.clone(),
            ..Self::default()
        }
    }

    pub(super) fn dialer(&self, server: ConnectionInfo) -> Result<Dialer, Error> {
        // twemproxy closes a connection that sends `CLIENT SETINFO`.
        let mut login = server.redis_settings().clone().set_skip_set_lib_name();
        if let Some(username) = &self.username {
            login = login.set_username(username);
        }
        if let Some(password) = &self.password {
            login = login.set_password(password);
        }
        if let Some(database) = self.database {
            login = login.set_db(database.into());
        }
        let server = self.with_certificates(server.set_redis_settings(login))?;
        if self.tls_server_name.is_some() && !matches!(server.addr(), ConnectionAddr::TcpTls { .. })
        {
            return Err(Error::invalid("a TLS server name needs a rediss:// URL"));
        }
        let Self { credentials, tls_server_name, .. } = self.clone();
        Ok(Dialer { server, credentials, tls_server_name })
    }

    fn with_certificates(&self, server: ConnectionInfo) -> Result<ConnectionInfo, Error> {
        #[cfg(feature = "tokio-rustls-comp")]
        if let Some(certificates) = self.certificates.clone() {
            let client = redis::Client::build_with_tls(server, certificates).map_err(|cause| {
                Error::invalid(format!("TLS needs a rediss:// URL and PEM certificates: {cause}"))
            })?;
            return Ok(client.get_connection_info().clone());
        }
        Ok(server)
    }
}

impl Dialer {
    pub(super) fn address(&self) -> &ConnectionAddr {
        self.server.addr()
    }

    /// The same login and TLS, for a server that a cluster or a sentinel has named.
    #[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
    pub(super) fn at(&self, new_host: &str, new_port: u16) -> Self {
        let mut address = self.address().clone();
        if let ConnectionAddr::TcpTls { host, port, .. } = &mut address {
            (*host, *port) = (new_host.to_owned(), new_port);
        } else {
            address = ConnectionAddr::Tcp(new_host.to_owned(), new_port);
        }
        Self { server: self.server.clone().set_addr(address), ..self.clone() }
    }

    /// Resolves the address, and asks the hook for credentials, afresh each time.
    pub(super) async fn dial(&self) -> RedisResult<Connection> {
        if let ConnectionAddr::Tcp(host, _) | ConnectionAddr::TcpTls { host, .. } = self.address()
            && host == UNKNOWN_HOST
        {
            let cause =
                "the cluster does not know its host; set cluster-announce-hostname on that node";
            return Err((ErrorKind::InvalidClientConfig, cause).into());
        }
        let mut renew_after = None;
        let (mut address, mut login) =
            (self.address().clone(), self.server.redis_settings().clone());
        if let Some(hook) = &self.credentials {
            let credentials = hook.call().await.map_err(|cause| {
                (ErrorKind::AuthenticationFailed, "the credentials hook failed", cause.to_string())
            })?;
            renew_after = credentials.renew_after;
            login = login.set_password(credentials.password);
            if let Some(username) = credentials.username {
                login = login.set_username(username);
            }
        }
        let mut config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(CONNECT_TIMEOUT))
            .set_response_timeout(None);
        if let (Some(name), ConnectionAddr::TcpTls { host, .. }) =
            (&self.tls_server_name, &mut address)
        {
            config = config.set_dns_resolver(RealHost(std::mem::replace(host, name.clone())));
        }
        let server = self.server.clone().set_addr(address).set_redis_settings(login);
        let client = redis::Client::open(server)?;
        let mut connection =
            Connection::from(client.get_multiplexed_async_connection_with_config(&config).await?);
        if let Some((hook, wait)) = self.credentials.clone().zip(renew_after) {
            let renewal = Renewal {
                hook,
                connection: connection.handle.clone(),
                username: self.server.redis_settings().username().map(str::to_owned),
                address: self.address().to_string(),
            };
            connection.renewal.spawn(renewal.run(wait));
        }
        Ok(connection)
    }
}

/// The client checks a certificate against the host that it dials. So it is given the certificate's
/// name to dial, and this resolves that name to the real host.
struct RealHost(String);

impl AsyncDNSResolver for RealHost {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _certificates_name: &'b str,
        port: u16,
    ) -> redis::RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move { Ok(Box::new(tokio::net::lookup_host((&*self.0, port)).await?) as _) })
    }
}
