//! A count that starts again with each window of a calendar.

use super::{Chargeable, Context, Summary, Ticket, Usage};
use crate::clock::Micros;
use crate::quota::{MAX_USED, Quota, Window};

/// The window is stored, and rules until it ends. So a change of zone or anchor grants nothing, and
/// only the charge that opens a window reads the calendar.
///
/// A window that opens after a quota's exact end is a guess, since the next end is not yet known. From
/// 28 February it runs to 28 March. If the next end proves to be 31 March, the window is lengthened to
/// that, or those three days would be a window of their own with a whole quota.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CalendarWindow {
    pub(crate) window: Window,
    pub(crate) used: u64,
}

impl CalendarWindow {
    /// The window that is open, or else the one that a charge would open.
    pub(super) fn current(&self, Context { quota, at, .. }: Context<'_>) -> Window {
        let end = self.end(quota);
        if at < end { Window { end, ..self.window } } else { quota.window_at(at) }
    }

    /// The window's end. That is the stored one, unless the window is a guess that is now lengthened to
    /// the quota's exact end.
    #[inline]
    fn end(&self, quota: &Quota) -> Micros {
        let Window { start, end } = self.window;
        // This test spares all but a few checks a look at the calendar. A new counter has an empty window,
        // which is never lengthened.
        let may_be_short = quota.exact_end().is_some_and(|exact| start < end && end < exact);
        let last = if may_be_short { quota.last_window() } else { None };
        last.filter(|last| last.start <= start).map_or(end, |last| last.end)
    }

    /// The instant from which it can be forgotten. A guess is kept for as long as it might be lengthened.
    pub(crate) fn kept_until(&self, quota: &Quota) -> Micros {
        let is_a_guess = quota.exact_end().is_some_and(|exact| exact < self.window.end);
        self.end(quota) + if is_a_guess { quota.doubt() } else { 0 }
    }
}

impl Usage for CalendarWindow {
    #[inline]
    fn used(&self, context: Context<'_>) -> u64 {
        let is_open = context.at < self.window.end || context.at < self.end(context.quota);
        if is_open { self.used } else { 0 }
    }

    #[inline]
    fn falls_to(&self, _units: u64, context: Context<'_>) -> Micros {
        self.end(context.quota)
    }
}

impl Chargeable for CalendarWindow {
    #[inline]
    fn take(&mut self, units: u64, generation: &mut u32, Context { quota, at, .. }: Context<'_>) {
        self.window.end = self.end(quota);
        if at >= self.window.end {
            // Under a new anchor the windows overlap, so a receipt's time cannot say which was its own.
            *generation = generation.wrapping_add(1);
            *self = Self { window: quota.window_at(at), used: 0 };
        }
        self.used = self.used.saturating_add(units).min(MAX_USED);
    }

    #[inline]
    fn give_back(&mut self, units: u64, _ticket: &Ticket, context: Context<'_>) {
        self.window.end = self.end(context.quota);
        self.used = self.used.saturating_sub(units);
    }

    /// Even an unused window is kept, because a refund does not move it.
    fn has_expired(&self, context: Context<'_>) -> bool {
        context.at >= self.kept_until(context.quota)
    }

    #[inline]
    fn summary(&self, _unmet_need: u64, _context: Context<'_>) -> Summary {
        Summary::Calendar(*self)
    }
}
