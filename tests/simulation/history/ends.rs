//! Everything ends: each call within its deadline or its longest wait, whatever other futures do.

use super::{Backend, Call, FaultKind, History, MS, Micros, Property, Span, Verb, Violation};

/// Each timer on a call's way may round up by a millisecond.
const TIMERS: Micros = 5 * MS;
/// How long past its longest wait a request that is about to have its turn may stay for it.
const GRACE: Micros = 25 * MS;

pub(super) fn check(history: &History) -> Vec<Violation> {
    let check = |(index, call): (usize, &Call)| {
        let what = match (call.ending, latest_end(history, call)) {
            (None, _) => "it never ended".into(),
            (_, latest) if call.span.to > latest => {
                format!("it should have ended by {} ms", latest / MS)
            }
            _ => return None,
        };
        Some(Violation::new(Property::EverythingEnds, index, what))
    };
    history.calls.iter().enumerate().filter_map(check).collect()
}

fn latest_end(history: &History, call: &Call) -> Micros {
    let setup = &history.setup;
    let is_calm = !setup.is_troubled(call.replica, call.span) && !setup.is_small();
    let one_answer = match (setup.backend, is_calm) {
        (Backend::Memory, _) => 0,
        // Its parts go one after another, each perhaps after a first probe, and may have to be given back.
        (Backend::Pipelined { .. }, true) => {
            (2 * call.costs.len() as u64 + 2) * (setup.round_trip + MS)
        }
        // It may have to wait for the batch before its own, or for the first probe.
        (Backend::Serial, true) => 3 * (setup.round_trip + MS),
        (_, false) => setup.deadline,
    };
    let allowed = match call.verb {
        Verb::Flush => return Micros::MAX,
        _ if call.max_wait() == 0 => one_answer + TIMERS,
        // One question may be under way as its time runs out, and a last one may follow.
        _ => 2 * one_answer + GRACE + TIMERS,
    };
    // A question under the old settings may have had to end first.
    let allowed = allowed + if call.has_started_again { one_answer } else { 0 };
    let is_frozen = |kind| kind == FaultKind::Frozen;
    let freezes = setup.faults.iter().filter(|it| is_frozen(it.kind) && it.strikes(call.replica));
    let stops = freezes.map(|fault| fault.span).chain(call.unpolled);
    let resumed = stops.filter(|stop| stop.meets(call.span)).map(|Span { to, .. }| to).max();
    // Until it was retuned, it may have waited for a limit that the settings then lifted.
    (call.span.from + call.max_wait()).max(resumed.unwrap_or(0)).max(call.retuned_at) + allowed
}
