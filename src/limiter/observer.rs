//! Tells tracing, metrics and the application's hooks about decisions.

use std::fmt;

use crate::clock::Micros;
use crate::decision::{Decision, Outcome};

type Hook = Box<dyn Fn(&Decision) + Send + Sync>;

#[derive(Default)]
pub(super) struct Observer {
    hooks: Vec<Hook>,
    #[cfg(feature = "metrics")]
    meters: super::meters::Meters,
}

impl Observer {
    pub(super) fn add_hook(&mut self, hook: Hook) {
        self.hooks.push(hook);
    }

    #[inline]
    pub(super) fn watches_admissions(&self) -> bool {
        cfg!(feature = "metrics") || !self.hooks.is_empty()
    }

    #[inline]
    pub(super) fn decided(&self, outcomes: &[Outcome], at: Micros) {
        #[cfg(feature = "metrics")]
        self.meters.count(outcomes);
        outcomes.iter().filter(|outcome| outcome.is_denied()).for_each(trace_denial);
        if !self.hooks.is_empty() {
            self.call_hooks(outcomes, at);
        }
    }

    fn call_hooks(&self, outcomes: &[Outcome], at: Micros) {
        let decision = Decision { outcomes: outcomes.into(), at };
        self.hooks.iter().for_each(|hook| hook(&decision));
    }

    pub(super) async fn time_backend<T, E>(
        &self,
        call: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        #[cfg(feature = "metrics")]
        let call = self.meters.time(call);
        call.await
    }
}

/// At debug level, because a flood would otherwise become a flood of log lines.
fn trace_denial(outcome: &Outcome) {
    tracing::debug!(
        target: "tower_quota",
        limit = outcome.name(),
        quota = %outcome.quota(),
        key_id = %outcome.key_id(),
        cost = outcome.cost(),
        retry_after = ?outcome.retry_after(),
        locked_for = ?outcome.locked_for(),
        shadow = outcome.is_shadow(),
        fallback = outcome.is_fallback(),
        "{}",
        if outcome.is_shadow() { "would have denied" } else { "denied" },
    );
}

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Observer").field("hooks", &self.hooks.len()).finish_non_exhaustive()
    }
}
