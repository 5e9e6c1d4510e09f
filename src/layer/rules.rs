//! A layer's rules once they are checked.

use std::collections::HashSet;
use std::ops::Deref;

use super::mistakes::Mistakes;
use super::rule::{Options, Rule};
use crate::error::{Error, quoted};
use crate::limit::{Allowance, Limit, MAX_LIMITS};
use crate::limiter::Limiter;
use crate::settings::{Declaration, KnownLimit};

#[derive(Debug, Default)]
pub(super) struct Rules(Vec<CheckedRule>);

#[derive(Debug)]
pub(super) struct CheckedRule {
    /// Among the layer's rules.
    pub(super) position: usize,
    /// Numbers the layer's distinct extractors, so that rules with the same one share its key.
    pub(super) extractor: usize,
    pub(super) limit: Limit,
    pub(super) options: Options,
    pub(super) mistakes: Mistakes,
}

impl CheckedRule {
    #[inline]
    pub(super) fn wants_receipt(&self) -> bool {
        self.options.has_receipt || self.options.count.needs_response()
    }
}

impl Rules {
    pub(super) fn new(rules: impl IntoIterator<Item = Rule>) -> Result<Self, Error> {
        let rules: Vec<_> = rules.into_iter().take(MAX_LIMITS + 1).collect();
        if rules.len() > MAX_LIMITS {
            return Err(Error::invalid(format!(
                "a layer has at most {MAX_LIMITS} rules; let one rule vary with `quota_from`"
            )));
        }
        let (mut names, mut checked) = (HashSet::new(), Vec::<CheckedRule>::new());
        for (position, Rule { limit, options }) in rules.into_iter().enumerate() {
            // However the limit came by its quota, that is the rule's own, and no key's plan.
            let limit = limit?.under(Allowance::Default);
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
            let extractor = match checked.iter().find(|it| it.options.key.is_same_as(&options.key))
            {
                Some(earlier) => earlier.extractor,
                None => checked.iter().map(|it| it.extractor + 1).max().unwrap_or(0),
            };
            let mistakes = Mistakes::new(&limit, &options);
            checked.push(CheckedRule { position, extractor, limit, options, mistakes });
        }
        Ok(Self(checked))
    }

    pub(super) fn declare(&self, limiter: &Limiter) -> Declaration {
        let known =
            |rule: &CheckedRule| KnownLimit::new(&rule.limit, rule.options.key.shape.clone());
        limiter.tuner().declare(self.iter().map(known))
    }

    pub(super) fn limits(&self) -> impl Iterator<Item = &Limit> {
        self.iter().map(|rule| &rule.limit)
    }
}

impl Deref for Rules {
    type Target = [CheckedRule];

    fn deref(&self) -> &[CheckedRule] {
        &self.0
    }
}
