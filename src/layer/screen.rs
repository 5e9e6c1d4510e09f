//! A request's way from its head, through the rules and the limiter, to what happens to it.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Response, request::Parts};

use super::after::AfterResponse;
use super::config::Config;
use super::counting::{Counted, Counting};
use super::plain;
use super::rules::{Match, Matches, Rules};
use crate::clock::Micros;
use crate::counter::{self, Check, Status, Statuses};
use crate::decision::{Decision, Denial};
use crate::limiter::{Admission, Hold, Unasked};
use crate::response::{self, Cause, Refusal};

/// Why a request cannot go to the inner service at once.
pub(super) enum Stop {
    Refused(Refusal),
    Undecided(Undecided),
}

/// A request that a remote backend must decide, or that may have to wait.
pub(super) struct Undecided {
    rules: Arc<Rules>,
    matches: Vec<Match>,
    /// `None` if it may wait, and has not asked yet.
    unasked: Option<Unasked>,
}

pub(super) type Deciding = BoxFuture<'static, Result<(Parts, AfterResponse), Response<Bytes>>>;

/// Admits the request and fills in `after`, if that takes no waiting.
pub(super) fn at_once(
    config: &Config,
    request: &mut Parts,
    after: &mut AfterResponse,
) -> Result<(), Box<Stop>> {
    if config.skips(request) {
        return Ok(());
    }
    match (config.rules.plain(), config.limiter.memory_backend()) {
        (Some(rule), Some(memory)) if after.has_no_extras() => {
            plain::at_once(config, rule, memory, request, after)
        }
        _ => under_any_rules(config, &config.rules.load(), request, after),
    }
}

#[inline(never)]
fn under_any_rules(
    config: &Config,
    rules: &Arc<Rules>,
    request: &mut Parts,
    after: &mut AfterResponse,
) -> Result<(), Box<Stop>> {
    let mut matches = Matches::new();
    rules.find_matches(request, &mut matches).map_err(refused)?;
    if matches.is_empty() {
        config.rules.warn_if_never_given_any();
        return Ok(());
    }
    let mut unasked = None;
    if matches.iter().all(|found| rules.rule_of(found).options.max_wait == 0) {
        let (checks, mut statuses) = (rules.checks(&matches), Statuses::new());
        unasked = config.limiter.start(&checks, &mut statuses);
        if unasked.is_none() {
            return Answered {
                rules,
                matches: &matches,
                checks: &checks,
                statuses: &statuses,
                waited: 0,
            }
            .admit(config, request, after)
            .map_err(refused);
        }
    }
    let undecided = Undecided { rules: rules.clone(), matches: matches.into_vec(), unasked };
    Err(Box::new(Stop::Undecided(undecided)))
}

#[cold]
pub(super) fn denial(
    config: &Config,
    checks: &[Check<'_>],
    statuses: &[Status],
    waited: Micros,
) -> Refusal {
    Refusal(Cause::Denied(Denial::new(config.limiter.conclude(checks, statuses, waited))))
}

#[cold]
pub(super) fn refused(refusal: Refusal) -> Box<Stop> {
    Box::new(Stop::Refused(refusal))
}

impl Undecided {
    pub(super) fn may_wait(&self) -> bool {
        self.unasked.is_none()
    }

    pub(super) fn decide(self, config: Arc<Config>, mut request: Parts) -> Deciding {
        Box::pin(async move {
            let (rules, matches) = (&*self.rules, &self.matches[..]);
            let checks = rules.checks(matches);
            let (statuses, waited) = match self.unasked {
                Some(unasked) => (config.limiter.finish(&checks, unasked).await, 0),
                None => {
                    let timeout = response::grpc_timeout(&request.headers).unwrap_or(Micros::MAX);
                    let max_wait = |found| rules.rule_of(found).options.max_wait.min(timeout);
                    let max_waits: Vec<_> = matches.iter().map(max_wait).collect();
                    let (statuses, waited) =
                        Box::pin(config.limiter.ask_waiting(&checks, &max_waits)).await;
                    (statuses.into(), waited)
                }
            };
            let mut after = AfterResponse::new(&config.renderer, &request);
            let answered =
                Answered { rules, matches, checks: &checks, statuses: &statuses, waited };
            match answered.admit(&config, &mut request, &mut after) {
                Ok(()) => Ok((request, after)),
                Err(refusal) => Err(config.renderer.refuse(&refusal, &request)),
            }
        })
    }
}

/// A request's matches, the check that each makes, and the status that each got.
#[derive(Clone, Copy)]
struct Answered<'a> {
    rules: &'a Rules,
    matches: &'a [Match],
    checks: &'a [Check<'a>],
    statuses: &'a [Status],
    waited: Micros,
}

impl Answered<'_> {
    #[inline(always)]
    fn admit(
        self,
        config: &Config,
        request: &mut Parts,
        after: &mut AfterResponse,
    ) -> Result<(), Refusal> {
        let Self { checks, statuses, waited, .. } = self;
        if !counter::admits(statuses) {
            return Err(denial(config, checks, statuses, waited));
        }
        if checks.iter().any(|check| check.quota().is_in_flight()) {
            self.hold(config, request, after);
        }
        config.limiter.observe(checks, statuses, waited);
        let names = checks.iter().map(|check| &check.limit.name);
        after.headers.describe(names.zip(statuses));
        if config.renderer.headers_from.is_some() {
            after.extras().decision = Some(Decision::new(checks, statuses, waited));
        }
        if checks.iter().any(|check| check.wants_receipt)
            && let Some(counting) = self.issue_receipts(config, request)
        {
            after.extras().counting = Some(counting);
        }
        Ok(())
    }

    /// Keeps the units in flight for the response, and lets the handler keep them longer.
    #[inline(never)]
    fn hold(self, config: &Config, request: &mut Parts, after: &mut AfterResponse) {
        if let Some(hold) = Hold::new(&config.limiter, self.checks, self.statuses) {
            after.extras().hold = Some(hold.clone());
            let outer = request.extensions.remove::<Hold>();
            request.extensions.insert(hold.and(outer));
        }
    }

    /// Hands the receipts to the handler, and to the rules that count by status.
    #[inline(never)]
    fn issue_receipts(self, config: &Config, request: &mut Parts) -> Option<Box<Counting>> {
        let outer = request.extensions.get::<Admission>().cloned();
        let admission =
            Admission::new(&config.limiter, self.checks, self.statuses, self.waited, outer, None);
        let rules = || self.matches.iter().map(|found| self.rules.rule_of(found));
        if rules().any(|rule| rule.options.has_receipt) {
            request.extensions.insert(admission.clone());
        }
        let by_status = rules().enumerate().filter(|(_, rule)| rule.options.count.needs_status());
        let counted: Vec<_> = by_status.map(|(index, rule)| Counted::new(index, rule)).collect();
        (!counted.is_empty()).then(|| Box::new(Counting::new(admission, counted)))
    }
}
