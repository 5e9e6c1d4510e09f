//! Rules that can be replaced while requests read them.

use std::ops::Deref;
use std::sync::{Arc, Mutex, Once, OnceLock, PoisonError};

use arc_swap::{ArcSwap, Guard};

use super::rules::{CheckedRule, Rules};
use crate::limiter::{Claim, Limiter};

/// Reading a swappable pointer costs as much as a lock, so a layer pays for that only once its
/// rules have been replaced.
pub(super) struct Replaceable {
    first: Arc<Rules>,
    replacement: OnceLock<ArcSwap<Rules>>,
    claim: Mutex<Claim>,
    no_rules: Once,
}

pub(super) enum Loaded<'a> {
    First(&'a Arc<Rules>),
    Replacement(Guard<Arc<Rules>>),
}

impl Replaceable {
    pub(super) fn new(rules: Rules, limiter: &Limiter) -> Self {
        let claim = Mutex::new(limiter.claim(rules.limits()));
        Self { first: Arc::new(rules), replacement: OnceLock::new(), claim, no_rules: Once::new() }
    }

    #[inline]
    pub(super) fn load(&self) -> Loaded<'_> {
        match self.replacement.get() {
            None => Loaded::First(&self.first),
            Some(replacement) => Loaded::Replacement(replacement.load()),
        }
    }

    /// The first rules' [plain](Rules::plain) one, until they are replaced.
    #[inline]
    pub(super) fn plain(&self) -> Option<&CheckedRule> {
        self.first.plain().filter(|_| self.replacement.get().is_none())
    }

    pub(super) fn replace(&self, rules: Rules, limiter: &Limiter) {
        let mut claim = self.claim.lock().unwrap_or_else(PoisonError::into_inner);
        // The old claim goes first, or a change of quota would clash with it.
        *claim = Claim::default();
        *claim = limiter.claim(rules.limits());
        self.replacement.get_or_init(|| self.first.clone().into()).store(Arc::new(rules));
    }

    /// Replacing the rules with none is how a layer is turned off, and is no mistake.
    pub(super) fn warn_if_never_given_any(&self) {
        if self.first.limits().next().is_none() && self.replacement.get().is_none() {
            self.no_rules.call_once(|| {
                tracing::warn!(
                    target: "tower_quota",
                    "a layer with no rules is serving requests, and limits nobody; add a `rule` to \
                     its builder, or call `replace_rules([])` if it is meant to be off"
                );
            });
        }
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
