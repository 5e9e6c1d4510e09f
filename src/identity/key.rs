//! Whom a counter counts.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::{borrow::Cow, fmt, sync::Arc};

use sha2::{Digest, Sha256};
use smallvec::SmallVec;

/// One home or one server usually has a whole /64.
pub(crate) const DEFAULT_IPV6_PREFIX: u8 = 64;
const NAT64_PREFIX: u128 = Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0).to_bits() >> 32;
/// Longer keys go to the heap.
const INLINE_BYTES: usize = 64;

/// Where a part of a key came from. Redis keys depend on these bytes, so they never change.
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub(crate) enum Source {
    Text = b't',
    Integer = b'i',
    Address = b'a',
    Header = b'h',
    BearerToken = b'b',
    Query = b'q',
    Method = b'm',
    Path = b'p',
    #[cfg(feature = "axum")]
    Route = b'r',
    #[cfg(feature = "axum")]
    PathParam = b'n',
    /// Follows the part that names a header or a parameter.
    Value = b'v',
    /// Stands for all the requests that have no key.
    Missing = b'0',
}

/// Whom a limit counts: an address, an account, or several such parts together.
///
/// Make one with `From`, out of text, bytes, an integer, an address or a tuple of those. Each part
/// keeps its kind and its length, so different values never name the same counter.
///
/// IPv4-mapped and NAT64 addresses count as their IPv4 address, and other IPv6 addresses by their
/// /64. Ports are dropped.
///
/// ```
/// use std::net::IpAddr;
/// use tower_quota::Key;
///
/// assert_eq!(Key::from(7_u8), Key::from(7_i64));
/// assert_ne!(Key::from(7), Key::from("7"));
/// assert_ne!(Key::from(("1", "23")), Key::from(("12", "3")));
///
/// let ip = |text: &str| Key::from(text.parse::<IpAddr>().unwrap());
/// assert_eq!(ip("2001:db8::1"), ip("2001:db8::2"));
/// assert_eq!(ip("::ffff:203.0.113.7"), ip("203.0.113.7"));
/// ```
#[derive(PartialEq, Eq, Hash)]
pub struct Key(SmallVec<[u8; INLINE_BYTES]>);

impl Key {
    /// The key that [`key::header`](crate::key::header) takes from a request with this header.
    pub fn header(name: &str, value: impl AsRef<[u8]>) -> Self {
        Self::named(Source::Header, &name.trim().to_ascii_lowercase(), value.as_ref())
    }

    /// The key that [`key::bearer_token`](crate::key::bearer_token) takes from this token.
    pub fn bearer_token(token: impl AsRef<[u8]>) -> Self {
        Self::part(Source::BearerToken, token.as_ref())
    }

    /// The key that [`key::query`](crate::key::query) takes from this decoded parameter.
    pub fn query(name: &str, value: &str) -> Self {
        Self::named(Source::Query, name, value.as_bytes())
    }

    /// An address, with IPv6 grouped by `ipv6_prefix` bits (128 at most) in place of 64.
    #[inline(always)]
    pub fn network(address: IpAddr, ipv6_prefix: u8) -> Self {
        match address {
            IpAddr::V4(address) => Self::part(Source::Address, &address.octets()),
            IpAddr::V6(address) => Self::ipv6_network(address, ipv6_prefix),
        }
    }

    #[inline(never)]
    fn ipv6_network(address: Ipv6Addr, ipv6_prefix: u8) -> Self {
        let bits = address.to_bits();
        if address.to_ipv4_mapped().is_some() || bits >> 32 == NAT64_PREFIX {
            return Self::part(Source::Address, &(bits as u32).to_be_bytes());
        }
        let prefix = ipv6_prefix.min(128);
        let host_mask = u128::MAX.checked_shr(prefix.into()).unwrap_or(0);
        let mut network = [prefix; 17];
        network[..16].copy_from_slice(&(bits & !host_mask).to_be_bytes());
        Self::part(Source::Address, &network)
    }

    /// A name for this key that is fit for a log, and is the same in every process.
    pub fn id(&self) -> KeyId {
        let mut id = [0; 16];
        id.copy_from_slice(&Sha256::digest(self.framed())[..16]);
        KeyId(id)
    }

    /// Inlined, so that framing an address takes a few instructions and no call to copy memory.
    #[inline(always)]
    pub(crate) fn part(source: Source, bytes: &[u8]) -> Self {
        let mut framed = [0; INLINE_BYTES];
        let Some(body) = framed.get_mut(2..2 + bytes.len()) else {
            return Self::long_part(source, bytes);
        };
        body.copy_from_slice(bytes);
        [framed[0], framed[1]] = [source as u8, bytes.len() as u8];
        Self(SmallVec::from_buf_and_len(framed, 2 + bytes.len()))
    }

    #[inline(always)]
    pub(crate) fn missing() -> Self {
        Self::part(Source::Missing, b"")
    }

    fn long_part(source: Source, bytes: &[u8]) -> Self {
        let mut key = Self(SmallVec::with_capacity(bytes.len() + 10));
        key.push(source, bytes);
        key
    }

    pub(crate) fn named(source: Source, name: &str, value: &[u8]) -> Self {
        let mut key = Self::part(source, name.as_bytes());
        key.push(Source::Value, value);
        key
    }

    fn push(&mut self, source: Source, bytes: &[u8]) {
        match u8::try_from(bytes.len()) {
            Ok(length) if length < u8::MAX => self.0.extend_from_slice(&[source as u8, length]),
            _ => {
                self.0.extend_from_slice(&[source as u8, u8::MAX]);
                self.0.extend_from_slice(&(bytes.len() as u64).to_be_bytes());
            }
        }
        self.0.extend_from_slice(bytes);
    }

    pub(crate) fn and(mut self, next: impl Into<Self>) -> Self {
        self.0.extend_from_slice(next.into().framed());
        self
    }

    #[inline]
    pub(crate) fn framed(&self) -> &[u8] {
        &self.0
    }
}

// The derived form would copy a byte at a time.
impl Clone for Key {
    fn clone(&self) -> Self {
        Self(SmallVec::from_slice(&self.0))
    }
}

/// Shows only the [`id`](Key::id), since a key may be a secret.
impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({})", self.id())
    }
}

macro_rules! key_from {
    ($($kind:ty),+ => |$value:ident| $key:expr) => {$(
        impl From<$kind> for Key {
            #[inline]
            fn from($value: $kind) -> Self {
                $key
            }
        }
    )+};
}

key_from!(&Key => |key| key.clone());
key_from!(&str, String, &String, Box<str>, Arc<str>, Cow<'_, str> => |text| Self::part(Source::Text, text.as_bytes()));
key_from!(&[u8] => |bytes| Self::part(Source::Text, bytes));
key_from!(Vec<u8> => |bytes| bytes.as_slice().into());
key_from!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize => |number| {
    Self::part(Source::Integer, itoa::Buffer::new().format(number).as_bytes())
});
key_from!(IpAddr => |address| Self::network(address, DEFAULT_IPV6_PREFIX));
key_from!(Ipv4Addr, Ipv6Addr => |address| IpAddr::from(address).into());
key_from!(SocketAddr => |address| address.ip().into());

impl<A: Into<Key>, B: Into<Key>> From<(A, B)> for Key {
    fn from((a, b): (A, B)) -> Self {
        a.into().and(b)
    }
}

impl<A: Into<Key>, B: Into<Key>, C: Into<Key>> From<(A, B, C)> for Key {
    fn from((a, b, c): (A, B, C)) -> Self {
        a.into().and(b).and(c)
    }
}

/// 128 bits of a [`Key`]'s SHA-256. It prints as the 32 hex digits in the counter's Redis key.
///
/// It hides a secret such as an API key. A key that can be guessed, such as an address, can be
/// found again by trying candidates.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct KeyId([u8; 16]);

impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut digits = [0; 32];
        hex::encode_to_slice(self.0, &mut digits).map_err(|_| fmt::Error)?;
        f.pad(str::from_utf8(&digits).map_err(|_| fmt::Error)?)
    }
}

impl fmt::Debug for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KeyId({self})")
    }
}
