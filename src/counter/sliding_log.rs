//! Every admission of the last period.
//!
//! Entries carry running totals and not their own units, so that any sum is one subtraction and
//! any question is one binary search.

use std::collections::VecDeque;

use super::{Chargeable, Context, Summary, Ticket, Usage};
use crate::clock::Micros;
use crate::quota::MAX_USED;

/// A refund rewrites every entry after its own, so it gives nothing from behind more than these.
const MAX_REFUND_DEPTH: usize = 3_000;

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
    pub(crate) may_not_grow: bool,
}

impl SlidingLog {
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Each entry's instant and units, oldest first.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (Micros, u64)> {
        let units = |index| self.units_from(index) - self.units_from(index + 1);
        self.entries.iter().enumerate().map(move |(index, entry)| (entry.at, units(index)))
    }

    /// Adds an entry, which must be later than every other.
    pub(crate) fn push(&mut self, at: Micros, units: u64) {
        self.entries.push_back(Entry { at, before: self.total });
        self.total = self.total.wrapping_add(units);
    }

    fn first_live(&self, period: Micros, at: Micros) -> usize {
        self.entries.partition_point(|entry| entry.at + period <= at)
    }

    /// The first entry that can stay if at most `units` are to be in use.
    fn first_within(&self, units: u64) -> usize {
        self.entries.partition_point(|entry| self.total.wrapping_sub(entry.before) > units)
    }

    fn units_from(&self, index: usize) -> u64 {
        self.entries.get(index).map_or(0, |entry| self.total.wrapping_sub(entry.before))
    }

    /// Drops the oldest entries, until at most `units` are left.
    pub(super) fn drop_oldest_beyond(&mut self, units: u64) {
        self.entries.drain(..self.first_within(units));
    }

    pub(crate) fn drop_expired(&mut self, period: Micros, at: Micros) {
        self.entries.drain(..self.first_live(period, at));
        if self.entries.capacity() > 4 * self.entries.len().max(4) {
            self.entries.shrink_to(2 * self.entries.len());
        }
    }
}

impl Usage for SlidingLog {
    fn used(&self, context: Context<'_>) -> u64 {
        self.units_from(self.first_live(context.quota.period, context.at))
    }

    fn falls_to(&self, units: u64, context: Context<'_>) -> Micros {
        let last_to_go = self.first_within(units).checked_sub(1);
        last_to_go.map_or(0, |index| self.entries[index].at + context.quota.period)
    }
}

impl Chargeable for SlidingLog {
    fn take(&mut self, units: u64, _generation: &mut u32, context: Context<'_>) {
        let most = if self.may_not_grow { self.entries.len() as u64 } else { u64::MAX };
        self.drop_expired(context.quota.period, context.at);
        let units = units.min(MAX_USED - self.units_from(0));
        let is_full = self.entries.len() as u64 >= most.min(context.quota.limit);
        match self.entries.back_mut() {
            _ if units == 0 => {}
            // Moving the newest entry up to now can only delay an admission.
            Some(newest) if newest.at == context.at || is_full => newest.at = context.at,
            _ => self.entries.push_back(Entry { at: context.at, before: self.total }),
        }
        self.total = self.total.wrapping_add(units);
    }

    fn give_back(&mut self, units: u64, ticket: &Ticket, context: Context<'_>) {
        self.drop_expired(context.quota.period, context.at);
        let Ok(index) = self.entries.binary_search_by_key(&ticket.at, |entry| entry.at) else {
            return;
        };
        if self.entries.len() - (index + 1) > MAX_REFUND_DEPTH {
            return;
        }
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

    fn summary(&self, unmet_need: u64, context: Context<'_>) -> Summary {
        let (used, newest) = (self.used(context), self.entries.back().map_or(0, |it| it.at));
        let (blocking, left) = match context.quota.capacity.checked_sub(unmet_need) {
            Some(room) if unmet_need > 0 && used > room => {
                let first_to_stay = self.first_within(room);
                (self.entries[first_to_stay - 1].at, self.units_from(first_to_stay))
            }
            _ => (0, used),
        };
        Summary::SlidingLog(LogSummary { used, newest, blocking, left })
    }
}

/// Two entries that give one check the same answers as the whole log would.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LogSummary {
    pub(super) used: u64,
    /// The time of the newest entry.
    pub(super) newest: Micros,
    /// The time of the last entry that must expire before the check fits, or 0.
    pub(super) blocking: Micros,
    /// The units in the entries after that one.
    pub(super) left: u64,
}

impl Usage for LogSummary {
    fn used(&self, Context { quota, at, .. }: Context<'_>) -> u64 {
        let live = |time: Micros, units| if time + quota.period > at { units } else { 0 };
        live(self.blocking, self.used - self.left) + live(self.newest, self.left)
    }

    fn falls_to(&self, units: u64, context: Context<'_>) -> Micros {
        context.quota.period + if self.left > units { self.newest } else { self.blocking }
    }
}

#[cfg(test)]
mod tests {
    use super::SlidingLog;
    use crate::counter::{Check, Counter, Op};
    use crate::limit::Limit;

    #[test]
    fn a_log_holds_no_more_entries_than_its_limit() {
        let limit = Limit::new("log", "100/60s sliding-log".parse().unwrap()).unwrap();
        let key = "ada".into();
        let check = Check::new(&limit, &key, 1, Op::admit(1, false));
        let mut counter = Counter::<SlidingLog>::new(0);
        for now in (0..50_000).map(|request| request * 1_000) {
            let fits = counter.fits(&check, now);
            counter.apply(&check, fits, fits, now);
        }
        assert_eq!(counter.usage.len(), 100);
    }
}
