//! Reading a URL, without ever showing its password or dropping its demand for TLS.

use std::time::Duration;

use redis::io::tcp::{TcpSettings, socket2::TcpKeepalive};
use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo};

use crate::backend::address::{self, redacted};
use crate::error::{Error, quoted};

/// Well under the four minutes after which some NATs and balancers forget an idle connection.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(60);

const RIGHT_FORM: &str = "write it like redis://127.0.0.1:6379, redis://user:password@host:6379/0 or, \
    for TLS, rediss://:password@host:6380, with the password percent-encoded";

pub(super) fn parse(url: &str) -> Result<ConnectionInfo, Error> {
    let url = url.trim();
    let invalid = |cause: &str, advice: &str| {
        Error::invalid(format!("invalid Redis URL {}: {cause}; {advice}", quoted(&redacted(url))))
    };
    let server = url.into_connection_info().map_err(|cause| {
        let has_tls = cfg!(any(feature = "tokio-rustls-comp", feature = "tokio-native-tls-comp"));
        // The client's detail can quote the URL, so it is cut off.
        let text = cause.to_string();
        let text = cause.detail().and_then(|it| text.strip_suffix(it)).unwrap_or(&text);
        let advice = match !has_tls && text.contains("TLS") {
            true => "turn on the feature tokio-rustls-comp or tokio-native-tls-comp",
            false => RIGHT_FORM,
        };
        invalid(text.trim_end_matches([':', ' ']), advice)
    })?;

    let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
    let is_sound = match server.addr() {
        ConnectionAddr::Tcp(host, _) | ConnectionAddr::TcpTls { host, .. } => {
            let may_hold_at = |name: &str| {
                is_login_option(name) || name.ends_with("name") || address::is_about_safety(name)
            };
            address::is_host(host) && !address::has_cut_password(rest, may_hold_at)
        }
        socket => !address::has_stray_option(&socket.to_string()),
    };
    if !is_sound {
        return Err(invalid(
            "its host cannot be told from its password or its options",
            RIGHT_FORM,
        ));
    }
    let options = rest.split_once(['?', '#']).map_or("", |(_, options)| options);
    if !has_tls(&server) && asks_for_tls(options) {
        return Err(invalid(
            "an option asks for TLS, but the scheme is one for plain text",
            "begin it with rediss://, as in rediss://:password@host:6380",
        ));
    }
    warn_of_ignored_options(&server, options);

    let keepalive = TcpKeepalive::new().with_time(KEEPALIVE_AFTER);
    Ok(server.set_tcp_settings(TcpSettings::default().set_nodelay(true).set_keepalive(keepalive)))
}

fn has_tls(server: &ConnectionInfo) -> bool {
    matches!(server.addr(), ConnectionAddr::TcpTls { .. })
}

fn is_login_option(name: &str) -> bool {
    ["user", "username", "pass", "password", "db"].iter().any(|it| it.eq_ignore_ascii_case(name))
}

/// Other clients take `ssl=true` and its like, which this one would ignore.
fn asks_for_tls(options: &str) -> bool {
    form_urlencoded::parse(options.as_bytes()).any(|(name, value)| {
        let is_asked = address::is_about_safety(&name) && !address::asks_for_nothing(&value);
        let is_after_a_wrong_separator =
            !is_login_option(&name) && address::has_stray_option(&value);
        (is_asked && name != "insecure") || is_after_a_wrong_separator
    })
}

fn warn_of_ignored_options(server: &ConnectionInfo, options: &str) {
    let place = server.addr();
    if matches!(place, ConnectionAddr::Unix(_)) {
        return;
    }
    for (name, value) in form_urlencoded::parse(options.as_bytes()) {
        // A rediss:// URL already has TLS, and checks the server's certificate and name.
        let is_obeyed = ["", "1", "true", "required", "cert_required", "full"]
            .iter()
            .any(|it| it.eq_ignore_ascii_case(&value));
        let fix = if is_login_option(&name) {
            "write redis://user:password@host:6379/0"
        } else if address::is_about_safety(&name) && has_tls(server) && !is_obeyed {
            "the server is checked against the system's roots, so give any other certificates to \
             `RedisBuilder::tls_roots` and `tls_identity`"
        } else {
            continue;
        };
        let name = address::shown_word(&name);
        tracing::warn!(target: "tower_quota", "the option {name} in the URL of Redis at {place} is ignored; {fix}");
    }
}

/// The URLs of a cluster's nodes, or of sentinels.
#[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
pub(super) fn parse_all(urls: &[String]) -> Result<Vec<ConnectionInfo>, Error> {
    let servers = urls.iter().map(|url| parse(url)).collect::<Result<Vec<_>, _>>()?;
    if servers.iter().any(has_tls) && !has_tls(&servers[0]) {
        tracing::warn!(
            target: "tower_quota",
            "only some of the URLs of Redis at {} ask for TLS, and the nodes that they name are \
             reached in plain text, as the first is; begin them all with rediss://",
            addresses(&servers)
        );
    }
    Ok(servers)
}

/// Where the servers are, for messages.
#[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
pub(super) fn addresses(servers: &[ConnectionInfo]) -> String {
    servers.iter().map(|server| server.addr().to_string()).collect::<Vec<_>>().join(", ")
}
