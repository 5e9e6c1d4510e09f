//! Two aligned windows, the earlier of which fades out.

use super::{Moment, Tally, product, quotient};
use crate::clock::Micros;
use crate::decision::Ticket;
use crate::quota::MAX_USED;

/// The counts of the window that holds the last write, and of the one before it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SlidingWindow {
    pub(crate) previous: u64,
    pub(crate) current: u64,
}

impl SlidingWindow {
    fn rolled(self, Moment { quota, written, at }: Moment<'_>) -> Self {
        match at / quota.period - written / quota.period {
            0 => self,
            1 => Self { previous: self.current, current: 0 },
            _ => Self::default(),
        }
    }

    /// When the count falls to `units`, given that `current` is the window that holds `instant`.
    fn fades_to(self, units: u64, period: Micros, instant: Micros) -> Micros {
        let end = instant - instant % period + period;
        let (fading, room, gone) = match units.checked_sub(self.current) {
            Some(room) => (self.previous, room, end),
            None => (self.current, units, end + period),
        };
        // floor(fading × left / period) <= room holds while fading × left < (room + 1) × period.
        let left = quotient(product(room + 1, period) - 1, fading.max(1));
        gone - left.min(period)
    }
}

impl Tally for SlidingWindow {
    fn used(&self, moment: Moment<'_>) -> u64 {
        let Self { previous, current } = self.rolled(moment);
        let period = moment.quota.period;
        quotient(product(previous, period - moment.at % period), period) + current
    }

    fn falls_to(&self, units: u64, moment: Moment<'_>) -> Micros {
        self.rolled(moment).fades_to(units, moment.quota.period, moment.at)
    }

    fn take(&mut self, units: u64, _generation: &mut u32, moment: Moment<'_>) {
        *self = self.rolled(moment);
        self.current = self.current.saturating_add(units).min(MAX_USED);
    }

    fn give_back(&mut self, units: u64, ticket: &Ticket, moment: Moment<'_>) {
        *self = self.rolled(moment);
        match moment.at / moment.quota.period - ticket.at / moment.quota.period {
            0 => self.current = self.current.saturating_sub(units),
            1 => self.previous = self.previous.saturating_sub(units),
            _ => {}
        }
    }

    fn expires(&self, period: Micros, written: Micros) -> Micros {
        if self.previous + self.current == 0 { 0 } else { self.fades_to(0, period, written) }
    }
}
