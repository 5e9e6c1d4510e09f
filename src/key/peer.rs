//! The address at the other end of the connection.

use std::net::{IpAddr, SocketAddr};
use std::{fmt, panic::RefUnwindSafe, sync::Arc};

use http::request::Parts;

use crate::error::Error;

/// A request extension that gives the peer's address, for plain hyper and other servers.
///
/// It is not needed with axum's `ConnectInfo` or `MockConnectInfo` (feature `axum`), or with tonic's
/// server (feature `tonic`). It takes precedence over them.
///
/// ```
/// use http::Request;
/// use tower_quota::key::{self, PeerAddr};
///
/// let address = std::net::IpAddr::from([192, 0, 2, 7]);
/// let (mut head, ()) = Request::new(()).into_parts();
/// assert!(key::peer_ip().extract(&head).is_err());
///
/// head.extensions.insert(PeerAddr::from(address));
/// assert_eq!(key::peer_ip().extract(&head)?, Some(address.into()));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerAddr(IpAddr);

impl From<IpAddr> for PeerAddr {
    fn from(address: IpAddr) -> Self {
        Self(address)
    }
}

impl From<SocketAddr> for PeerAddr {
    fn from(address: SocketAddr) -> Self {
        Self(address.ip())
    }
}

/// Finds the peer in an extension of the application's own type.
#[derive(Clone)]
pub(super) struct PeerSource(Arc<FindPeer>);

type FindPeer = dyn Fn(&Parts) -> Option<PeerAddr> + Send + Sync + RefUnwindSafe;

impl PeerSource {
    pub(super) fn new<T, A>(address: fn(&T) -> A) -> Self
    where
        T: Send + Sync + 'static,
        A: Into<PeerAddr> + 'static,
    {
        Self(Arc::new(move |request| request.extensions.get().map(address).map(Into::into)))
    }

    pub(super) fn address(&self, request: &Parts) -> Option<IpAddr> {
        self.0(request).map(|PeerAddr(address)| address)
    }
}

impl fmt::Debug for PeerSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PeerSource").finish_non_exhaustive()
    }
}

/// The server does not say who its peer is, which is a mistake in its set-up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NoPeer;

impl NoPeer {
    /// It goes into JSON and into a gRPC header, so it holds no quote, backslash or percent sign.
    pub(crate) const ADVICE: &str = "the rate limiter needs the peer address, and the request has \
        none. With axum, serve app.into_make_service_with_connect_info::<SocketAddr>(), or in a \
        test add the MockConnectInfo layer outside the limiter. With a connection type of your \
        own, use Proxies::peer_from. With tonic, turn on the tonic \
        feature of tower-quota. With plain hyper, insert the tower_quota::key::PeerAddr extension. \
        On a Unix socket, use key::client_ip(Proxies::hops(1))";
}

impl From<NoPeer> for Error {
    fn from(_: NoPeer) -> Self {
        Error::invalid(NoPeer::ADVICE)
    }
}

#[inline]
pub(super) fn address(request: &Parts) -> Result<IpAddr, NoPeer> {
    let extensions = &request.extensions;
    if let Some(PeerAddr(address)) = extensions.get() {
        return Ok(*address);
    }
    #[cfg(feature = "axum")]
    {
        use axum::extract::connect_info::{ConnectInfo, MockConnectInfo};

        let real = extensions.get::<ConnectInfo<SocketAddr>>().map(|info| info.0);
        let mock = || extensions.get::<MockConnectInfo<SocketAddr>>().map(|info| info.0);
        if let Some(address) = real.or_else(mock) {
            return Ok(address.ip());
        }
    }
    #[cfg(feature = "tonic")]
    {
        use tonic::transport::server::{Connected, TcpConnectInfo};

        // tonic exports this type by name only with a TLS stack of its own.
        type TlsConnectInfo =
            <tokio_rustls::server::TlsStream<tokio::net::TcpStream> as Connected>::ConnectInfo;

        // Behind the application's own TLS acceptor, tonic inserts only the outer one.
        let inside_tls = || extensions.get().map(TlsConnectInfo::get_ref);
        let info = extensions.get().or_else(inside_tls);
        if let Some(address) = info.and_then(TcpConnectInfo::remote_addr) {
            return Ok(address.ip());
        }
    }
    Err(NoPeer)
}
