//! A counter with what the table needs to know to find it and to let it go.

use super::budget::Budget;
use crate::algorithm::{Counter, State, TokenBucket};
use crate::clock::Micros;
use crate::decision::{Reading, Ticket};
use crate::identity::Fingerprint;
use crate::limit::Demand;
use crate::quota::Quota;

#[derive(Clone, Copy)]
pub(super) enum Change {
    /// With the verdicts on this demand and on its whole request.
    Apply {
        fits: bool,
        admitted: bool,
    },
    Refund(u64, Ticket),
    Reset,
}

#[derive(Debug)]
pub(super) struct Entry {
    pub(super) fingerprint: Fingerprint,
    pub(super) counter: Counter,
    /// Of the quota at the last change.
    outline: Outline,
}

/// What sweeping and eviction need of a quota: its period, and its capacity to three digits.
#[derive(Clone, Copy, Debug)]
struct Outline(u64);

impl Outline {
    /// A period needs 45 bits, which leaves these for the top of an `f32`.
    const CAPACITY_BITS: u32 = 19;
    const DROPPED_BITS: u32 = 32 - Self::CAPACITY_BITS;

    #[inline(always)]
    fn of(quota: &Quota) -> Self {
        let capacity = (quota.capacity as i64 as f32).to_bits() >> Self::DROPPED_BITS;
        Self(quota.period << Self::CAPACITY_BITS | u64::from(capacity))
    }

    fn period(self) -> Micros {
        self.0 >> Self::CAPACITY_BITS
    }

    fn capacity(self) -> f32 {
        f32::from_bits((self.0 as u32) << Self::DROPPED_BITS)
    }
}

const _: () = assert!(size_of::<Entry>() <= 80, "the documented size of a key depends on this");

impl Entry {
    pub(super) fn new(fingerprint: Fingerprint, demand: &Demand, now: Micros) -> Self {
        let counter = Counter::new(demand.quota.algorithm, fastrand::u32(..), now);
        Self { fingerprint, counter, outline: Outline::of(&demand.quota) }
    }

    /// If this is a bucket with room for the demand, charges it and returns a copy to read.
    #[inline(always)]
    pub(super) fn admit(&mut self, demand: &Demand, now: Micros) -> Option<Counter<TokenBucket>> {
        let State::TokenBucket(bucket) = self.counter.state else { return None };
        let mut copy = self.counter.with_state(bucket);
        if !(copy.fits(demand, now) && copy.apply(demand, true, true, now)) {
            return None;
        }
        self.counter = copy.with_state(State::TokenBucket(copy.state));
        self.outline = Outline::of(&demand.quota);
        Some(copy)
    }

    /// Makes the change, and reads the counter afterwards.
    pub(super) fn update(
        &mut self,
        change: Change,
        demand: &Demand,
        now: Micros,
        budget: &Budget,
    ) -> Reading {
        if let State::SlidingLog(log) = &mut self.counter.state {
            log.is_cramped = !budget.has_room_in_logs();
        }
        let log_entries = self.counter.log_entries();
        let (fits, has_changed) = match change {
            Change::Apply { fits, admitted } => {
                (fits, self.counter.apply(demand, fits, admitted, now))
            }
            Change::Refund(units, ticket) => {
                (true, self.counter.give_back(&demand.quota, units, &ticket, now))
            }
            Change::Reset => {
                *self = Self::new(self.fingerprint, demand, now);
                (true, true)
            }
        };
        if has_changed {
            budget.log_resized(log_entries, self.counter.log_entries());
            self.outline = Outline::of(&demand.quota);
        }
        self.counter.read(demand, fits, now)
    }

    pub(super) fn has_expired(&self, now: Micros) -> bool {
        self.counter.expires(self.outline.period()) <= now
    }

    /// How much a client would gain if this were forgotten, from 0 to 1.
    pub(super) fn used_share(&self, now: Micros) -> f32 {
        if self.has_expired(now) {
            return -1.0;
        }
        if now < self.counter.locked_until {
            return 1.0;
        }
        let used = self.counter.used(self.outline.period(), now) as f32;
        (used / self.outline.capacity().max(1.0)).min(1.0)
    }
}
