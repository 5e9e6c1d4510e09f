//! Two aligned windows, the earlier of which fades out.

use super::usage::{product, quotient};
use super::{Chargeable, Context, Summary, Ticket, Usage};
use crate::clock::Micros;
use crate::limit::Forgiveness;
use crate::quota::MAX_USED;

/// The counts of the window that holds the last write, and of the one before it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SlidingWindow {
    pub(crate) previous: u64,
    pub(crate) current: u64,
}

impl SlidingWindow {
    /// The counts of the window that holds the present, and of the one before it.
    #[inline]
    pub(super) fn rolled(self, Context { quota, written, at }: Context<'_>) -> Self {
        let start = at - at % quota.period;
        if written >= start {
            self
        } else if written + quota.period >= start {
            Self { previous: self.current, current: 0 }
        } else {
            Self::default()
        }
    }
}

impl Usage for SlidingWindow {
    #[inline]
    fn used(&self, context: Context<'_>) -> u64 {
        let Self { previous, current } = self.rolled(context);
        let period = context.quota.period;
        quotient(product(previous, period - context.at % period), period) + current
    }

    /// Saves the divisions in `used` while the key is far from its limit.
    #[inline]
    fn is_within(&self, units: u64, context: Context<'_>) -> bool {
        self.previous + self.current <= units || self.used(context) <= units
    }

    fn falls_to(&self, units: u64, context: Context<'_>) -> Micros {
        let (Self { previous, current }, period) = (self.rolled(context), context.quota.period);
        let end = context.at - context.at % period + period;
        let (fading, room, gone) = match units.checked_sub(current) {
            Some(room) => (previous, room, end),
            None => (current, units, end + period),
        };
        // floor(fading × left / period) <= room holds while fading × left < (room + 1) × period.
        let left = quotient(product(room + 1, period) - 1, fading.max(1));
        gone - left.min(period)
    }
}

impl Chargeable for SlidingWindow {
    #[inline]
    fn take(&mut self, units: u64, _generation: &mut u32, context: Context<'_>) {
        *self = self.rolled(context);
        self.current = self.current.saturating_add(units).min(MAX_USED);
    }

    #[inline]
    fn give_back(&mut self, units: u64, ticket: &Ticket, context: Context<'_>) {
        *self = self.rolled(context);
        match context.at / context.quota.period - ticket.at / context.quota.period {
            0 => self.current = self.current.saturating_sub(units),
            1 => self.previous = self.previous.saturating_sub(units),
            _ => {}
        }
    }

    #[inline]
    fn forgive(&mut self, forgiveness: Forgiveness, generation: &mut u32, context: Context<'_>) {
        let (Self { previous, current }, full) = (*self, context.quota.capacity);
        let applies =
            forgiveness.lowest_limit().is_some() || context.written < forgiveness.before();
        if applies && previous.max(current) > full {
            *self = Self { previous: previous.min(full), current: current.min(full) };
            // A refund of what has been dropped would free the units of other charges.
            *generation = generation.wrapping_add(1);
        }
    }

    #[inline]
    fn summary(&self, _unmet_need: u64, _context: Context<'_>) -> Summary {
        Summary::SlidingWindow(*self)
    }
}
