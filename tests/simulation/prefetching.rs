//! Scripts whose limits prefetch, and whose keys are busy enough for it.

use super::history::{Algorithm, Backend, Cost, Fault, FaultKind, LEDGER, Limit, MS};
use super::history::{Plan, Setup, Span, Verb};
use super::script::{Conduct, Dice, Script, Step};
use super::tuning;

const DECISIONS: [Verb; 9] = {
    use Verb::*;
    [Check, CheckAll, CheckAll, Reserve, Reserve, Acquire, Layer, Layer, Charge]
};

/// The seed's own script, with larger quotas, and streams of calls among its steps. In one of four, the
/// settings change too.
pub(super) fn script(seed: u64) -> Script {
    let scripts = (0..).map(|attempt| Script::new(seed + (attempt << 40)));
    let is_shared = |script: &Script| script.setup.backend != Backend::Memory;
    let Script { mut setup, mut steps } = scripts.into_iter().find(is_shared).unwrap();
    let mut dice = Dice::new(!seed);
    // Crowds of waiters have their own seeds, and are slow to check.
    let kept_one_in = steps.len() as u32 / 40 + 1;
    steps.retain(|_| dice.one_in(kept_one_in));
    for (position, limit) in setup.limits.iter_mut().enumerate() {
        // The first limit after the ledger has the most calls.
        let prefetches = position == LEDGER + 1 || !dice.one_in(3);
        limit.prefetch = if prefetches { dice.millis(&[15, 100, 100, 100, 400]) } else { 0 };
        if position != LEDGER {
            enlarge(&mut dice, limit);
        }
    }
    setup.plain_replica = (setup.replicas > 1 && dice.one_in(5)).then_some(1);
    // Where callers agree on the plan and none overdraws, the checker allows nothing for lots.
    let is_uniform = !dice.one_in(3);
    for _ in 0..dice.pick(&[1, 2, 2, 3]) {
        let stream = stream(&mut dice, &setup, &steps);
        steps.extend(stream);
    }
    for cost in steps.iter_mut().flat_map(|step| &mut step.costs).filter(|_| is_uniform) {
        (cost.plan, cost.may_overdraw) = (0, false);
    }
    steps.sort_by_key(|step| step.at);
    if seed % 4 == 3 {
        return tuning::with_settings(Script { setup, steps }, dice);
    }
    if setup.replicas > 1 && dice.one_in(8) {
        let (at, replica) = (dice.up_to(steps[steps.len() - 1].at), Some(0));
        let (kind, span) = (FaultKind::Silent, Span::new(at, Fault::FOR_GOOD));
        setup.faults.push(Fault { kind, span, replica, partition: None });
        steps.retain(|step| Some(step.replica) != replica || step.at < at);
    }
    Script { setup, steps }
}

/// Some limits stay as they are, and so cannot prefetch.
fn enlarge(dice: &mut Dice, limit: &mut Limit) {
    if dice.one_in(6) {
        return;
    }
    if matches!(limit.algorithm, Algorithm::InFlight | Algorithm::Log) && !dice.one_in(4) {
        limit.algorithm = dice.pick(&[Algorithm::Bucket, Algorithm::SlidingWindow]);
    }
    let times = dice.pick(&[100_u64, 150, 400, 1_000]).div_ceil(limit.plans[0].limit);
    for Plan { limit, burst } in &mut limit.plans {
        (*limit, *burst) = (*limit * times, *burst * times);
    }
    if let (&[Plan { limit: units, burst }], true) = (&limit.plans[..], dice.one_in(2)) {
        limit.plans.push(Plan { limit: 4 * units, burst: 4 * burst });
    }
}

/// Like calls in quick succession, often near a fault or another step. A rush on the whole quota may follow,
/// perhaps under another plan, while the stream's lots are still in hand.
fn stream(dice: &mut Dice, setup: &Setup, others: &[Step]) -> Vec<Step> {
    let events = others.iter().map(|it| it.at).chain(setup.faults.iter().map(|it| it.span.from));
    let event = dice.pick(&Vec::from_iter(events.chain([0])));
    let faulty = setup.faults.first().filter(|_| dice.one_in(2));
    let from = faulty.map_or(event, |it| it.span.from).saturating_sub(dice.up_to(150 * MS));
    let mut first = Step { at: from, ..dice.step(setup, &DECISIONS) };
    first.lasts = first.lasts.min(400 * MS);
    let burst = |cost: &Cost| setup.limits[cost.counter.limit].plans[cost.plan].burst;
    let has_any_cost = !matches!(first.verb, Verb::Check);
    let is_scalable = |cost: &&mut Cost| has_any_cost && cost.counter.limit != LEDGER;
    let share = dice.pick(&[40, 100, 1_000]);
    for cost in first.costs.iter_mut().filter(is_scalable) {
        cost.units = cost.units.max(burst(cost) / share);
    }

    let (spacing, is_spread) = (dice.millis(&[1, 1, 3, 3, 8, 20]), dice.one_in(2));
    let mut steps = Vec::new();
    for number in 0..dice.pick(&[12, 25, 25, 70]) {
        let mut step = Step { at: from + number * spacing, ..first.clone() };
        if is_spread {
            step.replica = dice.one_of(setup.replicas);
        }
        if dice.one_in(30) {
            step.conduct = dice.unruly_conduct();
        }
        steps.push(step);
    }
    let last = steps[steps.len() - 1].clone();
    let limit = &setup.limits[last.costs[0].counter.limit];
    if last.costs[0].counter.limit == LEDGER || limit.algorithm == Algorithm::InFlight {
        return steps;
    }
    // Small costs empty the lots, and ever smaller ones then take all that the backend has.
    let rush = Cost { plan: dice.one_of(limit.plans.len()), max_wait: 0, ..last.costs[0] };
    let (at, whole) = (last.at + dice.up_to(limit.prefetch * 5 / 4), burst(&rush));
    let from_lots = [last.costs[0].units * 4; 4].into_iter().chain([last.costs[0].units; 4]);
    let halves = (1..8).flat_map(|halvings| [(whole >> halvings).max(1); 2]);
    let (replica, verb, conduct) = (dice.one_of(setup.replicas), Verb::CheckAll, Conduct::Awaits);
    let rushes = from_lots.map(|units| (last.replica, units)).chain(halves.map(|it| (replica, it)));
    steps.extend(rushes.map(|(replica, units)| {
        let costs = vec![Cost { units, ..rush }];
        Step { at, replica, verb, costs, conduct, settling: None, timeout: None, ..last.clone() }
    }));
    steps
}
