//! The newest counters, which cannot be evicted, so that each lives long enough to limit its client.

use std::collections::VecDeque;
use std::num::NonZeroU8;

use super::budget::Budget;
use crate::identity::Fingerprint;

/// A counter that has just been stored.
#[derive(Clone, Copy, Debug)]
pub(super) struct Newcomer {
    pub(super) counter: Fingerprint,
    /// Set if the counter is on probation. The mark tells this counter from a later one of the same key.
    pub(super) mark: Option<NonZeroU8>,
}

impl Newcomer {
    /// Only a nearly full table needs probation. With plenty of room, nothing is evicted until enough
    /// newer counters have come.
    pub(super) fn new(counter: Fingerprint, budget: &Budget) -> Self {
        let mark = budget.is_nearly_full().then(|| fastrand::u8(1..));
        Self { counter, mark: mark.and_then(NonZeroU8::new) }
    }
}

/// The newest counters of all shards, oldest first.
#[derive(Debug, Default)]
pub(super) struct Probation(VecDeque<Newcomer>);

impl Probation {
    /// Adds a newcomer. If the queue was full, this returns the oldest, whose probation is over.
    pub(super) fn push(&mut self, newcomer: Newcomer, length: usize) -> Option<Newcomer> {
        // The queue gets all of its room at once, since copying a long one to grow it would stall a
        // request.
        self.0.reserve_exact(length - self.0.len());
        let oldest = if self.0.len() == length { self.0.pop_front() } else { None };
        self.0.push_back(newcomer);
        oldest
    }
}
