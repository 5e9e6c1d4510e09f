//! A bucket that refills continuously.
//!
//! It stores the units used and not one GCRA timestamp, so that a change of plan keeps them.

use super::usage::{product, quotient};
use super::{Chargeable, Context, Summary, Ticket, Usage};
use crate::clock::Micros;
use crate::limit::Forgiveness;
use crate::quota::MAX_USED;

/// The running total starts again before it could lose precision in Lua.
const MAX_TOTAL: u64 = 1 << 52;

/// Aligned as a word is, or the level would pad every status and decision.
#[derive(Clone, Copy, Debug, Default)]
#[repr(Rust, packed(8))]
pub(crate) struct TokenBucket {
    /// The units used × the period, so that a microsecond drains exactly `limit` from it.
    pub(crate) level: u128,
    /// The limit at the last charge. It is not 0 while anything is used.
    pub(crate) limit: u64,
    /// The units charged in this generation.
    pub(crate) total: u64,
}

impl TokenBucket {
    /// When `units` will have been admitted, if they come as fast as the bucket allows.
    pub(super) fn admits_by(&self, units: u64, context: Context<'_>) -> Micros {
        let (quota, rate) = (context.quota, self.rate(context));
        let wanted = self.drained(rate, context) + product(units, quota.period);
        let excess = wanted.saturating_sub(product(quota.capacity, quota.period));
        context.at.saturating_add(quotient_up(excess, rate))
    }

    pub(super) fn level_at(&self, context: Context<'_>) -> u128 {
        self.drained(self.rate(context), context)
    }

    /// After a change of plan, the bucket refills at the old rate or the new one, whichever is faster,
    /// until the next charge.
    #[inline]
    fn rate(&self, context: Context<'_>) -> u64 {
        context.quota.limit.max(self.limit)
    }

    #[inline]
    fn drained(&self, rate: u64, context: Context<'_>) -> u128 {
        self.level.saturating_sub(product(context.at - context.written, rate))
    }
}

impl Usage for TokenBucket {
    #[inline]
    fn used(&self, context: Context<'_>) -> u64 {
        quotient_up(self.drained(self.rate(context), context), context.quota.period)
    }

    /// Saves the division in `used`.
    #[inline]
    fn is_within(&self, units: u64, context: Context<'_>) -> bool {
        self.drained(self.rate(context), context) <= product(units, context.quota.period)
    }

    #[inline]
    fn falls_to(&self, units: u64, context: Context<'_>) -> Micros {
        let excess = self.level.saturating_sub(product(units, context.quota.period));
        context.written.saturating_add(quotient_up(excess, self.rate(context)))
    }
}

impl Chargeable for TokenBucket {
    #[inline(always)]
    fn take(&mut self, units: u64, generation: &mut u32, context: Context<'_>) {
        let quota = context.quota;
        let units = units.min(MAX_USED);
        let before = self.drained(self.rate(context), context);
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
        *self = Self { level, limit: quota.limit, total };
    }

    /// Returns only what is left of the charge. Part of it may have refilled already, and returning that
    /// part again would admit too many.
    ///
    /// What is left is at least each of two amounts, so the larger is safe. One is the refund minus all
    /// refill since the charge. The other is the level minus all later charges, since refill pays off the
    /// oldest charges first. The second is exact unless a later charge has been refunded.
    #[inline]
    fn give_back(&mut self, units: u64, ticket: &Ticket, context: Context<'_>) {
        let period = context.quota.period;
        let level = self.drained(self.limit, context);
        let refund = product(units, period);
        let refilled_since = product(context.at - ticket.at, self.limit);
        let charged_since = product(self.total.saturating_sub(ticket.total), period);

        let not_yet_refilled = refund.saturating_sub(refilled_since);
        let above_later_charges = refund.min(level.saturating_sub(charged_since));
        self.level = level.saturating_sub(not_yet_refilled.max(above_later_charges));
    }

    #[inline]
    fn forgive(&mut self, forgiveness: Forgiveness, generation: &mut u32, context: Context<'_>) {
        let (limit, quota) = (self.limit, context.quota);
        let was_larger =
            limit > quota.limit && forgiveness.lowest_limit().is_some_and(|it| limit >= it);
        let full = product(quota.capacity, quota.period);
        if (was_larger || context.written < forgiveness.before()) && { self.level } > full {
            // A refund of what has been dropped would free the units of other charges.
            (self.level, *generation) = (full, generation.wrapping_add(1));
        }
    }

    #[inline]
    fn summary(&self, _unmet_need: u64, _context: Context<'_>) -> Summary {
        Summary::TokenBucket(*self)
    }
}

#[inline]
fn quotient_up(dividend: u128, divisor: u64) -> u64 {
    quotient(dividend + u128::from(divisor) - 1, divisor)
}
