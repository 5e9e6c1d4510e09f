//! What a layer's services share.

use std::fmt;
use std::sync::Arc;

use http::request::Parts;

use super::replaceable::Replaceable;
use super::rule::Predicate;
use crate::limiter::Limiter;
use crate::response::Renderer;

pub(super) struct Config {
    pub(super) limiter: Limiter,
    pub(super) rules: Replaceable,
    pub(super) skips: Vec<Predicate>,
    /// Shared with the responses that still need its hooks.
    pub(super) renderer: Arc<Renderer>,
}

impl Config {
    #[inline]
    pub(super) fn skips(&self, request: &Parts) -> bool {
        self.skips.iter().any(|skip| skip(request))
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("limiter", &self.limiter)
            .field("rules", &*self.rules.load())
            .field("style", &self.renderer.style)
            .finish_non_exhaustive()
    }
}
