//! What a run did, and the checker that reads it. Nothing here uses the crate.
//!
//! Times are microseconds from the start of the run.

mod books;
mod causes;
mod ends;
mod room;
mod settings;
mod setup;
mod too_many;

use std::fmt;

use settings::Reign;
pub(crate) use settings::{Document, Mode, Override, Tuning};
pub(crate) use setup::{Algorithm, Backend, Fault, FaultKind, LEDGER, Limit, Plan, Policy, Setup};

pub(crate) type Micros = u64;
pub(crate) const MS: Micros = 1_000;
pub(crate) const SECOND: Micros = 1_000 * MS;

/// Both ends are included.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Span {
    pub(crate) from: Micros,
    pub(crate) to: Micros,
}

impl Span {
    pub(crate) fn new(from: Micros, to: Micros) -> Self {
        Self { from, to }
    }

    pub(crate) fn meets(self, other: Self) -> bool {
        self.from <= other.to && other.from <= self.to
    }

    fn ending_later(self, by: Micros) -> Self {
        Self { to: self.to.saturating_add(by), ..self }
    }

    fn starting_earlier(self, by: Micros) -> Self {
        Self { from: self.from.saturating_sub(by), ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Counter {
    pub(crate) limit: usize,
    pub(crate) key: u32,
}

/// What a call asks of one counter.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cost {
    pub(crate) counter: Counter,
    /// Its position among the limit's plans.
    pub(crate) plan: usize,
    pub(crate) units: u64,
    pub(crate) max_wait: Micros,
    /// Whether it is admitted while anything remains.
    pub(crate) may_overdraw: bool,
    /// What the settings made of its limit, once the history has followed them.
    pub(crate) is_shadow: Option<bool>,
}

impl Cost {
    /// The units that must be free.
    fn need(&self) -> u64 {
        if self.may_overdraw { 1 } else { self.units }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verb {
    Check,
    CheckAll,
    CheckEach,
    CheckSync,
    Reserve,
    Hold,
    Acquire,
    Layer,
    Pace,
    Peek,
    Usage,
    Charge,
    Reset,
    Pause,
    Flush,
    ReplaceRules,
    /// Applies the set-up's document with this number.
    Apply(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ending {
    Admitted,
    Refused,
    /// For a call that is no decision.
    Done,
    Failed,
    Cancelled,
}

/// What a call was told about one of its costs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Answer {
    pub(crate) limit: usize,
    /// The amounts that it was decided under.
    pub(crate) plan: Plan,
    pub(crate) is_shadow: bool,
    pub(crate) fits: bool,
    pub(crate) is_by_policy: bool,
    /// When it was decided, and when the counter would be whole again.
    pub(crate) at: Micros,
    pub(crate) whole_at: Micros,
    pub(crate) retry_after: Option<Micros>,
}

/// The settling of each of a call's receipts to the same number of units.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settlement {
    pub(crate) at: Micros,
    pub(crate) units: u64,
    /// When the caller, if it waited to hear, was told that it had landed.
    pub(crate) confirmed_at: Option<Micros>,
}

#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub(crate) replica: usize,
    pub(crate) verb: Verb,
    pub(crate) costs: Vec<Cost>,
    /// It lasts for ever until it has an ending.
    pub(crate) span: Span,
    pub(crate) ending: Option<Ending>,
    /// One for each cost, or none.
    pub(crate) answers: Vec<Answer>,
    pub(crate) has_waited: bool,
    /// Whether it is a waiter whose settings may have changed, or a later stretch of one.
    pub(crate) has_started_again: bool,
    /// When the settings last changed its costs, or 0.
    pub(crate) retuned_at: Micros,
    /// When its future was kept, and not polled.
    pub(crate) unpolled: Option<Span>,
    pub(crate) settlement: Option<Settlement>,
    /// When its units in flight were let go.
    pub(crate) released: Micros,
    /// Whether `health()` showed any trouble as it ended.
    pub(crate) showed_trouble: bool,
}

impl Call {
    fn max_wait(&self) -> Micros {
        self.costs.iter().map(|cost| cost.max_wait).max().unwrap_or(0)
    }

    fn is_by_policy(&self) -> bool {
        self.answers.iter().any(|answer| answer.is_by_policy)
    }

    fn cost_on(&self, counter: Counter) -> Option<&Cost> {
        self.costs.iter().find(|cost| cost.counter == counter)
    }

    fn answered(&self) -> impl Iterator<Item = (&Cost, &Answer)> {
        self.costs.iter().zip(&self.answers)
    }

    fn is(&self, ending: Ending) -> bool {
        self.ending == Some(ending)
    }
}

/// How the backend's counter stood just after a write, under the limit's slowest plan.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reading {
    pub(crate) counter: Counter,
    pub(crate) at: Micros,
    pub(crate) used: u64,
    pub(crate) whole_at: Micros,
    pub(crate) locked_until: Micros,
}

/// What one replica logged, and how it stood when all was quiet.
#[derive(Clone, Debug, Default)]
pub(crate) struct Replica {
    /// When the log said that the backend was out of use.
    pub(crate) out_of_use: Vec<Span>,
    pub(crate) warnings: usize,
    pub(crate) lost_settlements: u64,
    pub(crate) waiters_left: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct History {
    pub(crate) setup: Setup,
    /// In the order they began.
    pub(crate) calls: Vec<Call>,
    pub(crate) readings: Vec<Reading>,
    pub(crate) replicas: Vec<Replica>,
    /// What the backend counted when all was quiet, on the ledger and in flight.
    pub(crate) used_at_end: Vec<(Counter, u64)>,
    /// The backend's tasks that still ran after its last handle was dropped.
    pub(crate) tasks_left: usize,
    reigns: Vec<Reign>,
    against_settings: Vec<Violation>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Property {
    NeverTooMany,
    /// A slot stays held while settlements pile up.
    LeasesOutlastLoad,
    PolicyHasACause,
    /// The policy decides a request that has time left only while the backend is out of use.
    WaitersOutlastFailures,
    /// A denial holds in the fallback until something can have made room.
    DenialsStand,
    /// The fallback admits a cost that is larger than its burst, and has it paid off.
    LargeCostsPass,
    /// A process that only runs for a request and its flush gets back to the backend.
    FlushFindsTheWayBack,
    NeverRefusedWithRoom,
    EverythingEnds,
    NoSleepWithRoom,
    NoOvertaking,
    BooksBalance,
    /// A `charge` that the backend had no time for, or that met an outage, lands or is counted as lost.
    ChargesLand,
    AllGoesQuiet,
    NothingIsSilent,
    /// The same, where only some calls fail and the breaker stays closed.
    FailedCallsShow,
    /// A call is decided as its replica's settings stand, even if they change while it waits.
    SettingsHold,
    /// After an override, a key waits no longer than one that has just spent its plan.
    OverridesEndGently,
}

#[derive(Clone, Debug)]
pub(crate) struct Violation {
    pub(crate) property: Property,
    /// The position of the call that shows it, if one does.
    pub(crate) call: Option<usize>,
    pub(crate) what: String,
}

impl Violation {
    fn new(property: Property, call: impl Into<Option<usize>>, what: String) -> Self {
        Self { property, call: call.into(), what }
    }
}

impl History {
    pub(crate) fn new(setup: Setup) -> Self {
        let replicas = vec![Replica::default(); setup.replicas];
        let (calls, readings, used_at_end, reigns, against_settings) = Default::default();
        Self {
            setup,
            calls,
            readings,
            replicas,
            used_at_end,
            tasks_left: 0,
            reigns,
            against_settings,
        }
    }

    /// The violations of what holds however slow the machine is.
    pub(crate) fn untimed_violations(&self) -> Vec<Violation> {
        [too_many::check(self), books::check(self), causes::check_silence(self)].concat()
    }

    /// Those of what holds only where time is exact. It needs the readings.
    pub(crate) fn timed_violations(&self) -> Vec<Violation> {
        [causes::check(self), ends::check(self), room::check(self), settings::check(self)].concat()
    }

    /// The violation, the set-up, and the calls on the same counters up to then.
    pub(crate) fn describe(&self, violation: &Violation) -> String {
        const SHOWN: usize = 25;
        let Violation { property, call, what } = violation;
        let mut text = format!("{property:?}: {what}\n{:?}\n", self.setup);
        let Some(culprit) = call.map(|index| &self.calls[index]) else { return text };
        let is_related = |(_, other): &(usize, &Call)| {
            other.span.from <= culprit.span.to
                && other.costs.iter().any(|cost| culprit.cost_on(cost.counter).is_some())
        };
        let related: Vec<_> = self.calls.iter().enumerate().filter(is_related).collect();
        let position = related.partition_point(|(index, _)| Some(*index) <= *call);
        for (index, other) in related.iter().skip(position.saturating_sub(SHOWN)).take(SHOWN + 5) {
            let mark = if Some(*index) == *call { ">" } else { " " };
            text += &format!("{mark}{index:4} {other}\n");
        }
        text
    }

    fn limit(&self, cost: &Cost) -> &Limit {
        &self.setup.limits[cost.counter.limit]
    }

    fn is_shadow(&self, cost: &Cost) -> bool {
        cost.is_shadow.unwrap_or(self.limit(cost).is_shadow)
    }

    fn plan(&self, cost: &Cost) -> Plan {
        self.limit(cost).plans[cost.plan]
    }

    /// Whether so many may have waited beside the call that it had no place.
    fn is_crowded(&self, call: &Call) -> bool {
        let waits_beside = |other: &&Call| {
            other.replica == call.replica && other.max_wait() > 0 && other.span.meets(call.span)
        };
        self.calls.iter().filter(waits_beside).count() > self.setup.max_waiting
    }

    fn calls_on(&self, counter: Counter) -> impl Iterator<Item = &Call> {
        self.calls.iter().filter(move |call| call.cost_on(counter).is_some())
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ms = |time: Micros| time / MS;
        let Self { replica, verb, span, ending, .. } = self;
        write!(f, "replica {replica} {verb:?} {}..{} ms {ending:?}", ms(span.from), ms(span.to))?;
        for (index, cost @ Cost { counter, plan, units, max_wait, .. }) in
            self.costs.iter().enumerate()
        {
            let Counter { limit, key } = counter;
            write!(
                f,
                " | {units} of {limit}:{key} plan {plan} need {} wait {}",
                cost.need(),
                ms(*max_wait)
            )?;
            if let Some(Answer { fits, is_by_policy, at, retry_after, .. }) =
                self.answers.get(index)
            {
                let decider = if *is_by_policy { "policy" } else { "backend" };
                write!(f, " {decider} {fits} at {} retry {:?}", ms(*at), retry_after.map(ms))?;
            }
        }
        if let Some(Span { from, to }) = self.unpolled {
            write!(f, " | unpolled {}..{}", ms(from), ms(to))?;
        }
        if let Some(Settlement { at, units, .. }) = self.settlement {
            write!(f, " | settled to {units} at {}", ms(at))?;
        }
        match self.is(Ending::Admitted) {
            true => write!(f, " | released at {}", ms(self.released)),
            false => Ok(()),
        }
    }
}
