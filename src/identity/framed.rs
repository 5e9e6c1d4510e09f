//! A key's bytes, and the digest of them that names it outside this process.

use std::{fmt, io::Write};

use sha2::{Digest, Sha256};
use smallvec::SmallVec;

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
    Route = b'r',
    PathParam = b'n',
    /// Follows the part that names a header or a parameter.
    Value = b'v',
    Missing = b'0',
}

/// A key's parts in order, each as its source, its length and its bytes.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Framed(SmallVec<[u8; INLINE_BYTES]>);

impl Framed {
    /// Inlined, so that framing an address takes a few instructions and no call to copy memory.
    #[inline]
    pub(super) fn part(source: Source, bytes: &[u8]) -> Self {
        let mut framed = [0; INLINE_BYTES];
        let Some(body) = framed.get_mut(2..2 + bytes.len()) else {
            return Self::long_part(source, bytes);
        };
        body.copy_from_slice(bytes);
        [framed[0], framed[1]] = [source as u8, bytes.len() as u8];
        Self(SmallVec::from_buf_and_len(framed, 2 + bytes.len()))
    }

    fn long_part(source: Source, bytes: &[u8]) -> Self {
        let mut framed = Self(SmallVec::with_capacity(bytes.len() + 10));
        framed.push(source, bytes);
        framed
    }

    pub(super) fn push(&mut self, source: Source, bytes: &[u8]) {
        match u8::try_from(bytes.len()) {
            Ok(length) if length < u8::MAX => self.0.extend_from_slice(&[source as u8, length]),
            _ => {
                self.0.extend_from_slice(&[source as u8, u8::MAX]);
                self.0.extend_from_slice(&(bytes.len() as u64).to_be_bytes());
            }
        }
        self.0.extend_from_slice(bytes);
    }

    pub(super) fn append(&mut self, next: &Self) {
        self.0.extend_from_slice(&next.0);
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Each part's source, as its byte, and its bytes.
    pub(super) fn parts(&self) -> impl Iterator<Item = (u8, &[u8])> {
        let mut left = self.as_bytes();
        std::iter::from_fn(move || {
            let (&[source, length], rest) = left.split_first_chunk()?;
            let (length, rest) = match length {
                u8::MAX => {
                    rest.split_first_chunk().map(|(it, rest)| (u64::from_be_bytes(*it), rest))?
                }
                length => (length.into(), rest),
            };
            let (bytes, rest) = rest.split_at_checked(length.try_into().ok()?)?;
            left = rest;
            Some((source, bytes))
        })
    }

    pub(crate) fn id(&self) -> KeyId {
        let mut id = [0; 16];
        id.copy_from_slice(&Sha256::digest(&self.0)[..16]);
        KeyId(id)
    }
}

// The derived form would copy a byte at a time.
impl Clone for Framed {
    fn clone(&self) -> Self {
        Self(SmallVec::from_slice(&self.0))
    }
}

/// 128 bits of a [`Key`](crate::Key)'s SHA-256. It prints as 32 hex digits, which are also in the
/// name under which a shared backend keeps the key's counters.
///
/// It hides a secret such as an API key. A key that can be guessed, such as an address, can be
/// found again by trying candidates.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct KeyId([u8; 16]);

impl KeyId {
    pub(super) fn from_digits(digits: &str) -> Option<Self> {
        let is_whole = digits.len() == 32 && !digits.starts_with('+');
        u128::from_str_radix(digits, 16).ok().filter(|_| is_whole).map(Self::of_number)
    }

    pub(crate) fn of_number(number: u128) -> Self {
        Self(number.to_be_bytes())
    }

    /// For putting ids in order.
    pub(crate) fn number(self) -> u128 {
        u128::from_be_bytes(self.0)
    }
}

impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut digits = [0; 32];
        write!(&mut digits[..], "{:032x}", self.number()).map_err(|_| fmt::Error)?;
        f.pad(str::from_utf8(&digits).map_err(|_| fmt::Error)?)
    }
}

impl fmt::Debug for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KeyId({self})")
    }
}
