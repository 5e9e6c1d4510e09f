//! Warns, once, of a rule that works but does not limit as its author meant.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Once};

use http::header::{AUTHORIZATION, COOKIE};
use http::request::Parts;

use super::OnMissingKey;
use super::routes::Routes;
use super::rule::Options;
use crate::identity::Name;
use crate::key::NoPeer;
use crate::limit::Limit;

/// A key that is missing from the first this many requests is taken to be always missing.
const MISSES_TO_WARN: u32 = 100;
/// A request with credentials should have had a key, so its miss counts as this many.
const CREDENTIALED_MISS: u32 = 20;
/// A meter that is left behind by the first this many responses is taken to be never used.
const UNMETERED_TO_WARN: u32 = 20;

#[derive(Debug)]
pub(super) struct Mistakes {
    /// Once it is set, a request with a key costs one load here.
    has_seen_key: AtomicBool,
    misses: AtomicU32,
    no_peer: Once,
    no_prefix: Once,
    /// If the rule is metered.
    meter_watch: Option<Arc<MeterWatch>>,
}

impl Mistakes {
    pub(super) fn new(limit: &Limit, options: &Options) -> Self {
        if !options.exempt_keys.iter().all(|key| options.key.shape.allows(key)) {
            tracing::warn!(
                target: "tower_quota",
                rule = limit.name(),
                "exempt_keys names a key that this rule's extractor never gives, so it is not \
                 exempt; a key keeps its source, so write Key::header(name, value), \
                 Key::bearer_token(token), Key::query(name, value) or an IpAddr, or get it from \
                 Extractor::extract"
            );
        }
        let meter_watch = options.is_metered.then(|| Arc::new(MeterWatch::new(limit)));
        let (no_peer, no_prefix) = (Once::new(), Once::new());
        Self { has_seen_key: false.into(), misses: 0.into(), no_peer, no_prefix, meter_watch }
    }

    /// `None` once there is nothing left to find out.
    pub(super) fn meter_watch(&self) -> Option<Arc<MeterWatch>> {
        self.meter_watch.as_ref().filter(|watch| watch.chances.load(Relaxed) > 0).cloned()
    }

    #[inline]
    pub(super) fn saw_key(&self) {
        if !self.has_seen_key.load(Relaxed) {
            self.has_seen_key.store(true, Relaxed);
        }
    }

    /// For a request that the rule's routes leave out.
    #[inline]
    pub(super) fn saw_other_route(&self, limit: &Limit, routes: &Routes, request: &Parts) {
        if !self.has_seen_key.load(Relaxed)
            && !self.no_prefix.is_completed()
            && let Some(route) = routes.under_a_prefix(request)
        {
            self.no_prefix.call_once(|| {
                tracing::warn!(
                    target: "tower_quota",
                    rule = limit.name(),
                    "this rule has matched no request so far, and does not match the route {route}; \
                     if it is meant to, write its route with the nested router's prefix"
                );
            });
        }
    }

    pub(super) fn saw_no_key(&self, limit: &Limit, action: OnMissingKey, request: &Parts) {
        if self.has_seen_key.load(Relaxed) || self.misses.load(Relaxed) >= MISSES_TO_WARN {
            return;
        }
        let headers = &request.headers;
        let has_credentials = headers.contains_key(AUTHORIZATION)
            || headers.contains_key(COOKIE)
            || headers.contains_key("x-api-key");
        let (weight, effect) = match (action, has_credentials) {
            (OnMissingKey::Share, true) => (CREDENTIALED_MISS, "they all share one counter"),
            (OnMissingKey::Share, false) => (1, "they all share one counter"),
            (OnMissingKey::Skip, true) => (CREDENTIALED_MISS, "it limits nobody"),
            // Skipping says that anonymous requests are expected, and a 400 is not silent.
            (OnMissingKey::Skip, false) | (OnMissingKey::Reject, _) => return,
        };
        let before = self.misses.fetch_add(weight, Relaxed);
        if before < MISSES_TO_WARN && before + weight >= MISSES_TO_WARN {
            tracing::warn!(
                target: "tower_quota",
                rule = limit.name(),
                "no request so far has had this rule's key, so {effect}; if authentication \
                 supplies the key, put that layer outside the limiter (in axum, add it later), and \
                 check the extension's type or the header's name"
            );
        }
    }

    #[cold]
    pub(super) fn saw_no_peer(&self, limit: &Limit) {
        let report =
            || tracing::error!(target: "tower_quota", rule = limit.name(), "{}", NoPeer::ADVICE);
        self.no_peer.call_once(report);
    }
}

/// Notices a metered rule whose meter no handler takes, as when its name is misspelt.
#[derive(Debug)]
pub(super) struct MeterWatch {
    rule: Name,
    /// The responses that may still leave it behind before the warning. 0 ends the watch.
    chances: AtomicU32,
}

impl MeterWatch {
    fn new(limit: &Limit) -> Self {
        Self { rule: limit.name.clone(), chances: UNMETERED_TO_WARN.into() }
    }

    pub(super) fn saw_taken(&self) {
        self.chances.store(0, Relaxed);
    }

    pub(super) fn saw_left_behind(&self) {
        if self.chances.fetch_update(Relaxed, Relaxed, |chances| chances.checked_sub(1)) == Ok(1) {
            tracing::warn!(
                target: "tower_quota",
                rule = self.rule.as_str(),
                "no handler so far has taken this metered rule's meter, so it counts only the \
                 estimates; before the handler responds, call Admission::take_meter with the \
                 rule's exact name"
            );
        }
    }
}
