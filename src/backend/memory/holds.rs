//! The units in flight on one shard's counters.
//!
//! They lie beside the table, so nothing evicts them, and each entry goes with its last hold. The
//! table has only such a counter's lockout or pause.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::eviction::Newcomer;
use super::shard::Shard;
use super::storage::{Arguments, Judged};
use crate::clock::Micros;
use crate::counter::{Check, Grant, InFlight, Op};
use crate::identity::Fingerprint;

/// A map that has emptied keeps this much room.
const SPARE_ENTRIES: usize = 64;

#[derive(Debug, Default)]
pub(super) struct Holds {
    counts: HashMap<Fingerprint, Count, foldhash::fast::RandomState>,
    /// It wraps.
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

impl Shard {
    #[inline]
    pub(super) fn fits_in_flight(
        &mut self,
        check: &Check<'_>,
        counter: Fingerprint,
        now: Micros,
    ) -> bool {
        let need = check.op.need();
        let has_room = self.holds.used(counter).saturating_add(need) <= check.quota().capacity;
        need == 0 || (has_room && self.fits_in_table(check, counter, now))
    }

    /// Applies a check under a quota in flight. A [`Newcomer`] is as from [`create`](Self::create).
    #[inline]
    pub(super) fn apply_in_flight(&mut self, arguments: Arguments<'_>) -> Option<Newcomer> {
        let Arguments { check, judged, now, budget, status } = arguments;
        let counter = check.counter();
        let (fits, admitted) = match judged {
            Judged::Alone => (self.fits_in_flight(check, counter, now), true),
            Judged::Together { fits, admitted } => (fits, admitted),
        };
        status.now = now;

        // As a part of a denied request, the check can lock the table's counter but not charge it.
        let judged = Judged::Together { fits, admitted: false };
        let arguments = Arguments { check, judged, now, budget, status };
        let may_lock = matches!(check.op, Op::Pause { .. }) || (!fits && check.lockout() > 0);
        let mut newcomer = None;
        match self.table.find(counter) {
            Some(position) => self.update(position, arguments),
            None if may_lock => newcomer = self.create(arguments),
            None => {}
        }

        if check.op == Op::Reset {
            self.holds.counts.remove(&counter);
        }
        let usage = match check.op.take() {
            units @ 1.. if fits && admitted => self.holds.take(counter, units),
            _ => InFlight { used: self.holds.used(counter), ..InFlight::default() },
        };
        let wait_millis = check.limit.in_flight_wait_millis;
        status.answer_in_flight(fits, InFlight { wait_millis, ..usage });
        newcomer
    }
}
