//! A layer's rules once they are checked, and what they make of a request.

use std::collections::HashSet;

use http::request::Parts;
use smallvec::SmallVec;

use super::mistakes::Mistakes;
use super::rule::{Options, Rule};
use super::{Allowance, OnMissingKey};
use crate::counter::{Check, Checks, Op};
use crate::error::{Error, quoted};
use crate::identity::Key;
use crate::key::NoPeer;
use crate::limit::{Limit, MAX_LIMITS};
use crate::response::{Cause, Refusal};

/// Inline, so that a request under a few rules allocates nothing.
pub(super) type Matches = SmallVec<[Match; 4]>;

/// What one rule asks of one request.
pub(super) struct Match {
    /// Its position among the rules.
    rule: usize,
    key: Key,
    cost: u64,
    /// The rule's limit under this request's own quota, if it has one.
    own_limit: Option<Limit>,
}

impl Match {
    #[inline(always)]
    fn new(rule: usize) -> Self {
        Self { rule, key: Key::missing(), cost: 1, own_limit: None }
    }
}

#[derive(Debug, Default)]
pub(super) struct Rules(Vec<CheckedRule>);

#[derive(Debug)]
pub(super) struct CheckedRule {
    pub(super) limit: Limit,
    pub(super) options: Options,
    is_plain: bool,
    pub(super) mistakes: Mistakes,
}

impl Rules {
    pub(super) fn new(rules: impl IntoIterator<Item = Rule>) -> Result<Self, Error> {
        let rules: Vec<_> = rules.into_iter().take(MAX_LIMITS + 1).collect();
        if rules.len() > MAX_LIMITS {
            return Err(Error::invalid(format!(
                "a layer has at most {MAX_LIMITS} rules; let one rule vary with `quota_from`"
            )));
        }
        let mut names = HashSet::new();
        let check = |Rule { limit, options }| {
            let limit: Limit = limit?;
            let name = limit.name();
            if let Some(fault) = options.key.fault.as_ref().or(options.routes.fault()) {
                return Err(Error::invalid(format!("in the rule {name}: {fault}")));
            }
            // The RateLimit headers compare names without case.
            if !names.insert(name.to_ascii_lowercase()) {
                return Err(Error::invalid(format!(
                    "two rules are named {}; give each its own name, such as \"{name}-2\"",
                    quoted(name)
                )));
            }
            let is_plain = options.are_plain() && !limit.quota.is_in_flight();
            Ok(CheckedRule { mistakes: Mistakes::new(&limit, &options), is_plain, limit, options })
        };
        rules.into_iter().map(check).collect::<Result<_, _>>().map(Self)
    }

    pub(super) fn limits(&self) -> impl Iterator<Item = &Limit> {
        self.0.iter().map(|rule| &rule.limit)
    }

    /// The rule, if there is just one, and all that it does is to charge each request's key one unit.
    #[inline]
    pub(super) fn plain(&self) -> Option<&CheckedRule> {
        match &self.0[..] {
            [only] if only.is_plain => Some(only),
            _ => None,
        }
    }

    pub(super) fn find_matches(
        &self,
        request: &Parts,
        matches: &mut Matches,
    ) -> Result<(), Refusal> {
        for (position, rule) in self.0.iter().enumerate() {
            // It is filled in where it lies, because moving it costs as much as deciding it.
            let index = matches.len();
            matches.push(Match::new(position));
            if !rule.fill(request, &mut matches[index])? {
                matches.truncate(index);
            }
        }
        Ok(())
    }

    /// What the rule of this name, whatever the others need, asks of the request.
    pub(super) fn find_match(&self, name: &str, request: &Parts) -> Result<Option<Match>, Refusal> {
        let is_named = |limit: &Limit| limit.name().eq_ignore_ascii_case(name.trim());
        let Some(position) = self.limits().position(is_named) else { return Ok(None) };
        let mut found = Match::new(position);
        Ok(self.0[position].fill(request, &mut found)?.then_some(found))
    }

    #[inline]
    pub(super) fn rule_of(&self, found: &Match) -> &CheckedRule {
        &self.0[found.rule]
    }

    #[inline(always)]
    pub(super) fn check<'a>(&'a self, found: &'a Match) -> Check<'a> {
        let CheckedRule { limit, options, .. } = self.rule_of(found);
        let limit = found.own_limit.as_ref().unwrap_or(limit);
        Check {
            limit,
            key: &found.key,
            cost: found.cost,
            op: Op::admit(found.cost, options.count.afterwards && !limit.quota.is_in_flight())
                .estimated(options.is_metered),
            wants_receipt: options.has_receipt || options.count.needs_status(),
            lease: None,
        }
    }

    #[inline(always)]
    pub(super) fn checks<'a>(&'a self, matches: &'a [Match]) -> Checks<'a> {
        let mut checks = Checks::new();
        matches.iter().for_each(|found| checks.push(self.check(found)));
        checks
    }
}

impl CheckedRule {
    /// Runs the hooks, and says whether the rule applies.
    #[inline(always)]
    fn fill(&self, request: &Parts, found: &mut Match) -> Result<bool, Refusal> {
        let Self { limit, options, .. } = self;
        if !options.routes.include(request)
            || !options.conditions.iter().all(|it| it(request))
            || !self.find_key(request, &mut found.key)?
        {
            return Ok(false);
        }
        if !options.exempt_keys.is_empty() && options.exempt_keys.contains(&found.key) {
            return Ok(false);
        }
        match options.quota.as_ref().map(|hook| hook(request, &found.key)) {
            None | Some(Allowance::Default) => {}
            Some(Allowance::Quota(own)) => found.own_limit = Some(limit.clone().with_quota(own)),
            Some(Allowance::Unlimited) => return Ok(false),
        }
        if let Some(hook) = &options.cost {
            found.cost = hook(request);
        }
        Ok(true)
    }

    /// Overwrites `key` if the request has one, and says whether the rule still applies.
    #[inline(always)]
    pub(super) fn find_key(&self, request: &Parts, key: &mut Key) -> Result<bool, Refusal> {
        let Self { limit, options, mistakes, .. } = self;
        match options.key.fill(request, key) {
            Ok(true) => {
                mistakes.saw_key();
                Ok(true)
            }
            Ok(false) => {
                mistakes.saw_no_key(limit, options.on_missing_key, request);
                match options.on_missing_key {
                    OnMissingKey::Share => Ok(true),
                    OnMissingKey::Reject if !limit.shadow => {
                        Err(Refusal(Cause::MissingKey(limit.name.clone())))
                    }
                    OnMissingKey::Reject | OnMissingKey::Skip => Ok(false),
                }
            }
            Err(NoPeer) => {
                mistakes.saw_no_peer(limit);
                if limit.shadow { Ok(false) } else { Err(Refusal(Cause::NoPeer)) }
            }
        }
    }
}
