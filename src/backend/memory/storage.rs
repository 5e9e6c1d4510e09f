//! Turns a slot into a counter, runs a check on it, and stores it again in its smallest form.

use std::mem;
use std::num::NonZeroU16;

use super::budget::Budget;
use super::packed::{Beside, Packed};
use super::pool::{Handle, Pool};
use super::quotas::Quotas;
use super::slot::{Extension, Slot};
use crate::clock::Micros;
use crate::counter::{CalendarWindow, FixedWindow, SlidingLog, SlidingWindow, TokenBucket};
use crate::counter::{Chargeable, Check, Counter, Effect, Op, Status};
use crate::quota::{Algorithm, Quota};

/// Evaluates `$body` with `$usage` as the type that `$algorithm` keeps.
macro_rules! with_usage_type {
    ($algorithm:expr, $usage:ident => $body:expr) => {
        match $algorithm {
            Algorithm::TokenBucket => {
                type $usage = TokenBucket;
                $body
            }
            // Under a quota in flight it is never charged, and only carries a lockout.
            Algorithm::FixedWindow | Algorithm::AlignedWindow | Algorithm::InFlight => {
                type $usage = FixedWindow;
                $body
            }
            Algorithm::SlidingWindow => {
                type $usage = SlidingWindow;
                $body
            }
            Algorithm::Calendar => {
                type $usage = CalendarWindow;
                $body
            }
            Algorithm::SlidingLog => {
                type $usage = SlidingLog;
                $body
            }
        }
    };
}

/// All that applying a check takes, besides its counter.
pub(super) struct Arguments<'a> {
    pub(super) check: &'a Check<'a>,
    pub(super) judged: Judged,
    pub(super) now: Micros,
    pub(super) budget: &'a Budget,
    /// Where the answer goes.
    pub(super) status: &'a mut Status,
}

/// What is known of a request when one of its checks is applied.
#[derive(Clone, Copy)]
pub(super) enum Judged {
    /// The check is the whole request, so it is judged as it is applied.
    Alone,
    /// All of the request's checks were judged before any was applied.
    Together { fits: bool, admitted: bool },
}

/// What one shard's slots refer to.
#[derive(Debug, Default)]
pub(super) struct Storage {
    quotas: Quotas,
    extensions: Pool<Extension>,
    logs: Pool<Log>,
}

#[derive(Debug, Default)]
struct Log {
    entries: SlidingLog,
    period: Micros,
}

impl Storage {
    /// Makes an empty slot a counter with nothing used.
    pub(super) fn occupy(&mut self, slot: &mut Slot, quota: &Quota) {
        slot.quota = Some(self.quotas.acquire(quota));
        if quota.algorithm == Algorithm::SlidingLog {
            let log = Log { entries: SlidingLog::default(), period: quota.period };
            slot.word = self.logs.insert(log).0.get().into();
        }
    }

    /// Frees all that the slot refers to.
    pub(super) fn vacate(&mut self, slot: Slot, budget: &Budget) {
        if self.quota(&slot).algorithm == Algorithm::SlidingLog {
            budget.log_resized(mem::take(&mut self.logs[log_handle(&slot)]).entries.len(), 0);
            self.logs.remove(log_handle(&slot));
        }
        slot.extension.inspect(|&handle| self.extensions.remove(handle));
        slot.quota.inspect(|&handle| self.quotas.release(handle));
    }

    #[inline]
    pub(super) fn fits(&mut self, slot: &Slot, check: &Check<'_>, now: Micros) -> bool {
        with_usage_type!(check.quota().algorithm, U => {
            self.inspect::<U, _>(slot, |counter, _| counter.fits(check, now))
        })
    }

    /// The usual check asks for room, with no receipt, in a compact counter whose quota has not
    /// changed. Compiled apart for that, the same code takes a third of the instructions.
    #[inline(always)]
    pub(super) fn is_usual(&self, slot: &Slot, check: &Check<'_>) -> bool {
        matches!(check.op, Op::Take { need: 1.., .. })
            && !check.wants_receipt
            && slot.extension.is_none()
            && self.quota(slot).counts_like(check.quota())
    }

    pub(super) fn apply(&mut self, slot: &mut Slot, arguments: Arguments<'_>) -> Effect {
        with_usage_type!(arguments.check.quota().algorithm, U => match self.is_usual(slot, arguments.check) {
            true => self.apply_as::<U, true>(slot, arguments),
            false => self.apply_as::<U, false>(slot, arguments),
        })
    }

    /// [`apply`](Self::apply) for the [usual](Self::is_usual) check of a bucket.
    #[inline(always)]
    pub(super) fn apply_to_usual_bucket(&mut self, slot: &mut Slot, arguments: Arguments<'_>) {
        self.apply_as::<TokenBucket, true>(slot, arguments);
    }

    /// How much a client would gain if the counter were forgotten, from 0 to 1. `None` if it has
    /// expired.
    pub(super) fn used_share(&mut self, slot: &Slot, now: Micros) -> Option<f32> {
        with_usage_type!(self.quota(slot).algorithm, U => self.inspect::<U, _>(slot, |counter, quota| {
            (!counter.has_expired(quota, now)).then(|| counter.used_share(quota, now))
        }))
    }

    pub(super) fn has_expired(&mut self, slot: &Slot, now: Micros) -> bool {
        with_usage_type!(self.quota(slot).algorithm, U => {
            self.inspect::<U, _>(slot, |counter, quota| counter.has_expired(quota, now))
        })
    }

    /// Drops every log's expired entries, and returns how many logs it looked at.
    pub(super) fn trim_logs(&mut self, now: Micros, budget: &Budget) -> usize {
        let logs = self.logs.values_mut();
        for Log { entries, period } in logs.iter_mut() {
            let before = entries.len();
            entries.drop_expired(*period, now);
            budget.log_resized(before, entries.len());
        }
        logs.len()
    }

    #[inline(always)]
    fn inspect<U: Stored, T>(
        &mut self,
        slot: &Slot,
        read: impl FnOnce(&Counter<U>, &Quota) -> T,
    ) -> T {
        let quota = *self.quota(slot);
        let counter = self.load::<U>(slot, slot.extension, &quota);
        let result = read(&counter, &quota);
        counter.usage.put_back(slot, self);
        result
    }

    #[inline(always)]
    fn apply_as<U: Stored, const IS_USUAL: bool>(
        &mut self,
        slot: &mut Slot,
        arguments: Arguments<'_>,
    ) -> Effect {
        let Arguments { check, judged, now, budget, status } = arguments;
        let check = &Check { wants_receipt: !IS_USUAL && check.wants_receipt, ..*check };
        let last_quota = if IS_USUAL { *check.quota() } else { *self.quota(slot) };
        let mut counter = self.load::<U>(slot, slot.extension.filter(|_| !IS_USUAL), &last_quota);
        let generation = counter.generation;
        if generation == 0 && (check.wants_receipt || matches!(check.op, Op::Refund { .. })) {
            // A new receipt needs a generation, and an old one must not match the lack of one.
            counter.generation = fastrand::u32(1..u32::MAX);
        }
        let (fits, admitted) = match judged {
            Judged::Alone => (counter.fits(check, now), true),
            Judged::Together { fits, admitted } => (fits, admitted),
        };
        let log_entries = counter.usage.before_change(budget);
        let effect = counter.apply(check, fits, admitted, now);
        budget.log_resized(log_entries, counter.usage.log_entries());
        status.answer(fits, &counter, now);

        if effect != Effect::None {
            let is_new_receipt = check.wants_receipt && effect == Effect::Charged;
            if !is_new_receipt && counter.generation != generation {
                counter.generation = 0;
            }
            if effect == Effect::Charged && !IS_USUAL && !last_quota.counts_like(check.quota()) {
                self.change_quota(slot, check.quota());
            }
            self.store(slot, &counter, check.quota().period);
        }
        counter.usage.put_back(slot, self);
        effect
    }

    #[inline(always)]
    fn load<U: Stored>(
        &mut self,
        slot: &Slot,
        extension: Option<Handle>,
        quota: &Quota,
    ) -> Counter<U> {
        let extension = extension.map(|handle| self.extensions[handle]).unwrap_or_default();
        let Extension { generation, locked_until, .. } = extension;
        let usage = U::take_out(slot, &extension, quota, self);
        Counter { generation, written: slot.written, locked_until, usage }
    }

    #[inline(always)]
    fn store<U: Stored>(&mut self, slot: &mut Slot, counter: &Counter<U>, period: Micros) {
        let Counter { generation, written, locked_until, ref usage } = *counter;
        // A lockout that ended before the last write can never apply again.
        let locked_until = if locked_until > written { locked_until } else { 0 };
        let mut extension = Extension { generation, locked_until, ..Extension::default() };
        slot.written = written;
        usage.write(slot, &mut extension, period);
        if extension.is_needed() || slot.extension.is_some() {
            self.set_extension(slot, extension);
        }
    }

    #[inline(never)]
    fn set_extension(&mut self, slot: &mut Slot, extension: Extension) {
        match slot.extension {
            Some(handle) if extension.is_needed() => self.extensions[handle] = extension,
            Some(handle) => {
                self.extensions.remove(handle);
                slot.extension = None;
            }
            None => slot.extension = Some(self.extensions.insert(extension)),
        }
    }

    #[cold]
    fn change_quota(&mut self, slot: &mut Slot, quota: &Quota) {
        slot.quota.inspect(|&old| self.quotas.release(old));
        slot.quota = Some(self.quotas.acquire(quota));
    }

    #[inline(always)]
    fn quota(&self, slot: &Slot) -> &Quota {
        &self.quotas[slot.quota.expect("an empty slot is never read")]
    }
}

/// How an algorithm's usage lies in memory: packed into the slot, or for a log beside it.
trait Stored: Chargeable {
    fn take_out(slot: &Slot, extension: &Extension, quota: &Quota, storage: &mut Storage) -> Self;

    /// Writes whatever lies in the slot and its extension.
    fn write(&self, slot: &mut Slot, extension: &mut Extension, period: Micros);

    /// Returns whatever [`take_out`](Self::take_out) moved.
    #[inline]
    fn put_back(self, _slot: &Slot, _storage: &mut Storage) {}

    /// Learns what the budget allows, and returns [`log_entries`](Self::log_entries).
    #[inline]
    fn before_change(&mut self, _budget: &Budget) -> usize {
        0
    }

    #[inline]
    fn log_entries(&self) -> usize {
        0
    }
}

impl<U: Packed> Stored for U {
    #[inline(always)]
    fn take_out(slot: &Slot, extension: &Extension, quota: &Quota, _: &mut Storage) -> Self {
        let number = u128::from(extension.high_word) << 64 | u128::from(slot.word);
        Self::unpack(number, Beside { quota, written: slot.written, total: extension.total })
    }

    #[inline(always)]
    fn write(&self, slot: &mut Slot, extension: &mut Extension, period: Micros) {
        let number = self.pack(period, slot.written);
        (extension.high_word, slot.word) = ((number >> 64) as u64, number as u64);
        extension.total = self.total();
    }
}

impl Stored for SlidingLog {
    fn take_out(slot: &Slot, _: &Extension, _: &Quota, storage: &mut Storage) -> Self {
        mem::take(&mut storage.logs[log_handle(slot)].entries)
    }

    fn write(&self, _: &mut Slot, _: &mut Extension, _: Micros) {}

    fn put_back(self, slot: &Slot, storage: &mut Storage) {
        storage.logs[log_handle(slot)].entries = self;
    }

    fn before_change(&mut self, budget: &Budget) -> usize {
        self.may_not_grow = !budget.has_room_in_logs();
        self.len()
    }

    fn log_entries(&self) -> usize {
        self.len()
    }
}

fn log_handle(slot: &Slot) -> Handle {
    Handle(NonZeroU16::new(slot.word as u16).expect("a log's slot holds its handle"))
}
