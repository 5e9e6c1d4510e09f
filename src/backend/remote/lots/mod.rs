//! Units that a busy key takes from the backend ahead of need, and spends in memory.
//!
//! A *lot* is an ordinary charge with a receipt. The [`table`] counts the [`demand`] on each counter, and
//! gives a busy one a [`stock`], which spends its lots and orders the next. This file makes the calls that a
//! stock wants made, each after the table's lock is released.

mod demand;
mod stock;
mod table;

use futures_util::FutureExt;
use stock::{Returns, Stock};
pub(super) use table::Lots;

use super::{Asker, RemoteCounters};
use crate::clock::Micros;
use crate::counter::{Check, Op, OwnedCheck, Status};
use crate::identity::Fingerprint;
use crate::limit::Terms;

/// The charge for a counter's next lot. It orders no other until this has been
/// [placed](RemoteCounters::place).
#[must_use]
pub(crate) struct Order(Box<OwnedCheck>);

impl RemoteCounters {
    /// Gives `serve` the check's answer, if a lot has the units for it.
    #[inline]
    pub(crate) fn spend(&self, check: &Check<'_>, serve: impl FnOnce(Status)) -> Option<Order> {
        self.with_stock_for(check, |stock, now| {
            stock.spend(check, now).map(serve);
            stock.order(now).map(Order)
        })?
    }

    /// Undoes what [`Self::spend`] did for a check whose request was not admitted.
    pub(crate) fn unspend(&self, check: &Check<'_>, status: &mut Status) {
        let (units, ticket) = (check.op.take(), status.ticket());
        let is_back = self.with_stock_for(check, |stock, now| {
            stock.demand().remove(check);
            stock.put_back(units, ticket, now)
        });
        if units > 0 {
            let refund = check.with_op(Op::Refund { units, ticket });
            status.undo(&refund);
            if is_back != Some(true) {
                drop(self.settle(refund));
            }
        }
    }

    /// Settles a receipt against the lots: a refund goes into the lot that it came from, and a further
    /// charge comes out of any. Returns false if the backend must be sent it.
    pub(crate) fn settle_in_lot(&self, check: &Check<'_>) -> bool {
        let mut returns = Returns::new();
        let settle = |stock: &mut Stock, now| match check.op {
            Op::Refund { units, ticket } => stock.put_back(units, ticket, now),
            _ if stock.spend(check, now).is_some() => true,
            _ => {
                returns = stock.expect_charge(check, now);
                false
            }
        };
        let is_settled = self.with_stock_for(check, settle) == Some(true);
        self.send_back(returns);
        if is_settled {
            self.listeners().ran(check);
        }
        is_settled
    }

    /// Learns from the backend's answer to a check that no lot served.
    pub(crate) fn learn_demand(
        &self,
        check: &Check<'_>,
        terms: Terms,
        status: &Status,
        is_admitted: bool,
    ) -> Option<Order> {
        let (counter, now) = (check.counter(), self.clock().steady_now());
        let is_demand = is_admitted && status.fits;
        let mut shard = self.lots().made_shard(counter);
        let (returns, order) = match shard.stocks.get_mut(&counter).filter(|it| !it.is_idle(now)) {
            Some(stock) if status.locked_for() > 0 => (stock.give_up(), None),
            Some(stock) if stock.serves(check.limit) => {
                if is_demand {
                    stock.demand().add(check);
                }
                (stock.hear(check, status, now), stock.order(now))
            }
            None if is_demand => {
                let demand = shard.count(check, terms.lifetime, now)?;
                let number = self.lots().next_number();
                let mut stock = Stock::new(number, check, terms, demand, (*status, now));
                let order = stock.order(now)?;
                let idle = shard.stocks.insert(counter, Box::new(stock));
                drop(shard);
                match idle {
                    Some(mut idle) => self.send_back(idle.give_up()),
                    None => self.start_keeper(counter),
                }
                return Some(Order(order));
            }
            // One counter has lots under one quota at a time.
            _ => return None,
        };
        drop(shard);
        self.send_back(returns);
        order.map(Order)
    }

    /// Asks the backend for the lot, and tells `heard` of its answer.
    pub(crate) fn place(
        &self,
        Order(charge): Order,
        heard: impl FnOnce(&Check<'_>, &Status) + Send + 'static,
    ) {
        let (this, unflushed) = (self.clone(), self.0.records().unflushed.guard());
        let fetch = async move {
            let (_until_it_has_ended, charge) = (unflushed, charge.as_check());
            // So that a lot whose reply comes after the deadline is given back.
            let asker = Asker { asks_again: true, turn: None };
            let answer = this.decide(&[charge], asker).await.remove(0);
            let receive = |stock: &mut Stock, now| stock.receive(charge.op.take(), &answer, now);
            this.send_back(this.with_stock(charge.counter(), receive).unwrap_or_default());
            match answer {
                Ok(status) => heard(&charge, &status),
                Err(failure) if failure.may_have_run() => {
                    this.monitor().settlements_lost(1, failure.into())
                }
                Err(_) => {}
            }
        };
        self.0.spawn(fetch.boxed());
    }

    /// Ends the counter's lots, since it is being reset or paused.
    pub(crate) fn give_up_lots(&self, counter: Fingerprint) {
        self.send_back(self.with_stock(counter, |stock, _| stock.give_up()).unwrap_or_default());
    }

    /// Gives back every lot. They go in the order of their stocks, so that a simulation replays.
    pub(super) fn give_up_all_lots(&self) {
        let mut all = Vec::new();
        for mut shard in self.lots().each_shard() {
            all.extend(shard.stocks.values_mut().map(|stock| (stock.number, stock.give_up())));
        }
        all.sort_unstable_by_key(|(number, _)| *number);
        all.into_iter().for_each(|(_, returns)| self.send_back(returns));
    }

    /// Starts the task that gives back a stock's lots as they die, and at last removes it. Nothing else
    /// removes one. A backend that answers at once has no timers, and has them back with the next lot.
    fn start_keeper(&self, counter: Fingerprint) {
        let this = self.clone();
        let keeper = async move {
            while let Some(next_look) = this.clear_dead_lots(counter) {
                this.clock().sleep_until(next_look).await;
            }
        };
        if self.0.lease().is_some() {
            self.0.spawn(keeper.boxed());
        }
    }

    /// Returns when to do so again, or `None` if it has removed the stock.
    fn clear_dead_lots(&self, counter: Fingerprint) -> Option<Micros> {
        let (now, mut shard) = (self.clock().steady_now(), self.lots().shard(counter)?);
        let stock = shard.stocks.get_mut(&counter)?;
        let returns = stock.clear_dead(now);
        let next_look = (!stock.is_idle(now)).then(|| stock.next_look(now));
        if next_look.is_none() {
            shard.stocks.remove(&counter);
        }
        drop(shard);
        self.send_back(returns);
        next_look
    }

    fn send_back(&self, returns: Returns) {
        returns.iter().for_each(|refund| drop(self.settle(refund.as_check())));
    }

    #[inline]
    fn with_stock_for<T>(
        &self,
        check: &Check<'_>,
        change: impl FnOnce(&mut Stock, Micros) -> T,
    ) -> Option<T> {
        self.with_stock(check.counter(), |it, now| it.serves(check.limit).then(|| change(it, now)))?
    }

    /// The clock is read under the lock, so that a wait for the lock cannot outlast a lot unnoticed.
    #[inline]
    fn with_stock<T>(
        &self,
        counter: Fingerprint,
        change: impl FnOnce(&mut Stock, Micros) -> T,
    ) -> Option<T> {
        let mut shard = self.lots().shard(counter)?;
        let stock = shard.stocks.get_mut(&counter)?;
        Some(change(stock, self.clock().steady_now()))
    }

    #[inline]
    fn lots(&self) -> &Lots {
        &self.0.records().lots
    }
}
