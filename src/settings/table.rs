//! Settings in the form that requests read.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::overrides::{Overrides, Standing};
use super::review::starts_a_fresh_counter;
use super::{LimitSettings, MAX_OVERRIDES, Mode, Settings};
use crate::clock::{Clock, Micros};
use crate::identity::{Key, Name};
use crate::limit::{Allowance, Forgiveness, Limit, OnFailure};
use crate::quota::Quota;

/// It never changes, so a request that reads one table sees one document.
#[derive(Default)]
pub(crate) struct Table(HashMap<Name, Tuning, foldhash::fast::RandomState>);

/// What the settings say of one limit.
pub(crate) struct Tuning {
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
        // No limit can have a name that is not valid, and the review has said so.
        let named =
            settings.limits.iter().filter_map(|(name, it)| Some((Name::new(name).ok()?, it)));
        let dropped = self.0.keys().filter(|name| !settings.limits.contains_key(name.as_str()));
        let tuning = |(name, limit): (Name, &LimitSettings)| {
            let before = self.0.get(&name).map_or(&no_overrides, |it| &it.overrides);
            let overrides = before.followed_by(&limit.overrides, now, &mut room);
            let (quota, mode, clock) = (limit.quota, limit.mode, clock.clone());
            let has_warned = has_warned(name.as_str()).into();
            let is_needed = quota != Allowance::Default || mode.is_some() || !overrides.is_empty();
            is_needed.then_some((name, Tuning { quota, mode, overrides, clock, has_warned }))
        };
        Self(named.chain(dropped.map(|name| (name.clone(), &nothing))).filter_map(tuning).collect())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(crate) fn of(&self, limit: &Limit) -> Option<&Tuning> {
        self.0.get(&limit.name)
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
    #[inline]
    pub(crate) fn resolve(&self, limit: &Limit, plan: Allowance, key: &Key) -> Resolved {
        let standing = self.standing(key);
        let is_untouched = standing.is_none()
            && (self.quota, self.mode) == (Allowance::Default, None)
            && plan == Allowance::Default;
        if is_untouched { Resolved::Same } else { self.change(limit, plan, standing) }
    }

    /// When the key's quota will change by itself.
    pub(crate) fn changes_at(&self, key: &Key) -> Option<Micros> {
        self.standing(key)?.until
    }

    #[inline]
    fn standing(&self, key: &Key) -> Option<Standing> {
        Some(self.overrides.find(key)?.standing(|| self.clock.now()))
    }

    fn change(&self, limit: &Limit, plan: Allowance, standing: Option<Standing>) -> Resolved {
        use Allowance::{Default, Unlimited};

        let (own, ended) = standing.map_or((Default, None), |it| (it.quota, it.ended));
        let in_code = if let Allowance::Quota(plan) = plan { plan } else { limit.quota };
        let set = match (own, plan) {
            _ if self.is_off() => Unlimited,
            (Default, Default) => self.quota,
            (Default, Unlimited) => Unlimited,
            (own, _) => own,
        };
        let mut limit = match set {
            Unlimited => return Resolved::Lifted,
            Default => limit.clone().with_quota(in_code),
            Allowance::Quota(Quota { limit: 0, .. }) => ban(limit, in_code),
            Allowance::Quota(quota) => {
                if !quota.counts_with(&in_code) {
                    self.warn_of_fresh_counter(limit, &in_code, &quota);
                }
                limit.clone().with_quota(quota.on_calendar_of(&in_code))
            }
        };
        limit.shadow = self.is_shadow(&limit);
        let forgiveness = ended.map_or(Forgiveness::NONE, |it| it.forgiveness(&limit.quota));
        limit.forgiveness = limit.forgiveness.and(forgiveness);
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
fn ban(limit: &Limit, mut quota: Quota) -> Limit {
    (quota.limit, quota.capacity) = (0, 0);
    Limit { lockout: 0, prefetch_millis: 0, ..limit.clone() }
        .with_quota(quota)
        .on_failure(OnFailure::local())
}
