//! Even traffic on three replicas, while the backend comes and goes.

use super::history::{
    Algorithm, Backend, Call, Cost, Counter, Ending, Fault, FaultKind, History, Limit,
};
use super::history::{MS, Micros, Plan, Policy, SECOND, Span, Verb};
use super::script::{Conduct, Script, Step};
use super::{violations, world};

const LASTS: Micros = 30 * SECOND;
pub(super) const QUOTA: u64 = 300;
const COUNTER: Counter = Counter { limit: 1, key: 0 };

fn run(algorithm: Algorithm, period: Micros, policy: Policy, outages: &[Span]) -> History {
    run_with(algorithm, period, policy, FaultKind::Refusing, outages)
}

fn run_with(
    algorithm: Algorithm,
    period: Micros,
    policy: Policy,
    kind: FaultKind,
    outages: &[Span],
) -> History {
    let history = world::run_script(script(algorithm, period, policy, kind, outages));
    let violation = violations(&history).into_iter().next();
    assert!(violation.is_none(), "{}", history.describe(&violation.unwrap()));
    history
}

/// Each replica has a request every 75 ms, which together is a third more than a quota of ten seconds.
pub(super) fn script(
    algorithm: Algorithm,
    period: Micros,
    policy: Policy,
    kind: FaultKind,
    outages: &[Span],
) -> Script {
    let Script { mut setup, steps } =
        (0..).map(Script::new).find(|it| it.setup.replicas == 3).unwrap();
    let plans = vec![Plan { limit: QUOTA, burst: QUOTA }];
    setup.limits.truncate(1);
    let limit = Limit { algorithm, period, plans, policy, ..setup.limits[0].clone() };
    setup.limits.push(limit);
    (setup.backend, setup.has_lambda) = (Backend::Pipelined { partitions: 1 }, false);
    (setup.round_trip, setup.check_time, setup.queue_length) = (2 * MS, 0, 8_192);
    setup.start += 10 * SECOND - setup.start % (10 * SECOND);
    let outage = |&span| Fault { kind, span, replica: None, partition: None };
    setup.faults = outages.iter().map(outage).collect();
    let step = |number: u64| Step {
        at: number * 25 * MS,
        replica: number as usize % 3,
        verb: Verb::Check,
        costs: vec![Cost {
            counter: COUNTER,
            plan: 0,
            units: 1,
            max_wait: 0,
            may_overdraw: false,
            is_shadow: None,
        }],
        conduct: Conduct::Awaits,
        lasts: 0,
        ..steps[0].clone()
    };
    Script { setup, steps: (0..LASTS / (25 * MS)).map(step).collect() }
}

fn admitted(history: &History) -> u64 {
    history.calls.iter().filter(|call| call.ending == Some(Ending::Admitted)).count() as u64
}

/// Outages of this length, with as long between them.
fn flapping(each: Micros) -> Vec<Span> {
    (0..LASTS / each / 2)
        .map(|n| Span::new((2 * n + 1) * each - each / 2, (2 * n + 2) * each - each / 2))
        .collect()
}

#[test]
fn a_client_gets_one_quota_however_often_the_backend_comes_and_goes() {
    use Algorithm::*;
    for algorithm in [Bucket, FixedWindow, AlignedWindow, SlidingWindow, Log, CalendarDay] {
        let period = if algorithm == CalendarDay { 86_400 * SECOND } else { 10 * SECOND };
        let with_no_outage = admitted(&run(algorithm, period, Policy::CarryOver, &[]));
        for each in [1_700 * MS, 6_500 * MS] {
            let got = admitted(&run(algorithm, period, Policy::CarryOver, &flapping(each)));
            let percent = 100 * got / with_no_outage;
            println!("{algorithm:?}, outages of {} ms: {got} for {with_no_outage}", each / MS);
            // What is written back counts from then, so where each unit has its own time, it lasts longer.
            let least = if matches!(algorithm, SlidingWindow | Log) { 75 } else { 95 };
            assert!(
                (least..105).contains(&percent),
                "{algorithm:?}, {each}: {got} for {with_no_outage}"
            );
        }
    }
    let apart = admitted(&run(FixedWindow, 60 * SECOND, Policy::Local, &flapping(6_500 * MS)));
    assert!(apart > 19 * QUOTA / 10, "{apart}: without it the same outages give a second quota");
}

#[test]
fn afterwards_the_backend_counts_what_a_window_admitted() {
    for algorithm in [Algorithm::AlignedWindow, Algorithm::FixedWindow, Algorithm::CalendarDay] {
        let history =
            run(algorithm, 86_400 * SECOND, Policy::CarryOver, &[Span::new(SECOND, 5 * SECOND)]);
        let counted = history.readings.iter().rfind(|it| it.counter == COUNTER).unwrap().used;
        // Each replica's first call fails, and it cannot know that the call did not run.
        assert_eq!(counted + 3, admitted(&history), "{algorithm:?}");
    }
}

#[test]
fn a_backend_that_is_too_slow_for_many_requests_still_gives_one_quota() {
    for algorithm in [Algorithm::Bucket, Algorithm::FixedWindow, Algorithm::CalendarDay] {
        let mut script =
            script(algorithm, 86_400 * SECOND, Policy::CarryOver, FaultKind::Refusing, &[]);
        let setup = &mut script.setup;
        (setup.backend, setup.round_trip, setup.deadline) = (Backend::Serial, 150 * MS, 200 * MS);
        let history = world::run_script(script);
        let shed = history.calls.iter().filter(|call| call.answers[0].is_by_policy).count();
        assert!(shed > 100, "{algorithm:?}: the backend kept up");
        let percent = 100 * admitted(&history) / QUOTA;
        assert!((95..105).contains(&percent), "{algorithm:?}: {percent}%");
    }
}

#[test]
fn a_small_quota_on_such_a_backend_is_passed_by_a_few_units_for_each_replica() {
    for (quota, round_trip) in [10, 30, 100].map(|it| [110, 150, 180].map(|ms| (it, ms))).concat() {
        let mut script = script(
            Algorithm::FixedWindow,
            86_400 * SECOND,
            Policy::CarryOver,
            FaultKind::Refusing,
            &[],
        );
        let setup = &mut script.setup;
        (setup.backend, setup.round_trip, setup.deadline) =
            (Backend::Serial, round_trip * MS, 200 * MS);
        setup.limits[COUNTER.limit].plans = vec![Plan { limit: quota, burst: quota }];
        script.steps.truncate(200);
        let got = admitted(&world::run_script(script));
        assert!((quota..=quota + 3 * 3).contains(&got), "{got} of {quota}, {round_trip} ms away");
    }
}

#[test]
fn calls_that_go_unanswered_in_blip_after_blip_add_one_quota_at_most() {
    let blips: Vec<_> =
        (1..15).map(|n| Span::new(2 * n * SECOND, 2 * n * SECOND + 100 * MS)).collect();
    let mut script = script(
        Algorithm::FixedWindow,
        86_400 * SECOND,
        Policy::CarryOver,
        FaultKind::Silent,
        &blips,
    );
    // Each blip has a burst, and between them each replica hears from the backend once.
    let like = script.steps[0].clone();
    let at = |at, count| (0..count).map(move |number: usize| (at, number % 3));
    let steps = blips.iter().flat_map(|blip| at(blip.from - 100 * MS, 3).chain(at(blip.from, 150)));
    script.steps = steps.map(|(at, replica)| Step { at, replica, ..like.clone() }).collect();
    let history = world::run_script(script);
    let counted = history.readings.iter().rfind(|it| it.counter == COUNTER).unwrap().used;
    let uncounted = admitted(&history) - counted;
    assert!((1..=QUOTA).contains(&uncounted), "{uncounted}, beside {counted} that were counted");
}

#[test]
fn the_charges_of_a_long_outage_do_not_land_as_one() {
    // Each replica charges 13 a second. Only under a day do those add up.
    for (period, expected) in [(SECOND, 1..=45), (86_400 * SECOND, 1_190..=1_200)] {
        let outage = [Span::new(SECOND, LASTS)];
        let mut script =
            script(Algorithm::FixedWindow, period, Policy::Local, FaultKind::Refusing, &outage);
        script.setup.limits[COUNTER.limit].plans = vec![Plan { limit: 30, burst: 30 }];
        script.steps.iter_mut().for_each(|step| step.verb = Verb::Charge);
        let readings = world::run_script(script).readings;
        let most = readings.iter().filter(|it| it.counter == COUNTER).map(|it| it.used).max();
        assert!(expected.contains(&most.unwrap()), "{period}: {most:?}");
    }
}

#[test]
fn a_worker_that_panics_is_started_again() {
    let history = run_with(
        Algorithm::Bucket,
        10 * SECOND,
        Policy::Local,
        FaultKind::Panicking,
        &[Span::new(SECOND, 3 * SECOND)],
    );
    let is_by_policy = |call: &Call| call.answers[0].is_by_policy;
    assert!(history.calls.iter().any(is_by_policy));
    assert!(!history.calls.iter().filter(|call| call.span.from > 4 * SECOND).any(is_by_policy));
}
