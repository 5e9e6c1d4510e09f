//! The identity of a key, a limit or a counter inside this process.

use std::hash::{BuildHasher, Hasher, RandomState};
use std::net::Ipv4Addr;
use std::sync::LazyLock;

use polymur_hash::PolymurHash;

/// Polymur is a universal hash: without the seed, no choice of inputs makes a collision likely.
/// foldhash promises no such thing, but is quick, and makes an accident rarer still.
static HASHES: LazyLock<(PolymurHash, QuickHash)> = LazyLock::new(|| {
    (PolymurHash::from_u64x2_seed(secret_seed(), secret_seed()), QuickHash::default())
});

#[cfg(not(test))]
type QuickHash = foldhash::fast::RandomState;
#[cfg(test)]
type QuickHash = foldhash::fast::FixedState;

/// In the library's own tests it is no secret, so that a simulation replays exactly.
pub(crate) fn secret_seed() -> u64 {
    if cfg!(test) { 0x5eed } else { RandomState::new().hash_one(0) }
}

/// Two hashes under random seeds that never leave the process.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Fingerprint(pub(crate) [u64; 2]);

impl Fingerprint {
    /// Equal bytes of different kinds get different fingerprints.
    #[inline(always)]
    pub(super) fn of_bytes(kind: u8, bytes: &[u8]) -> Self {
        let (universal, quick) = &*HASHES;
        let mut second = quick.build_hasher();
        second.write(bytes);
        Self([universal.hash_with_tweak(bytes, kind.into()), second.finish()])
    }

    /// An address fits in a word, so it is its own fingerprint. The 1 keeps 0.0.0.0 from the default.
    #[inline]
    pub(super) fn of_ipv4(address: Ipv4Addr) -> Self {
        Self([1 << 32 | u64::from(address.to_bits()), 0])
    }

    /// The fingerprint of what `self` stands for, followed by `bytes`.
    pub(crate) fn and(self, bytes: &[u8]) -> Self {
        const NOT_A_KEY: u8 = 1;
        let Self([first, second]) = Self::of_bytes(NOT_A_KEY, bytes);
        Self([spread(self.0[0]) ^ first, spread(self.0[1]) ^ second])
    }

    /// Makes this a limit's fingerprint. The 48 bits that [`of_counter`](Self::of_counter) leaves out then
    /// depend on the limit's name alone.
    pub(crate) fn with_name(self, name: Self) -> Self {
        Self([self.0[0], name.0[0] << 16 | self.0[1] & 0xffff])
    }

    /// For a limit, a hash that is the same under any quota, which spares each request hashing the name.
    #[inline]
    pub(crate) fn hash_of_name(self) -> u64 {
        self.0[1] >> 16
    }

    /// The fingerprint of this limit's counter for `key`. Its first word and the low 16 bits of its
    /// second tell counters apart. The other 48 bits depend on the key alone.
    #[inline]
    pub(crate) fn of_counter(self, key: Self) -> Self {
        let (of_both, of_key) = ((self.0[1] ^ key.0[1]) & 0xffff, key.0[0] ^ key.0[1]);
        Self([spread(self.0[0] ^ key.0[0]), of_key << 16 | of_both])
    }

    /// For a counter, a hash that is the same under every limit on its key.
    #[inline]
    pub(crate) fn hash_of_key(self, seed: u64) -> u32 {
        (spread((self.0[1] >> 16) ^ seed) >> 32) as u32
    }
}

/// Mixes a word's bits. Each step can be undone, so different words stay different.
#[inline]
fn spread(word: u64) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let product = word.wrapping_mul(ODD);
    (product ^ (product >> 32)).wrapping_mul(ODD)
}

// Values in a log would help a client to work out the seed.
impl std::fmt::Debug for Fingerprint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Fingerprint")
    }
}
