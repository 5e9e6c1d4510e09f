//! What a layer remembers of pauses: its back-offs, and the pauses that the backend may lack.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use quick_cache::unsync::Cache;

use super::upstream::Asked;
use crate::clock::{MINUTE, Micros, SECOND};
use crate::counter::{Check, Status};
use crate::identity::Fingerprint;
use crate::limiter::{self, Limiter};

/// A back-off starts at the shortest, and doubles up to the longest.
const SHORTEST_BACK_OFF: Micros = SECOND;
const LONGEST_BACK_OFF: Micros = MINUTE;
/// A refusal that comes this long after the last starts again from the shortest back-off.
const FORGOTTEN_AFTER: Micros = 10 * MINUTE;
/// The most counters in each table. A back-off that is forgotten begins again at the shortest.
const COUNTERS: usize = 10_000;

pub(super) struct Pauses(Mutex<Tables>);

struct Tables {
    back_offs: Cache<Fingerprint, BackOff>,
    /// The latest end of each counter's pauses that the backend has not confirmed.
    unstored: Cache<Fingerprint, Micros>,
}

#[derive(Clone, Copy)]
struct BackOff {
    began: Micros,
    /// The length of the back-off, before jitter.
    step: Micros,
    ends: Micros,
}

impl Pauses {
    /// The pause that follows a response, to a call on `counter` that was `sent` then.
    pub(super) fn length(
        &self,
        counter: Fingerprint,
        asked: Asked,
        sent: Micros,
        now: Micros,
    ) -> Option<Duration> {
        let back_offs = &mut self.tables().back_offs;
        let last = back_offs.get(&counter).copied().filter(|it| now < it.ends + FORGOTTEN_AFTER);
        // A call that was under way as a back-off began tells nothing of whether that was enough.
        let overlapped = last.filter(|last| sent <= last.began);
        if asked.was_served && overlapped.is_none() {
            back_offs.remove(&counter);
        }
        if !asked.needs_back_off {
            return asked.wait;
        }
        let back_off = overlapped.unwrap_or_else(|| {
            let step = last.map_or(SHORTEST_BACK_OFF, |it| (2 * it.step).min(LONGEST_BACK_OFF));
            // Up to a quarter shorter, so that clients which were refused together spread out.
            BackOff { began: now, step, ends: now + step - fastrand::u64(..=step / 4) }
        });
        back_offs.insert(counter, back_off);
        back_off.ends.checked_sub(now).map(Duration::from_micros)
    }

    /// Pauses the check's counter: here from the first poll, and on every replica once it is stored.
    pub(super) async fn start(&self, limiter: &Limiter, check: Check<'_>, length: Duration) {
        let counter = check.counter();
        let ends = limiter.clock().steady_now() + limiter::longest(length);
        if !limiter.is_in_memory() {
            let unstored = &mut self.tables().unstored;
            let latest = unstored.get(&counter).map_or(ends, |&other| other.max(ends));
            unstored.insert(counter, latest);
        }
        // A failure is the backend's, and is logged already.
        if limiter.pause_counter(check.limit, check.key, length).await.is_ok() {
            self.tables().unstored.remove_if(&counter, |&latest| latest <= ends);
        }
    }

    /// The checks' statuses, if a pause that the backend may not know of refuses one of them.
    ///
    /// A pause that is stored is left to the backend, where any replica's reset can lift it.
    pub(super) fn unstored(&self, limiter: &Limiter, checks: &[Check<'_>]) -> Option<Vec<Status>> {
        let (steady_now, now) = (limiter.clock().steady_now(), limiter.clock().now());
        let status = |check: &Check<'_>| match self.tables().unstored.get(&check.counter()) {
            Some(&ends) if ends > steady_now && check.op.need() > 0 => {
                Status::paused(check, ends - steady_now, now)
            }
            _ => Status::uncounted(check, true, now),
        };
        let statuses: Vec<_> = checks.iter().map(status).collect();
        statuses.iter().any(Status::refuses).then_some(statuses)
    }

    fn tables(&self) -> MutexGuard<'_, Tables> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Default for Pauses {
    fn default() -> Self {
        Self(Mutex::new(Tables { back_offs: Cache::new(COUNTERS), unstored: Cache::new(COUNTERS) }))
    }
}
