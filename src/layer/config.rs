//! What a layer's services share.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use http::{Response, request::Parts};

use super::rule::Predicate;
use super::rules::{Matches, Replaceable, Rules};
use crate::decision::Denial;
use crate::key::NoPeer;
use crate::limiter::Limiter;
use crate::response::{self, HeaderStyle, Refusal};

type DenialHook = Box<dyn Fn(&Parts, &Denial) -> Response<Bytes> + Send + Sync>;

pub(super) struct Config {
    pub(super) limiter: Limiter,
    pub(super) rules: Replaceable,
    pub(super) skips: Vec<Predicate>,
    pub(super) style: HeaderStyle,
    pub(super) denial_response: Option<DenialHook>,
    has_logged_no_peer: AtomicBool,
}

impl Config {
    pub(super) fn new(limiter: Limiter) -> Self {
        Self {
            limiter,
            rules: Replaceable::default(),
            skips: Vec::new(),
            style: HeaderStyle::default(),
            denial_response: None,
            has_logged_no_peer: AtomicBool::new(false),
        }
    }

    /// Adds a match for each rule that applies to the request.
    #[inline(always)]
    pub(super) fn find_matches(
        &self,
        rules: &Rules,
        request: &Parts,
        matches: &mut Matches,
    ) -> Result<(), Refusal> {
        if self.skips.iter().any(|skip| skip(request)) {
            return Ok(());
        }
        rules.find_matches(request, matches)
    }

    pub(super) fn refuse(&self, refusal: &Refusal, request: &Parts) -> Response<Bytes> {
        if matches!(refusal, Refusal::NoPeer) && !self.has_logged_no_peer.swap(true, Relaxed) {
            tracing::error!(target: "tower_quota", "{}", NoPeer::ADVICE);
        }
        let custom = |denial: &Denial| Some(self.denial_response.as_ref()?(request, denial));
        response::refuse(refusal, &request.headers, self.style, custom)
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("limiter", &self.limiter)
            .field("rules", &*self.rules.load())
            .field("style", &self.style)
            .finish_non_exhaustive()
    }
}
