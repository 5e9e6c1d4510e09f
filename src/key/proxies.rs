//! Which proxies to believe, and the walk back through them to the client.

use std::net::IpAddr;

use http::{HeaderName, header::FORWARDED, request::Parts};

use super::forwarding::{self, Syntax};
use super::{Networks, NoPeer, header_name, peer};
use crate::error::Error;

pub(super) const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
/// The most entries that are read for one request.
const MAX_HOPS: usize = 32;

/// The proxies in front of the server, and the header in which they name the client.
///
/// Entries are read from the right, past the trusted hops. The first other entry is the client, and
/// nothing to its left is looked at, so a client cannot forge its address. If that entry is not an
/// address, or the entries run out, the last trusted hop stands in for the client.
///
/// At most 32 entries are read, from the last 8 KiB of each header line.
///
/// ```
/// use std::net::IpAddr;
/// use tower_quota::Key;
/// use tower_quota::key::{self, PeerAddr, Proxies};
///
/// let client = key::client_ip(Proxies::cidrs(["10.0.0.0/8"])?);
///
/// let request = http::Request::builder()
///     .extension(PeerAddr::from(IpAddr::from([10, 0, 0, 1])))
///     .header("x-forwarded-for", "forged, 203.0.113.7, 10.2.0.1")
///     .body(())?;
/// let key = client.extract(&request.into_parts().0)?;
/// assert_eq!(key, Some(Key::from(IpAddr::from([203, 0, 113, 7]))));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Proxies {
    trust: Trust,
    header: HeaderName,
    syntax: Syntax,
}

#[derive(Clone, Debug)]
enum Trust {
    Networks(Networks),
    /// At least 1.
    Hops(usize),
}

pub(super) struct Client {
    pub(super) address: IpAddr,
    /// An entry could not be read, so the address is only that of the proxy which wrote it.
    is_stand_in: bool,
}

impl Proxies {
    /// Trusts nobody: no header is read, and the peer is the client.
    pub fn none() -> Self {
        Self::trusting(Trust::Networks(Networks::default()))
    }

    /// Trusts the proxies in these ranges, which are written as for [`Networks::cidrs`].
    ///
    /// # Errors
    ///
    /// If one is neither a range nor an address.
    pub fn cidrs(cidrs: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, Error> {
        Ok(Self::trusting(Trust::Networks(Networks::cidrs(cidrs)?)))
    }

    /// Trusts the nearest `count` proxies, whatever their addresses. The peer is the first.
    ///
    /// It needs no peer address, so it serves Unix sockets. It is safe only if nothing can reach the
    /// server except through all of them.
    pub fn hops(count: u8) -> Self {
        if count == 0 { Self::none() } else { Self::trusting(Trust::Hops(count.into())) }
    }

    fn trusting(trust: Trust) -> Self {
        Self { trust, header: X_FORWARDED_FOR, syntax: Syntax::List }
    }

    /// Reads this header, and no other, in place of `X-Forwarded-For`. `Forwarded` is read as in
    /// RFC 7239. Any other name, such as `CF-Connecting-IP`, holds a single address.
    ///
    /// # Errors
    ///
    /// If it is not a header's name.
    pub fn header(mut self, name: impl AsRef<str>) -> Result<Self, Error> {
        self.header = header_name(name.as_ref())?;
        self.syntax = match &self.header {
            name if name == X_FORWARDED_FOR => Syntax::List,
            name if name == FORWARDED => Syntax::Forwarded,
            _ => Syntax::Single,
        };
        Ok(self)
    }

    /// The client's whole address, for a predicate or a log.
    ///
    /// `None` if there is no peer address, or the proxies' header cannot be read. A proxy does not
    /// stand in for the client then, so a malformed header cannot claim a proxy's privileges.
    pub fn client_address(&self, request: &Parts) -> Option<IpAddr> {
        let client = self.client(request).ok()??;
        (!client.is_stand_in).then(|| client.address.to_canonical())
    }

    pub(super) fn trusts_any(&self) -> bool {
        !matches!(&self.trust, Trust::Networks(networks) if networks.is_empty())
    }

    /// `None` if hops are counted and there is neither a peer address nor an entry.
    pub(super) fn client(&self, request: &Parts) -> Result<Option<Client>, NoPeer> {
        let mut nearest = match self.trust {
            Trust::Networks(_) => Some(peer::address(request)?),
            Trust::Hops(_) => peer::address(request).ok(),
        };
        let mut entries = forwarding::from_the_right(&request.headers, &self.header, self.syntax);
        let mut is_stand_in = false;
        for hops_passed in 0.. {
            let is_proxy = match &self.trust {
                Trust::Networks(networks) => {
                    !is_stand_in && nearest.is_some_and(|address| networks.contains(address))
                }
                Trust::Hops(count) => hops_passed < *count,
            };
            let Some(entry) = is_proxy.then(|| entries.next()).flatten() else { break };
            let entry = entry.filter(|_| hops_passed < MAX_HOPS);
            is_stand_in = entry.is_none();
            nearest = entry.or(nearest);
        }
        Ok(nearest.map(|address| Client { address, is_stand_in }))
    }
}
