//! What the failure policy decides needs a cause that the docs allow, and must show.

use super::{Algorithm, Answer, Call, Cost, Ending, FaultKind, History, Policy, Property};
use super::{SECOND, Span, Verb, Violation};

/// The policy may make this many decisions before the log and `health()` must show it.
const A_FEW: usize = 8;
/// A process that is frozen between requests may need this many to get back to the backend.
const CALLS_TO_RETURN: usize = 3;

pub(super) fn check(history: &History) -> Vec<Violation> {
    let mut violations = Vec::new();
    for (index, call) in history.calls.iter().enumerate().filter(|(_, it)| it.is_by_policy()) {
        let mut fail =
            |property, what: &str| violations.push(Violation::new(property, index, what.into()));
        if !history.setup.is_troubled(call.replica, call.span) && !is_overloaded(history, call) {
            if !history.setup.is_lambda(call.replica) {
                fail(
                    Property::PolicyHasACause,
                    "the policy decided, with no fault and little new work",
                );
            } else if calm_calls_before(history, index) >= CALLS_TO_RETURN {
                fail(
                    Property::FlushFindsTheWayBack,
                    "the policy still decides, long after the fault",
                );
            }
        }
        if has_time_left(history, call) && !is_out_of_use(history, call) {
            fail(
                Property::WaitersOutlastFailures,
                "the policy decided a waiter, with the backend in use",
            );
        }
        for (cost, answer) in call.answered().filter(|(_, answer)| answer.is_by_policy) {
            if call.is(Ending::Admitted) && answer.fits && was_denied(history, call, cost, answer) {
                fail(
                    Property::DenialsStand,
                    "the fallback admitted a key that the backend had denied",
                );
            }
            if is_first_large_cost(history, index, cost, answer) {
                fail(
                    Property::LargeCostsPass,
                    "the fallback refused a cost that its share has room for",
                );
            }
        }
    }
    violations
}

pub(super) fn check_silence(history: &History) -> Vec<Violation> {
    let check = |(replica, record): (usize, &super::Replica)| {
        let by_policy =
            || history.calls.iter().filter(|it| it.replica == replica && it.is_by_policy());
        let is_shown = record.warnings > 0
            && (!record.out_of_use.is_empty() || by_policy().any(|call| call.showed_trouble));
        let is_brief = |fault: &super::Fault| {
            matches!(fault.kind, FaultKind::Flaky { .. } | FaultKind::Frozen)
                || fault.span.to - fault.span.from < 4 * history.setup.deadline
        };
        let has_long_outage_only =
            !history.setup.is_small() && !history.setup.faults.iter().any(is_brief);
        // Calls that come together fail together, so instants are counted.
        let mut instants: Vec<_> =
            by_policy().map(|call| call.span.to / history.setup.deadline).collect();
        instants.sort_unstable();
        instants.dedup();
        let property = match has_long_outage_only && instants.len() > 3 {
            true => Property::NothingIsSilent,
            false => Property::FailedCallsShow,
        };
        let count = by_policy().count();
        let what = format!("the policy made {count} decisions on replica {replica}, in silence");
        (count > A_FEW && !is_shown).then(|| Violation::new(property, None, what))
    };
    history.replicas.iter().enumerate().filter_map(check).collect()
}

/// Whether new work was enough to overload the backend. Asking again is no cause.
fn is_overloaded(history: &History, call: &Call) -> bool {
    let (setup, lately) = (&history.setup, call.span.starting_earlier(SECOND));
    let is_recent = |at| lately.meets(Span::new(at, at));
    let work = |other: &Call| {
        let events = [other.span.from, other.span.to, other.released];
        other.costs.len() * events.into_iter().filter(|&at| is_recent(at)).count()
    };
    let checks: usize = history.calls.iter().map(work).sum();
    checks >= setup.queue_length
        || checks as u64 * setup.check_time >= (setup.deadline - setup.round_trip) / 4
}

fn calm_calls_before(history: &History, index: usize) -> usize {
    let replica = history.calls[index].replica;
    let own =
        history.calls[..index].iter().filter(|it| it.replica == replica && it.verb == Verb::Flush);
    own.rev().take_while(|it| !history.setup.is_troubled(replica, it.span)).count()
}

/// Whether the policy decided an enforced limit, though every limit that lets it wait had time left.
fn has_time_left(history: &History, call: &Call) -> bool {
    let enforced = || call.answered().filter(|(cost, _)| !history.is_shadow(cost));
    let shortest = enforced().map(|(cost, _)| cost.max_wait).filter(|&wait| wait > 0).min();
    enforced().any(|(_, answer)| answer.is_by_policy)
        && shortest.is_some_and(|wait| call.span.to < call.span.from + wait)
        && !history.is_crowded(call)
        // One that starts again with no time left is still given a microsecond, so as to pass nobody.
        && !(call.has_started_again && shortest == Some(1))
}

fn is_out_of_use(history: &History, call: &Call) -> bool {
    history.replicas[call.replica].out_of_use.iter().any(|outage| outage.meets(call.span))
}

/// Whether the backend denied the same cost on this replica, and nothing has made room since.
fn was_denied(history: &History, call: &Call, cost: &Cost, answer: &Answer) -> bool {
    let limit = history.limit(cost);
    let own_calls = || history.calls_on(cost.counter).filter(|it| it.replica == call.replica);
    let may_make_room = |other: &Call, since| {
        let is_refund = other
            .settlement
            .is_some_and(|it| it.units < other.cost_on(cost.counter).unwrap().units);
        let gives_back =
            other.verb == Verb::Reset || !other.is(Ending::Admitted) && other.costs.len() > 1;
        // What is left of a lot goes back, which makes room.
        let since = u64::saturating_sub(since, history.setup.lots_linger(limit));
        let was_admitted =
            other.is(Ending::Admitted) && !other.is_by_policy() && other.span.to >= since;
        other.span.from <= call.span.to
            && (is_refund || gives_back || was_admitted || other.is(Ending::Cancelled))
    };
    let is_denial = |earlier: &Call| {
        let is_same = |(other, denial): (&Cost, &Answer)| {
            (other.counter, other.plan, other.need()) == (cost.counter, cost.plan, cost.need())
                && !denial.is_by_policy
                && denial
                    .retry_after
                    .is_some_and(|wait| answer.at + 2 * history.setup.deadline < denial.at + wait)
        };
        earlier.is(Ending::Refused)
            && earlier.max_wait() == 0
            && earlier.span.to < call.span.from
            && earlier.answered().any(is_same)
            && !own_calls().any(|other| may_make_room(other, earlier.span.from))
    };
    matches!(limit.policy, Policy::Local | Policy::CarryOver)
        && limit.algorithm != Algorithm::InFlight
        && !history.setup.has_step_in(Span::new(0, call.span.to))
        && own_calls().any(is_denial)
}

/// Whether it is the first call on a calendar's counter, and was refused a cost within its share.
fn is_first_large_cost(history: &History, index: usize, cost: &Cost, answer: &Answer) -> bool {
    let (limit, call) = (history.limit(cost), &history.calls[index]);
    let is_alone = |other: &Call| std::ptr::eq(other, call) || other.span.from > call.span.to;
    (limit.algorithm, limit.policy) == (Algorithm::CalendarDay, Policy::Local)
        && !answer.fits
        && cost.units <= history.plan(cost).limit / history.setup.replicas as u64
        && history.calls_on(cost.counter).all(is_alone)
}
