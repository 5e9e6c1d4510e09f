//! The address at the other end of the connection.

use std::net::{IpAddr, SocketAddr};

use http::request::Parts;

use crate::error::Error;

/// A request extension that gives the peer's address, for plain hyper and other servers.
///
/// It is not needed with axum's `ConnectInfo` or `MockConnectInfo` (feature `axum`), or with tonic's
/// server (feature `tonic`). It takes precedence over them.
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

/// The server does not say who its peer is, which is a mistake in its set-up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NoPeer;

impl NoPeer {
    /// It goes into JSON and into a gRPC header, so it holds no quote, backslash or percent sign.
    pub(crate) const ADVICE: &str = "the rate limiter needs the peer address, and the request has \
        none. With axum, serve app.into_make_service_with_connect_info::<SocketAddr>(), or in a \
        test add the MockConnectInfo layer outside the limiter. With tonic, turn on the tonic \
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
    if let Some(info) = extensions.get::<tonic::transport::server::TcpConnectInfo>()
        && let Some(address) = info.remote_addr()
    {
        return Ok(address.ip());
    }
    Err(NoPeer)
}
