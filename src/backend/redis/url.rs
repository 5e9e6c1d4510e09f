//! Reading a URL, without ever showing its password.

use redis::io::tcp::TcpSettings;
use redis::{ConnectionInfo, IntoConnectionInfo};

use crate::error::{Error, quoted, redacted};

pub(super) fn parse(url: &str) -> Result<ConnectionInfo, Error> {
    let url = url.trim();
    let server = url.into_connection_info().map_err(|cause| {
        let has_tls = cfg!(any(feature = "tokio-rustls-comp", feature = "tokio-native-tls-comp"));
        let advice = if !has_tls && cause.to_string().contains("TLS") {
            "turn on the feature tokio-rustls-comp or tokio-native-tls-comp"
        } else {
            "write it like redis://127.0.0.1:6379 or redis://user:password@host:6379/0, with the \
             password percent-encoded"
        };
        Error::invalid(format!("invalid Redis URL {}: {cause}; {advice}", quoted(&redacted(url))))
    })?;
    Ok(server.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
}

/// Where the servers are, for messages.
#[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
pub(super) fn addresses(servers: &[ConnectionInfo]) -> String {
    servers.iter().map(|server| server.addr().to_string()).collect::<Vec<_>>().join(", ")
}
