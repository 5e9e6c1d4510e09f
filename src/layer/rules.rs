//! A layer's rules once they are checked, and what they make of a request.

use std::collections::HashSet;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use arc_swap::{ArcSwap, Guard};
use http::request::Parts;
use smallvec::SmallVec;

use super::rule::{Options, Rule};
use super::{Allowance, OnMissingKey};
use crate::counter::{Check, Checks, Op};
use crate::error::{Error, quoted};
use crate::identity::Key;
use crate::key::NoPeer;
use crate::limit::{Limit, MAX_LIMITS};
use crate::response::Refusal;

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

#[derive(Debug, Default)]
pub(super) struct Rules(Vec<CheckedRule>);

#[derive(Debug)]
pub(super) struct CheckedRule {
    limit: Limit,
    pub(super) options: Options,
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
            if let Some(fault) = &options.key.fault {
                return Err(Error::invalid(format!("in the rule {name}: {fault}")));
            }
            // The RateLimit headers compare names without case.
            if !names.insert(name.to_ascii_lowercase()) {
                return Err(Error::invalid(format!(
                    "two rules are named {}; give each its own name, such as \"{name}-2\"",
                    quoted(name)
                )));
            }
            Ok(CheckedRule { limit, options })
        };
        rules.into_iter().map(check).collect::<Result<_, _>>().map(Self)
    }

    #[inline(always)]
    pub(super) fn find_matches(
        &self,
        request: &Parts,
        matches: &mut Matches,
    ) -> Result<(), Refusal> {
        for (position, rule) in self.0.iter().enumerate() {
            if !rule.options.conditions.iter().all(|applies| applies(request)) {
                continue;
            }
            // It is filled in where it lies, because moving it costs as much as deciding it.
            let index = matches.len();
            matches.push(Match { rule: position, key: Key::missing(), cost: 1, own_limit: None });
            if !rule.fill(request, &mut matches[index])? {
                matches.truncate(index);
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn rule_of(&self, found: &Match) -> &CheckedRule {
        &self.0[found.rule]
    }

    #[inline(always)]
    pub(super) fn check<'a>(&'a self, found: &'a Match) -> Check<'a> {
        let CheckedRule { limit, options } = self.rule_of(found);
        Check {
            limit: found.own_limit.as_ref().unwrap_or(limit),
            key: &found.key,
            cost: found.cost,
            op: Op::admit(found.cost, options.count.afterwards),
            wants_receipt: options.has_receipt || options.count.needs_status(),
        }
    }

    #[inline(always)]
    pub(super) fn checks<'a>(&'a self, matches: &'a [Match]) -> Checks<'a> {
        matches.iter().map(|found| self.check(found)).collect()
    }
}

impl CheckedRule {
    /// Runs the hooks that follow the conditions, and says whether the rule applies.
    #[inline(always)]
    fn fill(&self, request: &Parts, found: &mut Match) -> Result<bool, Refusal> {
        let Self { limit, options } = self;
        match (options.key.fill(request, &mut found.key), options.on_missing_key) {
            (Ok(true), _) | (Ok(false), OnMissingKey::Share) => {}
            (Ok(false), OnMissingKey::Reject) if !limit.shadow => {
                return Err(Refusal::MissingKey(limit.name.clone()));
            }
            (Err(NoPeer), _) if !limit.shadow => return Err(Refusal::NoPeer),
            _ => return Ok(false),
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
}

/// Rules that can be replaced while requests read them.
///
/// Reading a swappable pointer costs as much as a lock, so a layer pays for that only once its
/// rules have been replaced.
#[derive(Default)]
pub(super) struct Replaceable {
    first: Arc<Rules>,
    replacement: OnceLock<ArcSwap<Rules>>,
}

pub(super) enum Loaded<'a> {
    First(&'a Arc<Rules>),
    Replacement(Guard<Arc<Rules>>),
}

impl Replaceable {
    pub(super) fn new(rules: Rules) -> Self {
        Self { first: Arc::new(rules), replacement: OnceLock::new() }
    }

    #[inline]
    pub(super) fn load(&self) -> Loaded<'_> {
        match self.replacement.get() {
            None => Loaded::First(&self.first),
            Some(replacement) => Loaded::Replacement(replacement.load()),
        }
    }

    pub(super) fn replace(&self, rules: Rules) {
        self.replacement.get_or_init(|| self.first.clone().into()).store(Arc::new(rules));
    }
}

impl Deref for Loaded<'_> {
    type Target = Arc<Rules>;

    #[inline]
    fn deref(&self) -> &Arc<Rules> {
        match self {
            Self::First(rules) => rules,
            Self::Replacement(rules) => rules,
        }
    }
}
