//! Never too many: each admission must fit beside those before it.
//!
//! What else was charged only takes room away, so it is left out. A refund counts as if the charge
//! had been that small from the start, which is the most that it may give back.
//!
//! Units from a lot count when they are spent, as any others do. Only callers that differ get what the manual
//! allows them: see [`beside_lot`] and [`excess_of_unlike_callers`].

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use super::{Algorithm, Call, Counter, Ending, History, Limit, Micros, Plan, Policy, Property};
use super::{SECOND, Span, Verb, Violation};

/// A reset that was not confirmed may land this much later.
const LATE_RESET: Micros = 8 * SECOND;

/// Who counted: the backend, or one replica's fallback.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Budget {
    Backend,
    Fallback(usize),
    /// Under `carry_over`, all that one replica has admitted either way. Once that is all the shares, its
    /// fallback admits no more, whichever of its calls failed and in whatever order their answers came.
    Carried(usize),
}

#[derive(Clone, Copy)]
struct Grant<'a> {
    index: usize,
    call: &'a Call,
    is_by_policy: bool,
    at: Micros,
    window_end: Micros,
    /// The units that had to be free, and those that stayed charged.
    need: u64,
    kept: u64,
    plan: Plan,
}

pub(super) fn check(history: &History) -> Vec<Violation> {
    let (mut violations, mut budgets) = (Vec::new(), BTreeMap::<_, Vec<Grant<'_>>>::new());
    let admitted = history.calls.iter().enumerate().filter(|(_, it)| it.is(Ending::Admitted));
    for (index, call) in admitted.filter(|(_, it)| !history.setup.has_step_in(it.span)) {
        for (cost, answer) in call.answered().filter(|(_, answer)| answer.fits) {
            let (limit, plan) = (history.limit(cost), history.plan(cost));
            let (budget, plan) = match (answer.is_by_policy, limit.policy) {
                (false, _) => (Budget::Backend, plan),
                // At midnight its hourly bucket takes over from what it remembered.
                (true, Policy::CarryOver) if limit.algorithm == Algorithm::CalendarDay => continue,
                (true, Policy::Local | Policy::CarryOver) => {
                    (Budget::Fallback(call.replica), share(plan, history))
                }
                (true, Policy::Allow) => continue,
                (true, Policy::Reject) => {
                    let what = "a policy of rejecting admitted it".into();
                    violations.push(Violation::new(Property::NeverTooMany, index, what));
                    continue;
                }
            };
            let settled = call.settlement.filter(|_| limit.algorithm != Algorithm::InFlight);
            let kept = settled.map_or(cost.units, |settled| settled.units.min(cost.units));
            let (at, window_end, need) = (answer.at, answer.whole_at, cost.need());
            // A lot answers with a guess at the backend's time, which must not hide when it was spent.
            let is_prefetched = limit.lifetime(plan) > 0 && budget == Budget::Backend;
            let at = if is_prefetched { at.clamp(call.span.from, call.span.to) } else { at };
            let has_stepped = history.setup.has_step_in(Span::new(0, at));
            if limit.algorithm == Algorithm::FixedWindow && at >= window_end && !has_stepped {
                let what = "it was counted in a window that had ended".into();
                violations.push(Violation::new(Property::NeverTooMany, index, what));
            }
            let is_by_policy = answer.is_by_policy;
            let grant = Grant { index, call, is_by_policy, at, window_end, need, kept, plan };
            // Under the other algorithms, and with lots, the fallback's windows need not be the backend's.
            let is_in_step = limit.prefetch == 0
                && matches!(
                    limit.algorithm,
                    Algorithm::Bucket | Algorithm::AlignedWindow | Algorithm::Log
                );
            if limit.policy == Policy::CarryOver
                && is_in_step
                && !history.setup.has_step_in(Span::new(0, call.span.to))
            {
                let grant = Grant { plan: all_shares(history.plan(cost), history), ..grant };
                budgets
                    .entry((cost.counter, Budget::Carried(call.replica)))
                    .or_default()
                    .push(grant);
            }
            budgets.entry((cost.counter, budget)).or_default().push(grant);
        }
    }
    for ((counter, budget), mut grants) in budgets {
        // Within one instant the order is not known, so the one that suits them best is taken.
        let room_after = |it: &Grant<'_>| it.plan.burst.saturating_sub(it.need) + it.kept;
        let is_in_flight = history.setup.limits[counter.limit].algorithm == Algorithm::InFlight;
        grants.sort_by_key(|it| (it.at, is_in_flight && it.call.released > it.at, room_after(it)));
        violations.extend(check_budget(history, counter, budget, &grants));
    }
    violations
}

fn share(plan: Plan, history: &History) -> Plan {
    let replicas = history.setup.replicas as u64;
    Plan { limit: plan.limit.div_ceil(replicas), burst: plan.burst.div_ceil(replicas) }
}

/// A little more than the plan, where the shares are rounded up.
fn all_shares(plan: Plan, history: &History) -> Plan {
    let (share, replicas) = (share(plan, history), history.setup.replicas as u64);
    Plan { limit: share.limit * replicas, burst: share.burst * replicas }
}

fn check_budget(
    history: &History,
    counter: Counter,
    budget: Budget,
    grants: &[Grant<'_>],
) -> Option<Violation> {
    let mut limit = history.setup.limits[counter.limit].clone();
    let lifetime = if budget == Budget::Backend { limit.longest_lifetime() } else { 0 };
    let excess = if lifetime > 0 { excess_of_unlike_callers(history, counter) } else { 0 };
    // Another replica's lots outlive a reset.
    let reset_span = |call: &Call| match call.ending {
        Some(Ending::Done) if history.setup.replicas == 1 => call.span,
        Some(Ending::Done) => call.span.ending_later(lifetime),
        _ => call.span.ending_later(LATE_RESET + lifetime),
    };
    let mut resets: Vec<_> =
        history.calls_on(counter).filter(|it| it.verb == Verb::Reset).map(reset_span).collect();
    if let Budget::Fallback(_) = budget {
        // Under `carry_over` a fallback admits at most its share between two answers of the backend's,
        // however long ago the first was, and whether or not other replicas are cut off too.
        let may_have_heard = |call: &&Call| {
            let is_all_by_policy =
                !call.answers.is_empty() && call.answers.iter().all(|it| it.is_by_policy);
            Budget::Fallback(call.replica) == budget && (call.max_wait() > 0 || !is_all_by_policy)
        };
        if limit.policy == Policy::CarryOver && limit.algorithm != Algorithm::InFlight {
            let answered = history.calls_on(counter).filter(may_have_heard);
            resets
                .extend(answered.map(|it| it.span.ending_later(history.setup.lots_linger(&limit))));
        }
        limit.plans.iter_mut().for_each(|plan| *plan = share(*plan, history));
        if limit.algorithm == Algorithm::CalendarDay {
            limit.algorithm = Algorithm::Bucket;
        }
    }
    if let Budget::Carried(_) = budget {
        limit.plans.iter_mut().for_each(|plan| *plan = all_shares(*plan, history));
    }
    let (mut first, forgivings) = (0, history.forgivings(counter, LATE_RESET));
    for (position, grant) in grants.iter().enumerate() {
        let since_last = Span::new(grants[position.saturating_sub(1)].at, grant.at);
        let has_stepped = history.setup.has_step_in(since_last.starting_earlier(lifetime));
        if has_stepped || resets.iter().any(|it| it.meets(since_last)) {
            first = position;
        }
        let stepped =
            if budget == Budget::Backend { history.setup.stepped_by(grant.at) } else { 0 };
        let start = history.setup.start.saturating_add_signed(stepped);
        let mut earlier = Cow::from(&grants[first..position]);
        if lifetime > 0 {
            earlier = earlier.iter().map(|it| beside_lot(*it, grant, lifetime)).collect();
        }
        if let Budget::Carried(_) = budget {
            if !grant.is_by_policy {
                continue;
            }
            // An answer that its caller has not yet read tells the fallback nothing.
            let is_heard = |it: &&Grant<'_>| it.is_by_policy || it.call.span.to < grant.at;
            earlier = earlier.iter().filter(is_heard).copied().collect();
        }
        let used = least_used(history, &limit, &earlier, grant, start, &forgivings);
        if used + grant.need > grant.plan.burst + excess {
            let is_lease = limit.algorithm == Algorithm::InFlight && budget == Budget::Backend;
            let property = match is_lease && history.setup.is_small() {
                true => Property::LeasesOutlastLoad,
                false => Property::NeverTooMany,
            };
            let what =
                format!("{budget:?} admitted it on {counter:?}, with at least {used} in use");
            return Some(Violation::new(property, grant.index, what));
        }
    }
    None
}

/// A lot was judged as it was charged. Since then a larger plan, or a call that may overdraw, can have
/// taken the counter past the plan that the lot is spent under.
fn beside_lot<'a>(earlier: Grant<'a>, grant: &Grant<'_>, lifetime: Micros) -> Grant<'a> {
    match earlier.at + lifetime > grant.at {
        true if earlier.plan.burst > grant.plan.burst => Grant { kept: 0, ..earlier },
        true => Grant { kept: earlier.kept.min(earlier.need), ..earlier },
        false => earlier,
    }
}

/// Where some callers of a bucket hold back less than others need, it may admit one lifetime's refill more.
fn excess_of_unlike_callers(history: &History, counter: Counter) -> u64 {
    let (setup, limit) = (&history.setup, &history.setup.limits[counter.limit]);
    let kind =
        |it: &Call| (it.cost_on(counter).unwrap().plan, setup.plain_replica == Some(it.replica));
    let kinds: BTreeSet<_> = history.calls_on(counter).map(kind).collect();
    let refills = limit.plans.iter().map(|&plan| limit.refill_in(limit.longest_lifetime(), plan));
    refills.max().filter(|_| kinds.len() > 1).unwrap_or(0)
}

/// What the `earlier` grants leave in use as `grant` is made. The wall clock stood at `start` at time 0.
/// During `forgivings`, what is over the first plan may be dropped.
fn least_used(
    history: &History,
    limit: &Limit,
    earlier: &[Grant<'_>],
    grant: &Grant<'_>,
    start: Micros,
    forgivings: &[Span],
) -> u64 {
    let (period, now) = (limit.period, grant.at);
    let sum = |counts: &dyn Fn(&Grant<'_>) -> bool| -> u64 {
        earlier.iter().filter(|it| counts(it)).map(|it| it.kept).sum()
    };
    let window = |at: Micros| (start + at) / period;
    let most_since = |from: Micros, to: Micros| match forgivings
        .iter()
        .any(|it| it.meets(Span::new(from, to)))
    {
        true => limit.plans[0].burst,
        false => u64::MAX / period,
    };
    match limit.algorithm {
        Algorithm::Bucket => {
            let rate = limit.plans.iter().map(|plan| plan.limit).max().unwrap_or(0);
            let (level, last) = earlier.iter().fold((0_u64, 0), |(level, last), it| {
                let level = level.min(most_since(last, it.at) * period);
                (level.saturating_sub((it.at - last) * rate) + it.kept * period, it.at)
            });
            let level = level.min(most_since(last, now) * period);
            level.saturating_sub((now - last) * rate).div_ceil(period)
        }
        // Two windows that are told apart must be a period apart.
        Algorithm::FixedWindow => sum(&|it| it.window_end + period > grant.window_end),
        Algorithm::AlignedWindow | Algorithm::CalendarDay => {
            sum(&|it| window(it.at) == window(now))
        }
        Algorithm::SlidingWindow => {
            let most = most_since(now.saturating_sub(2 * period), now);
            let previous = sum(&|it| window(it.at) + 1 == window(now)).min(most);
            previous * (period - (start + now) % period) / period
                + sum(&|it| window(it.at) == window(now)).min(most)
        }
        Algorithm::Log => sum(&|it| it.at + period > now),
        Algorithm::InFlight => sum(&|it| {
            let (setup, replica) = (&history.setup, it.call.replica);
            let may_have_lapsed = now - it.at >= setup.lease / 2
                && (setup.is_troubled(replica, Span::new(it.at, now)) || setup.is_lambda(replica));
            it.call.released > now && !may_have_lapsed
        }),
    }
}
