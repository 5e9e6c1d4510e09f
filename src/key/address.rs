//! Extractors of the client's address.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http::{HeaderName, header::FORWARDED, request::Parts};

use super::proxies::X_FORWARDED_FOR;
use super::{Extractor, Proxies, peer};
use crate::identity::{DEFAULT_IPV6_PREFIX, Key};

static FORWARDING_HEADERS: [HeaderName; 3] =
    [X_FORWARDED_FOR, FORWARDED, HeaderName::from_static("x-real-ip")];

/// The address at the other end of the connection. Behind a proxy, use [`client_ip`].
///
/// A request without a [peer address](super::PeerAddr) gets a 500 that names the fix.
pub fn peer_ip() -> Extractor {
    client_ip(Proxies::none())
}

/// The client's address, as the trusted proxies report it. IPv6 addresses count by their /64.
pub fn client_ip(proxies: Proxies) -> Extractor {
    client_network(proxies, DEFAULT_IPV6_PREFIX)
}

/// [`client_ip`], with IPv6 addresses grouped by `ipv6_prefix` bits, such as 48 or 56.
///
/// A prefix over 128 is an error when the layer is built.
pub fn client_network(proxies: Proxies, ipv6_prefix: u8) -> Extractor {
    if ipv6_prefix > 128 {
        let message = format!("invalid IPv6 prefix {ipv6_prefix}: use 0 to 128, such as 56");
        return Extractor::invalid(crate::error::Error::invalid(message));
    }
    if proxies.trusts_any() {
        return Extractor::new(move |request| {
            Ok(proxies.client(request)?.map(|client| Key::network(client.address, ipv6_prefix)))
        });
    }
    let has_warned = AtomicBool::new(false);
    Extractor::new(move |request| {
        let peer = peer::address(request)?;
        if is_private(peer) && !has_warned.load(Relaxed) {
            warn_if_forwarded(request, &has_warned);
        }
        Ok(Some(Key::network(peer, ipv6_prefix)))
    })
}

fn is_private(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => {
            address.is_private() || address.is_loopback() || address.is_link_local()
        }
        IpAddr::V6(address) => address.is_unique_local() || address.is_loopback(),
    }
}

fn warn_if_forwarded(request: &Parts, has_warned: &AtomicBool) {
    if let Some(header) = FORWARDING_HEADERS.iter().find(|name| request.headers.contains_key(*name))
        && !has_warned.swap(true, Relaxed)
    {
        tracing::warn!(
            target: "tower_quota",
            "a private address sent {header}, but no proxy is trusted, so all of its clients share \
             one budget; if it is your proxy, use key::client_ip(Proxies::cidrs(..))"
        );
    }
}
