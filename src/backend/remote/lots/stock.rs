//! One busy counter's lots: spending them, and when to order the next.
//!
//! Two rules make it exact. A unit is spent only after the backend has charged it, and only while its lot
//! lives. All else here is a guess at the demand, and a wrong guess costs only calls.

use super::demand::Demand;
use crate::backend::remote::Answer;
use crate::clock::Micros;
use crate::counter::{Check, Op, OwnedCheck, Status, Ticket};
use crate::limit::{Limit, Terms};
use crate::quota::Quota;

/// A lot is at most one part in this many of what last remained, which leaves room for other replicas.
const PARTS_OF_REMAINDER: u64 = 8;
/// That may be out of date, so the backend grants a lot only if it has room for this many.
const ROOM_FOR_LOTS: u64 = 4;
/// A lot for fewer requests than this is not worth its calls.
const LEAST_REQUESTS: u64 = 4;
/// A lot dies one part in this many early, since the steady clock may run slow by one in 64.
const EARLY_BY: u64 = 50;
/// Older lots than these hold only scraps that were too small for a request.
const MOST_LOTS: usize = 3;
/// After a lot that took its whole lifetime to arrive, none is ordered for this many lifetimes.
const REST_WHEN_TOO_FAR: u64 = 10;

/// The refunds that give back what is left of lots.
pub(super) type Returns = Vec<OwnedCheck>;

/// Units that the backend has charged, and that no request has had yet.
#[derive(Debug)]
struct Lot {
    left: u64,
    dies: Micros,
    /// The backend's answer to its charge, and when that came.
    paid: Status,
    received: Micros,
}

/// The call for the next lot.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Ordered {
    Nothing,
    Units(u64),
    /// It was under way as the lots were given back, and goes back too.
    Unwanted,
}

#[derive(Debug)]
pub(super) struct Stock {
    /// Stocks are numbered as they are made.
    pub(super) number: u64,
    /// Its lots serve only the checks that have this quota and this lifetime.
    quota: Quota,
    prefetch_millis: u16,
    terms: Terms,
    /// The limit that the backend is asked under, and the key.
    charge: OwnedCheck,
    /// The oldest first.
    lots: Vec<Lot>,
    demand: Demand,
    /// The backend's latest answer, and when that came.
    latest: (Status, Micros),
    ordered: Ordered,
    last_ordered: Micros,
    /// How long before it is needed a lot is ordered.
    lead: Micros,
    /// The next is ordered when no more than `reserve` units are left, or at `renew_at`.
    reserve: u64,
    renew_at: Micros,
    rests_until: Micros,
}

impl Stock {
    /// `status` is the backend's answer to `check`, which has just come.
    pub(super) fn new(
        number: u64,
        check: &Check<'_>,
        terms: Terms,
        demand: Demand,
        (status, now): (Status, Micros),
    ) -> Self {
        let limit = &check.limit.holding_back(terms);
        Self {
            number,
            quota: *check.quota(),
            prefetch_millis: check.limit.prefetch_millis,
            terms,
            charge: Check::one_unit(limit, check.key).into_owned(),
            lots: Vec::new(),
            demand,
            latest: (status, now),
            ordered: Ordered::Nothing,
            last_ordered: now,
            lead: terms.lifetime / 4,
            reserve: 0,
            renew_at: Micros::MAX,
            rests_until: 0,
        }
    }

    #[inline]
    pub(super) fn serves(&self, limit: &Limit) -> bool {
        (limit.prefetch_millis, limit.lockout) == (self.prefetch_millis, 0)
            && limit.quota == self.quota
    }

    /// Answers the check, if one lot has all that it needs and takes.
    #[inline]
    pub(super) fn spend(&mut self, check: &Check<'_>, now: Micros) -> Option<Status> {
        let wanted = check.op.need().max(check.op.take());
        let lot = self.lots.iter_mut().find(|lot| lot.left >= wanted && now < lot.dies)?;
        lot.left -= check.op.take();
        self.demand.add(check);
        let elapsed = now.saturating_sub(lot.received);
        Some(lot.paid.of_spending(check, lot.left, self.terms.held_back, elapsed))
    }

    /// Puts units back into the lot that they came from. Returns false if that has ended.
    pub(super) fn put_back(&mut self, units: u64, ticket: Ticket, now: Micros) -> bool {
        let ticket = Ticket { lifts_lockout: false, ..ticket };
        let lot = self.lots.iter_mut().find(|lot| lot.paid.ticket() == ticket && now < lot.dies);
        lot.map(|lot| lot.left += units).is_some()
    }

    pub(super) fn demand(&mut self) -> &mut Demand {
        &mut self.demand
    }

    /// Notes the backend's answer to a check that no lot could serve. The lots go back if their units
    /// are all that it lacked, or if it has overdrawn the quota.
    pub(super) fn hear(&mut self, check: &Check<'_>, status: &Status, now: Micros) -> Returns {
        self.latest = (*status, now);
        let ordered = if let Ordered::Units(units) = self.ordered { units } else { 0 };
        let held = self.lots.iter().map(|lot| lot.left).sum::<u64>() + ordered;
        let lacks_them = !status.fits && check.op.need() <= status.remaining() + held;
        if !lacks_them && status.used() <= self.quota.capacity {
            return Returns::new();
        }
        // Or the next lot would take the room again before the request came back for it.
        self.rests_until = now + self.terms.lifetime;
        self.give_up()
    }

    /// Notes a further charge on a receipt, which no lot could serve, and whose answer is not heard here.
    pub(super) fn expect_charge(&mut self, check: &Check<'_>, now: Micros) -> Returns {
        self.demand.add(check);
        let may_overdraw = check.op.take() >= self.counter(now).remaining();
        if may_overdraw { self.give_up() } else { Returns::new() }
    }

    /// The backend's counter, if nothing has been charged since its latest answer.
    fn counter(&self, now: Micros) -> Status {
        let (status, received) = self.latest;
        status.after(now.saturating_sub(received))
    }

    /// The charge for the next lot, if it is time for one. Its answer must be [received](Self::receive).
    #[inline]
    pub(super) fn order(&mut self, now: Micros) -> Option<Box<OwnedCheck>> {
        let in_hand = || self.lots.iter().filter(|lot| now < lot.dies).map(|lot| lot.left).sum();
        let is_due = self.ordered == Ordered::Nothing
            && (now >= self.renew_at || self.reserve >= in_hand())
            && now >= self.rests_until;
        if is_due { self.order_if_worthwhile(now) } else { None }
    }

    fn order_if_worthwhile(&mut self, now: Micros) -> Option<Box<OwnedCheck>> {
        if !self.demand.is_busy(self.terms.lifetime, now) {
            return None;
        }
        let counter = self.counter(now);
        let least = self.demand.mean_cost().saturating_mul(LEAST_REQUESTS);
        let most = Some(counter.remaining() / PARTS_OF_REMAINDER).filter(|&most| most >= least)?;
        // A little less than it could serve, so that most lots are used up and need no refund.
        let serves_for = ((self.terms.lifetime - self.lead) * 4 / 5).min(counter.window_lasts());
        let units = self.demand.expected_in(serves_for, now).clamp(least, most);
        self.demand.fade(now);
        (self.ordered, self.last_ordered) = (Ordered::Units(units), now);
        let op = Op::Take { need: units * ROOM_FOR_LOTS, take: units, may_lock: false };
        Some(Box::new(OwnedCheck { cost: units, op, wants_receipt: true, ..self.charge.clone() }))
    }

    /// Ends the order for `units`. Their life counts from when they were ordered, which is before the
    /// backend charged them, so neither a slow reply nor a frozen process lengthens it.
    pub(super) fn receive(&mut self, units: u64, answer: &Answer, now: Micros) -> Returns {
        let is_wanted = std::mem::replace(&mut self.ordered, Ordered::Nothing) != Ordered::Unwanted;
        let (lifetime, took) = (self.terms.lifetime, now.saturating_sub(self.last_ordered));
        let Ok(mut paid) = answer.clone() else {
            self.rests_until = now + lifetime;
            return Returns::new();
        };
        self.latest = (paid, now);
        if !paid.fits {
            let is_shut = paid.locked_for() > 0 || paid.used() > self.quota.capacity;
            return if is_shut { self.give_up() } else { Returns::new() };
        }
        let life = lifetime.min(paid.window_lasts());
        let dies = self.last_ordered + life - life.div_ceil(EARLY_BY);
        paid.restate(&self.quota);
        self.lots.push(Lot { left: units, dies, paid, received: now });
        if !is_wanted {
            return self.give_up();
        }
        if took >= lifetime {
            self.rests_until = now + REST_WHEN_TOO_FAR * lifetime;
        }
        self.lead = (2 * took).clamp(lifetime / 4, lifetime / 2);
        self.reserve =
            self.demand.expected_in(self.lead, now).max(self.demand.mean_cost()).min(units);
        // Before the window's end, another lot would die with this one.
        self.renew_at = if life == lifetime { dies.saturating_sub(self.lead) } else { dies };
        self.lots.retain(|lot| lot.left > 0);
        let scraps = self.lots.len().saturating_sub(MOST_LOTS);
        self.lots[..scraps].iter_mut().for_each(|lot| lot.dies = 0);
        self.clear_dead(now)
    }

    /// Ends every lot, and the one that is on its way.
    pub(super) fn give_up(&mut self) -> Returns {
        if self.ordered != Ordered::Nothing {
            self.ordered = Ordered::Unwanted;
        }
        self.clear_dead(Micros::MAX)
    }

    pub(super) fn clear_dead(&mut self, now: Micros) -> Returns {
        let refund = |lot: Lot| {
            let op = Op::Refund { units: lot.left, ticket: lot.paid.ticket() };
            (lot.left > 0).then(|| OwnedCheck { op, ..self.charge.clone() })
        };
        self.lots.extract_if(.., |lot| now >= lot.dies).filter_map(refund).collect()
    }

    /// Whether its lots are dead, and the key has not been worth another for a while.
    pub(super) fn is_idle(&self, now: Micros) -> bool {
        self.ordered == Ordered::Nothing
            && now >= self.rests_until.max(self.last_ordered + 2 * self.terms.lifetime)
    }

    /// When a lot may next have died.
    pub(super) fn next_look(&self, now: Micros) -> Micros {
        self.lots.iter().map(|lot| lot.dies).min().unwrap_or(now + self.terms.lifetime / 2)
    }
}
