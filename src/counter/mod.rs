//! One key's count under one limit: the question put to it, its arithmetic, and its answer.
//!
//! A [`Check`] is the question and a [`Status`] the answer. `lua/` holds the twin of everything here
//! that changes a [`Counter`]. What a caller is told is computed only here, for every backend.

mod backlog;
pub(crate) mod bytes;
mod calendar;
mod check;
mod fixed_window;
mod in_flight;
mod lot;
mod share;
mod sliding_log;
mod sliding_window;
mod status;
mod summary;
#[cfg(test)]
#[path = "../../tests/unit/counter.rs"]
mod tests;
mod token_bucket;
mod usage;

pub(crate) use backlog::remainder;
pub(crate) use calendar::CalendarWindow;
pub(crate) use check::{Check, Checks, Op, OwnedCheck, Ticket};
pub(crate) use fixed_window::FixedWindow;
pub(crate) use in_flight::{Grant, InFlight, Lease};
pub(crate) use share::Share;
pub(crate) use sliding_log::SlidingLog;
pub(crate) use sliding_window::SlidingWindow;
pub(crate) use status::{Origin, Status, Statuses, Verdict, admits};
pub(crate) use summary::Summary;
pub(crate) use token_bucket::TokenBucket;
pub(crate) use usage::{Chargeable, Context, Usage};

use crate::clock::Micros;
use crate::quota::{Algorithm, Quota};

/// All that is kept for one key of one limit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Counter<U> {
    /// Random at first, so that a receipt from before a reset matches nothing.
    pub(crate) generation: u32,
    /// The time of the last charge or refund.
    pub(crate) written: Micros,
    /// The end of a lockout or a pause.
    pub(crate) locked_until: Micros,
    pub(crate) usage: U,
}

/// What a check did to its counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    None,
    Charged,
    Locked,
    /// By a refund or a reset, which may leave nothing worth keeping.
    Lowered,
}

/// What a client would gain if its counter were forgotten.
#[derive(Clone, Copy)]
pub(crate) struct Worth {
    /// Whether the counter refuses its key.
    pub(crate) is_spent: bool,
    /// Whether it holds no more than a key's first request would leave.
    pub(crate) is_one_unit: bool,
    /// The share of the quota that is used, times how long it is until the quota is whole again.
    pub(crate) weight: f32,
}

impl<U> Counter<U> {
    #[inline]
    pub(crate) fn with_usage<V>(&self, usage: V) -> Counter<V> {
        let Self { generation, written, locked_until, .. } = *self;
        Counter { generation, written, locked_until, usage }
    }

    #[inline]
    pub(crate) fn context<'a>(&self, quota: &'a Quota, now: Micros) -> Context<'a> {
        Context { quota, written: self.written, at: now.max(self.written) }
    }
}

impl<U: Chargeable> Counter<U> {
    pub(crate) fn new(now: Micros) -> Self {
        Self { generation: 0, written: now, locked_until: 0, usage: U::default() }
    }

    /// Whether the units that the check needs are free.
    #[inline]
    pub(crate) fn fits(&self, check: &Check<'_>, now: Micros) -> bool {
        let (need, context) = (check.op.need(), self.context(check.quota(), now));
        let (room, is_too_large) = context.quota.capacity.overflowing_sub(need);
        let has_room = self.usage.is_within(room, context) && !is_too_large;
        need == 0 || (has_room && context.at >= self.locked_until)
    }

    /// Whether forgetting it would change no decision.
    pub(crate) fn has_expired(&self, quota: &Quota, now: Micros) -> bool {
        now >= self.locked_until && self.usage.has_expired(self.context(quota, now))
    }

    pub(crate) fn worth(&self, quota: &Quota, now: Micros) -> Worth {
        let context = self.context(quota, now);
        let (used, is_locked) = (self.usage.used(context), now < self.locked_until);
        let whole_at = if used > 0 { self.usage.falls_to(0, context) } else { 0 };
        let is_spent = is_locked || used >= quota.capacity.max(1);
        let share = if is_spent { 1.0 } else { used as f32 / quota.capacity.max(1) as f32 };
        let lasts = whole_at.max(self.locked_until).saturating_sub(now);
        Worth { is_spent, is_one_unit: used <= 1, weight: share * lasts as f32 }
    }

    /// Carries the check out. `fits` is the verdict on it, and `admitted` that on its whole request.
    #[inline(always)]
    pub(crate) fn apply(
        &mut self,
        check: &Check<'_>,
        fits: bool,
        admitted: bool,
        now: Micros,
    ) -> Effect {
        let context @ Context { quota, .. } = self.context(check.quota(), now);
        match check.op {
            Op::Take { need, take, .. } if fits && admitted => {
                // A bucket that never refills could never repay a debt.
                if take == 0 || (quota.limit == 0 && quota.algorithm == Algorithm::TokenBucket) {
                    return Effect::None;
                }
                // A full counter drops the excess of this charge. Refunding an earlier charge would then
                // free units that are still in use, so the earlier receipts are voided.
                if need == 0 && self.usage.used(context).saturating_add(take) > quota.ceiling() {
                    self.generation = self.generation.wrapping_add(1);
                }
                self.usage.take(take, &mut self.generation, context);
                self.written = context.at;
                Effect::Charged
            }
            Op::Take { .. } if !fits && check.lockout() > 0 && context.at >= self.locked_until => {
                self.locked_until = context.at + check.lockout();
                Effect::Locked
            }
            Op::Take { .. } | Op::Peek { .. } | Op::Renew => Effect::None,
            Op::Refund { units, ticket } => {
                self.give_back(units, &ticket, check.lockout(), context)
            }
            Op::Reset => {
                *self = Self::new(now);
                Effect::Lowered
            }
            Op::Pause { length } => {
                // A pause is stored in the same field as a lockout. Void the earlier receipts, or
                // cancelling one would lift the pause.
                if check.lockout() > 0 {
                    self.generation = self.generation.wrapping_add(1);
                }
                self.locked_until = self.locked_until.max(context.at + length);
                Effect::Locked
            }
        }
    }

    #[inline]
    fn give_back(
        &mut self,
        units: u64,
        ticket: &Ticket,
        lockout: Micros,
        context: Context<'_>,
    ) -> Effect {
        if ticket.generation != self.generation || ticket.at > self.written {
            return Effect::None;
        }
        self.usage.give_back(units, ticket, context);
        // Nothing is admitted during a lockout, so any that there is began after this charge.
        if lockout > 0 {
            self.locked_until = 0;
        }
        self.written = context.at;
        Effect::Lowered
    }
}
