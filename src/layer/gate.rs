//! What a layer's services share, and the steps before and after the limiter decides.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::{Response, request::Parts};

use super::Rule;
use super::rule::{Outcomes, Predicate};
use super::tally::{Counted, Tally};
use crate::clock::Micros;
use crate::decision::{self, Decision, Denial};
use crate::key::NoPeer;
use crate::limiter::{Admission, Limiter};
use crate::response::{self, HeaderStyle, QuotaHeaders, Refusal};

type DenialHook = Box<dyn Fn(&Parts, &Denial) -> Response<Bytes> + Send + Sync>;

pub(super) struct Gate {
    pub(super) limiter: Limiter,
    pub(super) rules: ArcSwap<Vec<Rule>>,
    pub(super) skips: Vec<Predicate>,
    pub(super) style: HeaderStyle,
    pub(super) denial_response: Option<DenialHook>,
    has_logged_no_peer: AtomicBool,
}

/// What the rules ask of one request.
#[derive(Default)]
pub(super) struct Plan {
    pub(super) outcomes: Outcomes,
    /// The outcomes whose rules count by status.
    counted: Vec<Counted>,
    /// The indices of the outcomes whose receipts the handler may take.
    offered: Vec<usize>,
}

/// What is left to do when the inner service has answered.
#[derive(Default)]
pub(super) struct Epilogue {
    pub(super) headers: QuotaHeaders,
    pub(super) tally: Option<Box<Tally>>,
}

impl Gate {
    pub(super) fn new(limiter: Limiter) -> Self {
        Self {
            limiter,
            rules: ArcSwap::default(),
            skips: Vec::new(),
            style: HeaderStyle::default(),
            denial_response: None,
            has_logged_no_peer: AtomicBool::new(false),
        }
    }

    /// Fills in an empty plan, which is too large to return cheaply.
    #[inline]
    pub(super) fn plan(&self, request: &Parts, plan: &mut Plan) -> Result<(), Refusal> {
        if self.skips.iter().any(|skip| skip(request)) {
            return Ok(());
        }
        for rule in self.rules.load().iter() {
            let index = plan.outcomes.len();
            if !rule.plan(request, &mut plan.outcomes)? {
                continue;
            }
            if rule.count.needs_status() {
                plan.counted.push(Counted { index, count: rule.count.clone() });
            }
            if rule.has_receipt {
                plan.offered.push(index);
            }
        }
        Ok(())
    }

    /// Acts on a plan that the limiter has decided.
    #[inline]
    pub(super) fn conclude(
        &self,
        plan: &mut Plan,
        at: Micros,
        request: &mut Parts,
    ) -> Result<Epilogue, Refusal> {
        self.limiter.observe(&plan.outcomes, at);
        if !decision::admits(&plan.outcomes) {
            return Err(Refusal::Denied(Denial::new(plan.take_decision(at))));
        }
        let headers = QuotaHeaders::new(self.style, &plan.outcomes, at);
        let has_receipts = !plan.counted.is_empty() || !plan.offered.is_empty();
        let tally = if has_receipts { self.issue_receipts(plan, at, request) } else { None };
        Ok(Epilogue { headers, tally })
    }

    fn issue_receipts(
        &self,
        plan: &mut Plan,
        at: Micros,
        request: &mut Parts,
    ) -> Option<Box<Tally>> {
        let decision = plan.take_decision(at);
        let Plan { counted, offered, .. } = plan;
        let is_wanted =
            |index| offered.contains(&index) || counted.iter().any(|c| c.index == index);
        let outer = request.extensions.get::<Admission>().cloned();
        let admission = Admission::new(&self.limiter, decision, is_wanted, outer);
        if !offered.is_empty() {
            request.extensions.insert(admission.clone());
        }
        (!counted.is_empty()).then(|| Box::new(Tally::new(admission, std::mem::take(counted))))
    }

    pub(super) fn refuse(&self, refusal: &Refusal, request: &Parts) -> Response<Bytes> {
        if matches!(refusal, Refusal::NoPeer) && !self.has_logged_no_peer.swap(true, Relaxed) {
            tracing::error!(target: "tower_quota", "{}", NoPeer::ADVICE);
        }
        let custom = |denial: &Denial| Some(self.denial_response.as_ref()?(request, denial));
        response::refuse(refusal, &request.headers, self.style, custom)
    }
}

impl Plan {
    pub(super) fn take_decision(&mut self, at: Micros) -> Decision {
        Decision { outcomes: self.outcomes.drain(..).collect(), at }
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate")
            .field("limiter", &self.limiter)
            .field("rules", &self.rules.load())
            .field("style", &self.style)
            .finish_non_exhaustive()
    }
}
