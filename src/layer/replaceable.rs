//! Rules that can be replaced while requests read them.

use std::sync::{Arc, Mutex, Once, PoisonError};

use arc_swap::{ArcSwap, Guard};

use super::rules::Rules;
use crate::limiter::{Claim, Limiter};

/// Rules that have been replaced are freed with the last request that uses them.
pub(super) struct Replaceable {
    current: ArcSwap<Rules>,
    claim: Mutex<Option<Claim>>,
    /// Completed without a warning once the layer has been given rules.
    no_rules: Once,
}

impl Replaceable {
    pub(super) fn new(rules: Rules, limiter: &Limiter) -> Self {
        let (claim, no_rules) = (Mutex::new(Some(claim(&rules, limiter))), Once::new());
        if !rules.is_empty() {
            no_rules.call_once(|| ());
        }
        Self { current: ArcSwap::from_pointee(rules), claim, no_rules }
    }

    #[inline]
    pub(super) fn load(&self) -> Guard<Arc<Rules>> {
        self.current.load()
    }

    pub(super) fn replace(&self, rules: Rules, limiter: &Limiter) {
        // Replacing the rules with none is how a layer is turned off, and is no mistake.
        self.no_rules.call_once(|| ());
        let mut held = self.claim.lock().unwrap_or_else(PoisonError::into_inner);
        // The old claim goes first, or a change of quota would clash with it.
        *held = None;
        *held = Some(claim(&rules, limiter));
        let replaced = self.current.swap(Arc::new(rules));
        // Freeing their hooks runs the application's code, which must not be under the lock.
        drop(held);
        drop(replaced);
    }

    pub(super) fn warn_if_never_given_any(&self) {
        self.no_rules.call_once(|| {
            tracing::warn!(
                target: "tower_quota",
                "a layer with no rules is serving requests, and limits nobody; add a `rule` to its \
                 builder, or call `replace_rules([])` if it is meant to be off"
            );
        });
    }
}

fn claim(rules: &Rules, limiter: &Limiter) -> Claim {
    limiter.claim(rules.limits(), rules.declare(limiter))
}
