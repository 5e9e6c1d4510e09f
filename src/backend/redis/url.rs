//! From a URL and credentials to what the client needs, without ever showing a password.

use redis::io::tcp::TcpSettings;
use redis::{ConnectionInfo, IntoConnectionInfo, RedisConnectionInfo};

use crate::error::{Error, quoted};

/// What the builder adds to, or overrides in, the data nodes' URLs.
#[derive(Default)]
pub(super) struct Access {
    pub(super) username: Option<String>,
    pub(super) password: Option<String>,
    pub(super) database: Option<u32>,
    #[cfg(feature = "tokio-rustls-comp")]
    pub(super) certificates: Option<redis::TlsCertificates>,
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
        self.username.is_none() && self.password.is_none() && self.database.is_none()
    }

    pub(super) fn log_in(&self, mut login: RedisConnectionInfo) -> RedisConnectionInfo {
        if let Some(username) = &self.username {
            login = login.set_username(username);
        }
        if let Some(password) = &self.password {
            login = login.set_password(password);
        }
        if let Some(database) = self.database {
            login = login.set_db(database.into());
        }
        login
    }

    pub(super) fn secure(&self, node: ConnectionInfo) -> Result<ConnectionInfo, Error> {
        #[cfg(feature = "tokio-rustls-comp")]
        if let Some(certificates) = self.certificates.clone() {
            let client = redis::Client::build_with_tls(node, certificates).map_err(|cause| {
                Error::invalid(format!("TLS needs a rediss:// URL and PEM certificates: {cause}"))
            })?;
            return Ok(client.get_connection_info().clone());
        }
        Ok(node)
    }

    pub(super) fn data_node(&self, url: &str) -> Result<ConnectionInfo, Error> {
        let node = parse(url)?;
        let login = self.log_in(node.redis_settings().clone());
        self.secure(node.set_redis_settings(login))
    }
}

pub(super) fn tcp_settings() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

pub(super) fn parse(url: &str) -> Result<ConnectionInfo, Error> {
    let url = url.trim();
    let node = url.into_connection_info().map_err(|cause| {
        let has_tls = cfg!(any(feature = "tokio-rustls-comp", feature = "tokio-native-tls-comp"));
        let advice = if !has_tls && cause.to_string().contains("TLS") {
            "turn on the feature tokio-rustls-comp or tokio-native-tls-comp"
        } else {
            "write it like redis://127.0.0.1:6379 or redis://user:password@host:6379/0, with the \
             password percent-encoded"
        };
        Error::invalid(format!("invalid Redis URL {}: {cause}; {advice}", quoted(&redacted(url))))
    })?;
    Ok(node.set_tcp_settings(tcp_settings()))
}

/// The URL did not parse, so this hides everything that could be a password.
fn redacted(url: &str) -> String {
    let (scheme, rest) = url.split_at(url.find("://").map_or(0, |at| at + 3));
    let (login, place) = rest.rsplit_once('@').map_or(("", rest), |(_, place)| ("***@", place));
    match place.split_once('?') {
        Some((place, _)) => format!("{scheme}{login}{place}?***"),
        None => format!("{scheme}{login}{place}"),
    }
}

/// Where the nodes are, for messages.
#[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
pub(super) fn addresses(nodes: &[ConnectionInfo]) -> String {
    nodes.iter().map(|node| node.addr().to_string()).collect::<Vec<_>>().join(", ")
}
