//! Extractors of the client's address.

use std::net::IpAddr;

use super::{Extractor, Proxies};
use crate::identity::{DEFAULT_IPV6_PREFIX, Key, Shape};

/// The IPv6 block that one provider usually holds.
const PROVIDER_PREFIX: u8 = 32;

/// The address at the other end of the connection. Behind a proxy, use [`client_ip`].
///
/// A request without a [peer address](super::PeerAddr) gets a 500 that names the fix.
pub fn peer_ip() -> Extractor {
    client_ip(Proxies::none())
}

/// The client's address, as the trusted proxies report it. IPv6 addresses count by their /64.
///
/// ```
/// use http::Request;
/// use tower_quota::key::{self, Proxies, PeerAddr};
///
/// let client = key::client_ip(Proxies::cidrs(["10.0.0.0/8"])?);
///
/// let peer = PeerAddr::from(std::net::IpAddr::from([10, 0, 0, 5]));
/// // The client wrote the first entry, and the proxy the second.
/// let request = Request::get("/").extension(peer).header("x-forwarded-for", "1.1.1.1, 192.0.2.7");
/// let (head, ()) = request.body(())?.into_parts();
/// assert_eq!(client.extract(&head)?, Some(std::net::IpAddr::from([192, 0, 2, 7]).into()));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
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
    if ipv6_prefix < PROVIDER_PREFIX {
        tracing::warn!(
            target: "tower_quota",
            "an IPv6 prefix of {ipv6_prefix} makes whole providers one client, and does not group \
             IPv4 addresses; use 48, 56 or 64"
        );
    }
    let key_of = move |address| Key::network(address, ipv6_prefix);
    let needs_peer = proxies.needs_peer();
    let (settings, has_own_peer) = (proxies.to_string(), proxies.peer_source.is_some());
    let extractor = if proxies.trusts_any() {
        Extractor::new(move |request| Ok(proxies.client(request)?.map(|it| key_of(it.address))))
    } else {
        Extractor::filling(move |request, key| {
            // Apart, so that an IPv4 key is built where it belongs, and not copied there.
            match proxies.peer_as_client(request)? {
                IpAddr::V4(address) => drop(key.set(address.into())),
                address => drop(key.set(key_of(address))),
            }
            Ok(())
        })
    };
    let mut extractor = extractor.built_in(Shape::Address { ipv6_prefix });
    extractor.recipe =
        extractor.recipe.filter(|_| !has_own_peer).map(|shape| format!("{shape} {settings:?}"));
    if needs_peer { extractor.never_missing() } else { extractor }
}
