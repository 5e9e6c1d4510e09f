//! Whom a counter counts.

use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::{borrow::Cow, fmt, sync::Arc};

use super::{Fingerprint, Framed, KeyId, Source};

/// One home or one server usually has a whole /64.
pub(crate) const DEFAULT_IPV6_PREFIX: u8 = 64;
const NAT64_PREFIX: u128 = Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0).to_bits() >> 32;

/// Whom a limit counts: an address, an account, or several such parts together.
///
/// Make one with `From`, out of text, bytes such as a UUID's `as_bytes()`, an integer, an address, a
/// reference to one of those, or a tuple of them. Each part keeps its kind and its length, so
/// different values never name the same counter.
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
#[derive(Clone)]
pub struct Key {
    framed: Framed,
    /// Made as the key is, while its source is still at hand.
    fingerprint: Fingerprint,
}

impl Key {
    /// The key that [`key::header`](crate::key::header) takes from a request with this header.
    ///
    /// Use it to [exempt](crate::Rule::exempt_keys) that client, or to reach its counter in a
    /// direct call.
    ///
    /// ```
    /// use http::Request;
    /// use tower_quota::{Key, key};
    ///
    /// let (head, ()) = Request::get("/").header("x-api-key", "internal").body(())?.into_parts();
    /// let key = key::header("x-api-key").extract(&head)?;
    ///
    /// assert_eq!(key, Some(Key::header("X-API-Key", "internal")));
    /// assert_ne!(key, Some(Key::from("internal")));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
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
    ///
    /// ```
    /// use tower_quota::Key;
    ///
    /// let site = |address: &str| Key::network(address.parse().unwrap(), 48);
    ///
    /// assert_eq!(site("2001:db8:7:1::1"), site("2001:db8:7:2::1"));
    /// assert_ne!(site("2001:db8:7:1::1"), site("2001:db8:8:1::1"));
    /// ```
    #[inline]
    pub fn network(address: IpAddr, ipv6_prefix: u8) -> Self {
        match address {
            IpAddr::V4(address) => Self::ipv4(address),
            IpAddr::V6(address) => Self::ipv6_network(address, ipv6_prefix),
        }
    }

    #[inline]
    fn ipv4(address: Ipv4Addr) -> Self {
        let framed = Framed::part(Source::Address, &address.octets());
        Self { framed, fingerprint: Fingerprint::of_ipv4(address) }
    }

    #[inline(never)]
    fn ipv6_network(address: Ipv6Addr, ipv6_prefix: u8) -> Self {
        let bits = address.to_bits();
        if address.to_ipv4_mapped().is_some() || bits >> 32 == NAT64_PREFIX {
            return Self::ipv4(Ipv4Addr::from_bits(bits as u32));
        }
        Self::ipv6_prefix(address, ipv6_prefix.min(128))
    }

    pub(super) fn ipv6_prefix(address: Ipv6Addr, prefix: u8) -> Self {
        let host_mask = u128::MAX.checked_shr(prefix.into()).unwrap_or(0);
        let mut network = [prefix; 17];
        network[..16].copy_from_slice(&(address.to_bits() & !host_mask).to_be_bytes());
        Self::part(Source::Address, &network)
    }

    /// A name for this key that is fit for a log, and is the same in every process.
    pub fn id(&self) -> KeyId {
        self.framed.id()
    }

    #[inline]
    pub(crate) fn part(source: Source, bytes: &[u8]) -> Self {
        let fingerprint = Fingerprint::of_bytes(source as u8, bytes);
        Self { framed: Framed::part(source, bytes), fingerprint }
    }

    /// Stands for all the requests that have no key.
    #[inline]
    pub(crate) fn missing() -> Self {
        Self { framed: Framed::part(Source::Missing, b""), fingerprint: Fingerprint::default() }
    }

    pub(crate) fn named(source: Source, name: &str, value: &[u8]) -> Self {
        let mut framed = Framed::part(source, name.as_bytes());
        framed.push(Source::Value, value);
        Self::of_several_parts(framed)
    }

    pub(crate) fn and(mut self, next: impl Into<Self>) -> Self {
        self.framed.append(&next.into().framed);
        Self::of_several_parts(self.framed)
    }

    pub(super) fn of_all(keys: Vec<Self>) -> Self {
        let join = |mut framed: Framed, next: Framed| {
            framed.append(&next);
            framed
        };
        keys.into_iter()
            .map(Self::into_framed)
            .reduce(join)
            .map_or_else(Self::missing, Self::of_framed)
    }

    /// The key that has these bytes, with the fingerprint that it was first made with.
    pub(crate) fn of_framed(framed: Framed) -> Self {
        let first_two = {
            let mut parts = framed.parts();
            (parts.next(), parts.next())
        };
        let fingerprint = match first_two {
            (Some((source, &[a, b, c, d])), None) if source == Source::Address as u8 => {
                Fingerprint::of_ipv4(Ipv4Addr::new(a, b, c, d))
            }
            (Some((source, _)), None) if source == Source::Missing as u8 => Fingerprint::default(),
            (Some((source, bytes)), None) => Fingerprint::of_bytes(source, bytes),
            _ => return Self::of_several_parts(framed),
        };
        Self { framed, fingerprint }
    }

    /// The parts are hashed together, so that it does not matter how they were grouped.
    fn of_several_parts(framed: Framed) -> Self {
        const NO_SOURCE: u8 = 0;
        Self { fingerprint: Fingerprint::of_bytes(NO_SOURCE, framed.as_bytes()), framed }
    }

    #[inline]
    pub(crate) fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    #[inline]
    pub(crate) fn framed(&self) -> &Framed {
        &self.framed
    }

    #[inline]
    pub(crate) fn into_framed(self) -> Framed {
        self.framed
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.framed == other.framed
    }
}

impl Eq for Key {}

/// Leaves the fingerprint out, since it differs from one process to the next.
impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.framed.hash(state);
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
key_from!(&&str, &Box<str>, &Arc<str>, &Cow<'_, str> => |text| Self::from(&text[..]));
key_from!(&[u8] => |bytes| Self::part(Source::Text, bytes));
key_from!(Vec<u8>, &Vec<u8> => |bytes| bytes.as_slice().into());
key_from!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize => |number| {
    Self::part(Source::Integer, itoa::Buffer::new().format(number).as_bytes())
});
key_from!(IpAddr => |address| Self::network(address, DEFAULT_IPV6_PREFIX));
key_from!(Ipv4Addr, Ipv6Addr => |address| IpAddr::from(address).into());
key_from!(SocketAddr => |address| address.ip().into());
// One impl for every `&T` would clash with an application's own `From<&Account>`.
key_from!(&u8, &u16, &u32, &u64, &u128, &usize, &i8, &i16, &i32, &i64, &i128, &isize => |number| Self::from(*number));
key_from!(&IpAddr, &Ipv4Addr, &Ipv6Addr, &SocketAddr => |address| Self::from(*address));

impl<const N: usize> From<[u8; N]> for Key {
    fn from(bytes: [u8; N]) -> Self {
        bytes.as_slice().into()
    }
}

impl<const N: usize> From<&[u8; N]> for Key {
    fn from(bytes: &[u8; N]) -> Self {
        bytes.as_slice().into()
    }
}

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
