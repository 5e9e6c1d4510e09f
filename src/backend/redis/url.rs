//! Reading a URL, without ever showing its password.

use redis::io::tcp::TcpSettings;
use redis::{ConnectionInfo, IntoConnectionInfo};

use crate::error::{Error, quoted};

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

/// The URL did not parse, so this hides everything that could be a password: all before the last `@`,
/// and all after the first `?` or `#`. A password may hold any of those, and then the two overlap.
fn redacted(url: &str) -> String {
    let is_scheme = |text: &str| text.chars().all(|it| it.is_ascii_alphanumeric() || it == '+');
    let scheme = url.split_once("://").filter(|(scheme, _)| is_scheme(scheme));
    let (scheme, rest) = url.split_at(scheme.map_or(0, |(scheme, _)| scheme.len() + 3));
    let (start, end) = (rest.rfind('@').map(|at| at + 1), rest.find(['?', '#']));
    let (login, query) = (start.map_or("", |_| "***@"), end.map_or("", |_| "?***"));
    match rest.get(start.unwrap_or(0)..end.unwrap_or(rest.len())) {
        // A login whose `@` and host are missing.
        Some(place) if start.is_none() && place.starts_with(':') => format!("{scheme}***"),
        Some(place) => format!("{scheme}{login}{place}{query}"),
        None => format!("{scheme}***"),
    }
}

/// Where the servers are, for messages.
#[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
pub(super) fn addresses(servers: &[ConnectionInfo]) -> String {
    servers.iter().map(|server| server.addr().to_string()).collect::<Vec<_>>().join(", ")
}
