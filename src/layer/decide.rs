//! A request's way from its head, through the rules and the limiter, to what happens to it.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Response, request::Parts};

use super::after::AfterResponse;
use super::config::Config;
use super::counting::{Counted, Counting};
use super::matches::{Matches, RuleSet, Scratch};
use super::rules::{CheckedRule, Rules};
use crate::clock::Micros;
use crate::counter::{self, Check, Checks, OwnedCheck, Status, Statuses};
use crate::decision::Decision;
use crate::limit::Charge;
use crate::limiter::{Admission, Hold, NeedsBackend, WaitOptions, Waited};
use crate::response::{self, Cause, Refusal};

/// Why a request cannot go to the inner service at once.
pub(super) enum Stop {
    Refused(Refusal),
    Undecided(Undecided),
}

/// A request that a remote backend must decide, or that may have to wait.
pub(super) struct Undecided {
    rules: Arc<Rules>,
    matched: RuleSet,
    question: Question,
}

enum Question {
    ForTheBackend(Vec<OwnedCheck>, NeedsBackend),
    MayWait(Vec<Charge>),
}

type Decided = Result<(Parts, AfterResponse), Response<Bytes>>;
pub(super) type Deciding = BoxFuture<'static, Decided>;

/// Admits the request and fills in `after`, if that takes no waiting.
pub(super) fn at_once(
    config: &Config,
    request: &mut Parts,
    after: &mut AfterResponse,
) -> Result<(), Stop> {
    if config.skips(request) {
        return Ok(());
    }
    let (limiter, rules) = (&config.limiter, config.rules.load());
    let scratch = Scratch::default();
    let mut matches = Matches::default();
    matches.find(&rules, limiter, request, &scratch).map_err(Stop::Refused)?;
    let (checks, matched, may_wait) = (&matches.checks[..], matches.rules, matches.may_wait);
    if checks.is_empty() {
        config.rules.warn_if_never_given_any();
        return Ok(());
    }

    // A request that may wait asks like any other in memory, unless it could pass a waiter. A denial
    // takes nothing, so it can then queue and ask again.
    let mut needs_backend = None;
    if !may_wait || (limiter.is_in_memory() && !limiter.has_waiters_ahead(checks)) {
        let mut statuses = Statuses::new();
        needs_backend = limiter.start(checks, &mut statuses);
        if needs_backend.is_none() && (!may_wait || counter::admits(&statuses)) {
            let answered =
                Answered { rules: &rules, matched, checks, statuses: &statuses, waited: 0 };
            return answered.conclude(config, request, after).map_err(Stop::Refused);
        }
    }
    let question = match needs_backend {
        Some(needs_backend) => Question::ForTheBackend(matches.owned_checks(), needs_backend),
        None => Question::MayWait(matches.charges(&rules, &scratch)),
    };
    Err(Stop::Undecided(Undecided { rules: rules.clone(), matched, question }))
}

impl Undecided {
    pub(super) fn may_wait(&self) -> bool {
        matches!(self.question, Question::MayWait(_))
    }

    pub(super) fn decide(self, config: Arc<Config>, request: Parts) -> Deciding {
        let Self { rules, matched, question } = self;
        match question {
            Question::ForTheBackend(checks, needs_backend) => Box::pin(async move {
                let checks: &Checks<'_> = &checks.iter().map(OwnedCheck::as_check).collect();
                let statuses = &config.limiter.finish(checks, needs_backend).await;
                Answered { rules: &rules, matched, checks, statuses, waited: 0 }
                    .end(&config, request)
            }),
            Question::MayWait(charges) => Box::pin(async move {
                let timeout = response::grpc_timeout(&request.headers).unwrap_or(Micros::MAX);
                let options = |rule: &CheckedRule| WaitOptions {
                    max_wait: rule.options.max_wait.min(timeout),
                    wants_receipt: rule.wants_receipt(),
                };
                let options: Vec<_> = matched.of(&rules).map(options).collect();
                let Waited { tuned, statuses, waited } =
                    config.limiter.ask_waiting(&charges, &options, None).await;
                let (matched, checks) =
                    (tuned.kept(matched.of(&rules)).collect(), &tuned.checks(&options));
                Answered { rules: &rules, matched, checks, statuses: &statuses, waited }
                    .end(&config, request)
            }),
        }
    }
}

/// The rules that apply to a request, the check that each makes, and the status that each got.
#[derive(Clone, Copy)]
struct Answered<'a> {
    rules: &'a Rules,
    matched: RuleSet,
    checks: &'a [Check<'a>],
    statuses: &'a [Status],
    waited: Micros,
}

impl Answered<'_> {
    /// For a request that was not decided at once.
    fn end(self, config: &Config, mut request: Parts) -> Decided {
        let mut after = AfterResponse::new(&config.renderer, &request);
        match self.conclude(config, &mut request, &mut after) {
            Ok(()) => Ok((request, after)),
            Err(refusal) => Err(config.renderer.refuse(&refusal, &request)),
        }
    }

    #[inline(always)]
    fn conclude(
        self,
        config: &Config,
        request: &mut Parts,
        after: &mut AfterResponse,
    ) -> Result<(), Refusal> {
        let Self { checks, statuses, waited, .. } = self;
        let concluded = config.limiter.conclude(checks, statuses, waited);
        if let Some(hold) = concluded.map_err(|denial| Refusal(Cause::Denied(denial)))? {
            // The response keeps the units in flight, and the handler may keep them longer.
            after.extras().hold = Some(hold.clone());
            let outer = request.extensions.remove::<Hold>();
            request.extensions.insert(hold.and(outer));
        }
        after.headers.describe(checks.iter().map(|check| &check.limit.name).zip(statuses));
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

    /// Hands the receipts to the handler, and to the rules that count by the response.
    #[inline(never)]
    fn issue_receipts(self, config: &Config, request: &mut Parts) -> Option<Box<Counting>> {
        let admission =
            Admission::new(&config.limiter, self.checks, self.statuses, self.waited, None);
        let rules = self.matched.of(self.rules);
        if rules.clone().any(|rule| rule.options.has_receipt) {
            admission.take_the_place_of(request.extensions.insert(admission.clone()));
        }
        let by_response = rules.enumerate().filter(|(_, rule)| rule.options.count.needs_response());
        let counted: Vec<_> = by_response.map(|(index, rule)| Counted::new(index, rule)).collect();
        (!counted.is_empty()).then(|| Box::new(Counting::new(admission, counted)))
    }
}
