//! Waiters whose own calls fail, while the backend stays in use. It is 2 ms away, and so is a new connection.

use super::carrying_over::{self, QUOTA};
use super::history::{Algorithm, Call, Cost, Ending, Fault, FaultKind, History, Limit};
use super::history::{MS, Policy, SECOND, Span, Verb};
use super::script::{Script, Step};
use super::world;

/// The calls that replica 0 sends at these milliseconds fail. Limit 1 carries over, and limit 2 has a lockout.
fn failing_at(faults: &[(u64, FaultKind)]) -> Script {
    let (window, day) = (Algorithm::FixedWindow, 86_400 * SECOND);
    let mut script =
        carrying_over::script(window, day, Policy::CarryOver, FaultKind::Refusing, &[]);
    let fault = |&(at, kind)| Fault {
        kind,
        span: Span::new(at * MS, at * MS),
        replica: Some(0),
        partition: None,
    };
    script.setup.faults = faults.iter().map(fault).collect();
    let limits = &mut script.setup.limits;
    limits[1].rule_wait = 5 * MS;
    limits.push(Limit { lockout: 9 * SECOND, rule_wait: 0, ..limits[1].clone() });
    script
}

/// Its times are in milliseconds.
struct Request {
    at: u64,
    replica: usize,
    verb: Verb,
    limits: &'static [usize],
    units: u64,
    max_wait: u64,
}

const WAITER: Request =
    Request { at: 200, replica: 0, verb: Verb::Acquire, limits: &[1], units: 1, max_wait: 5_000 };
const SPENDER: Request =
    Request { at: 0, verb: Verb::CheckAll, units: QUOTA, max_wait: 0, ..WAITER };
/// A replica connects at its first call.
const CONNECTOR: Request = Request { verb: Verb::Usage, ..SPENDER };

fn play<const N: usize>(Script { setup, steps }: Script, requests: [Request; N]) -> History {
    let step = |Request { at, replica, verb, limits, units, max_wait }| {
        let cost = |&limit| {
            let mut cost = Cost { units, max_wait: max_wait * MS, ..steps[0].costs[0] };
            cost.counter.limit = limit;
            cost
        };
        let costs = limits.iter().map(cost).collect();
        Step {
            at: at * MS,
            replica,
            verb,
            costs,
            settling: None,
            timeout: None,
            ..steps[0].clone()
        }
    };
    world::run_script(Script { setup, steps: requests.map(step).into() })
}

/// How it ended, and whether the policy decided.
fn ending(call: &Call) -> (Ending, bool) {
    (call.ending.unwrap(), call.answers[0].is_by_policy)
}

#[test]
fn one_that_asks_again_at_once_and_is_admitted_has_not_waited() {
    let calls = play(failing_at(&[(200, FaultKind::Refusing)]), [CONNECTOR, WAITER]).calls;
    assert_eq!((ending(&calls[1]), calls[1].span.to), ((Ending::Admitted, false), 205 * MS));
    assert!(!calls[1].has_waited);
}

/// The fallback remembers the key as spent, and has not heard of the other replica's reset.
#[test]
fn the_policys_refusal_of_one_that_is_out_of_time_is_not_passed_on_to_those_behind_it() {
    let script = failing_at(&[(200, FaultKind::Refusing), (203, FaultKind::Silent)]);
    let reset = Request { at: 100, replica: 1, verb: Verb::Reset, ..SPENDER };
    let calls = play(script, [SPENDER, reset, Request { max_wait: 100, ..WAITER }, WAITER]).calls;
    assert_eq!(ending(&calls[2]), (Ending::Refused, true));
    assert_eq!(ending(&calls[3]), (Ending::Admitted, false));
}

#[test]
fn one_that_runs_out_of_time_unanswered_gets_an_ordinary_denial_which_starts_a_lockout() {
    let script = failing_at(&[(200, FaultKind::Refusing), (203, FaultKind::Refusing)]);
    let spender = Request { replica: 1, limits: &[2], ..SPENDER };
    let history = play(
        script,
        [CONNECTOR, spender, Request { verb: Verb::Layer, limits: &[1, 2], ..WAITER }],
    );
    assert_eq!(ending(&history.calls[2]), (Ending::Refused, false));
    assert!(history.readings.iter().any(|it| it.locked_until > 9 * SECOND));
}
