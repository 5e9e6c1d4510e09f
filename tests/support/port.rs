use std::net::{TcpListener, UdpSocket};

/// A port that is ours until dropped, even while its server is down.
///
/// It lies below the ephemeral range, so no client can take it, and so does its Cluster bus port.
/// Other tests keep off it because we hold the UDP port of the same number.
pub(crate) struct Port {
    pub(crate) number: u16,
    _claim: UdpSocket,
}

impl Port {
    pub(crate) fn free() -> Self {
        let is_free = |number| TcpListener::bind(("127.0.0.1", number)).is_ok();
        let claim = |_| {
            let number = fastrand::u16(12_000..22_000);
            let claim = UdpSocket::bind(("127.0.0.1", number)).ok()?;
            (is_free(number) && is_free(number + 10_000)).then_some(Self { number, _claim: claim })
        };
        (0..100).find_map(claim).expect("no free port")
    }

    pub(crate) fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.number)
    }
}
