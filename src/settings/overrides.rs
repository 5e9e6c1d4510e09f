//! One limit's overrides, and what is remembered of those that have ended.
//!
//! A key that has used a large override is far over its plan when that ends. So for a while afterwards its
//! checks carry a [`Forgiveness`]. An override ends at its `until`, or when settings without it are applied.

use std::collections::{BTreeMap, HashMap};

use super::Override;
use crate::clock::{Micros, SECOND};
use crate::identity::{Fingerprint, Key, KeyId, KeyOrId};
use crate::limit::{Allowance, Forgiveness};
use crate::quota::Quota;

/// How much later than this process another may end an override, or a backend may date a charge under it.
const SKEW: Micros = 5 * SECOND;

type Map<K, V> = HashMap<K, V, foldhash::fast::RandomState>;

/// The maps give positions in `entries`. Most keys share an entry, so the maps stay small enough for the
/// processor's cache. No item owns memory, so a request that happens to drop the last handle frees four blocks.
#[derive(Default)]
pub(super) struct Overrides {
    by_key: Map<Fingerprint, usize>,
    /// Those whose key is not known. A look here takes the key's digest.
    by_id: Map<KeyId, usize>,
    entries: Vec<Entry>,
    /// The id of each key in `by_key`, since the next settings may name it either way.
    ids: Vec<(KeyId, Fingerprint)>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Entry {
    quota: Allowance,
    until: Option<Micros>,
    earlier: Option<Ended>,
}

/// One or more overrides that have ended.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Ended {
    lowest_limit: u64,
    largest_burst: u64,
    at: Micros,
    /// By then nothing is left of what they admitted.
    forgotten_at: Micros,
}

/// What holds for one key at one time.
pub(super) struct Standing {
    pub(super) quota: Allowance,
    pub(super) ended: Option<Ended>,
    /// When the quota will change by itself.
    pub(super) until: Option<Micros>,
}

impl Overrides {
    /// Those of `self` that `next` drops or changes end `now`. `room` is how many more ended ones may be kept.
    pub(super) fn followed_by(
        &self,
        next: &BTreeMap<u128, Override>,
        now: Micros,
        room: &mut usize,
    ) -> Self {
        let with_keys = self.ids.iter().map(|&(id, key)| (id, (Some(key), self.by_key[&key])));
        let without = self.by_id.iter().map(|(&id, &position)| (id, (None, position)));
        let entry = |(id, (key, position))| (id, (key, &self.entries[position]));
        let mut before: Map<KeyId, (_, &Entry)> = with_keys.chain(without).map(entry).collect();

        let (mut overrides, mut positions) = (Self::default(), Map::default());
        let mut insert = |id, key: Option<Fingerprint>, entry| {
            let position = *positions.entry(entry).or_insert_with(|| {
                overrides.entries.push(entry);
                overrides.entries.len() - 1
            });
            overrides.ids.extend(key.map(|key| (id, key)));
            match key {
                Some(key) => overrides.by_key.insert(key, position),
                None => overrides.by_id.insert(id, position),
            };
        };
        for (&id, &Override { ref key, quota, until }) in next {
            let id = KeyId::of_number(id);
            let (known_key, old) = before.remove(&id).unzip();
            let key = match key {
                KeyOrId::Key(key) => Some(key.fingerprint()),
                KeyOrId::Id(_) => known_key.flatten(),
            };
            // A new end that has passed already does not undo what was admitted until now.
            let goes_on = |old: &Entry| old.quota == quota && until.is_none_or(|until| now < until);
            let earlier = old.and_then(|old| if goes_on(old) { old.earlier } else { old.end(now) });
            let earlier = earlier.filter(|ended| now < ended.forgotten_at);
            insert(id, key, Entry { quota, until, earlier });
        }
        for (id, (key, old)) in before {
            let earlier = old.end(now).filter(|ended| now < ended.forgotten_at);
            if earlier.is_some() && *room > 0 {
                *room -= 1;
                insert(id, key, Entry { quota: Allowance::Default, until: None, earlier });
            }
        }
        overrides
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub(super) fn find(&self, key: &Key) -> Option<&Entry> {
        match self.by_key.get(&key.fingerprint()) {
            None if !self.by_id.is_empty() => self.find_by_id(key),
            found => found.map(|&position| &self.entries[position]),
        }
    }

    #[inline(never)]
    fn find_by_id(&self, key: &Key) -> Option<&Entry> {
        self.by_id.get(&key.id()).map(|&position| &self.entries[position])
    }
}

impl Entry {
    /// It reads the time only if that matters.
    #[inline]
    pub(super) fn standing(&self, now: impl FnOnce() -> Micros) -> Standing {
        let &Self { quota, until, earlier } = self;
        if until.is_none() && earlier.is_none() {
            return Standing { quota, ended: None, until };
        }
        let now = now();
        let (quota, ended, until) = match until {
            Some(until) if until <= now => (Allowance::Default, self.end(until), None),
            _ => (quota, earlier, until),
        };
        Standing { quota, ended: ended.filter(|ended| now < ended.forgotten_at), until }
    }

    /// All that has ended, if this ends `at` that time at the latest.
    fn end(&self, at: Micros) -> Option<Ended> {
        let Allowance::Quota(quota @ Quota { limit: 1.., .. }) = self.quota else {
            return self.earlier;
        };
        let at = self.until.map_or(at, |until| until.min(at));
        let refill = quota.period.saturating_mul(quota.capacity.div_ceil(quota.limit).max(1));
        let own = Ended {
            lowest_limit: quota.limit,
            largest_burst: quota.capacity,
            at,
            // A sliding window counts a charge for two periods.
            forgotten_at: at.saturating_add(refill.saturating_mul(2)).saturating_add(SKEW),
        };
        Some(self.earlier.map_or(own, |earlier| Ended {
            lowest_limit: own.lowest_limit.min(earlier.lowest_limit),
            largest_burst: own.largest_burst.max(earlier.largest_burst),
            at: own.at.max(earlier.at),
            forgotten_at: own.forgotten_at.max(earlier.forgotten_at),
        }))
    }
}

impl Ended {
    /// What to forgive a key that now has `quota`.
    ///
    /// A bucket stores the limit of its last charge, which tells an override's excess from a debt whatever
    /// the clocks say. Where only the burst was larger, the time of that charge has to do.
    pub(super) fn forgiveness(&self, quota: &Quota) -> Forgiveness {
        if self.largest_burst <= quota.capacity {
            Forgiveness::NONE
        } else if self.lowest_limit > quota.limit {
            Forgiveness::of_limits_from(self.lowest_limit)
        } else {
            Forgiveness::of_charges_before(self.at + SKEW)
        }
    }
}
