//! A count that starts again with each window.

use super::{Moment, Tally};
use crate::clock::Micros;
use crate::decision::Ticket;
use crate::quota::{Algorithm, MAX_USED};

#[derive(Debug, Default)]
pub(crate) struct FixedWindow {
    /// The first instant after the window.
    pub(crate) end: Micros,
    pub(crate) used: u64,
}

impl Tally for FixedWindow {
    fn used(&self, moment: Moment<'_>) -> u64 {
        if moment.at < self.end { self.used } else { 0 }
    }

    fn falls_to(&self, _units: u64, _moment: Moment<'_>) -> Micros {
        self.end
    }

    fn take(&mut self, units: u64, _generation: &mut u32, Moment { quota, at, .. }: Moment<'_>) {
        if at >= self.end {
            let is_aligned = quota.algorithm == Algorithm::AlignedWindow;
            let start = if is_aligned { at - at % quota.period } else { at };
            *self = Self { end: start + quota.period, used: 0 };
        }
        self.used = self.used.saturating_add(units).min(MAX_USED);
    }

    fn give_back(&mut self, units: u64, ticket: &Ticket, moment: Moment<'_>) {
        let was_charged_in_this_window = ticket.at + moment.quota.period >= self.end;
        if was_charged_in_this_window {
            self.used = self.used.saturating_sub(units);
        }
    }

    /// Even an unused window is kept, because a refund does not move it.
    fn expires(&self, _period: Micros, _written: Micros) -> Micros {
        self.end
    }
}
