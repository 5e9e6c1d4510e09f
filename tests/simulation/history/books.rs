//! The books balance: each charge has landed once or is counted as lost, and all goes quiet.

use super::{Call, Cost, Ending, History, LEDGER, Policy, Property, Verb, Violation};

/// No call costs more, or is settled to more.
const MOST_UNITS: u64 = 5;
/// A lost settlement may be a whole lot, which is at most this many times what had been asked for.
const LOT_FOR_EACH_UNIT: u64 = 8;

/// The units that calls may have left on the backend.
#[derive(Default)]
struct Owed {
    certain: u64,
    /// By a `charge` that was not confirmed, or to be carried over.
    unconfirmed: u64,
    doubtful: u64,
}

pub(super) fn check(history: &History) -> Vec<Violation> {
    let mut violations = Vec::new();
    let mut fail = |property, what| violations.push(Violation::new(property, None, what));
    let lost: u64 = history.replicas.iter().map(|replica| replica.lost_settlements).sum();
    for &(counter, used) in &history.used_at_end {
        if counter.limit != LEDGER {
            if used > 0 {
                fail(Property::AllGoesQuiet, format!("{used} are still in flight on {counter:?}"));
            }
            continue;
        }
        let mut owed = Owed::default();
        for call in history.calls_on(counter) {
            let position = call.costs.iter().position(|cost| cost.counter == counter).unwrap();
            owed.add(history, call, position);
        }
        // What is carried over is lost a whole counter at a time.
        let carries_over = history.setup.limits[LEDGER].policy == Policy::CarryOver;
        let mut each = MOST_UNITS + if carries_over { owed.unconfirmed + owed.doubtful } else { 0 };
        if history.setup.limits[LEDGER].prefetch > 0 {
            each += LOT_FOR_EACH_UNIT * MOST_UNITS * history.calls_on(counter).count() as u64;
        }
        let slack = lost * each;
        let Owed { certain, unconfirmed, doubtful } = owed;
        let what = format!(
            "{counter:?} has {used}, for {certain} certain, {unconfirmed} unconfirmed and \
             {doubtful} doubtful units, and {lost} lost settlements"
        );
        if used + slack < certain || used > certain + unconfirmed + doubtful + slack {
            fail(Property::BooksBalance, what);
        } else if used + slack < certain + unconfirmed {
            fail(Property::ChargesLand, what);
        }
    }
    let waiters: usize = history.replicas.iter().map(|replica| replica.waiters_left).sum();
    if waiters + history.tasks_left > 0 {
        fail(
            Property::AllGoesQuiet,
            format!("{waiters} waiters and {} tasks are left", history.tasks_left),
        );
    }
    violations
}

impl Owed {
    fn add(&mut self, history: &History, call: &Call, position: usize) {
        let Cost { units, .. } = call.costs[position];
        let is_by_backend = call.answers.get(position).is_some_and(|it| !it.is_by_policy);
        let setup = &history.setup;
        let may_lose_replies = setup.is_troubled(call.replica, call.span) || setup.is_small();
        let is_given_back = matches!(call.verb, Verb::Reserve | Verb::Acquire | Verb::Layer);
        match (call.verb, call.ending) {
            (Verb::Peek | Verb::Usage, _) => return,
            (Verb::Charge, _) if is_by_backend => self.certain += units,
            // What it had yet to send has gone with it.
            _ if setup.is_killed(call.replica) => self.doubtful += MOST_UNITS,
            (Verb::Charge, _) => self.unconfirmed += units,
            (_, Some(Ending::Admitted)) if is_by_backend => {
                self.certain += call.settlement.map_or(units, |settled| settled.units);
            }
            (_, Some(Ending::Admitted)) if setup.limits[LEDGER].policy == Policy::CarryOver => {
                let kept = call.settlement.map_or(units, |settled| settled.units);
                // An answer that took no time was never asked of the backend.
                match call.span.from == call.span.to && setup.round_trip > 0 {
                    true => self.unconfirmed += kept,
                    false => self.doubtful += kept.max(units),
                }
            }
            (_, Some(Ending::Cancelled)) if !is_given_back => self.doubtful += units,
            _ if may_lose_replies => self.doubtful += units,
            _ => {}
        }
        // A waiter asks again after a call whose reply was lost, at most once in 10 ms.
        if call.max_wait() > 0 && setup.is_troubled(call.replica, call.span) {
            self.doubtful += units * (1 + call.max_wait() / 10_000);
        }
    }
}
