//! Applying settings, and holding direct calls to them.

use std::borrow::Cow;

use super::{Charges, Limiter};
use crate::counter::OwnedCheck;
use crate::error::Error;
use crate::identity::Key;
use crate::limit::{Allowance, Forgiveness, Limit};
use crate::settings::{Resolved, Settings, Table, Tuner};

/// The rest are only returned.
const WARNINGS_LOGGED: usize = 20;

impl Limiter {
    /// Changes limits by name, for this limiter's layers and direct calls alike. The settings replace the
    /// last ones whole, and hold through [`replace_rules`](crate::RateLimitLayer::replace_rules).
    ///
    /// A request is decided by the old settings or by the new, never by a mix, and none waits for this call.
    /// Requests that are waiting for room follow at once. Counters stay. Other replicas change only when they
    /// apply the same settings.
    ///
    /// It logs and returns warnings of what is probably a mistake, such as a name that no limit has, so call
    /// it once the layers are built. Its work grows with the overrides, so for many thousands call it
    /// where blocking is allowed. The [runbook](crate::guide::runbook) shows it in use.
    ///
    /// # Errors
    ///
    /// If there are over 250,000 overrides or 10,000 names, or a key's text is over 1,024 bytes. The old
    /// settings then stay.
    ///
    /// # Example
    ///
    /// ```
    /// use tower_quota::{Limit, Limiter, MemoryBackend, Quota, Settings};
    ///
    /// let api = Limit::new("api", Quota::per_day(10))?;
    /// let limiter = Limiter::builder(MemoryBackend::new()).direct_limits([&api]).build();
    ///
    /// let settings = Settings::default().override_key("api", "ada", Quota::per_day(500), None);
    /// assert!(limiter.apply(&settings)?.is_empty());
    /// assert_eq!(limiter.check_sync(&api, "ada")?.remaining(), Some(499));
    /// assert_eq!(limiter.check_sync(&api, "grace")?.remaining(), Some(9));
    /// # Ok::<(), tower_quota::Error>(())
    /// ```
    pub fn apply(&self, settings: &Settings) -> Result<Vec<String>, Error> {
        let warnings = self.0.tuner.apply(settings, self.clock())?;
        self.0.queues.wake_all();
        tracing::info!(target: "tower_quota", "applied settings: {}", settings.summary());
        for warning in warnings.iter().take(WARNINGS_LOGGED) {
            tracing::warn!(target: "tower_quota", "{warning}");
        }
        Ok(warnings)
    }

    #[inline]
    pub(crate) fn tuner(&self) -> &Tuner {
        &self.0.tuner
    }

    #[inline]
    pub(super) fn resolve(&self, limit: &Limit, key: &Key) -> Resolved {
        resolve(self.0.tuner.table().as_deref().map(AsRef::as_ref), limit, key)
    }

    /// The limit that holds for the key, or `None` if none does.
    #[inline]
    pub(super) fn tuned<'a>(&self, limit: &'a Limit, key: &Key) -> Option<Cow<'a, Limit>> {
        if !self.0.tuner.has_settings() {
            return Some(Cow::Borrowed(limit));
        }
        match self.resolve(limit, key) {
            Resolved::Same => Some(Cow::Borrowed(limit)),
            Resolved::Changed(limit) => Some(Cow::Owned(limit)),
            Resolved::Lifted => None,
        }
    }

    /// The same for a call that is about a counter whether or not it limits. A limit that does not hold is
    /// given as a shadow.
    pub(super) fn tuned_or_lifted<'a>(
        &self,
        limit: &'a Limit,
        key: &Key,
    ) -> (Cow<'a, Limit>, bool) {
        match self.tuned(limit, key) {
            Some(limit) => (limit, false),
            None => (Cow::Owned(limit.clone().shadow()), true),
        }
    }

    /// Brings the limit of an admitted check up to date, for a further charge.
    ///
    /// | If | The charge | Or else it would |
    /// |---|---|---|
    /// | The admission took units, or the key has been raised since | Forgives nothing | Erase what the key has since used under a larger quota |
    /// | The settings have lowered the quota since | Goes under the lower quota | Refill the key's bucket at the old rate |
    ///
    /// After an override has ended, the override's quota stays, so that the next check forgives the charge.
    pub(super) fn retune(&self, OwnedCheck { limit, key, op, .. }: &mut OwnedCheck) {
        if op.take() > 0 {
            limit.forgiveness = Forgiveness::NONE;
        }
        let Resolved::Changed(now) = self.resolve(limit, key) else { return };
        if now.quota.capacity > limit.quota.capacity {
            limit.forgiveness = Forgiveness::NONE;
        }
        let is_lowered = (1..limit.quota.limit).contains(&now.quota.limit);
        if is_lowered && now.quota.counts_with(&limit.quota) && now.forgiveness.is_none() {
            limit.quota = now.quota;
        }
    }

    /// Gives each charge the limit that holds for it, and drops those for which none does.
    #[inline]
    pub(super) fn tune(&self, charges: &mut Charges) {
        if self.0.tuner.has_settings() {
            self.tune_each(charges);
        }
    }

    #[inline(never)]
    fn tune_each(&self, charges: &mut Charges) {
        let Some(table) = self.0.tuner.table() else { return };
        charges.retain(|charge| match resolve(Some(&table), &charge.limit, &charge.key) {
            Resolved::Same => true,
            Resolved::Changed(limit) => {
                charge.limit = limit;
                true
            }
            Resolved::Lifted => false,
        });
    }
}

/// For a limit that is under its key's plan already.
#[inline(always)]
pub(super) fn resolve(table: Option<&Table>, limit: &Limit, key: &Key) -> Resolved {
    match (table.and_then(|table| table.of(limit)), limit.plan()) {
        (Some(tuning), plan) => tuning.resolve(limit, plan, key),
        (None, Allowance::Unlimited) => Resolved::Lifted,
        (None, _) => Resolved::Same,
    }
}
