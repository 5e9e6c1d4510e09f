//! What the fallback has admitted under `carry_over`, and the backend has yet to be charged.
//!
//! A counter has one *debt*, however many requests it admitted. A debt counts only the units that the
//! backend would still hold had it been charged at the time, so it shrinks as a bucket refills and
//! ends with its window. [`super::write_back`] sends it.

use std::collections::{HashMap, VecDeque};

use crate::clock::Micros;
use crate::counter::{Check, Op, OwnedCheck, Status, Ticket};
use crate::identity::Fingerprint;
use crate::quota::Algorithm;

/// This many counters can take a refund after their debt has been sent. Past it, the oldest are forgotten.
const MAX_PAYMENTS: usize = 100_000;

type ByCounter<T> = HashMap<Fingerprint, T, foldhash::fast::RandomState>;

#[derive(Debug, Default)]
pub(super) struct Debts {
    debts: ByCounter<Box<Debt>>,
    /// The order to send them in. A counter whose debt has gone out of turn may still stand here.
    order: VecDeque<Fingerprint>,
    /// Only for the debts that have receipts.
    payments: ByCounter<Payment>,
    /// Whether a task is sending them.
    pub(super) is_attended: bool,
}

#[derive(Debug)]
pub(super) struct Debt {
    /// Its operation charges what was owed when it last changed.
    pub(super) charge: OwnedCheck,
    /// The time of its first admission. A receipt from before then is not for its units.
    since: Micros,
    /// From then on nothing is owed.
    ends: Micros,
    /// This replica's share of the limit, by which a bucket refills.
    share: u64,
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
        let (units, quota) = (self.charge.op.take(), self.charge.limit.quota);
        let in_time_left = |each_period: u64| {
            let units = u128::from(self.ends.saturating_sub(now)) * u128::from(each_period);
            u64::try_from(units.div_ceil(quota.period.into())).unwrap_or(u64::MAX)
        };
        match quota.algorithm {
            _ if now >= self.ends => 0,
            Algorithm::TokenBucket => units.min(in_time_left(self.share)),
            // Units fade through the period after their own.
            Algorithm::SlidingWindow => units.min(in_time_left(units)),
            _ => units,
        }
    }

    fn set(&mut self, units: u64) {
        (self.charge.op, self.charge.cost) = (Op::charge(units), units);
    }
}

impl Debts {
    pub(super) fn len(&self) -> usize {
        self.debts.len()
    }

    pub(super) fn owed(&self, counter: Fingerprint, now: Micros) -> u64 {
        self.debts.get(&counter).map_or(0, |debt| debt.owed(now))
    }

    /// Adds what the check took from the fallback, whose counter then stood as `local`. Returns false if
    /// `most` counters have debts already.
    pub(super) fn add(&mut self, check: &Check<'_>, local: &Status, most: usize) -> bool {
        let (counter, quota, now) = (check.counter(), check.quota(), local.now);
        let owed = self.owed(counter, now);
        let (units, ends) = match (owed.saturating_add(check.op.take()), local.window()) {
            // A calendar may be counted in a bucket here, which knows nothing of its window.
            (units, None) if quota.is_calendar() => (units, quota.window_at(now).end),
            (units, _) if quota.algorithm == Algorithm::SlidingLog => {
                (units.min(local.used()), now + quota.period)
            }
            (units, _) => (units, now + local.reset_after()),
        };
        let earlier = self.debts.get(&counter);
        if earlier.is_none() && self.debts.len() >= most {
            return false;
        }
        self.order.extend(earlier.is_none().then_some(counter));
        let earlier = earlier.filter(|_| owed > 0);
        let wants_receipt =
            check.wants_receipt || earlier.is_some_and(|it| it.charge.wants_receipt);
        let since = earlier.map_or(now, |it| it.since);
        let charge =
            Check { wants_receipt, ..Check::new(check.limit, check.key, units, Op::charge(units)) };
        let debt = Debt { charge: charge.into_owned(), since, ends, share: local.quota.limit };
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
        if debt.charge.wants_receipt {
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
                .insert(counter, Payment { ends: debt.ends, ..earlier.unwrap_or_else(new) });
        }
        Some(debt)
    }

    /// The backend has charged the debt. Returns the refund that has come due meanwhile, if any.
    pub(super) fn paid(&mut self, debt: &Debt, ticket: Ticket) -> Option<Op> {
        let payment = self.payments.get_mut(&debt.charge.as_check().counter())?;
        payment.ticket = Some(ticket);
        payment.refundable += debt.charge.op.take();
        payment.take_refund()
    }

    /// The debt was never sent after all, so it goes to the back.
    pub(super) fn put_back(&mut self, mut debt: Box<Debt>, now: Micros) {
        let counter = debt.charge.as_check().counter();
        let refunded =
            self.payments.get_mut(&counter).map_or(0, |it| std::mem::take(&mut it.refund_due));
        let owed = debt.owed(now).saturating_sub(refunded);
        match self.debts.get_mut(&counter) {
            _ if owed == 0 => {}
            Some(later) => {
                later.set(later.owed(now).saturating_add(owed));
                later.since = debt.since;
                later.charge.wants_receipt |= debt.charge.wants_receipt;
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
