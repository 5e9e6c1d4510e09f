//! A count that starts again with each window.

use super::{Chargeable, Context, Summary, Ticket, Usage};
use crate::clock::Micros;
use crate::quota::{Algorithm, MAX_USED};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FixedWindow {
    /// The first instant after the window.
    pub(crate) end: Micros,
    pub(crate) used: u64,
}

impl Usage for FixedWindow {
    #[inline]
    fn used(&self, context: Context<'_>) -> u64 {
        if context.at < self.end { self.used } else { 0 }
    }

    #[inline]
    fn falls_to(&self, _units: u64, _context: Context<'_>) -> Micros {
        self.end
    }
}

impl Chargeable for FixedWindow {
    #[inline]
    fn take(&mut self, units: u64, _generation: &mut u32, Context { quota, at, .. }: Context<'_>) {
        if at >= self.end {
            let is_aligned = quota.algorithm == Algorithm::AlignedWindow;
            let start = if is_aligned { at - at % quota.period } else { at };
            *self = Self { end: start + quota.period, used: 0 };
        }
        self.used = self.used.saturating_add(units).min(MAX_USED);
    }

    #[inline]
    fn give_back(&mut self, units: u64, ticket: &Ticket, context: Context<'_>) {
        let was_charged_in_this_window = ticket.at + context.quota.period >= self.end;
        if was_charged_in_this_window {
            self.used = self.used.saturating_sub(units);
        }
    }

    /// Even an unused window is kept, because a refund does not move it.
    fn has_expired(&self, context: Context<'_>) -> bool {
        context.at >= self.end
    }

    #[inline]
    fn summary(&self, _unmet_need: u64, _context: Context<'_>) -> Summary {
        Summary::FixedWindow(*self)
    }
}
