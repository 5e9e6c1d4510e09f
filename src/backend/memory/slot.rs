//! The 32 bytes that most counters fit in.

use std::num::NonZeroU8;

use super::pool::Handle;
use crate::clock::Micros;
use crate::identity::Fingerprint;

/// Aligned, so that a lookup reads one cache line. The default is an empty slot.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(32))]
pub(super) struct Slot {
    /// The fingerprint's first word, which also says where in the table the slot belongs.
    pub(super) hash: u64,
    /// Sixteen more bits of the fingerprint. Its remaining bits depend only on the key, and chose the
    /// shard.
    pub(super) check_bits: u16,
    pub(super) written: Micros,
    /// The low half of the [packed](super::packed::Packed) usage, or a log's handle.
    pub(super) word: u64,
    pub(super) rest: Rest,
    /// Set while the counter is too new to be evicted, to the mark in its [`Newcomer`].
    ///
    /// [`Newcomer`]: super::probation::Newcomer
    pub(super) newcomer_mark: Option<NonZeroU8>,
}

/// Where the rest of a counter is.
#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Rest {
    #[default]
    Empty,
    /// It has only a quota, and the rest of its [`Extension`] is zero.
    Quota(Handle),
    Extension(Handle),
}

const _: () = assert!(size_of::<Slot>() == 32, "the documented size of a key depends on this");

impl Slot {
    pub(super) fn new(counter: Fingerprint, rest: Rest, now: Micros) -> Self {
        let [hash, more] = counter.0;
        Self { hash, check_bits: more as u16, written: now, rest, ..Self::default() }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        matches!(self.rest, Rest::Empty)
    }

    #[inline]
    pub(super) fn matches(&self, counter: Fingerprint) -> bool {
        self.hash == counter.0[0] && self.check_bits == counter.0[1] as u16
    }
}

/// The rest of a counter. It is stored only once a receipt, a lockout or a huge quota touches it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Extension {
    /// The quota of the last charge.
    pub(super) quota: Handle,
    /// The high half of the packed usage.
    pub(super) high_word: u64,
    pub(super) locked_until: Micros,
    /// A bucket's running total, which matters only to a receipt.
    pub(super) total: u64,
    /// 0 while no receipt could match.
    pub(super) generation: u32,
}

impl Extension {
    #[inline]
    pub(super) fn is_needed(&self) -> bool {
        // A bucket voids its receipts when its total passes 2^52. A large total is kept even with no
        // receipt, so that this happens at the same charge as on Redis.
        let is_total_large = self.total > u32::MAX.into();
        self.high_word != 0 || self.locked_until != 0 || self.generation != 0 || is_total_large
    }
}
