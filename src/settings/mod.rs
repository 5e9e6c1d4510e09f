//! Data that tunes the limits which code defines.
//!
//! [`Settings`] are the application's [`document`]. Applying them makes a [`table`], which the [`tuner`]
//! swaps in and requests read. The [`review`] says what in them is probably a mistake.

#[cfg(feature = "serde")]
mod document;
mod mode;
mod overrides;
mod review;
mod table;
mod tuner;

use std::collections::BTreeMap;
use std::{fmt, time::SystemTime};

pub use mode::Mode;
pub(crate) use review::{Declaration, KnownLimit};
pub(crate) use table::{Resolved, Table, Tuning};
pub(crate) use tuner::Tuner;

use crate::clock::{self, Micros};
use crate::error::{Error, quoted};
use crate::identity::KeyOrId;
use crate::limit::{Allowance, MAX_LIMITS};

/// In one document, over all of its limits.
const MAX_OVERRIDES: usize = 250_000;
const MAX_NAMES: usize = 10_000;
/// Of a key's text form. A longer key is named by its id.
const MAX_KEY_BYTES: usize = 1_024;

/// Changes to limits, by name, for [`Limiter::apply`](crate::Limiter::apply). The default changes nothing.
///
/// With the `serde` feature they read and write the [document](crate::guide::runbook#the-settings) that the
/// runbook describes. `Debug` shows no key.
///
/// ```
/// use std::time::{Duration, UNIX_EPOCH};
/// use tower_quota::{Key, Mode, Quota, Settings};
///
/// let new_year = UNIX_EPOCH + Duration::from_secs(1_798_761_600);
/// let in_code = Settings::default()
///     .quota("api", Quota::per_hour(200))
///     .mode("api", Mode::Shadow)
///     .override_key("api", Key::header("x-tenant", "acme"), Quota::per_hour(5_000), Some(new_year));
///
/// let in_json = r#"{ "api": { "quota": "200/hour", "mode": "shadow", "overrides": [
///     { "key": "header:x-tenant:acme", "quota": "5000/hour", "until": "2027-01-01T00:00:00Z" } ] } }"#;
/// assert_eq!(in_code, serde_json::from_str(in_json)?);
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use = "settings change nothing until they are applied"]
pub struct Settings {
    limits: BTreeMap<String, LimitSettings>,
}

#[derive(Clone, PartialEq, Eq)]
struct LimitSettings {
    quota: Allowance,
    mode: Option<Mode>,
    /// By the number of the key's id, so that a key and its id are one.
    overrides: BTreeMap<u128, Override>,
}

#[derive(Clone, PartialEq, Eq)]
struct Override {
    key: KeyOrId,
    quota: Allowance,
    until: Option<Micros>,
}

impl Settings {
    /// Replaces the limit's quota, for the keys that have neither an override nor a plan of their own. A
    /// plan comes from [`Rule::quota_from`](crate::Rule::quota_from) or
    /// [`Limit::with_quota`](crate::Limit::with_quota).
    pub fn quota(mut self, limit: &str, quota: impl Into<Allowance>) -> Self {
        self.of(limit).quota = quota.into();
        self
    }

    /// Enforces the limit, makes it a shadow or turns it off, whatever the code says.
    pub fn mode(mut self, limit: &str, mode: Mode) -> Self {
        self.of(limit).mode = Some(mode);
        self
    }

    /// Gives one key this quota, whatever its plan, for good or until the limiter's clock reaches `until`.
    /// A quota of 0 bans the key.
    ///
    /// It replaces the key's earlier override of this limit, and [`Allowance::Default`] only removes that.
    pub fn override_key(
        mut self,
        limit: &str,
        key: impl Into<KeyOrId>,
        quota: impl Into<Allowance>,
        until: Option<SystemTime>,
    ) -> Self {
        let (key, until) = (key.into(), until.map(clock::since_epoch));
        let (overrides, id) = (&mut self.of(limit).overrides, key.id().number());
        match quota.into() {
            Allowance::Default => overrides.remove(&id),
            quota => overrides.insert(id, Override { key, quota, until }),
        };
        self
    }

    fn of(&mut self, limit: &str) -> &mut LimitSettings {
        self.limits.entry(limit.to_owned()).or_default()
    }

    /// For the log. It names the limits that refuse nobody, since nothing else may show that.
    pub(crate) fn summary(&self) -> String {
        let mut text =
            format!("limits: {}, overrides: {}", self.limits.len(), self.override_count());
        let lax = self.limits.iter().filter_map(|(name, limit)| match (limit.mode, limit.quota) {
            (Some(Mode::Off), _) => Some((name, "off")),
            (Some(Mode::Shadow), _) => Some((name, "a shadow")),
            (_, Allowance::Unlimited) => Some((name, "unlimited")),
            _ => None,
        });
        text.extend(lax.take(MAX_LIMITS).map(|(name, how)| format!("; {} is {how}", quoted(name))));
        text
    }

    fn override_count(&self) -> usize {
        self.limits.values().map(|limit| limit.overrides.len()).sum()
    }

    /// A document is held to the same bounds as it is read.
    fn check_bounds(&self) -> Result<(), Error> {
        let invalid = |why| Err(Error::invalid(format!("invalid settings: {why}")));
        if self.limits.len() > MAX_NAMES {
            return invalid(too_many_names());
        }
        if self.override_count() > MAX_OVERRIDES {
            return invalid(too_many_overrides());
        }
        for (name, limit) in &self.limits {
            if let Some(long) = limit.overrides.values().find(|it| is_too_long(&it.key)) {
                let (name, id) = (quoted(name), long.key.id());
                return invalid(format!("in {name}, id:{id}: {}", too_long_a_key()));
            }
        }
        Ok(())
    }
}

fn is_too_long(key: &KeyOrId) -> bool {
    let KeyOrId::Key(key) = key else { return false };
    // No byte of a key takes more than five of text, so most keys need not be written out.
    key.framed().len() > MAX_KEY_BYTES / 5 && key.reveal().len() > MAX_KEY_BYTES
}

fn too_many_names() -> String {
    format!("settings name at most {MAX_NAMES} limits")
}

fn too_many_overrides() -> String {
    format!("settings hold at most {MAX_OVERRIDES} overrides; give plans with `quota_from`")
}

fn too_long_a_key() -> String {
    format!("a key's text is at most {MAX_KEY_BYTES} bytes; name a longer key by its id")
}

impl Default for LimitSettings {
    fn default() -> Self {
        Self { quota: Allowance::Default, mode: None, overrides: BTreeMap::new() }
    }
}

impl fmt::Debug for LimitSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LimitSettings")
            .field("quota", &self.quota)
            .field("mode", &self.mode)
            .field("overrides", &self.overrides.len())
            .finish()
    }
}
