//! One replica's share of a counter that the backend has told it about.

use super::usage::product;
use super::{CalendarWindow, Context, Counter, FixedWindow, SlidingLog, SlidingWindow, Summary};
use super::{Chargeable, TokenBucket, Usage};
use crate::clock::{Micros, SECOND};
use crate::quota::{Algorithm, Quota};

/// The backend's counter, and how to divide what it has left.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    pub(super) counter: Counter<Summary>,
    pub(super) quota: Quota,
    /// The backend's time as it answered.
    pub(super) now: Micros,
    pub(super) replicas: u32,
    /// Units that this replica has admitted, and the backend may not count yet. The other replicas know
    /// nothing of them, so they come out of this one's share alone.
    pub(super) unheard: u64,
    /// Units that the answered check has itself just taken from the counter.
    pub(super) taken: u64,
    /// False if a later answer or charge has overtaken this answer.
    pub(crate) may_lower: bool,
}

/// A usage that can be set from a [`Share`].
pub(crate) trait Shareable: Chargeable {
    /// `theirs` reads the backend's counter, and `ours` is this one's.
    fn become_share(&mut self, share: &Share, theirs: Context<'_>, ours: Context<'_>);
}

impl Share {
    /// How much to count as used here, so that this replica is left its share of what remains after
    /// `used`. Amounts are in `parts` of a unit. It rounds so that the shares never add up to more than
    /// remains.
    fn of(&self, used: u128, parts: u64, ours: &Quota) -> u128 {
        let replicas = u128::from(self.replicas);
        let rounded_up_by = u128::from(ours.capacity) * replicas - u128::from(self.quota.capacity);
        // An unused counter gives the same share as one that was never seen, which is rounded up.
        let theirs = if used == 0 { 0 } else { used + rounded_up_by * u128::from(parts) };
        theirs.div_ceil(replicas) + product(self.unheard, parts)
    }

    fn of_units(&self, used: u64, ours: &Quota) -> u64 {
        self.of(used.into(), 1, ours).min(ours.ceiling().into()) as u64
    }
}

impl<U: Shareable> Counter<U> {
    /// The counter's generation stays, so a receipt that the fallback gave can still be settled.
    pub(crate) fn become_share(&mut self, share: &Share, quota: &Quota, now: Micros) {
        // A window may have ended while the answer was on its way, so the backend's time is brought
        // forward to ours. That is skipped if the two clocks are far apart.
        let their_now =
            if now.abs_diff(share.now) < SECOND { now.max(share.now) } else { share.now };
        let (theirs, ours) =
            (share.counter.context(&share.quota, their_now), self.context(quota, now));
        let would_lower = || {
            let mut fresh = U::default();
            fresh.become_share(share, theirs, ours);
            fresh.used(Context { written: ours.at, ..ours }) < self.usage.used(ours)
        };
        if share.may_lower || !would_lower() {
            self.usage.become_share(share, theirs, ours);
            self.written = ours.at;
        }
        let locked_until = ours.at + share.counter.locked_until.saturating_sub(theirs.at);
        self.locked_until =
            if share.may_lower { locked_until } else { locked_until.max(self.locked_until) };
    }
}

impl Shareable for TokenBucket {
    fn become_share(&mut self, share: &Share, theirs: Context<'_>, ours: Context<'_>) {
        let Summary::TokenBucket(bucket) = share.counter.usage else { return };
        let level = share.of(bucket.level_at(theirs), ours.quota.period, ours.quota);
        let level = level.min(product(ours.quota.ceiling(), ours.quota.period));
        *self = Self { level, limit: ours.quota.limit, total: self.total };
    }
}

impl Shareable for FixedWindow {
    fn become_share(&mut self, share: &Share, theirs: Context<'_>, ours: Context<'_>) {
        let Summary::FixedWindow(window) = share.counter.usage else { return };
        let (used, period) = (share.of_units(window.used(theirs), ours.quota), ours.quota.period);
        let left = match (ours.quota.algorithm, window.end.saturating_sub(theirs.at)) {
            (Algorithm::AlignedWindow, _) => period - ours.at % period,
            (_, 0) if used > 0 => period,
            (_, left) => left.min(period),
        };
        *self = Self { end: ours.at + left, used };
    }
}

impl Shareable for CalendarWindow {
    fn become_share(&mut self, share: &Share, theirs: Context<'_>, ours: Context<'_>) {
        let Summary::Calendar(calendar) = share.counter.usage else { return };
        let used = share.of_units(calendar.used(theirs), ours.quota);
        // Where the two clocks disagree on the window, there is nothing to go by.
        let window = Some(calendar.current(theirs))
            .filter(|it| it.start <= ours.at + SECOND && ours.at < it.end);
        *self = window.map_or(Self::default(), |window| Self { window, used });
    }
}

impl Shareable for SlidingWindow {
    fn become_share(&mut self, share: &Share, theirs: Context<'_>, ours: Context<'_>) {
        let Summary::SlidingWindow(window) = share.counter.usage else { return };
        let Self { previous, current } = window.rolled(theirs);
        let previous = previous.div_ceil(share.replicas.into());
        *self = Self { previous, current: share.of_units(current, ours.quota) };
    }
}

/// The backend tells only a log's sum. So entries are added here as the sum grows, which dates each about
/// when the backend's was made. A full log's sum stays the same while new entries replace old ones, so the
/// units that were just taken always replace the oldest here.
impl Shareable for SlidingLog {
    fn become_share(&mut self, share: &Share, theirs: Context<'_>, ours: Context<'_>) {
        let used = share.of_units(share.counter.usage.used(theirs), ours.quota);
        self.drop_oldest_beyond(used.saturating_sub(share.taken.div_ceil(share.replicas.into())));
        self.take(used.saturating_sub(self.used(ours)), &mut 0, ours);
    }
}
