//! Which proxies to believe, and the walk back through them to the client.

use std::{net::IpAddr, sync::Arc};

use http::{HeaderName, request::Parts};

use super::forwarding::{self, Syntax, X_FORWARDED_FOR};
use super::peer::{self, PeerSource};
use super::proxy_warnings::ProxyWarnings;
use super::{Networks, NoPeer, PeerAddr, header_name};
use crate::error::Error;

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
/// The text form, for `FromStr`, `Display` and serde, is `none`, `2 hops` or `10.0.0.0/8, ::1`, and
/// then perhaps `header NAME`. It leaves [`peer_from`](Self::peer_from) out.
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
    pub(super) trust: Trust,
    pub(super) header: HeaderName,
    syntax: Syntax,
    pub(super) peer_source: Option<PeerSource>,
    /// Shared with clones, so that a mistake is logged once however many rules have it.
    warnings: Arc<ProxyWarnings>,
}

#[derive(Clone, Debug)]
pub(super) enum Trust {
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
    ///
    /// ```
    /// use http::Request;
    /// use tower_quota::key::{Proxies, PeerAddr};
    ///
    /// let peer = PeerAddr::from(std::net::IpAddr::from([10, 0, 0, 5]));
    /// let request = Request::get("/").extension(peer).header("x-forwarded-for", "192.0.2.7, 10.0.0.4");
    /// let (head, ()) = request.body(())?.into_parts();
    ///
    /// assert_eq!(Proxies::hops(2).client_address(&head), Some([192, 0, 2, 7].into()));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn hops(count: u8) -> Self {
        if count == 0 { Self::none() } else { Self::trusting(Trust::Hops(count.into())) }
    }

    fn trusting(trust: Trust) -> Self {
        Self {
            trust,
            header: X_FORWARDED_FOR,
            syntax: Syntax::List,
            peer_source: None,
            warnings: Arc::default(),
        }
    }

    /// Reads this header, and no other, in place of `X-Forwarded-For`. `Forwarded` is read as in
    /// RFC 7239, and `CloudFront-Viewer-Address` as an address and a port. Any other name, such as
    /// `CF-Connecting-IP`, holds a single address.
    ///
    /// # Errors
    ///
    /// If it is not a header's name.
    ///
    /// # Example
    ///
    /// ```
    /// # use http::Request;
    /// # use tower_quota::key::Proxies;
    /// let proxies = Proxies::hops(1).header("CF-Connecting-IP")?;
    ///
    /// let (head, ()) = Request::get("/").header("cf-connecting-ip", "192.0.2.7").body(())?.into_parts();
    /// assert_eq!(proxies.client_address(&head), Some([192, 0, 2, 7].into()));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn header(mut self, name: impl AsRef<str>) -> Result<Self, Error> {
        self.header = header_name(name.as_ref())?;
        self.syntax = Syntax::of(&self.header);
        self.warnings = Arc::default();
        Ok(self)
    }

    /// Takes the peer's address from an extension of the application's own type, where a request
    /// has one. Other requests fall back on the [usual sources](PeerAddr).
    ///
    /// ```
    /// # use axum::extract::ConnectInfo;
    /// # use std::net::SocketAddr;
    /// # use tower_quota::key::{self, Proxies};
    /// #[derive(Clone)]
    /// struct Connection {
    ///     remote: SocketAddr,
    /// }
    ///
    /// let direct = Proxies::none().peer_from(|info: &ConnectInfo<Connection>| info.remote);
    ///
    /// let remote = "203.0.113.7:50123".parse()?;
    /// let request = http::Request::builder().extension(ConnectInfo(Connection { remote })).body(())?;
    /// assert_eq!(key::client_ip(direct).extract(&request.into_parts().0)?, Some(remote.into()));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn peer_from<T, A>(self, address: fn(&T) -> A) -> Self
    where
        T: Send + Sync + 'static,
        A: Into<PeerAddr> + 'static,
    {
        Self { peer_source: Some(PeerSource::new(address)), ..self }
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

    pub(super) fn needs_peer(&self) -> bool {
        matches!(self.trust, Trust::Networks(_))
    }

    #[inline]
    fn peer(&self, request: &Parts) -> Result<IpAddr, NoPeer> {
        let own = self.peer_source.as_ref().and_then(|source| source.address(request));
        own.map_or_else(|| peer::address(request), Ok)
    }

    /// What [`client`](Self::client) finds if nobody is trusted.
    #[inline]
    pub(super) fn peer_as_client(&self, request: &Parts) -> Result<IpAddr, NoPeer> {
        let peer = self.peer(request)?;
        self.warnings.peer_is_client(peer, &request.headers, &self.header, false);
        Ok(peer)
    }

    /// `None` if hops are counted and there is neither a peer address nor an entry.
    pub(super) fn client(&self, request: &Parts) -> Result<Option<Client>, NoPeer> {
        let (headers, header) = (&request.headers, &self.header);
        let mut nearest = match self.peer(request) {
            Err(NoPeer) if !self.needs_peer() => None,
            peer => Some(peer?),
        };
        let mut entries = forwarding::from_the_right(headers, header, self.syntax);
        let (mut hops_passed, mut is_stand_in) = (0, false);
        let has_run_out = loop {
            let is_proxy = match &self.trust {
                Trust::Networks(networks) => {
                    !is_stand_in && nearest.is_some_and(|address| networks.contains(address))
                }
                Trust::Hops(count) => hops_passed < *count,
            };
            let Some(entry) = is_proxy.then(|| entries.next()).flatten() else { break is_proxy };
            let entry = entry.filter(|_| hops_passed < MAX_HOPS);
            (nearest, is_stand_in) = (entry.or(nearest), entry.is_none());
            hops_passed += 1;
        };

        let warnings = &self.warnings;
        match (nearest, hops_passed) {
            (_, 0) if has_run_out => warnings.no_header(headers, header),
            (Some(peer), 0) => warnings.peer_is_client(peer, headers, header, self.trusts_any()),
            (Some(entry), _) if !is_stand_in => {
                warnings.entry_is_client(entry, header, || entries.next().is_some());
                if has_run_out && let Some(fix) = self.fix_for_excess() {
                    warnings.too_much_trust(header, fix);
                }
            }
            _ => warnings.unreadable_entry(header),
        }
        Ok(nearest.map(|address| Client { address, is_stand_in }))
    }

    /// The advice to log when even the leftmost entry was trusted. There is none for an ordinary range,
    /// since clients may simply live in the proxies' own network.
    fn fix_for_excess(&self) -> Option<&'static str> {
        match &self.trust {
            _ if !self.syntax.is_appended() => None,
            Trust::Hops(_) => Some("in Proxies::hops, count only the proxies that append to it"),
            Trust::Networks(networks) => networks
                .has_everything()
                .then_some("in place of a range of all addresses, name your proxies or count hops"),
        }
    }
}
