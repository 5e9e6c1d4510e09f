//! Finds what in valid settings will not do as their author meant.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{LimitSettings, Override, Settings};
use crate::error::quoted;
use crate::identity::{Key, KeyOrId, Name, Shape};
use crate::limit::{Allowance, Limit};
use crate::quota::Quota;

/// How many of the limits a warning names.
const NAMES_SHOWN: usize = 20;

/// A limit that a limiter is known to be asked about.
#[derive(Debug)]
pub(crate) struct KnownLimit {
    name: Name,
    quota: Quota,
    keys: Shape,
}

/// The limiter knows these limits for as long as this is kept.
pub(crate) type Declaration = Arc<[KnownLimit]>;

impl KnownLimit {
    pub(crate) fn new(limit: &Limit, keys: Shape) -> Self {
        Self { name: limit.name.clone(), quota: limit.quota, keys }
    }

    fn may_have(&self, key: &KeyOrId) -> bool {
        let KeyOrId::Key(key) = key else { return true };
        self.keys.allows(key) || *key == Key::missing()
    }
}

#[derive(Default)]
pub(super) struct Review<'a> {
    /// At most one of each kind for each name.
    pub(super) warnings: Vec<String>,
    /// The names for which a fresh counter is among them.
    pub(super) with_fresh_counters: BTreeSet<&'a str>,
}

impl<'a> Review<'a> {
    pub(super) fn of(settings: &'a Settings, declared: &[Declaration]) -> Self {
        let (mut review, known) = (Self::default(), || declared.iter().flat_map(|it| it.iter()));
        for (name, limit) in &settings.limits {
            match &Vec::from_iter(known().filter(|it| it.name.as_str() == name))[..] {
                [] => review.warnings.push(unknown(name, known().map(|it| it.name.as_str()))),
                known => review.check(name, limit, known),
            }
        }
        review
    }

    fn check(&mut self, name: &'a str, limit: &LimitSettings, known: &[&KnownLimit]) {
        let find_quota = |is_wrong: fn(&Quota, &Quota) -> bool| {
            let mut quotas = limit.overrides.values().map(|it| it.quota).chain([limit.quota]);
            quotas.find_map(|quota| match quota {
                Allowance::Quota(set @ Quota { limit: 1.., .. }) => {
                    known.iter().find(|it| is_wrong(&it.quota, &set)).map(|it| (it.quota, set))
                }
                _ => None,
            })
        };
        if let Some((in_code, set)) = find_quota(|in_code, set| !set.counts_with(in_code)) {
            self.warnings.push(starts_a_fresh_counter(name, &in_code, &set));
            self.with_fresh_counters.insert(name);
        }
        if let Some((in_code, set)) = find_quota(drops_a_small_burst) {
            self.warnings.push(format!(
                "in {name:?}, {set} names no burst, so it admits {} at once where {in_code} does \
                 not; add a burst, as in \"{set} burst {}\"",
                set.capacity, in_code.capacity
            ));
        }

        let mut warn_of = |is_wrong: &dyn Fn(&Override) -> bool, why: &str| {
            let mut wrong = limit.overrides.values().filter(|it| is_wrong(it));
            let Some(id) = wrong.next().map(|first| first.key.id()) else { return };
            let others = match wrong.count() {
                0 => String::new(),
                count => format!(" (and {count} more)"),
            };
            self.warnings.push(format!("in {name:?}, the override of id:{id}{others} {why}"));
        };
        warn_of(&|it| it.quota == Allowance::Default, "has no quota, and so changes nothing");
        warn_of(
            &|it| {
                it.until.is_none()
                    && matches!(it.quota, Allowance::Quota(set) if set.exact_end().is_some())
            },
            "never ends, since `until` in a quota only ends its window; give the override a field \"until\"",
        );
        warn_of(
            &|it| !known.iter().any(|known| known.may_have(&it.key)),
            "names a kind of key that the rule never gives, and so changes nothing; a key keeps its \
             source, its parts and its IPv6 prefix, as in header:x-tenant:acme, so copy it from the \
             top keys or from `Key::reveal`",
        );
    }
}

fn drops_a_small_burst(in_code: &Quota, set: &Quota) -> bool {
    in_code.capacity < in_code.limit.min(set.capacity) && set.capacity == set.limit
}

fn unknown<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> String {
    let known = Vec::from_iter(BTreeSet::from_iter(known).into_iter().take(NAMES_SHOWN));
    format!(
        "the settings name {}, but the limiter's limits are [{}]; if direct calls use that name, give \
         the limit to `LimiterBuilder::direct_limits`",
        quoted(name),
        known.join(", "),
    )
}

pub(super) fn starts_a_fresh_counter(name: &str, in_code: &Quota, set: &Quota) -> String {
    format!(
        "in {name:?}, {set} has another period or algorithm than {in_code}, so it starts a fresh counter, \
         and what was used is not counted; to keep that, change only the amount"
    )
}
