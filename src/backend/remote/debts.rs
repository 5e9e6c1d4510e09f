//! What the fallback has admitted under `carry_over`, and the backend has yet to be charged.
//!
//! A counter has one *debt*, however many requests it admitted, and [`super::write_back`] sends it.
//!
//! Units are *unconfirmed* if the backend may or may not count them. That is so of a debt that is on its
//! way, and for good if its call fails, or if the fallback admits a request whose own call has failed. They are
//! never sent again, but the fallback goes on counting them. Otherwise each answer of the backend's would
//! hand them out anew.

use std::collections::{HashMap, VecDeque};

use quick_cache::unsync::Cache;

use super::fading::Fading;
use crate::clock::Micros;
use crate::counter::{Check, Op, Status, Ticket};
use crate::identity::{Fingerprint, Key};
use crate::limit::Limit;

/// This many counters can take a refund after their debt has been sent. Past it, the oldest are forgotten.
const MAX_PAYMENTS: usize = 100_000;
/// This many counters can have unconfirmed units. Past it, the least used are forgotten.
const MAX_UNCONFIRMED: usize = 65_536;

type ByCounter<T> = HashMap<Fingerprint, T, foldhash::fast::RandomState>;

#[derive(Debug, Default)]
pub(super) struct Debts {
    debts: ByCounter<Box<Debt>>,
    /// The order to send them in. A counter whose debt has gone out of turn may still stand here.
    order: VecDeque<Fingerprint>,
    /// Only for the debts that have receipts.
    payments: ByCounter<Payment>,
    unconfirmed: Option<Cache<Fingerprint, Fading>>,
    /// Whether a task is sending them.
    pub(super) is_attended: bool,
}

#[derive(Debug)]
pub(super) struct Debt {
    limit: Limit,
    key: Key,
    wants_receipt: bool,
    /// The time of its first admission. A receipt from before then is not for its units.
    since: Micros,
    units: Fading,
}

/// Debts that have been sent, against which a receipt can still be refunded.
#[derive(Debug)]
struct Payment {
    since: Micros,
    ends: Micros,
    /// `None` until the backend has answered.
    ticket: Option<Ticket>,
    refundable: u64,
    /// What was refunded before the answer.
    refund_due: u64,
}

impl Debt {
    fn owed(&self, now: Micros) -> u64 {
        self.units.left_at(now)
    }

    /// Whether it is worth a call even in an overload: over 3% of the share, and over two units, so that a flood
    /// of new keys has no such debts.
    pub(super) fn is_large(&self) -> bool {
        self.units.units > (self.units.share / 32).max(2)
    }

    /// Charges what was owed when the debt last changed.
    pub(super) fn charge(&self) -> Check<'_> {
        let (units, wants_receipt) = (self.units.units, self.wants_receipt);
        Check { wants_receipt, ..Check::new(&self.limit, &self.key, units, Op::charge(units)) }
    }

    fn set(&mut self, units: u64) {
        self.units.units = units;
    }
}

impl Debts {
    pub(super) fn len(&self) -> usize {
        self.debts.len()
    }

    pub(super) fn has_unconfirmed(&self) -> bool {
        self.unconfirmed.as_ref().is_some_and(|all| !all.is_empty())
    }

    /// The units that the backend may not count yet: the counter's debt, and its unconfirmed units.
    pub(super) fn unheard(&mut self, counter: Fingerprint, now: Micros) -> u64 {
        self.owed(counter, now).saturating_add(self.unconfirmed(counter, now))
    }

    fn owed(&self, counter: Fingerprint, now: Micros) -> u64 {
        self.debts.get(&counter).map_or(0, |debt| debt.owed(now))
    }

    fn unconfirmed(&mut self, counter: Fingerprint, now: Micros) -> u64 {
        let Some(all) = &mut self.unconfirmed else { return 0 };
        all.remove_if(&counter, |units| units.left_at(now) == 0);
        all.get(&counter).map_or(0, |units| units.left_at(now))
    }

    /// Notes what the check took from the fallback after its own call had failed.
    pub(super) fn add_unconfirmed(&mut self, check: &Check<'_>, local: &Status) {
        let earlier = self.unconfirmed(check.counter(), local.now);
        self.set_unconfirmed(check.counter(), Fading::new(earlier, check, local));
    }

    fn set_unconfirmed(&mut self, counter: Fingerprint, units: Fading) {
        self.unconfirmed.get_or_insert_with(|| Cache::new(MAX_UNCONFIRMED)).insert(counter, units);
    }

    /// Forgets up to this many of the counter's unconfirmed units.
    pub(super) fn drop_unconfirmed(&mut self, counter: Fingerprint, units: u64, now: Micros) {
        let left = self.unconfirmed(counter, now).saturating_sub(units);
        let Some(all) = &mut self.unconfirmed else { return };
        all.get_mut(&counter).into_iter().for_each(|mut it| it.units = left);
        all.remove_if(&counter, |it| it.units == 0);
    }

    /// Adds what the check took from the fallback, whose counter then stood as `local`. Returns false if
    /// `most` counters have debts already.
    pub(super) fn add(&mut self, check: &Check<'_>, local: &Status, most: usize) -> bool {
        let (counter, now) = (check.counter(), local.now);
        let owed = self.owed(counter, now);
        let units = Fading::new(owed, check, local);
        let earlier = self.debts.get(&counter);
        if earlier.is_none() && self.debts.len() >= most {
            return false;
        }
        self.order.extend(earlier.is_none().then_some(counter));
        let earlier = earlier.filter(|_| owed > 0);
        let wants_receipt = check.wants_receipt || earlier.is_some_and(|it| it.wants_receipt);
        let since = earlier.map_or(now, |it| it.since);
        let (limit, key) = (check.limit.clone(), check.key.clone());
        let debt = Debt { limit, key, wants_receipt, since, units };
        self.debts.insert(counter, Box::new(debt));
        true
    }

    /// Takes back units of an admission at `admitted`. If they have been paid, it returns the refund that
    /// the backend must be sent.
    pub(super) fn refund(
        &mut self,
        counter: Fingerprint,
        admitted: Micros,
        mut units: u64,
        now: Micros,
    ) -> Option<Op> {
        if let Some(debt) = self.debts.get_mut(&counter).filter(|debt| debt.since <= admitted) {
            let (owed, forgiven) = (debt.owed(now), debt.owed(now).min(units));
            debt.set(owed - forgiven);
            units -= forgiven;
        }
        let payment = self.payments.get_mut(&counter).filter(|it| it.since <= admitted)?;
        payment.refund_due += units;
        payment.take_refund()
    }

    /// Takes the oldest debt to be sent.
    pub(super) fn next(&mut self, now: Micros) -> Option<Box<Debt>> {
        loop {
            let counter = self.order.pop_front()?;
            if let Some(debt) = self.take(counter, now) {
                return Some(debt);
            }
        }
    }

    /// Takes the counter's debt to be sent, if it still owes anything.
    pub(super) fn take(&mut self, counter: Fingerprint, now: Micros) -> Option<Box<Debt>> {
        let mut debt = self.debts.remove(&counter)?;
        if self.debts.is_empty() {
            (self.debts, self.order) = Default::default();
        }
        debt.set(Some(debt.owed(now)).filter(|&owed| owed > 0)?);
        let mut unconfirmed = debt.units;
        unconfirmed.units = unconfirmed.units.saturating_add(self.unconfirmed(counter, now));
        self.set_unconfirmed(counter, unconfirmed);
        if debt.wants_receipt {
            if self.payments.len() >= MAX_PAYMENTS {
                let middle = self.payments.values().map(|it| u128::from(it.since)).sum::<u128>()
                    / MAX_PAYMENTS as u128;
                self.payments.retain(|_, payment| u128::from(payment.since) > middle);
            }
            let new = || Payment {
                since: debt.since,
                ends: 0,
                ticket: None,
                refundable: 0,
                refund_due: 0,
            };
            let earlier = self.payments.remove(&counter).filter(|it| now < it.ends);
            self.payments
                .insert(counter, Payment { ends: debt.units.ends, ..earlier.unwrap_or_else(new) });
        }
        Some(debt)
    }

    /// The backend has charged the debt. Returns the refund that has come due meanwhile, if any.
    pub(super) fn paid(&mut self, debt: &Debt, ticket: Ticket, now: Micros) -> Option<Op> {
        let counter = debt.charge().counter();
        self.drop_unconfirmed(counter, debt.owed(now), now);
        let payment = self.payments.get_mut(&counter)?;
        payment.ticket = Some(ticket);
        payment.refundable += debt.units.units;
        payment.take_refund()
    }

    /// The debt was never sent after all, so it goes to the back.
    pub(super) fn put_back(&mut self, mut debt: Box<Debt>, now: Micros) {
        let counter = debt.charge().counter();
        self.drop_unconfirmed(counter, debt.owed(now), now);
        let refunded =
            self.payments.get_mut(&counter).map_or(0, |it| std::mem::take(&mut it.refund_due));
        let owed = debt.owed(now).saturating_sub(refunded);
        match self.debts.get_mut(&counter) {
            _ if owed == 0 => {}
            Some(later) => {
                later.set(later.owed(now).saturating_add(owed));
                later.since = debt.since;
                later.wants_receipt |= debt.wants_receipt;
            }
            None => {
                debt.set(owed);
                self.debts.insert(counter, debt);
                self.order.push_back(counter);
            }
        }
    }
}

impl Payment {
    fn take_refund(&mut self) -> Option<Op> {
        let (ticket, units) = (self.ticket?, self.refund_due.min(self.refundable));
        self.refund_due -= units;
        self.refundable -= units;
        (units > 0).then_some(Op::Refund { units, ticket })
    }
}
