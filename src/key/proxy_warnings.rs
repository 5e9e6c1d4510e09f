//! Signs that the trusted proxies are not the real ones. Each is logged once.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use http::{HeaderMap, HeaderName, header::FORWARDED};

use super::forwarding::X_FORWARDED_FOR;

static FORWARDING_HEADERS: [HeaderName; 3] =
    [X_FORWARDED_FOR, FORWARDED, HeaderName::from_static("x-real-ip")];

/// A proxy's own health checks name no client either, but they never come this fast.
const UNNAMED_REQUESTS: u32 = 100;
const UNNAMED_WITHIN: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
enum Mistake {
    UntrustedProxy,
    NoHeader,
    UnreadableEntry,
    TooMuchTrust,
}

#[derive(Debug, Default)]
pub(super) struct ProxyWarnings {
    /// A bit for each [`Mistake`].
    logged: AtomicU8,
    has_seen_header: AtomicBool,
    /// When the count of requests that named no client began, and the count.
    unnamed: Mutex<Option<(Instant, u32)>>,
}

impl ProxyWarnings {
    /// The peer is taken for the client. `header` is the one that a trusted proxy would write.
    #[inline]
    pub(super) fn peer_is_client(
        &self,
        peer: IpAddr,
        headers: &HeaderMap,
        header: &HeaderName,
        trusts_any: bool,
    ) {
        if is_private(peer) && !self.has_logged(Mistake::UntrustedProxy) {
            self.private_peer_is_client(peer, headers, header, trusts_any);
        }
    }

    fn private_peer_is_client(
        &self,
        peer: IpAddr,
        headers: &HeaderMap,
        header: &HeaderName,
        trusts_any: bool,
    ) {
        let mut names =
            FORWARDING_HEADERS.iter().chain((header != X_FORWARDED_FOR).then_some(header));
        if let Some(sent) = names.find(|name| headers.contains_key(*name)) {
            self.untrusted_proxy(
                peer,
                sent,
                if trusts_any { "it is not trusted" } else { "no proxy is trusted" },
            );
        }
    }

    /// An entry is taken for the client. If another stands to its left, it may be one more proxy.
    pub(super) fn entry_is_client(
        &self,
        entry: IpAddr,
        header: &HeaderName,
        has_more: impl FnOnce() -> bool,
    ) {
        if !self.has_seen_header.load(Relaxed) {
            self.has_seen_header.store(true, Relaxed);
        }
        if is_private(entry) && !self.has_logged(Mistake::UntrustedProxy) && has_more() {
            self.untrusted_proxy(entry, header, "it is not trusted");
        }
    }

    #[cold]
    fn untrusted_proxy(&self, proxy: IpAddr, header: &HeaderName, cause: &str) {
        self.log_once(Mistake::UntrustedProxy, format_args!(
            "the private address {proxy} sent {header}, but {cause}, so all of its clients count \
             as one; if it is your proxy, trust it, as in key::client_ip(Proxies::cidrs(..))"
        ));
    }

    /// A trusted peer sent no `header`.
    pub(super) fn no_header(&self, headers: &HeaderMap, header: &HeaderName) {
        if self.has_seen_header.load(Relaxed) || self.has_logged(Mistake::NoHeader) {
            return;
        }
        let fix = match FORWARDING_HEADERS.iter().find(|name| headers.contains_key(*name)) {
            Some(sent) => format!("it does send {sent}, which Proxies::header can name"),
            None if self.count_unnamed() >= UNNAMED_REQUESTS => {
                "set it up to send that header".into()
            }
            None => return,
        };
        self.log_once(
            Mistake::NoHeader,
            format_args!(
                "a trusted proxy has never sent {header}, so all of its clients count as one; {fix}"
            ),
        );
    }

    fn count_unnamed(&self) -> u32 {
        let mut unnamed = self.unnamed.lock().unwrap_or_else(PoisonError::into_inner);
        let recent = unnamed.filter(|(since, _)| since.elapsed() < UNNAMED_WITHIN);
        let (since, count) = recent.unwrap_or_else(|| (Instant::now(), 0));
        unnamed.insert((since, count + 1)).1
    }

    /// The entry is not shown, since a client may have written it.
    pub(super) fn unreadable_entry(&self, header: &HeaderName) {
        self.log_once(
            Mistake::UnreadableEntry,
            format_args!(
                "a trusted proxy's entry in {header} is not an address, so the proxy counts as the \
             client; have it append its peer's address, or name another header with Proxies::header"
            ),
        );
    }

    /// The trust reaches past the entries that the proxies wrote.
    pub(super) fn too_much_trust(&self, header: &HeaderName, fix: &str) {
        self.log_once(
            Mistake::TooMuchTrust,
            format_args!(
                "every entry of {header} was trusted, so a client can choose its own address; {fix}"
            ),
        );
    }

    #[inline]
    fn has_logged(&self, mistake: Mistake) -> bool {
        self.logged.load(Relaxed) & mistake.bit() != 0
    }

    fn log_once(&self, mistake: Mistake, message: std::fmt::Arguments<'_>) {
        if !self.has_logged(mistake)
            && self.logged.fetch_or(mistake.bit(), Relaxed) & mistake.bit() == 0
        {
            tracing::warn!(target: "tower_quota", "{message}");
        }
    }
}

impl Mistake {
    #[inline]
    fn bit(self) -> u8 {
        1 << self as u8
    }
}

#[inline]
fn is_private(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => {
            address.is_private() || address.is_loopback() || address.is_link_local()
        }
        IpAddr::V6(address) => address.is_unique_local() || address.is_loopback(),
    }
}
