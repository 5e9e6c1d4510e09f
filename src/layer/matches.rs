//! What a layer's rules make of a request.

use std::cell::OnceCell;
use std::sync::LazyLock;

use http::request::Parts;

use super::rules::{CheckedRule, Rules};
use super::{Allowance, OnMissingKey};
use crate::counter::{Check, Checks, Op, OwnedCheck};
use crate::identity::Key;
use crate::key::NoPeer;
use crate::limit::{Charge, Limit, MAX_LIMITS};
use crate::limiter::Limiter;
use crate::response::{Cause, Refusal};
use crate::settings::{Resolved, Tuning};

/// The rules that apply to a request, and the check that each makes.
#[derive(Default)]
pub(super) struct Matches<'a> {
    pub(super) rules: RuleSet,
    pub(super) checks: Checks<'a>,
    /// Whether any of the rules has a longest wait.
    pub(super) may_wait: bool,
}

/// A bit for each of a layer's rules, by its position.
#[derive(Clone, Copy, Default)]
pub(super) struct RuleSet(u64);

const _: () = assert!(MAX_LIMITS <= u64::BITS as usize);

/// What a request's checks borrow. Each part can be filled while others are borrowed, and a request
/// that needs few allocates nothing.
#[derive(Default)]
pub(super) struct Scratch {
    first: [Parked; 4],
    others: OnceCell<Box<[Parked]>>,
}

#[derive(Default)]
struct Parked {
    /// What the extractor with this number found.
    key: OnceCell<Key>,
    /// The limit of the check with this number, if that is not its rule's.
    limit: OnceCell<Limit>,
    /// The request's plan, if the settings made that limit, which then no longer shows it.
    plan: OnceCell<Allowance>,
}

impl<'a> Matches<'a> {
    /// Runs the rules' hooks, and adds a check for each rule that applies.
    pub(super) fn find(
        &mut self,
        rules: &'a [CheckedRule],
        limiter: &Limiter,
        request: &Parts,
        scratch: &'a Scratch,
    ) -> Result<(), Refusal> {
        let settings = limiter.tuner().table();
        for rule in rules {
            let tuning = settings.as_ref().and_then(|table| table.of(&rule.limit));
            if !tuning.is_some_and(Tuning::is_off) {
                self.add(rule, tuning, request, scratch)?;
            }
        }
        Ok(())
    }

    fn add(
        &mut self,
        rule: &'a CheckedRule,
        tuning: Option<&Tuning>,
        request: &Parts,
        scratch: &'a Scratch,
    ) -> Result<(), Refusal> {
        let CheckedRule { limit, options, mistakes, .. } = rule;
        if !options.routes.include(request) {
            mistakes.saw_other_route(limit, &options.routes, request);
            return Ok(());
        }
        if !options.conditions.iter().all(|it| it(request)) {
            return Ok(());
        }
        let key = match options.key.key_in(&scratch.at(rule.extractor).key, request) {
            Ok(Some(key)) => {
                mistakes.saw_key();
                key
            }
            found => match stand_in_key(rule, tuning, found.err(), request)? {
                Some(key) => key,
                None => return Ok(()),
            },
        };
        let is_exempt = !options.exempt_keys.is_empty() && options.exempt_keys.contains(key);
        let plan = match &options.quota {
            // As a plan, so that an override can still ban the key.
            _ if is_exempt => Allowance::Unlimited,
            Some(hook) => hook(request, key),
            None => Allowance::Default,
        };
        let limit = match (tuning, plan) {
            (None, Allowance::Default) => limit,
            (None, Allowance::Quota(own)) => {
                scratch.keep(self.checks.len(), limit.clone().with_quota(own))
            }
            (None, Allowance::Unlimited) => return Ok(()),
            (Some(tuning), _) => match tuning.resolve(limit, plan, key) {
                Resolved::Same => limit,
                Resolved::Changed(own) => {
                    scratch.at(self.checks.len()).plan.get_or_init(|| plan);
                    scratch.keep(self.checks.len(), own)
                }
                Resolved::Lifted => return Ok(()),
            },
        };
        let cost = options.cost.as_ref().map_or(1, |hook| hook(request));
        let afterwards = options.count.afterwards && !limit.quota.is_in_flight();
        let op = Op::admit(cost, afterwards).overdrawing(options.may_overdraw, &limit.quota);
        let op = op.estimated(options.is_metered);
        // A denial that may be waited out is no denial yet, and starts no lockout.
        let op = op.locking(options.max_wait == 0 || limit.shadow);
        let wants_receipt = rule.wants_receipt();
        self.checks.push(Check { wants_receipt, ..Check::new(limit, key, cost, op) });
        self.rules.0 |= 1 << rule.position;
        self.may_wait |= options.max_wait > 0;
        Ok(())
    }

    /// The checks, to be asked later.
    pub(super) fn owned_checks(&self) -> Vec<OwnedCheck> {
        self.checks.iter().map(|check| check.into_owned()).collect()
    }

    /// What the checks were made of, before the settings. A request that waits keeps these, since the
    /// settings may change meanwhile.
    pub(super) fn charges(&self, rules: &Rules, scratch: &Scratch) -> Vec<Charge> {
        let charge = |(index, (check, rule)): (usize, (&Check<'_>, &CheckedRule))| {
            let plan = scratch.at(index).plan.get().copied().unwrap_or_else(|| check.limit.plan());
            Charge {
                limit: rule.limit.clone().under(plan),
                key: check.key.clone(),
                cost: check.cost,
                afterwards: rule.options.count.afterwards,
                is_metered: rule.options.is_metered,
                may_overdraw: rule.options.may_overdraw,
            }
        };
        self.checks.iter().zip(self.rules.of(rules)).enumerate().map(charge).collect()
    }
}

/// What counts a request in which the rule found no key. `None` if the rule then does not apply.
#[inline(never)]
fn stand_in_key(
    rule: &CheckedRule,
    tuning: Option<&Tuning>,
    fault: Option<NoPeer>,
    request: &Parts,
) -> Result<Option<&'static Key>, Refusal> {
    static MISSING: LazyLock<Key> = LazyLock::new(Key::missing);

    let CheckedRule { limit, options, mistakes, .. } = rule;
    let is_shadow = tuning.map_or(limit.shadow, |tuning| tuning.is_shadow(limit));
    if fault.is_some() {
        mistakes.saw_no_peer(limit);
        return if is_shadow { Ok(None) } else { Err(Refusal(Cause::NoPeer)) };
    }
    mistakes.saw_no_key(limit, options.on_missing_key, request);
    match options.on_missing_key {
        OnMissingKey::Share => Ok(Some(&MISSING)),
        // Or a client could leave the limit behind by sending its key twice.
        OnMissingKey::Skip if options.key.is_repeated_in(request) => Ok(Some(&MISSING)),
        OnMissingKey::Reject if !is_shadow => Err(Refusal(Cause::MissingKey(limit.name.clone()))),
        OnMissingKey::Reject | OnMissingKey::Skip => Ok(None),
    }
}

impl RuleSet {
    pub(super) fn of(self, rules: &Rules) -> impl Iterator<Item = &CheckedRule> + Clone {
        rules.iter().filter(move |rule| self.0 & 1 << rule.position != 0)
    }
}

impl<'a> FromIterator<&'a CheckedRule> for RuleSet {
    fn from_iter<I: IntoIterator<Item = &'a CheckedRule>>(rules: I) -> Self {
        Self(rules.into_iter().fold(0, |set, rule| set | 1 << rule.position))
    }
}

impl Scratch {
    #[inline]
    fn at(&self, index: usize) -> &Parked {
        let others = || (self.first.len()..MAX_LIMITS).map(|_| Parked::default()).collect();
        self.first
            .get(index)
            .unwrap_or_else(|| &self.others.get_or_init(others)[index - self.first.len()])
    }

    /// Keeps the limit of the check at `index`.
    #[inline(always)]
    fn keep(&self, index: usize, limit: Limit) -> &Limit {
        // `get_or_init` would copy the limit several times.
        let cell = &self.at(index).limit;
        drop(cell.set(limit));
        cell.get().expect("it has just been set")
    }
}
