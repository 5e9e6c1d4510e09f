//! A count that starts again with each window of a calendar.

use super::{Chargeable, Context, Summary, Ticket, Usage};
use crate::clock::Micros;
use crate::quota::{MAX_USED, Window};

/// The window is stored, and rules until it ends. So a change of zone or anchor grants nothing, and
/// only the charge that opens a window reads the calendar.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CalendarWindow {
    pub(crate) window: Window,
    pub(crate) used: u64,
}

impl CalendarWindow {
    /// The window that is open, or else the one that a charge would open.
    pub(super) fn current(&self, Context { quota, at, .. }: Context<'_>) -> Window {
        if at < self.window.end { self.window } else { quota.window_at(at) }
    }
}

impl Usage for CalendarWindow {
    #[inline]
    fn used(&self, context: Context<'_>) -> u64 {
        if context.at < self.window.end { self.used } else { 0 }
    }

    #[inline]
    fn falls_to(&self, _units: u64, _context: Context<'_>) -> Micros {
        self.window.end
    }
}

impl Chargeable for CalendarWindow {
    #[inline]
    fn take(&mut self, units: u64, generation: &mut u32, Context { quota, at, .. }: Context<'_>) {
        if at >= self.window.end {
            // Under a new anchor the windows overlap, so a receipt's time cannot say which was its own.
            *generation = generation.wrapping_add(1);
            *self = Self { window: quota.window_at(at), used: 0 };
        }
        self.used = self.used.saturating_add(units).min(MAX_USED);
    }

    #[inline]
    fn give_back(&mut self, units: u64, _ticket: &Ticket, _context: Context<'_>) {
        self.used = self.used.saturating_sub(units);
    }

    /// Even an unused window is kept, because a refund does not move it.
    fn has_expired(&self, context: Context<'_>) -> bool {
        context.at >= self.window.end
    }

    #[inline]
    fn summary(&self, _unmet_need: u64, _context: Context<'_>) -> Summary {
        Summary::Calendar(*self)
    }
}
