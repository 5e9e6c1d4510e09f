//! The text form of a key, such as `header:x-tenant:acme` or `number:7 + path:/search`.
//!
//! No error here quotes its text, since a key may be a secret.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};

use super::{Key, Source};
use crate::error::Error;

/// A space in a part is escaped, so this can stand only between two.
const BETWEEN_PARTS: &str = " + ";
/// With all that is not ASCII, these could forge a part, a log line, a JSON string or HTML.
const ESCAPED: &AsciiSet =
    &CONTROLS.add(b' ').add(b'%').add(b'"').add(b'\'').add(b'`').add(b'\\').add(b'<').add(b'>');
const ESCAPED_IN_NAMES: &AsciiSet = &ESCAPED.add(b':');

const KINDS: [(Source, &str); 11] = [
    (Source::Text, "text"),
    (Source::Integer, "number"),
    (Source::Address, "ip"),
    (Source::Header, "header"),
    (Source::BearerToken, "bearer"),
    (Source::Query, "query"),
    (Source::Method, "method"),
    (Source::Path, "path"),
    (Source::Route, "route"),
    (Source::PathParam, "param"),
    (Source::Missing, "missing"),
];

impl Key {
    /// The key's [text form](crate::guide::keys#naming-a-key), which `FromStr` reads back. It is printable
    /// ASCII, whatever the client sent.
    ///
    /// It may hold a secret, such as an API key. For a log, use the [`id`](Self::id).
    ///
    /// ```
    /// use tower_quota::Key;
    ///
    /// assert_eq!(Key::header("X-Tenant", "acme").reveal(), "header:x-tenant:acme");
    /// assert_eq!(Key::from((7, "7")).reveal(), "number:7 + text:7");
    /// assert_eq!("text:two%20words".parse::<Key>()?, Key::from("two words"));
    /// # Ok::<(), tower_quota::Error>(())
    /// ```
    pub fn reveal(&self) -> String {
        let mut text = String::new();
        for (source, bytes) in self.framed().parts() {
            // Only a value has no kind of its own, and it follows its name.
            if let Some((_, kind)) = KINDS.iter().find(|(it, _)| *it as u8 == source) {
                text.extend([if text.is_empty() { "" } else { BETWEEN_PARTS }, kind]);
            }
            if source == Source::Missing as u8 {
                continue;
            }
            text.push(':');
            let is_name = [Source::Header, Source::Query, Source::PathParam].map(|it| it as u8);
            match address(bytes).filter(|_| source == Source::Address as u8) {
                Some(address) => text += &address,
                None if is_name.contains(&source) => {
                    text.extend(percent_encode(bytes, ESCAPED_IN_NAMES));
                }
                None => text.extend(percent_encode(bytes, ESCAPED)),
            }
        }
        text
    }
}

fn address(bytes: &[u8]) -> Option<String> {
    match bytes.split_first_chunk::<16>() {
        Some((network, [prefix])) => Some(format!("{}/{prefix}", Ipv6Addr::from(*network))),
        _ => Some(IpAddr::from(<[u8; 4]>::try_from(bytes).ok()?).to_string()),
    }
}

/// Reads the [text form](Key::reveal). `Key::from(text)` is the key of the text itself.
impl FromStr for Key {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parts = text.split(BETWEEN_PARTS).map(|part| parse_part(part.trim()));
        let parts = parts.collect::<Result<Vec<_>, _>>();
        parts.map(Self::of_all).map_err(|why| Error::invalid(format!("invalid key: {why}")))
    }
}

fn parse_part(text: &str) -> Result<Key, &'static str> {
    let (kind, rest) = text.split_once(':').unwrap_or((text, ""));
    let known = KINDS.iter().find(|(_, it)| kind.trim().eq_ignore_ascii_case(it));
    let known = known.filter(|(source, _)| text.contains(':') != matches!(source, Source::Missing));
    let Some(&(source, _)) = known else {
        return parse_address(text).map_err(|_| {
            "begin it with its kind, as in text:acme, number:7, ip:203.0.113.7, \
             header:x-tenant:acme, bearer:TOKEN or query:user:ada"
        });
    };
    let decoded = |text: &str| percent_decode_str(text.trim()).collect::<Vec<u8>>();
    match source {
        Source::Missing => Ok(Key::missing()),
        Source::Address => parse_address(rest.trim()),
        Source::Integer => {
            let (signed, unsigned) = (rest.trim().parse::<i128>(), rest.trim().parse::<u128>());
            let number = signed.map(Key::from).or(unsigned.map(Key::from));
            number.map_err(|_| "write a whole number in plain digits, as in number:7")
        }
        Source::Header | Source::Query | Source::PathParam => {
            let (name, value) = rest
                .split_once(':')
                .ok_or("write both the name and the value, as in header:x-tenant:acme")?;
            let name = String::from_utf8(decoded(name)).map_err(|_| "its name is not UTF-8")?;
            Ok(match source {
                Source::Header => Key::header(&name, decoded(value)),
                _ => Key::named(source, &name, &decoded(value)),
            })
        }
        _ => Ok(Key::part(source, &decoded(rest))),
    }
}

fn parse_address(text: &str) -> Result<Key, &'static str> {
    const FORMS: &str = "write one address, as in ip:203.0.113.7, or the network that an IPv6 client \
                         counts by, as in ip:2001:db8::/64; a key is never a range of clients";
    let (address, prefix) = text.split_once('/').map_or((text, None), |(it, by)| (it, Some(by)));
    let with_port = address.parse::<SocketAddr>().map(|it| it.ip());
    let address = with_port.or(address.trim_matches(['[', ']']).parse()).map_err(|_| FORMS)?;
    match (address, prefix.map(str::parse::<u8>)) {
        (address, None) | (address @ IpAddr::V4(_), Some(Ok(32))) => Ok(address.into()),
        // `64:ff9b::/64` is a network, though its first address stands for one of IPv4.
        (IpAddr::V6(address), Some(Ok(prefix @ 0..96))) => Ok(Key::ipv6_prefix(address, prefix)),
        (IpAddr::V6(_), Some(Ok(prefix @ 96..=128))) => Ok(Key::network(address, prefix)),
        _ => Err(FORMS),
    }
}
