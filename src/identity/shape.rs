//! The keys that an extractor can give, for telling a key that no request could ever have.

use smallvec::SmallVec;

use super::{Key, Source};

/// One part of a key: its source, as its byte, and its bytes.
type Part<'a> = (u8, &'a [u8]);

#[derive(Clone, Debug)]
pub(crate) enum Shape {
    /// The application's own code makes the key.
    Any,
    Plain(Source),
    /// The value of the header or parameter with this name.
    Named(Source, String),
    Address {
        ipv6_prefix: u8,
    },
    Either(Box<[Shape; 2]>),
    Both(Box<[Shape; 2]>),
}

impl Shape {
    pub(crate) fn allows(&self, key: &Key) -> bool {
        self.fits(&SmallVec::<[_; 4]>::from_iter(key.framed().parts()))
    }

    fn fits(&self, parts: &[Part<'_>]) -> bool {
        match (self, parts) {
            (Self::Any, _) => true,
            (Self::Plain(source), &[(found, _)]) => found == *source as u8,
            (Self::Named(source, name), &[first, _value]) => {
                first == (*source as u8, name.as_bytes())
            }
            // An IPv6 network ends with its prefix's length.
            (Self::Address { ipv6_prefix }, &[(source, bytes)]) => {
                source == Source::Address as u8
                    && (bytes.len() == 4 || bytes.ends_with(&[*ipv6_prefix]))
            }
            (Self::Either(shapes), _) => shapes.iter().any(|shape| shape.fits(parts)),
            (Self::Both(shapes), _) => (1..parts.len())
                .any(|cut| shapes[0].fits(&parts[..cut]) && shapes[1].fits(&parts[cut..])),
            _ => false,
        }
    }
}
