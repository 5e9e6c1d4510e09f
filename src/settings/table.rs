//! Settings in the form that requests read.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::overrides::{Entry, Overrides};
use super::review::starts_a_fresh_counter;
use super::{LimitSettings, MAX_OVERRIDES, Mode, Settings};
use crate::clock::{Clock, Micros};
use crate::identity::{Key, Name};
use crate::limit::{Allowance, Limit, OnFailure};
use crate::quota::Quota;

/// It never changes, so a request that reads one table sees one document. It is keyed by
/// [`hash_of_name`](crate::identity::Fingerprint::hash_of_name).
#[derive(Default)]
pub(crate) struct Table(HashMap<u64, Tuning, foldhash::fast::RandomState>);

/// What the settings say of one limit.
pub(crate) struct Tuning {
    name: Name,
    quota: Allowance,
    mode: Option<Mode>,
    overrides: Overrides,
    clock: Clock,
    has_warned: AtomicBool,
}

/// The limit that a request is held to.
pub(crate) enum Resolved {
    /// The one that it was asked about.
    Same,
    Changed(Limit),
    /// None: the limit is off, or the key is unlimited.
    Lifted,
}

impl Table {
    /// The table of `settings`, with the overrides of `self` that they end. `has_warned` says for which
    /// names a fresh counter has been reported.
    pub(super) fn followed_by(
        &self,
        settings: &Settings,
        clock: &Clock,
        has_warned: impl Fn(&str) -> bool,
    ) -> Self {
        let (now, mut room) = (clock.now(), MAX_OVERRIDES);
        let (nothing, no_overrides) = (LimitSettings::default(), Overrides::default());
        let named = settings.limits.iter().map(|(name, limit)| (name.as_str(), limit));
        let before = self.0.values().map(|tuning| tuning.name.as_str());
        let dropped = before.filter(|&name| !settings.limits.contains_key(name));
        let tuning = |(name, limit): (&str, &LimitSettings)| {
            // No limit can have a name that is not valid, and the review has said so.
            let Limit { name, fingerprint, .. } = Limit::new(name, Quota::per_second(0)).ok()?;
            let (hash, has_warned) = (fingerprint.hash_of_name(), has_warned(name.as_str()).into());
            let before = self.0.get(&hash).map_or(&no_overrides, |it| &it.overrides);
            let overrides = before.followed_by(&limit.overrides, now, &mut room);
            let (quota, mode, clock) = (limit.quota, limit.mode, clock.clone());
            let is_needed = quota != Allowance::Default || mode.is_some() || !overrides.is_empty();
            is_needed.then_some((hash, Tuning { name, quota, mode, overrides, clock, has_warned }))
        };
        Self(named.chain(dropped.map(|name| (name, &nothing))).filter_map(tuning).collect())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(crate) fn of(&self, limit: &Limit) -> Option<&Tuning> {
        self.0.get(&limit.fingerprint.hash_of_name())
    }
}

impl Tuning {
    #[inline]
    pub(crate) fn is_off(&self) -> bool {
        self.mode == Some(Mode::Off)
    }

    #[inline]
    pub(crate) fn is_shadow(&self, limit: &Limit) -> bool {
        self.mode.map_or(limit.shadow, |mode| mode == Mode::Shadow)
    }

    /// An override beats the key's `plan`, which beats the settings' quota, which beats the limit's own.
    #[inline(always)]
    pub(crate) fn resolve(&self, limit: &Limit, plan: Allowance, key: &Key) -> Resolved {
        match (self.overrides.find(key), self.mode, &self.quota, &plan) {
            (None, None, Allowance::Default, Allowance::Default) => Resolved::Same,
            (entry, ..) => self.change(limit, plan, entry),
        }
    }

    /// When the key's quota will change by itself.
    pub(crate) fn changes_at(&self, key: &Key) -> Option<Micros> {
        self.overrides.find(key)?.standing(|| self.clock.now()).until
    }

    fn change(&self, limit: &Limit, plan: Allowance, entry: Option<&Entry>) -> Resolved {
        use Allowance::{Default, Unlimited};

        let standing = entry.map(|entry| entry.standing(|| self.clock.now()));
        let (own, ended) = standing.map_or((Default, None), |it| (it.quota, it.ended));
        let in_code = if let Allowance::Quota(plan) = plan { plan } else { limit.quota };
        let set = match (own, plan) {
            _ if self.is_off() => Unlimited,
            (Default, Default) => self.quota,
            (Default, Unlimited) => Unlimited,
            (own, _) => own,
        };
        let mut limit = limit.clone();
        match set {
            Unlimited => return Resolved::Lifted,
            Default => limit.set_quota(in_code),
            Allowance::Quota(Quota { limit: 0, .. }) => ban(&mut limit, in_code),
            Allowance::Quota(quota) => {
                if !quota.counts_with(&in_code) {
                    self.warn_of_fresh_counter(&limit, &in_code, &quota);
                }
                limit.set_quota(quota.on_calendar_of(&in_code));
            }
        }
        if plan == Default {
            // A quota from the settings is no plan, and gives way if the limit is resolved again.
            limit = limit.under(plan);
        }
        limit.shadow = self.is_shadow(&limit);
        if let Some(ended) = ended {
            limit.forgiveness = limit.forgiveness.and(ended.forgiveness(&limit.quota));
        }
        Resolved::Changed(limit)
    }

    /// The review cannot see plans, nor limits that nobody has declared.
    #[cold]
    fn warn_of_fresh_counter(&self, limit: &Limit, in_code: &Quota, set: &Quota) {
        if !self.has_warned.load(Relaxed) && !self.has_warned.swap(true, Relaxed) {
            let warning = starts_a_fresh_counter(limit.name(), in_code, set);
            tracing::warn!(target: "tower_quota", "{warning}");
        }
    }
}

/// A ban stays on the key's own counter, whatever period it was written with. It starts no lockout that
/// would outlast it, and holds in an outage under every policy, since it takes no count to tell.
fn ban(limit: &mut Limit, mut quota: Quota) {
    (quota.limit, quota.capacity) = (0, 0);
    limit.set_quota(quota);
    (limit.lockout, limit.prefetch_millis, limit.on_failure) = (0, 0, Some(OnFailure::local()));
}
