//! Tells tracing, metrics and the application's hooks about decisions.

use std::{borrow::Borrow, fmt};

use tracing::Level;

use super::Limiter;
use crate::backend::remote::Answers;
use crate::clock::Micros;
use crate::counter::{Check, Status};
use crate::decision::{Decision, Outcome};
use crate::top_keys::{TopKey, TopKeys};

type Hook = Box<dyn Fn(&Decision) + Send + Sync>;

#[derive(Default)]
pub(super) struct Observer {
    hooks: Vec<Hook>,
    pub(super) top_keys: Option<TopKeys>,
    #[cfg(feature = "metrics")]
    series: super::series::Series,
}

impl Observer {
    pub(super) fn add_hook(&mut self, hook: Hook) {
        self.hooks.push(hook);
    }

    /// Calls `decision` only if someone will read it.
    #[inline(always)]
    #[cfg_attr(not(feature = "metrics"), allow(unused_variables))]
    pub(super) fn decided<D: Borrow<Decision>>(
        &self,
        checks: &[Check<'_>],
        statuses: &[Status],
        decision: impl FnOnce() -> D,
    ) {
        #[cfg(feature = "metrics")]
        self.series.count(checks, statuses);
        let top_keys = self.top_keys.as_ref().filter(|top_keys| top_keys.wants(statuses));
        if top_keys.is_some()
            || !self.hooks.is_empty()
            || (statuses.iter().any(|status| !status.fits) && is_traced())
        {
            self.report(decision().borrow(), top_keys);
        }
    }

    #[cfg_attr(not(feature = "metrics"), allow(unused_variables))]
    pub(super) fn waited(&self, waited: Micros, is_admitted: bool) {
        #[cfg(feature = "metrics")]
        super::series::record_wait(waited, is_admitted);
    }

    #[inline(never)]
    fn report(&self, decision: &Decision, top_keys: Option<&TopKeys>) {
        top_keys.inspect(|top_keys| top_keys.note(decision.outcomes()));
        decision.outcomes().iter().filter(|outcome| outcome.is_denied()).for_each(trace_denial);
        self.hooks.iter().for_each(|hook| hook(decision));
    }

    pub(super) async fn time_backend(&self, call: impl Future<Output = Answers>) -> Answers {
        #[cfg(feature = "metrics")]
        let call = super::series::time(call);
        call.await
    }
}

impl Limiter {
    /// Each limit's 50 most refused keys and its 50 fullest others, over the last five to ten minutes in
    /// this process. The most refused come first, and then the fullest.
    ///
    /// It is empty unless the limiter [keeps them](crate::LimiterBuilder::keep_top_keys). The
    /// [runbook](crate::guide::runbook#who-is-refused) says how exact the counts are.
    ///
    /// ```
    /// use tower_quota::{Limit, Limiter, MemoryBackend, Quota};
    ///
    /// let limiter = Limiter::builder(MemoryBackend::new()).keep_top_keys().build();
    /// let api = Limit::new("api", Quota::per_day(2))?;
    /// for user in ["ada", "grace", "ada", "ada"] {
    ///     let _decision = limiter.check_sync(&api, user)?;
    /// }
    ///
    /// let [first, second] = &limiter.top_keys()[..] else { panic!() };
    /// assert_eq!((&first.key, first.refused), (&"ada".into(), 1));
    /// assert_eq!((&second.key, second.share_used), (&"grace".into(), 0.5));
    /// # Ok::<(), tower_quota::Error>(())
    /// ```
    pub fn top_keys(&self) -> Vec<TopKey> {
        self.0.observer.top_keys.as_ref().map_or_else(Vec::new, TopKeys::list)
    }
}

/// Counts a request in the gauge of waiters while it lives.
pub(super) struct Waiting(());

impl Waiting {
    pub(super) fn start() -> Self {
        #[cfg(feature = "metrics")]
        super::series::add_waiters(1);
        Self(())
    }
}

#[cfg(feature = "metrics")]
impl Drop for Waiting {
    fn drop(&mut self) {
        super::series::add_waiters(-1);
    }
}

fn is_traced() -> bool {
    tracing::enabled!(target: "tower_quota", Level::DEBUG)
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
