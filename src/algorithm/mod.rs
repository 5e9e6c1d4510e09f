//! The algorithms, as pure arithmetic on a counter's state.
//!
//! `lua/` holds the twin of everything here that changes a counter. What a caller is told is
//! computed only here, by [`Counter::read`], for both backends.

mod fixed_window;
mod sliding_log;
mod sliding_window;
mod state;
mod token_bucket;

pub(crate) use fixed_window::FixedWindow;
pub(crate) use sliding_log::SlidingLog;
pub(crate) use sliding_window::SlidingWindow;
pub(crate) use state::State;
pub(crate) use token_bucket::TokenBucket;

use crate::clock::Micros;
use crate::decision::{Origin, Reading, Ticket, Verdict};
use crate::limit::Demand;
use crate::quota::{Algorithm, Quota};

/// The circumstances in which a tally is read or changed.
#[derive(Clone, Copy)]
pub(crate) struct Moment<'a> {
    quota: &'a Quota,
    /// When the tally was last changed.
    written: Micros,
    /// The later of now and `written`, so that time going backwards grants nothing.
    at: Micros,
}

/// What each algorithm provides.
pub(crate) trait Tally {
    /// The whole units in use. Without a charge, this never rises as time passes.
    fn used(&self, moment: Moment<'_>) -> u64;

    /// Whether at most `units` are in use.
    fn is_within(&self, units: u64, moment: Moment<'_>) -> bool {
        self.used(moment) <= units
    }

    /// The first instant at which at most `units` are in use. Asked only if more are now.
    fn falls_to(&self, units: u64, moment: Moment<'_>) -> Micros;

    /// Adds `units`, whether or not they fit.
    fn take(&mut self, units: u64, generation: &mut u32, moment: Moment<'_>);

    /// Returns up to `units` of the charge that `ticket` stands for.
    fn give_back(&mut self, units: u64, ticket: &Ticket, moment: Moment<'_>);

    /// The instant from which this is as good as new, or 0 if it already is.
    fn expires(&self, period: Micros, written: Micros) -> Micros;

    /// What a ticket must record, besides the time, for `give_back`.
    fn total(&self) -> u64 {
        0
    }
}

/// All that is stored for one key of one limit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Counter<T = State> {
    /// Random at first, so that a receipt from before a reset matches nothing.
    pub(crate) generation: u32,
    pub(crate) written: Micros,
    pub(crate) locked_until: Micros,
    pub(crate) state: T,
}

impl Counter {
    pub(crate) fn new(algorithm: Algorithm, generation: u32, now: Micros) -> Self {
        Self { generation, written: now, locked_until: 0, state: State::new(algorithm) }
    }

    /// The entries that this keeps outside its fixed size.
    pub(crate) fn log_entries(&self) -> usize {
        if let State::SlidingLog(log) = &self.state { log.len() } else { 0 }
    }
}

impl<T: Tally> Counter<T> {
    #[inline(always)]
    pub(crate) fn with_state<U>(&self, state: U) -> Counter<U> {
        let Self { generation, written, locked_until, .. } = *self;
        Counter { generation, written, locked_until, state }
    }

    #[inline(always)]
    fn moment<'a>(&self, quota: &'a Quota, now: Micros) -> Moment<'a> {
        Moment { quota, written: self.written, at: now.max(self.written) }
    }

    #[inline(always)]
    pub(crate) fn fits(&self, demand: &Demand, now: Micros) -> bool {
        let moment = self.moment(&demand.quota, now);
        let Some(room) = demand.quota.capacity.checked_sub(demand.need) else { return false };
        let has_room = self.state.is_within(room, moment);
        demand.need == 0 || (has_room && moment.at >= self.locked_until)
    }

    /// Takes the demand's units or starts its lockout, as the verdicts require. `admitted` is the
    /// verdict on the whole request. Returns whether anything changed.
    #[inline(always)]
    pub(crate) fn apply(
        &mut self,
        demand: &Demand,
        fits: bool,
        admitted: bool,
        now: Micros,
    ) -> bool {
        let moment = self.moment(&demand.quota, now);
        // A bucket that never refills could never repay a debt.
        let can_hold = demand.quota.limit > 0 || demand.quota.algorithm != Algorithm::TokenBucket;
        if fits && admitted && demand.take > 0 && can_hold {
            let generation = &mut self.generation;
            // What a saturated counter drops, a refund of an earlier charge would free unfairly.
            if demand.need == 0 {
                let used = self.state.used(moment);
                if used.saturating_add(demand.take) > demand.quota.ceiling() {
                    *generation = generation.wrapping_add(1);
                }
            }
            self.state.take(demand.take, generation, moment);
            self.written = moment.at;
            true
        } else if !fits && demand.lockout > 0 && moment.at >= self.locked_until {
            self.locked_until = moment.at + demand.lockout;
            true
        } else {
            false
        }
    }

    /// Returns whether the ticket was this counter's.
    pub(crate) fn give_back(
        &mut self,
        quota: &Quota,
        units: u64,
        ticket: &Ticket,
        now: Micros,
    ) -> bool {
        let is_ours = ticket.generation == self.generation && ticket.at <= self.written;
        if is_ours {
            let moment = self.moment(quota, now);
            self.state.give_back(units, ticket, moment);
            self.written = moment.at;
        }
        is_ours
    }

    #[inline(always)]
    pub(crate) fn expires(&self, period: Micros) -> Micros {
        self.state.expires(period, self.written).max(self.locked_until)
    }

    /// The whole units in use, for a caller who knows only the period.
    pub(crate) fn used(&self, period: Micros, now: Micros) -> u64 {
        self.state.used(self.moment(&Quota::per(0, period), now))
    }

    /// What to tell a caller whose demand did or did not fit.
    #[inline(always)]
    pub(crate) fn read(&self, demand: &Demand, fits: bool, now: Micros) -> Reading {
        let moment = self.moment(&demand.quota, now);
        let used = self.state.used(moment);
        let locked_for = if moment.at < self.locked_until { self.locked_until - now } else { 0 };
        let verdict = match demand.quota.capacity.checked_sub(demand.need) {
            _ if fits => Verdict::Fits,
            Some(room) => Verdict::Wait(self.wait_until(room, used, moment, now).max(locked_for)),
            None => Verdict::Never,
        };
        let total = self.state.total();
        let ticket = Ticket { generation: self.generation, at: self.written, total };
        let reset_after = self.wait_until(0, used, moment, now).max(locked_for);
        Reading { verdict, used, reset_after, locked_for, ticket, origin: Origin::Backend }
    }

    /// How long until at most `units` are in use, given that `used` are.
    #[inline(always)]
    fn wait_until(&self, units: u64, used: u64, moment: Moment<'_>, now: Micros) -> Micros {
        if used <= units {
            return 0;
        }
        self.state.falls_to(units, moment).saturating_sub(now)
    }
}

#[inline(always)]
fn product(a: u64, b: u64) -> u128 {
    u128::from(a) * u128::from(b)
}

/// Rounds down and saturates. Most dividends fit the processor's own division, which is far faster.
#[inline(always)]
fn quotient(dividend: u128, divisor: u64) -> u64 {
    match u64::try_from(dividend) {
        Ok(dividend) => dividend / divisor,
        Err(_) => u64::try_from(dividend / u128::from(divisor)).unwrap_or(u64::MAX),
    }
}
