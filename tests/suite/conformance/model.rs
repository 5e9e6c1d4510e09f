//! A naive counter that keeps its whole history and replays it for every question.
//!
//! A refund edits history, as if the charge had been that small from the start.

use tower_quota::{Algorithm, Quota};

pub(super) const MAX_LIMIT: u64 = 999_999_999_999_999;
const MAX_USED: u128 = 2 * MAX_LIMIT as u128;
const HUNDRED_YEARS: u128 = 36_525 * 86_400_000_000;

struct Event {
    id: usize,
    at: u64,
    limit: u64,
    charged: u64,
    settled: u64,
}

#[derive(Default)]
pub(super) struct Model {
    events: Vec<Event>,
    written: u64,
    pub(super) locked_until: u64,
    /// After a refund a bucket may keep more than the edited history does, though never less. So
    /// may any counter that has saturated.
    is_approximate: bool,
    has_saturated: bool,
}

fn period(quota: Quota) -> u64 {
    quota.period().as_micros() as u64
}

impl Model {
    pub(super) fn has_history(&self) -> bool {
        !self.events.is_empty() || self.locked_until > 0
    }

    pub(super) fn judged_at(&self, now: u64) -> u64 {
        now.max(self.written)
    }

    pub(super) fn is_exact(&self) -> bool {
        !self.is_approximate
    }

    /// The fewest and the most units that may be in use.
    pub(super) fn used(&self, quota: Quota, now: u64) -> (u64, u64) {
        let at = self.judged_at(now);
        let fewest = self.replay(quota, at, false);
        (fewest, if self.is_approximate { self.replay(quota, at, true) } else { fewest })
    }

    pub(super) fn fits(&self, quota: Quota, cost: u64, now: u64) -> bool {
        let has_room =
            u128::from(self.used(quota, now).0) + u128::from(cost) <= quota.burst().into();
        cost == 0 || (has_room && self.judged_at(now) >= self.locked_until)
    }

    fn replay(&self, quota: Quota, at: u64, is_worst_case: bool) -> u64 {
        let period = period(quota);
        let units =
            |event: &Event| u128::from(if is_worst_case { event.charged } else { event.settled });
        let between = |from: u64, to: u64| {
            let events = self.events.iter().filter(|event| (from..to).contains(&event.at));
            events.map(units).sum::<u128>().min(MAX_USED)
        };
        let window = at - at % period;
        let used = match quota.algorithm() {
            Algorithm::TokenBucket => {
                let (mut level, mut then, mut limit) = (0_u128, 0, 0);
                let rate =
                    |old: u64, new: u64| u128::from(if is_worst_case { old } else { old.max(new) });
                for event in &self.events {
                    level = level
                        .saturating_sub(u128::from(event.at - then) * rate(limit, event.limit));
                    let ceiling = (u128::from(event.limit) * HUNDRED_YEARS / u128::from(period))
                        .min(MAX_USED);
                    level = (level + units(event) * u128::from(period))
                        .min(ceiling * u128::from(period));
                    (then, limit) = (event.at, event.limit);
                }
                level
                    .saturating_sub(u128::from(at - then) * rate(limit, quota.limit()))
                    .div_ceil(period.into())
            }
            Algorithm::FixedWindow => {
                let open = |start, event: &Event| {
                    if event.at >= start + period { event.at } else { start }
                };
                let start = self.events.iter().fold(0, open);
                if at < start + period { between(start, start + period) } else { 0 }
            }
            Algorithm::AlignedWindow => between(window, window + period),
            Algorithm::SlidingWindow => {
                let left = u128::from(window + period - at);
                between(window - period, window) * left / u128::from(period)
                    + between(window, window + period)
            }
            Algorithm::SlidingLog => between(at - period + 1, at + 1),
            other => panic!("no model of {other}"),
        };
        used as u64
    }

    pub(super) fn charge(&mut self, id: usize, quota: Quota, mut units: u64, now: u64) {
        let at = self.judged_at(now);
        if units == 0 || (quota.limit() == 0 && quota.algorithm() == Algorithm::TokenBucket) {
            return;
        }
        let room = MAX_USED as u64 - self.used(quota, now).1.min(MAX_USED as u64);
        self.has_saturated |= units > room;
        if quota.algorithm() == Algorithm::SlidingLog {
            units = units.min(room);
            self.merge_if_full(quota, units, at);
        }
        self.events.push(Event { id, at, limit: quota.limit(), charged: units, settled: units });
        self.written = at;
    }

    fn merge_if_full(&mut self, quota: Quota, units: u64, at: u64) {
        let is_live = |event: &&Event| event.settled > 0 && event.at + period(quota) > at;
        let mut instants: Vec<_> =
            self.events.iter().filter(is_live).map(|event| event.at).collect();
        instants.dedup();
        if let Some(&newest) = instants.last()
            && instants.len() as u64 >= quota.limit()
            && newest < at
            && units > 0
        {
            for event in self.events.iter_mut().filter(|event| event.at == newest) {
                (event.at, event.id) = (at, usize::MAX);
            }
            self.events.sort_by_key(|event| event.at);
        }
    }

    pub(super) fn refund(&mut self, id: usize, quota: Quota, settled: u64, now: u64) {
        let is_bucket = quota.algorithm() == Algorithm::TokenBucket;
        if let Some(event) = self.events.iter_mut().find(|event| event.id == id) {
            // A log that has saturated may or may not refund, and what it then holds depends on it.
            if !(self.has_saturated && quota.algorithm() == Algorithm::SlidingLog) {
                event.settled = settled;
            }
            self.is_approximate |= is_bucket || self.has_saturated;
            self.written = self.judged_at(now);
        }
    }

    /// Whether the history no longer says what a log holds.
    pub(super) fn is_lost(&self, quota: Quota) -> bool {
        self.is_approximate && quota.algorithm() == Algorithm::SlidingLog
    }
}
