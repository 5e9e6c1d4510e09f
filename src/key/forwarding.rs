//! Reads forwarding headers from the right.
//!
//! It works on bytes and goes no further left than it is asked to, because the client writes
//! whatever it likes there, including bytes that are not text and quotes that never close.

use std::net::{IpAddr, Ipv4Addr};

use http::{HeaderMap, HeaderName};

pub(super) const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const MAX_LINE_BYTES: usize = 8 * 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Syntax {
    /// `X-Forwarded-For`.
    List,
    /// RFC 7239.
    Forwarded,
    Single,
    /// One `address:port`, with no brackets around an IPv6 address.
    CloudFront,
}

impl Syntax {
    pub(super) fn of(header: &HeaderName) -> Self {
        match header.as_str() {
            "x-forwarded-for" => Self::List,
            "forwarded" => Self::Forwarded,
            "cloudfront-viewer-address" => Self::CloudFront,
            _ => Self::Single,
        }
    }

    /// Whether each proxy adds an entry after the client's own, and does not replace them.
    pub(super) fn is_appended(self) -> bool {
        matches!(self, Self::List | Self::Forwarded)
    }
}

/// Each entry of all the header's lines, last first: its address, or `None` if it has none.
pub(super) fn from_the_right<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
    syntax: Syntax,
) -> impl Iterator<Item = Option<IpAddr>> + 'a {
    let entries = headers.get_all(name).into_iter().rev().flat_map(move |line| {
        let ignored = line.len().saturating_sub(MAX_LINE_BYTES);
        let mut pieces = split_from_the_right(&line.as_bytes()[ignored..], b',', syntax).peekable();
        std::iter::from_fn(move || {
            let piece = pieces.next()?;
            let is_cut_short = ignored > 0 && pieces.peek().is_none();
            Some(match syntax {
                _ if is_cut_short => None,
                Syntax::Forwarded => forwarded_for(piece).and_then(node_address),
                Syntax::List | Syntax::Single => node_address(piece),
                Syntax::CloudFront => before_port(piece).or_else(|| node_address(piece)),
            })
        })
    });
    entries.take(if syntax.is_appended() { usize::MAX } else { 1 })
}

/// In `Forwarded`, a separator inside a quoted string does not split.
fn split_from_the_right(text: &[u8], separator: u8, syntax: Syntax) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(text);
    std::iter::from_fn(move || {
        let text = rest?;
        let mut is_quoted = false;
        let split = (0..text.len()).rev().find(|&at| {
            // Coming from the right, a quote inside a string is either escaped or its opening.
            if text[at] == b'"' && syntax == Syntax::Forwarded {
                is_quoted = !is_quoted || text[..at].ends_with(b"\\");
            }
            text[at] == separator && !is_quoted
        });
        rest = split.map(|at| &text[..at]);
        Some(&text[split.map_or(0, |at| at + 1)..])
    })
}

/// The value of an element's one `for` parameter.
fn forwarded_for(element: &[u8]) -> Option<&[u8]> {
    let values = split_from_the_right(element, b';', Syntax::Forwarded).filter_map(|pair| {
        let (name, value) = pair.split_at(pair.iter().position(|&byte| byte == b'=')?);
        name.trim_ascii().eq_ignore_ascii_case(b"for").then(|| value[1..].trim_ascii())
    });
    let value = super::sole(values)?;
    Some(value.strip_prefix(b"\"").and_then(|value| value.strip_suffix(b"\"")).unwrap_or(value))
}

fn before_port(node: &[u8]) -> Option<IpAddr> {
    let (address, port) = str::from_utf8(node.trim_ascii()).ok()?.rsplit_once(':')?;
    port.parse::<u16>().ok().and(address.parse().ok())
}

/// An address, perhaps in brackets, perhaps with a port.
fn node_address(node: &[u8]) -> Option<IpAddr> {
    let node = str::from_utf8(node.trim_ascii()).ok()?;
    // RFC 7239 lets a proxy hide the port behind a name that begins with an underscore.
    let is_port = |port: &str| port.parse::<u16>().is_ok() || port.starts_with('_');
    if let Some(bracketed) = node.strip_prefix('[') {
        let (address, rest) = bracketed.split_once(']')?;
        let is_whole = rest.is_empty() || rest.strip_prefix(':').is_some_and(is_port);
        return address.parse().ok().filter(|_| is_whole);
    }
    node.parse().ok().or_else(|| {
        let (address, _) = node.split_once(':').filter(|(_, port)| is_port(port))?;
        address.parse::<Ipv4Addr>().ok().map(IpAddr::from)
    })
}
