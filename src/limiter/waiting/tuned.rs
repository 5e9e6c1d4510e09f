//! A waiting request's charges under the settings, which can change while it waits.

use std::borrow::Cow;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::clock::Micros;
use crate::counter::Check;
use crate::limit::Charge;
use crate::limiter::Limiter;
use crate::limiter::tuning::resolve;
use crate::settings::Resolved;

/// How a request asks about one of its charges.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WaitOptions {
    pub(crate) max_wait: Micros,
    pub(crate) wants_receipt: bool,
}

/// The charges as the settings had them at one moment.
pub(crate) struct Tuned<'a> {
    asked: &'a [Charge],
    charges: Cow<'a, [Charge]>,
    /// Where those that no limit holds for stood among the `asked`.
    lifted: Vec<usize>,
    /// The charges are known to stand under this version of the settings, and until this time by the wall
    /// clock. Only their own request uses these, from whichever thread it runs on.
    version: AtomicU64,
    until: AtomicU64,
}

impl<'a> Tuned<'a> {
    /// Each charge's limit is under its key's plan, and not yet under the settings.
    pub(crate) fn new(limiter: &Limiter, asked: &'a [Charge]) -> Self {
        let (version, table) = (limiter.tuner().version(), limiter.tuner().table());
        let table = table.as_deref().map(AsRef::as_ref);
        let (mut charges, mut lifted, mut until) = (Cow::Borrowed(asked), Vec::new(), Micros::MAX);
        for (position, Charge { limit, key, .. }) in asked.iter().enumerate() {
            // Read first, so that an override which ends between the two readings is looked at again.
            let changes_at = table.and_then(|table| table.of(limit)?.changes_at(key));
            until = until.min(changes_at.unwrap_or(Micros::MAX));
            let index = position - lifted.len();
            match resolve(table, limit, key) {
                Resolved::Same => {}
                Resolved::Changed(limit) => charges.to_mut()[index].limit = limit,
                Resolved::Lifted => {
                    charges.to_mut().remove(index);
                    lifted.push(position);
                }
            }
        }
        Self { asked, charges, lifted, version: version.into(), until: until.into() }
    }

    /// Of a list with an item for each charge that was asked, the items of those that are left.
    pub(crate) fn kept<T>(&self, items: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
        let is_kept = |(position, _): &(usize, T)| !self.lifted.contains(position);
        items.into_iter().enumerate().filter(is_kept).map(|(_, item)| item)
    }

    pub(crate) fn checks(&self, options: &[WaitOptions]) -> Vec<Check<'_>> {
        let checks = Check::of_charges(&self.charges).into_iter().zip(self.kept(options));
        checks
            .map(|(check, options)| Check { wants_receipt: options.wants_receipt, ..check })
            .collect()
    }

    /// Whether the settings now make something else of the charges.
    pub(super) fn is_outdated(&self, limiter: &Limiter) -> bool {
        if self.version.load(Relaxed) == limiter.tuner().version() && self.lasts_for(limiter) > 0 {
            return false;
        }
        let fresh = Self::new(limiter, self.asked);
        let stands = (&fresh.charges, &fresh.lifted) == (&self.charges, &self.lifted);
        if stands {
            self.version.store(fresh.version.into_inner(), Relaxed);
            self.until.store(fresh.until.into_inner(), Relaxed);
        }
        !stands
    }

    /// How long until one of its overrides ends.
    pub(super) fn lasts_for(&self, limiter: &Limiter) -> Micros {
        match self.until.load(Relaxed) {
            Micros::MAX => Micros::MAX,
            until => until.saturating_sub(limiter.clock().now()),
        }
    }
}
