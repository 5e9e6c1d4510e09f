//! Turns a slot into a counter, runs a check on it, and stores it again in its smallest form.

use std::mem;

use super::budget::Budget;
use super::now::Now;
use super::packed::{Packed, SlotFields};
use super::pool::{Handle, Pool};
use super::quotas::Quotas;
use super::slot::{Extension, Rest, Slot};
use crate::clock::Micros;
use crate::counter::{CalendarWindow, FixedWindow, SlidingLog, SlidingWindow, TokenBucket};
use crate::counter::{Chargeable, Check, Counter, Effect, Op, Share, Status, Worth};
use crate::identity::Fingerprint;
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

/// What is known of a request as one of its checks is applied.
#[derive(Clone, Copy)]
pub(super) struct Step<'a> {
    pub(super) budget: &'a Budget,
    pub(super) now: Now,
    /// Whether `now` is by the system's clock.
    pub(super) is_system_time: bool,
    /// Whether the check's status says already if it fits.
    pub(super) is_judged: bool,
    /// False if another check refuses the request.
    pub(super) others_fit: bool,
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
    /// A counter with nothing used, which must be put in the table or [vacated](Self::vacate).
    pub(super) fn new_slot(&mut self, counter: Fingerprint, quota: &Quota, now: Micros) -> Slot {
        let mut slot = Slot::new(counter, Rest::Quota(self.quotas.acquire(quota)), now);
        if quota.algorithm == Algorithm::SlidingLog {
            let log = Log { entries: SlidingLog::default(), period: quota.period };
            slot.word = self.logs.insert(log).0.into();
        }
        slot
    }

    /// Frees all that the slot refers to.
    pub(super) fn vacate(&mut self, slot: Slot, budget: &Budget) {
        if self.algorithm(&slot) == Algorithm::SlidingLog {
            budget.log_resized(mem::take(&mut self.logs[log_handle(&slot)]).entries.len(), 0);
            self.logs.remove(log_handle(&slot));
        }
        self.quotas.release(self.extension(&slot).quota);
        if let Rest::Extension(handle) = slot.rest {
            self.extensions.remove(handle);
        }
    }

    #[inline]
    pub(super) fn fits(&mut self, slot: &Slot, check: &Check<'_>, now: Now) -> bool {
        with_usage_type!(check.quota().algorithm, U => {
            self.inspect::<U, _>(slot, |counter, _| {
                counter.forgive(check);
                counter.fits(check, now.under(check.quota()))
            })
        })
    }

    #[inline(always)]
    pub(super) fn apply(
        &mut self,
        slot: &mut Slot,
        check: &Check<'_>,
        status: &mut Status,
        step: Step<'_>,
    ) -> Effect {
        with_usage_type!(check.quota().algorithm, U => self.apply_as::<U>(slot, check, status, step))
    }

    /// Sets the counter to a share of another. It is under `quota` from then on.
    pub(super) fn remember(
        &mut self,
        slot: &mut Slot,
        share: &Share,
        quota: &Quota,
        now: Micros,
        budget: &Budget,
    ) {
        let extension = self.extension(slot);
        with_usage_type!(quota.algorithm, U => {
            let mut counter = self.load::<U>(slot, &extension);
            let log_entries = counter.usage.before_change(budget);
            counter.become_share(share, quota, now);
            budget.log_resized(log_entries, counter.usage.log_entries());
            self.store(slot, &counter, extension.quota, quota.period);
            counter.usage.put_back(slot, self);
        });
        if !self.quotas[extension.quota].has_amounts_of(quota) {
            self.change_quota(slot, quota);
        }
    }

    /// What forgetting the counter would give away. `None` if it has expired.
    pub(super) fn worth(&mut self, slot: &Slot, now: Now) -> Option<Worth> {
        with_usage_type!(self.algorithm(slot), U => self.inspect::<U, _>(slot, |counter, quota| {
            let now = now.under(quota);
            (!counter.has_expired(quota, now)).then(|| counter.worth(quota, now))
        }))
    }

    /// A slot does not keep its quota's anchor, so every month is kept for as long as one that may yet be
    /// lengthened.
    pub(super) fn has_expired(&mut self, slot: &Slot, now: Now) -> bool {
        with_usage_type!(self.algorithm(slot), U => self.inspect::<U, _>(slot, |counter, quota| {
            counter.has_expired(quota, now.under(quota).saturating_sub(quota.doubt_under_any_anchor()))
        }))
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

    #[inline]
    fn inspect<U: Stored, T>(
        &mut self,
        slot: &Slot,
        read: impl FnOnce(&mut Counter<U>, &Quota) -> T,
    ) -> T {
        let extension = self.extension(slot);
        let mut counter = self.load::<U>(slot, &extension);
        let result = read(&mut counter, &self.quotas[extension.quota]);
        counter.usage.put_back(slot, self);
        result
    }

    #[inline(always)]
    fn apply_as<U: Stored>(
        &mut self,
        slot: &mut Slot,
        check: &Check<'_>,
        status: &mut Status,
        step: Step<'_>,
    ) -> Effect {
        let (now, extension) = (step.now.under(check.quota()), self.extension(slot));
        let mut counter = self.load::<U>(slot, &extension);
        counter.forgive(check);
        let is_same_quota = self.quotas[extension.quota].has_amounts_of(check.quota());
        if counter.generation == 0 && (check.wants_receipt || matches!(check.op, Op::Refund { .. }))
        {
            // A counter with no receipts stores no generation. It gets a random one for a new receipt, and
            // also for a refund, which must not match by chance.
            counter.generation = fastrand::u32(1..u32::MAX);
        }
        // This is computed even if the check was judged ahead, since a charge then reuses the arithmetic.
        let fits = counter.fits(check, now);
        let fits = if step.is_judged { status.fits } else { fits };
        let log_entries = counter.usage.before_change(step.budget);
        let effect = counter.apply(check, fits, step.others_fit, now);
        step.budget.log_resized(log_entries, counter.usage.log_entries());
        status.answer(fits, &counter, now);
        status.is_steady = step.is_system_time && now == step.now.0.steady;

        if effect != Effect::None {
            let is_new_receipt = check.wants_receipt && effect == Effect::Charged;
            if !is_new_receipt && counter.generation != extension.generation {
                counter.generation = 0;
            }
            self.store(slot, &counter, extension.quota, check.quota().period);
            if effect == Effect::Charged && !is_same_quota {
                self.change_quota(slot, check.quota());
            }
        }
        counter.usage.put_back(slot, self);
        effect
    }

    #[inline]
    fn load<U: Stored>(&mut self, slot: &Slot, extension: &Extension) -> Counter<U> {
        let Extension { generation, locked_until, .. } = *extension;
        let usage = U::take_out(slot, extension, self);
        Counter { generation, written: slot.written, locked_until, usage }
    }

    #[inline]
    fn store<U: Stored>(
        &mut self,
        slot: &mut Slot,
        counter: &Counter<U>,
        quota: Handle,
        period: Micros,
    ) {
        let Counter { generation, written, locked_until, ref usage } = *counter;
        // A lockout that ended before the last write can never apply again.
        let locked_until = if locked_until > written { locked_until } else { 0 };
        let mut extension = Extension { quota, generation, locked_until, ..Extension::default() };
        slot.written = written;
        usage.write(slot, &mut extension, period);
        if extension.is_needed() || matches!(slot.rest, Rest::Extension(_)) {
            self.set_extension(slot, extension);
        }
    }

    #[inline]
    fn extension(&self, slot: &Slot) -> Extension {
        match slot.rest {
            Rest::Quota(quota) => Extension { quota, ..Extension::default() },
            Rest::Extension(handle) => self.extensions[handle],
            Rest::Empty => unreachable!("an empty slot is never read"),
        }
    }

    #[inline(never)]
    fn set_extension(&mut self, slot: &mut Slot, extension: Extension) {
        match (slot.rest, extension.is_needed()) {
            (Rest::Extension(handle), true) => self.extensions[handle] = extension,
            (_, true) => slot.rest = Rest::Extension(self.extensions.insert(extension)),
            (rest, false) => {
                if let Rest::Extension(handle) = rest {
                    self.extensions.remove(handle);
                }
                slot.rest = Rest::Quota(extension.quota);
            }
        }
    }

    #[cold]
    fn change_quota(&mut self, slot: &mut Slot, quota: &Quota) {
        let extension = self.extension(slot);
        self.quotas.release(extension.quota);
        let quota = self.quotas.acquire(quota);
        self.set_extension(slot, Extension { quota, ..extension });
    }

    fn algorithm(&self, slot: &Slot) -> Algorithm {
        self.quotas[self.extension(slot).quota].algorithm
    }
}

/// How an algorithm's usage lies in memory: packed into the slot, or for a log beside it.
trait Stored: Chargeable {
    fn take_out(slot: &Slot, extension: &Extension, storage: &mut Storage) -> Self;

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
    #[inline]
    fn take_out(slot: &Slot, extension: &Extension, storage: &mut Storage) -> Self {
        let quota = &storage.quotas[extension.quota];
        let number = u128::from(extension.high_word) << 64 | u128::from(slot.word);
        Self::unpack(number, SlotFields { quota, written: slot.written, total: extension.total })
    }

    #[inline]
    fn write(&self, slot: &mut Slot, extension: &mut Extension, period: Micros) {
        let number = self.pack(period, slot.written);
        (extension.high_word, slot.word) = ((number >> 64) as u64, number as u64);
        extension.total = self.total();
    }
}

impl Stored for SlidingLog {
    fn take_out(slot: &Slot, _: &Extension, storage: &mut Storage) -> Self {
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
    Handle(slot.word as u32)
}
