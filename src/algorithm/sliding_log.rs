//! Every admission of the last period.
//!
//! Entries carry running totals and not their own units, so that any sum is one subtraction and
//! any question is one binary search.

use std::collections::VecDeque;

use super::{Moment, Tally};
use crate::clock::Micros;
use crate::decision::Ticket;
use crate::quota::MAX_USED;

/// The units admitted at one instant.
#[derive(Debug)]
struct Entry {
    at: Micros,
    /// The running total before this entry. It wraps.
    before: u64,
}

#[derive(Debug, Default)]
pub(crate) struct SlidingLog {
    entries: VecDeque<Entry>,
    total: u64,
    /// Set while the memory backend has no room for more entries.
    pub(crate) is_cramped: bool,
}

impl SlidingLog {
    /// A log of `(instant, units)` pairs, oldest first.
    #[cfg(feature = "redis")]
    pub(crate) fn of(admissions: impl IntoIterator<Item = (Micros, u64)>) -> Self {
        let mut log = Self::default();
        for (at, units) in admissions.into_iter().filter(|&(_, units)| units > 0) {
            log.entries.push_back(Entry { at, before: log.total });
            log.total += units;
        }
        log
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    fn first_live(&self, moment: Moment<'_>) -> usize {
        self.entries.partition_point(|entry| entry.at + moment.quota.period <= moment.at)
    }

    fn units_from(&self, index: usize) -> u64 {
        self.entries.get(index).map_or(0, |entry| self.total.wrapping_sub(entry.before))
    }

    fn drop_expired(&mut self, moment: Moment<'_>) {
        self.entries.drain(..self.first_live(moment));
        if self.entries.capacity() > 4 * self.entries.len().max(4) {
            self.entries.shrink_to(2 * self.entries.len());
        }
    }
}

impl Tally for SlidingLog {
    fn used(&self, moment: Moment<'_>) -> u64 {
        self.units_from(self.first_live(moment))
    }

    fn falls_to(&self, units: u64, moment: Moment<'_>) -> Micros {
        let must_go = |entry: &Entry| self.total.wrapping_sub(entry.before) > units;
        let last_to_go = self.entries.partition_point(must_go).checked_sub(1);
        last_to_go.map_or(0, |index| self.entries[index].at + moment.quota.period)
    }

    fn take(&mut self, units: u64, _generation: &mut u32, moment: Moment<'_>) {
        let places = if self.is_cramped { self.entries.len() as u64 } else { u64::MAX };
        self.drop_expired(moment);
        let units = units.min(MAX_USED - self.units_from(0));
        let is_full = self.entries.len() as u64 >= places.min(moment.quota.limit);
        match self.entries.back_mut() {
            _ if units == 0 => {}
            // Moving the newest entry up to now can only delay an admission.
            Some(newest) if newest.at == moment.at || is_full => newest.at = moment.at,
            _ => self.entries.push_back(Entry { at: moment.at, before: self.total }),
        }
        self.total = self.total.wrapping_add(units);
    }

    fn give_back(&mut self, units: u64, ticket: &Ticket, moment: Moment<'_>) {
        self.drop_expired(moment);
        let Ok(index) = self.entries.binary_search_by_key(&ticket.at, |entry| entry.at) else {
            return;
        };
        let held = self.units_from(index) - self.units_from(index + 1);
        let units = units.min(held);
        for later in self.entries.range_mut(index + 1..) {
            later.before = later.before.wrapping_sub(units);
        }
        self.total = self.total.wrapping_sub(units);
        if units == held {
            self.entries.remove(index);
        }
    }

    fn expires(&self, period: Micros, _written: Micros) -> Micros {
        self.entries.back().map_or(0, |newest| newest.at + period)
    }
}

#[cfg(test)]
mod tests {
    use crate::algorithm::Counter;
    use crate::limit::Limit;

    #[test]
    fn a_log_holds_no_more_entries_than_its_limit() {
        let demand =
            Limit::new("log", "100/60s sliding-log".parse().unwrap()).unwrap().demand(1, false);
        let mut counter = Counter::new(demand.quota.algorithm, 0, 0);
        for now in (0..50_000).map(|request| request * 1_000) {
            let fits = counter.fits(&demand, now);
            counter.apply(&demand, fits, fits, now);
        }
        assert_eq!(counter.log_entries(), 100);
    }
}
