//! A bucket that refills continuously.
//!
//! It stores the units used and not one GCRA timestamp, so that a change of plan keeps them.

use super::{Moment, Tally, product, quotient};
use crate::clock::Micros;
use crate::decision::Ticket;
use crate::quota::MAX_USED;

/// The running total starts again before it could lose precision in Lua.
const MAX_TOTAL: u64 = 1 << 52;

/// Packed, so that a memory entry takes 80 bytes.
#[derive(Clone, Copy, Debug, Default)]
#[repr(Rust, packed(4))]
pub(crate) struct TokenBucket {
    /// The level is units used × period, so a microsecond drains exactly `limit` from it.
    /// It needs 96 bits.
    level_low: u64,
    level_high: u32,
    /// The limit at the last charge. It is not 0 while anything is used.
    limit: u64,
    /// The units charged in this generation.
    total: u64,
}

impl TokenBucket {
    #[inline(always)]
    pub(crate) fn new(level: u128, limit: u64, total: u64) -> Self {
        Self { level_low: level as u64, level_high: (level >> 64) as u32, limit, total }
    }

    #[inline(always)]
    fn level(&self) -> u128 {
        u128::from(self.level_high) << 64 | u128::from(self.level_low)
    }

    /// A customer who changes plan refills at the better of the two until the next charge.
    #[inline(always)]
    fn rate(&self, moment: Moment<'_>) -> u64 {
        moment.quota.limit.max(self.limit)
    }

    #[inline(always)]
    fn drained(&self, rate: u64, moment: Moment<'_>) -> u128 {
        self.level().saturating_sub(product(moment.at - moment.written, rate))
    }
}

impl Tally for TokenBucket {
    #[inline(always)]
    fn used(&self, moment: Moment<'_>) -> u64 {
        quotient_up(self.drained(self.rate(moment), moment), moment.quota.period)
    }

    /// Saves the division in `used`.
    #[inline(always)]
    fn is_within(&self, units: u64, moment: Moment<'_>) -> bool {
        self.drained(self.rate(moment), moment) <= product(units, moment.quota.period)
    }

    #[inline(always)]
    fn falls_to(&self, units: u64, moment: Moment<'_>) -> Micros {
        let excess = self.level().saturating_sub(product(units, moment.quota.period));
        moment.written.saturating_add(quotient_up(excess, self.rate(moment)))
    }

    #[inline(always)]
    fn take(&mut self, units: u64, generation: &mut u32, moment: Moment<'_>) {
        let quota = moment.quota;
        let units = units.min(MAX_USED);
        let before = self.drained(self.rate(moment), moment);
        let mut total = self.total + units;
        // Older receipts are void once their charges have drained. They are also void once the
        // limit falls, since `give_back` could no longer bound what has been refilled.
        if before == 0 || quota.limit < self.limit || total > MAX_TOTAL {
            *generation = generation.wrapping_add(1);
            total = units;
        }
        let mut level = before + product(units, quota.period);
        if level > product(quota.capacity, quota.period) {
            level = level.min(product(quota.ceiling(), quota.period));
        }
        *self = Self::new(level, quota.limit, total);
    }

    /// Simply subtracting would over-admit, because part of the charge may have drained already.
    fn give_back(&mut self, units: u64, ticket: &Ticket, moment: Moment<'_>) {
        let period = moment.quota.period;
        let level = self.drained(self.limit, moment);
        let refund = product(units, period);
        let refilled_since = product(moment.at - ticket.at, self.limit);
        let charged_since = product(self.total.saturating_sub(ticket.total), period);

        let not_yet_refilled = refund.saturating_sub(refilled_since);
        let above_later_charges = refund.min(level.saturating_sub(charged_since));
        let level = level.saturating_sub(not_yet_refilled.max(above_later_charges));
        *self = Self::new(level, self.limit, self.total);
    }

    #[inline(always)]
    fn expires(&self, _period: Micros, written: Micros) -> Micros {
        match self.level() {
            0 => 0,
            level => written.saturating_add(quotient_up(level, self.limit)),
        }
    }

    #[inline(always)]
    fn total(&self) -> u64 {
        self.total
    }
}

#[inline(always)]
fn quotient_up(dividend: u128, divisor: u64) -> u64 {
    quotient(dividend + u128::from(divisor) - 1, divisor)
}
