//! Help for testing an application's limits, with no sleeping and no server, and for testing a store.
//!
//! ```
//! use std::time::Duration;
//!
//! use axum::{Router, body::Body, http::Request, routing::get};
//! use tower::ServiceExt;
//! use tower_quota::test_util::RequestExt;
//! use tower_quota::{Limiter, ManualClock, MemoryBackend, Quota, RateLimitLayer, Rule, key};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let clock = ManualClock::new();
//! let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new().clock(clock.clone())))
//!     .rule(Rule::new("address", Quota::per_hour(1), key::peer_ip()))
//!     .build()?;
//! let app = Router::new().route("/", get("ok")).layer(layer);
//! let visit = |peer: [u8; 4]| app.clone().oneshot(Request::new(Body::empty()).with_peer(peer));
//!
//! assert_eq!(visit([203, 0, 113, 7]).await?.status(), 200);
//! assert_eq!(visit([203, 0, 113, 7]).await?.headers()["retry-after"], "3600");
//! assert_eq!(visit([203, 0, 113, 8]).await?.status(), 200);
//!
//! clock.advance(Duration::from_secs(3600));
//! assert_eq!(visit([203, 0, 113, 7]).await?.status(), 200);
//! # Ok(())
//! # }
//! ```

use std::net::IpAddr;

pub use crate::backend::FaultyBackend;
pub use crate::backend::store::check_store;
use crate::key::PeerAddr;

/// Gives a test request what a real connection would. The trait is sealed.
pub trait RequestExt: sealed::Sealed {
    /// The same request, as if from this address.
    #[must_use]
    fn with_peer(self, address: impl Into<IpAddr>) -> Self;
}

impl<B> RequestExt for http::Request<B> {
    fn with_peer(mut self, address: impl Into<IpAddr>) -> Self {
        self.extensions_mut().insert(PeerAddr::from(address.into()));
        self
    }
}

mod sealed {
    pub trait Sealed {}

    impl<B> Sealed for http::Request<B> {}
}
