//! The units in flight on one shard's counters.
//!
//! They lie beside the table, so nothing evicts them, and each entry goes with its last hold. The
//! table has only such a counter's lockout or pause.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use crate::counter::{Grant, InFlight};
use crate::identity::Fingerprint;

/// A map that has emptied keeps this much room.
const SPARE_ENTRIES: usize = 64;

#[derive(Debug, Default)]
pub(super) struct Holds {
    counts: HashMap<Fingerprint, Count, foldhash::fast::RandomState>,
    /// The generation that the newest entry got. It wraps.
    last_generation: u32,
}

#[derive(Clone, Copy, Debug)]
struct Count {
    units: u64,
    generation: u32,
}

impl Holds {
    #[inline]
    pub(super) fn used(&self, counter: Fingerprint) -> u64 {
        self.counts.get(&counter).map_or(0, |count| count.units)
    }

    /// Adds the units, whether or not they fit.
    #[inline]
    pub(super) fn take(&mut self, counter: Fingerprint, units: u64) -> InFlight {
        let count = self.counts.entry(counter).or_insert_with(|| {
            self.last_generation = self.last_generation.wrapping_add(1);
            Count { units: 0, generation: self.last_generation }
        });
        count.units = count.units.saturating_add(units);
        let grant = Grant { generation: count.generation, ..Grant::default() };
        InFlight { used: count.units, has_taken: true, grant, ..InFlight::default() }
    }

    pub(super) fn forget(&mut self, counter: Fingerprint) {
        self.counts.remove(&counter);
    }

    #[inline]
    pub(super) fn release(&mut self, counter: Fingerprint, units: u64, generation: u32) {
        match self.counts.entry(counter) {
            Entry::Occupied(count) if count.get().generation != generation => {}
            Entry::Occupied(mut count) if count.get().units > units => {
                count.get_mut().units -= units
            }
            Entry::Occupied(count) => _ = count.remove(),
            Entry::Vacant(_) => {}
        }
        if self.counts.is_empty() && self.counts.capacity() > 2 * SPARE_ENTRIES {
            self.counts.shrink_to(SPARE_ENTRIES);
        }
    }
}
