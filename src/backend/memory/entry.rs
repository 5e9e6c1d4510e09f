//! A counter with what the table needs to know to find it and to let it go.

use super::budget::Budget;
use crate::algorithm::{Counter, State};
use crate::clock::Micros;
use crate::decision::{Reading, Ticket};
use crate::identity::Fingerprint;
use crate::limit::Demand;

/// An instant needs 53 bits, which leaves these for the used share.
const SHARE_BITS: u32 = 10;
const FULL_SHARE: u64 = (1 << SHARE_BITS) - 1;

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
    /// The expiry, above the share of the quota that was used at the last change.
    expiry_and_share: u64,
}

const _: () = assert!(size_of::<Entry>() <= 80, "the documented size of a key depends on this");

impl Entry {
    pub(super) fn new(fingerprint: Fingerprint, demand: &Demand, now: Micros) -> Self {
        let counter = Counter::new(demand.quota.algorithm, fastrand::u32(..), now);
        Self { fingerprint, counter, expiry_and_share: 0 }
    }

    /// Makes the change, and reads the counter afterwards.
    #[inline(always)]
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
        let reading = self.counter.read(demand, fits, now);
        if has_changed {
            budget.log_resized(log_entries, self.counter.log_entries());
            let share = match reading.locked_for {
                0 => (reading.used * FULL_SHARE / demand.quota.capacity.max(1)).min(FULL_SHARE),
                _ => FULL_SHARE,
            };
            self.expiry_and_share = self.counter.expires(demand.quota.period) << SHARE_BITS | share;
        }
        reading
    }

    #[inline]
    fn expires(&self) -> Micros {
        self.expiry_and_share >> SHARE_BITS
    }

    #[inline]
    pub(super) fn has_expired(&self, now: Micros) -> bool {
        self.expires() <= now
    }

    /// How much a client would gain if this were forgotten, from 0 to 1.
    pub(super) fn used_share(&self, now: Micros) -> f64 {
        let share = (self.expiry_and_share & FULL_SHARE) as f64 / FULL_SHARE as f64;
        let Counter { written, locked_until, ref state, .. } = self.counter;
        match state {
            _ if self.has_expired(now) => -1.0,
            State::TokenBucket(_) if locked_until <= now && written < now => {
                share * (self.expires() - now) as f64 / (self.expires() - written) as f64
            }
            _ => share,
        }
    }
}
