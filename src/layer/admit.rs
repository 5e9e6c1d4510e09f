//! From the limiter's answers to what happens to a request.

use http::request::Parts;

use super::config::Config;
use super::counting::{Counted, Counting};
use super::rules::{Match, Rules};
use crate::counter::{self, Check, Status};
use crate::decision::Denial;
use crate::limiter::Admission;
use crate::response::{QuotaHeaders, Refusal};

/// A request's matches, the check that each makes, and the status that each got.
pub(super) struct Answered<'a> {
    pub(super) rules: &'a Rules,
    pub(super) matches: &'a [Match],
    pub(super) checks: &'a [Check<'a>],
    pub(super) statuses: &'a [Status],
}

/// What is left to do when the inner service has answered an admitted request.
#[derive(Default)]
pub(super) struct AfterResponse {
    pub(super) headers: QuotaHeaders,
    pub(super) counting: Option<Box<Counting>>,
}

impl Answered<'_> {
    #[inline(always)]
    pub(super) fn admit(
        &self,
        config: &Config,
        request: &mut Parts,
    ) -> Result<AfterResponse, Refusal> {
        let Self { checks, statuses, .. } = *self;
        if !counter::admits(statuses) {
            return Err(Refusal::Denied(Denial::new(config.limiter.conclude(checks, statuses))));
        }
        config.limiter.observe(checks, statuses);
        let names = checks.iter().map(|check| &check.limit.name);
        let headers = QuotaHeaders::new(config.style, names.zip(statuses));
        let has_receipts = checks.iter().any(|check| check.wants_receipt);
        let counting = if has_receipts { self.issue_receipts(config, request) } else { None };
        Ok(AfterResponse { headers, counting })
    }

    /// Hands the receipts to the handler, and to the rules that count by status.
    #[inline(never)]
    fn issue_receipts(&self, config: &Config, request: &mut Parts) -> Option<Box<Counting>> {
        let outer = request.extensions.get::<Admission>().cloned();
        let admission = Admission::new(&config.limiter, self.checks, self.statuses, outer);
        let options = || self.matches.iter().map(|found| &self.rules.rule_of(found).options);
        if options().any(|options| options.has_receipt) {
            request.extensions.insert(admission.clone());
        }
        let by_status = options().enumerate().filter(|(_, options)| options.count.needs_status());
        let counted: Vec<_> =
            by_status.map(|(index, rule)| Counted { index, count: rule.count.clone() }).collect();
        (!counted.is_empty()).then(|| Box::new(Counting::new(admission, counted)))
    }
}
