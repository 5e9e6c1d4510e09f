//! Settings hold: each call is decided as its replica's settings stood, and a waiter as they stand now.
//!
//! [`History::follow_settings`] checks that, and then rewrites the calls in the terms of the other checks. Each
//! cost gets the plan and the mode that it had. A waiter whose terms changed becomes one call for each
//! stretch of its life, all but the last of them cancelled.

use super::{Algorithm, Answer, Call, Cost, Counter, Ending, History, MS, Micros, Plan, Policy};
use super::{Property, SECOND, Span, Verb, Violation};

/// By limit.
pub(crate) type Document = Vec<Tuning>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Tuning {
    pub(crate) plan: Option<usize>,
    pub(crate) mode: Option<Mode>,
    pub(crate) overrides: Vec<Override>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    Enforce,
    Shadow,
    Off,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Override {
    pub(crate) key: u32,
    /// `None` is unlimited.
    pub(crate) plan: Option<usize>,
    pub(crate) until: Option<Micros>,
    pub(crate) is_by_id: bool,
}

/// A document's time on one replica, from when the call at `position` applied it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reign {
    replica: usize,
    position: usize,
    span: Span,
    document: usize,
}

/// From when a call's costs had which plan, and whether as a shadow. `None` where no limit held.
type Stretch = (Micros, Vec<Option<(usize, bool)>>);

impl History {
    pub(crate) fn follow_settings(&mut self) {
        for (position, call) in self.calls.iter().enumerate() {
            let (Verb::Apply(document), Call { replica, span, .. }) = (call.verb, call) else {
                continue;
            };
            if let Some(last) = self.reigns.iter_mut().rfind(|it| it.replica == *replica) {
                last.span.to = span.from;
            }
            let span = Span::new(span.from, Micros::MAX);
            self.reigns.push(Reign { replica: *replica, position, span, document });
        }
        if self.reigns.is_empty() {
            return;
        }
        let (mut calls, mut violations) = (Vec::new(), Vec::new());
        for (position, call) in self.calls.iter().enumerate() {
            if matches!(call.verb, Verb::Apply(_)) {
                continue;
            }
            // A call that is no decision has a cost to show, whatever the settings are.
            if matches!(call.verb, Verb::Reset | Verb::Pause | Verb::Flush | Verb::ReplaceRules) {
                calls.push(call.clone());
                continue;
            }
            let stretches = self.stretches(position);
            match self.last_stretch(call, &stretches) {
                Some(last) => {
                    // It starts again too if only what is forgiven changes, which its terms do not show.
                    let is_during = |it: &Reign| {
                        it.replica == call.replica
                            && it.position > position
                            && it.span.from < call.span.to
                    };
                    let has_started_again =
                        call.max_wait() > 0 && self.reigns.iter().any(is_during);
                    let call = Call { has_started_again, ..call.clone() };
                    calls.extend(split(&call, &stretches[..=last]));
                }
                None => {
                    let what =
                        format!("the settings gave {stretches:?} to {call}, {:?}", call.answers);
                    violations.push(Violation::new(Property::SettingsHold, None, what));
                }
            }
        }
        (self.calls, self.against_settings) = (calls, violations);
    }

    fn stretches(&self, position: usize) -> Vec<Stretch> {
        let call = &self.calls[position];
        let reigns = || self.reigns.iter().filter(|it| it.replica == call.replica);
        let first = reigns().rfind(|it| it.position < position);
        let later = reigns().filter(|it| it.position > position && it.span.from <= call.span.to);
        let mut stretches: Vec<Stretch> = Vec::new();
        for reign in [first].into_iter().chain(later.map(Some)) {
            let document = reign.map(|it| &self.setup.documents[it.document]);
            let from = reign.map_or(0, |it| it.span.from).max(call.span.from);
            let to = reign.map_or(0, |it| it.span.to).min(call.span.to);
            let ends = document
                .into_iter()
                .flatten()
                .flat_map(|it| &it.overrides)
                .filter_map(|it| it.until);
            let mut times: Vec<_> =
                ends.filter(|&at| from < at && at <= to).chain([from]).collect();
            times.sort_unstable();
            for at in times {
                // A rule that did not apply as the request came is never asked again.
                let terms = |(index, cost): (usize, &Cost)| {
                    let was_skipped = call.verb == Verb::Layer
                        && stretches.first().is_some_and(|it| it.1[index].is_none());
                    self.terms(document, cost.counter, at).filter(|_| !was_skipped)
                };
                let terms = call.costs.iter().enumerate().map(terms).collect();
                if stretches.last().is_none_or(|(_, last)| *last != terms) {
                    stretches.push((at, terms));
                }
            }
        }
        stretches.truncate(if call.max_wait() > 0 { usize::MAX } else { 1 });
        stretches
    }

    fn terms(
        &self,
        document: Option<&Document>,
        counter: Counter,
        at: Micros,
    ) -> Option<(usize, bool)> {
        let in_code = self.setup.limits[counter.limit].is_shadow;
        let Some(tuning) = document.map(|it| &it[counter.limit]) else { return Some((0, in_code)) };
        let holds =
            |it: &&Override| it.key == counter.key && it.until.is_none_or(|until| at < until);
        let plan =
            tuning.overrides.iter().find(holds).map_or(tuning.plan.or(Some(0)), |it| it.plan)?;
        (tuning.mode != Some(Mode::Off))
            .then(|| (plan, tuning.mode.map_or(in_code, |it| it == Mode::Shadow)))
    }

    /// The stretch whose terms the call ended under. Only a question that was under way may be out of date.
    fn last_stretch(&self, call: &Call, stretches: &[Stretch]) -> Option<usize> {
        let is_decided = call.is(Ending::Admitted) || call.is(Ending::Refused);
        let setup = &self.setup;
        let is_calm = !setup.is_troubled(call.replica, call.span) && !setup.is_small();
        let under_way = match setup.round_trip {
            _ if call.unpolled.is_some() || !is_calm || setup.is_lambda(call.replica) => {
                Micros::MAX
            }
            0 => 0,
            round_trip => (2 * call.costs.len() as u64 + 2) * (round_trip + MS),
        };
        let was_told = |(_, terms): &Stretch| {
            let held = call.costs.iter().zip(terms).filter_map(|(cost, it)| Some((cost, (*it)?)));
            held.clone().count() == call.answers.len()
                && held
                    .zip(&call.answers)
                    .all(|((cost, terms), answer)| self.is_under(answer, cost, terms))
        };
        let is_recent = |index: usize| {
            stretches
                .get(index + 1)
                .is_none_or(|(next, _)| call.span.to <= next.saturating_add(under_way))
        };
        (0..stretches.len())
            .rev()
            .find(|&it| !is_decided || (is_recent(it) && was_told(&stretches[it])))
    }

    fn is_under(&self, answer: &Answer, cost: &Cost, (plan, is_shadow): (usize, bool)) -> bool {
        let limit = self.limit(cost);
        let is_divided = matches!(limit.policy, Policy::Local | Policy::CarryOver);
        let replicas = if is_divided { self.setup.replicas as u64 } else { 1 };
        let mut whole = limit.plans[plan];
        // The policy, and a refusal that no wait can end, show a bucket without what it holds back.
        let usable = whole.burst - limit.refill_in(limit.lifetime(whole), whole);
        let shows_usable = answer.is_by_policy || (!answer.fits && answer.retry_after.is_none());
        if shows_usable && [usable, usable.div_ceil(replicas)].contains(&answer.plan.burst) {
            whole.burst = usable;
        }
        let share =
            Plan { limit: whole.limit.div_ceil(replicas), burst: whole.burst.div_ceil(replicas) };
        // A calendar's fallback holds only an hour of its share.
        let is_share = answer.plan == share
            || limit.algorithm == Algorithm::CalendarDay && answer.plan.limit == share.limit;
        // An admission by a policy that counts is under the share. Any other answer may be under either.
        let counts = answer.fits && is_divided;
        // A lockout or a pause holds under any quota, and in an outage is repeated as it was last heard.
        let may_be_locked = !answer.fits
            && (limit.lockout > 0 || self.calls_on(cost.counter).any(|it| it.verb == Verb::Pause));
        (answer.limit, answer.is_shadow) == (cost.counter.limit, is_shadow)
            && match answer.is_by_policy {
                true => is_share || may_be_locked || (!counts && answer.plan == whole),
                false => answer.plan == whole,
            }
    }

    /// When the replica had the key on the larger plan by an override.
    pub(crate) fn raises(&self, replica: usize, counter: Counter) -> impl Iterator<Item = Span> {
        self.reigns.iter().filter(move |it| it.replica == replica).filter_map(move |reign| {
            let overrides = &self.setup.documents[reign.document][counter.limit].overrides;
            let raise = overrides.iter().find(|it| (it.key, it.plan) == (counter.key, Some(1)))?;
            let to = raise.until.map_or(reign.span.to, |until| until.min(reign.span.to));
            // One that had ended before it was applied is known of only from then.
            Some(Span::new(reign.span.from, to.max(reign.span.from)))
        })
    }

    /// When a call under the first plan may have stored a counter with an override's excess forgiven.
    pub(super) fn forgivings(&self, counter: Counter, late: Micros) -> Vec<Span> {
        let forgives = |call: &&Call| {
            call.cost_on(counter).unwrap().plan == 0
                && self.raises(call.replica, counter).any(|raise| raise.to <= call.span.to)
        };
        let span = |call: &Call| {
            let life = Span::new(call.span.from, call.span.to.max(call.released));
            let is_slow = self.setup.is_troubled(call.replica, life) || self.setup.is_small();
            life.ending_later(if is_slow { late } else { self.setup.deadline })
        };
        self.calls_on(counter).filter(forgives).map(span).collect()
    }

    /// Whether the call came soon after its replica had ended an override of the cost's key.
    pub(crate) fn follows_a_raise(&self, call: &Call, cost: &Cost) -> bool {
        let is_lately = |raise: Span| {
            raise.from + self.setup.denial_cache < call.span.from
                && raise.to < call.span.from
                && call.span.to < raise.to + SECOND
        };
        cost.plan == 0 && self.raises(call.replica, cost.counter).any(is_lately)
    }
}

fn split(call: &Call, stretches: &[Stretch]) -> impl Iterator<Item = Call> {
    let parts = stretches.iter().enumerate().map(|(index, (retuned_at, terms))| {
        // A call that was not polled may have had its answer at any time before.
        let is_last = index + 1 == stretches.len();
        let from = if is_last && call.unpolled.is_some() { &call.span.from } else { retuned_at };
        let cost = |(cost, terms): (&Cost, &Option<(usize, bool)>)| {
            let left =
                cost.max_wait.saturating_sub(from - call.span.from).max(cost.max_wait.min(1));
            terms.map(|(plan, is_shadow)| Cost {
                plan,
                is_shadow: Some(is_shadow),
                max_wait: left,
                ..*cost
            })
        };
        let costs = call.costs.iter().zip(terms).filter_map(cost).collect();
        let part = Call {
            costs,
            span: Span::new(*from, call.span.to),
            has_started_again: call.has_started_again || index > 0,
            retuned_at: *retuned_at,
            ..call.clone()
        };
        let Some(&(to, _)) = stretches.get(index + 1) else { return part };
        let (span, ending) = (Span::new(*from, to), Some(Ending::Cancelled));
        Call { span, ending, answers: Vec::new(), settlement: None, released: to, ..part }
    });
    parts.filter(|part| !part.costs.is_empty())
}

/// After an override, a key waits no longer than one that has just spent its plan.
pub(super) fn check(history: &History) -> Vec<Violation> {
    let mut violations = history.against_settings.clone();
    let refused =
        history.calls.iter().enumerate().filter(|(_, it)| it.max_wait() == 0 && !it.is_by_policy());
    for (index, call) in refused {
        for (cost, answer) in
            call.answered().filter(|(cost, _)| history.follows_a_raise(call, cost))
        {
            let (limit, plan) = (history.limit(cost), history.plan(cost));
            let when_spent = match limit.algorithm {
                // A replica that does not prefetch may have spent what the others hold back.
                Algorithm::Bucket if history.setup.plain_replica.is_some() => {
                    (limit.refill_in(limit.lifetime(plan), plan) * limit.period)
                        .div_ceil(plan.limit)
                }
                Algorithm::Bucket => 0,
                Algorithm::SlidingWindow => limit.period,
                _ => continue,
            } + (cost.need() * limit.period).div_ceil(plan.limit);
            if answer.retry_after > Some(when_spent) && !has_other_cause(history, call, cost) {
                let what =
                    format!("a key that had just spent its plan would wait {} ms", when_spent / MS);
                violations.push(Violation::new(Property::OverridesEndGently, index, what));
            }
        }
    }
    violations
}

/// A lockout, a pause, a debt under the plan, or use under a larger quota that this replica has not ended.
fn has_other_cause(history: &History, call: &Call, cost: &Cost) -> bool {
    let limit = history.limit(cost);
    let only_bursts = limit.plans[0].limit == limit.plans[1].limit;
    let explains = |other: &Call| {
        let theirs = other.cost_on(cost.counter).unwrap();
        let may_owe = other.verb == Verb::Charge
            || theirs.may_overdraw
            || other.settlement.is_some_and(|it| it.units > theirs.units)
            || history.setup.is_troubled(other.replica, other.span)
            || history.setup.is_small();
        other.span.from <= call.span.to
            && (other.verb == Verb::Pause || (may_owe && (theirs.plan == 0 || only_bursts)))
    };
    limit.lockout > 0 || history.calls_on(cost.counter).any(explains)
}
