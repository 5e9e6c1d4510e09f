//! Several replicas and one backend, run from a seed on one thread in virtual time.
//!
//! The limiter, its queues, the pipeline, the leases, the fallback and both layers are the real ones.
//! Only the driver is fake, so this is compiled into the library's own tests.
//!
//! | File | Job |
//! |---|---|
//! | `script` | A seed becomes a set-up and calls |
//! | `world`, `server`, `gate` | Virtual time, the fake backend, and who is polled when |
//! | `caller`, `replica`, `recorder` | The calls are made through the public API, and recorded |
//! | `history` | The record, and the checker that reads it |
//! | `capacity` | Even traffic on a backend that is overloaded or far away |
//! | `pacing` | Seeds of its own: paced clients, and what their upstream sees |
//! | `prefetching` | A second script for each seed, whose limits prefetch |
//! | `tuning` | A third, in which settings change |
//! | `carrying_over`, `busy_keys` | Steady traffic, and how much of it is admitted |
//! | `failed_turns` | A few waiters, whose calls fail at chosen instants |
//!
//! `tests/failures/histories.rs` plays the same scripts on real servers.

mod busy_keys;
mod caller;
mod capacity;
mod carrying_over;
mod coverage;
mod failed_turns;
mod gate;
mod history;
mod pacing;
mod prefetching;
mod recorder;
mod replica;
mod script;
mod server;
mod tuning;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;

use coverage::Coverage;
use history::{History, Micros, Violation};
use script::Script;

use crate as api;

/// Every test run has these. `SEEDS` names others, as `scripts/simulate` does.
const FIXED_SEEDS: Range<u64> = 0..600;
const FIXED_PREFETCHING_SEEDS: Range<u64> = 0..200;
const FIXED_TUNING_SEEDS: Range<u64> = 0..200;

/// Each of these once failed.
const KEPT_SEEDS: &[u64] = &[
    376, 449, 504, 1189, 1482, 1694, 2068, 2902, 4879, 5804, 6379, 8016, 9936, 12054, 5855, 17236,
    22548, 22897, 24213, 25109, 31964, 33519, 33806, 35745, 39273, 5208, 17772, 36500, 48142,
    51637, 56837, 96054, 97959, 99500, 99693, 26346, 53587, 97052, 10132, 10704, 55410, 79248,
    9079, 16783,
];

const KEPT_PREFETCHING_SEEDS: &[u64] =
    &[6877, 15827, 17642, 25803, 28194, 52406, 65848, 66315, 67276];
const KEPT_TUNING_SEEDS: &[u64] =
    &[2306, 7198, 16968, 23966, 23879, 26870, 28388, 31117, 36654, 45028, 52406, 68439, 93073];

/// The parts of one request can be decided at different times, which the public API does not tell.
fn decided_at(_: &api::Decision, outcome: &api::Outcome) -> Micros {
    let now = recorder::now();
    let (start, stepped) =
        recorder::record(|it| (it.setup.start, it.setup.stepped_by(now))).unwrap();
    let start = start.saturating_add_signed(if outcome.is_fallback() { 0 } else { stepped });
    outcome.status.now.saturating_sub(start)
}

fn violations(history: &History) -> Vec<Violation> {
    [history.untimed_violations(), history.timed_violations()].concat()
}

/// Prints the first history that breaks each property, and all the seeds that do.
fn simulate(script: fn(u64) -> Script, seeds: impl Iterator<Item = u64>) -> Coverage {
    let (mut coverage, mut failures) = (Coverage::default(), BTreeMap::<_, Vec<_>>::new());
    let mut panicked = Vec::new();
    for seed in seeds {
        let Ok(history) = std::panic::catch_unwind(|| world::run_script(script(seed))) else {
            let History { setup, calls, .. } = recorder::end();
            let unfinished = calls.iter().filter(|call| call.ending.is_none()).take(20);
            println!("seed {seed} panicked\n{setup:?}");
            unfinished.for_each(|call| println!("unfinished: {call}"));
            panicked.push(seed);
            continue;
        };
        coverage.add(&history);
        for violation in violations(&history) {
            let seeds = failures.entry(violation.property).or_default();
            if seeds.is_empty() {
                println!("seed {seed}: {}", history.describe(&violation));
            }
            if seeds.last() != Some(&seed) {
                seeds.push(seed);
            }
        }
    }
    for (property, seeds) in &failures {
        println!(
            "{property:?} fails for {} seeds, first {:?}",
            seeds.len(),
            &seeds[..seeds.len().min(20)]
        );
    }
    assert!(panicked.is_empty(), "these seeds panicked: {panicked:?}");
    assert!(failures.is_empty(), "replay a seed with scripts/simulate SEED");
    coverage
}

#[test]
fn the_promises_hold_together() {
    simulate_chosen_seeds(Script::new, FIXED_SEEDS);
}

#[test]
fn the_promises_hold_together_with_prefetching() {
    simulate_chosen_seeds(prefetching::script, FIXED_PREFETCHING_SEEDS);
}

#[test]
fn the_promises_hold_together_while_settings_change() {
    simulate_chosen_seeds(tuning::script, FIXED_TUNING_SEEDS);
}

fn simulate_chosen_seeds(script: fn(u64) -> Script, fixed: Range<u64>) {
    let Ok(range) = std::env::var("SEEDS") else {
        assert_eq!(simulate(script, fixed).missing(), [""; 0], "the seeds never reach these");
        return;
    };
    let (first, end) = range.split_once("..").expect("SEEDS is a range, such as 0..1000");
    let seeds = first.parse().unwrap()..end.parse().unwrap();
    let is_replay = seeds.end == seeds.start + 1;
    if is_replay {
        let History { calls, readings, replicas, .. } = world::run_script(script(seeds.start));
        calls.iter().enumerate().for_each(|(index, call)| println!("{index:5} {call}"));
        readings.iter().for_each(|reading| println!("{reading:?}"));
        println!("{replicas:?}");
    }
    let coverage = simulate(script, seeds);
    if !is_replay {
        println!("The runs that had each kind of event: {coverage:#?}");
    }
}

#[test]
fn the_seeds_that_once_failed_hold() {
    simulate(Script::new, KEPT_SEEDS.iter().copied());
    simulate(prefetching::script, KEPT_PREFETCHING_SEEDS.iter().copied());
    simulate(tuning::script, KEPT_TUNING_SEEDS.iter().copied());
}

#[test]
fn a_seed_replays_exactly() {
    let scripts = [Script::new, prefetching::script, tuning::script];
    for (seed, script) in (0..30).zip(scripts.iter().cycle()) {
        let [first, second] = [(); 2].map(|()| format!("{:?}", world::run_script(script(seed))));
        assert!(first == second, "seed {seed} gave two histories");
    }
}
