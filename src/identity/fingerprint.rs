//! A counter's identity inside this process.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use polymur_hash::PolymurHash;

/// Polymur is a universal hash: without the seed, no choice of inputs makes a collision likely.
static HALVES: LazyLock<[PolymurHash; 2]> = LazyLock::new(|| {
    let random = || RandomState::new().hash_one(0);
    [(); 2].map(|()| PolymurHash::from_u64x2_seed(random(), random()))
});

/// 128 bits of hash under a random seed that never leaves the process.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Fingerprint(pub(crate) [u64; 2]);

impl Fingerprint {
    /// The fingerprint of what `self` stands for, followed by `bytes`.
    #[inline(always)]
    pub(crate) fn and(self, bytes: &[u8]) -> Self {
        // Polymur's own tweak would serve, but a large one overflows in a debug build.
        let mixed = |so_far: u64| so_far.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
        let [first, second] = &*HALVES;
        Self([mixed(self.0[0]) ^ first.hash(bytes), mixed(self.0[1]) ^ second.hash(bytes)])
    }
}

// Values in a log would help a client to work out the seed.
impl std::fmt::Debug for Fingerprint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Fingerprint")
    }
}
