//! A script in which settings change under the calls: quotas, modes, and overrides that end.
//!
//! It is a seed's ordinary script, with every call under its limit's first plan. Only the settings give the second.

use super::history::{Algorithm, Document, FaultKind, LEDGER, Mode, Override, Plan};
use super::history::{Cost, Counter, MS, Setup, Tuning, Verb};
use super::script::{BUSY_FOR, Conduct, Dice, Script, Step};

pub(crate) fn script(seed: u64) -> Script {
    with_settings(Script::new(seed), Dice::new(!seed))
}

pub(crate) fn with_settings(Script { mut setup, mut steps }: Script, mut dice: Dice) -> Script {
    // An override ends by the wall clock, which the checker takes to run evenly.
    setup.faults.retain(|fault| !matches!(fault.kind, FaultKind::ClockStep { .. }));
    steps.iter_mut().flat_map(|step| &mut step.costs).for_each(|cost| cost.plan = 0);
    for limit in &mut setup.limits[LEDGER + 1..] {
        let Plan { limit: rate, burst } = limit.plans[0];
        let only_bursts = limit.algorithm == Algorithm::Bucket && dice.one_in(4);
        let raised = Plan { limit: if only_bursts { rate } else { rate * 10 }, burst: burst * 10 };
        limit.plans = vec![limit.plans[0], raised];
    }

    let busy_for = steps.last().map_or(0, |step| step.at);
    let (has_quotas, has_modes) = (dice.one_in(3), dice.one_in(3));
    let mut changes = Vec::new();
    for number in 0..dice.pick(&[1, 2, 4, 8]) {
        let at = if number == 0 && dice.one_in(2) { 0 } else { dice.up_to(busy_for) };
        let mut document = Document::from([Tuning::default()]);
        for limit in &setup.limits[LEDGER + 1..] {
            let mut tuning = Tuning {
                plan: (has_quotas && dice.one_in(2)).then_some(1),
                mode: (has_modes && dice.one_in(2))
                    .then(|| dice.pick(&[Mode::Enforce, Mode::Shadow, Mode::Off])),
                overrides: Vec::new(),
            };
            for key in 0..limit.keys.min(3) {
                let plan = dice.pick(&[Some(1), Some(1), Some(1), Some(1), Some(0), None]);
                let until = dice.one_in(2).then(|| at + dice.up_to(busy_for));
                let is_by_id = dice.one_in(3);
                tuning.overrides.extend((!dice.one_in(3)).then_some(Override {
                    key,
                    plan,
                    until,
                    is_by_id,
                }));
            }
            document.push(tuning);
        }
        setup.documents.push(document);
        // Each replica hears of it in its own time.
        for replica in 0..setup.replicas {
            let (at, verb) = (at + dice.millis(&[0, 0, 1, 200]), Verb::Apply(number));
            let (conduct, settling) = (Conduct::Awaits, None);
            changes.push(Step { at, replica, verb, conduct, settling, ..steps[0].clone() });
        }
    }
    if dice.one_in(2) {
        changes.extend(around_an_ending(&mut setup, &steps[0], &mut dice));
    }
    changes.append(&mut steps);
    changes.sort_by_key(|step| step.at);
    Script { setup, steps: changes }
}

/// After the other calls have begun, one key is raised, uses what it can, and goes on asking once that has ended.
fn around_an_ending(setup: &mut Setup, any: &Step, dice: &mut Dice) -> Vec<Step> {
    let (counter, raised_at) =
        (Counter { limit: LEDGER + 1, key: 0 }, BUSY_FOR + dice.up_to(BUSY_FOR));
    let (ends_at, is_removed) = (raised_at + setup.denial_cache + 50 * MS, dice.one_in(2));
    let mut document = vec![Tuning::default(); setup.limits.len()];
    let (first, until) = (setup.documents.len(), (!is_removed).then_some(ends_at));
    let without = document.clone();
    document[counter.limit].overrides.push(Override {
        key: 0,
        plan: Some(1),
        until,
        is_by_id: dice.one_in(3),
    });
    setup.documents.extend([document, without]);

    let costs = vec![Cost { counter, units: 1, max_wait: 0, may_overdraw: false, ..any.costs[0] }];
    let like = Step {
        costs,
        conduct: Conduct::Awaits,
        lasts: 0,
        settling: None,
        timeout: None,
        ..any.clone()
    };
    let step = |at, replica, verb| Step { at, replica, verb, ..like.clone() };
    let mut steps = Vec::new();
    for replica in 0..setup.replicas {
        steps.push(step(raised_at, replica, Verb::Apply(first)));
        steps.extend(is_removed.then(|| step(ends_at, replica, Verb::Apply(first + 1))));
    }
    let times = [ends_at - 25 * MS; 40]
        .into_iter()
        .chain((0..20).map(|it| ends_at + MS + it * it * 2 * MS));
    steps.extend(times.map(|at| step(at, dice.one_of(setup.replicas), Verb::Reserve)));
    steps
}
