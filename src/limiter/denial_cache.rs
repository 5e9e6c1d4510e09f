//! Repeats the backend's denials, so that a flood barely reaches it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};

use quick_cache::sync::Cache;

use crate::clock::{Clock, Micros};
use crate::counter::{self, Check, Op, Origin, Status, Statuses, Verdict};
use crate::identity::Fingerprint;

const CAPACITY: usize = 16_384;
/// Counters that share a stripe clear each other's denials. With this many, 100,000 admissions a
/// second do that to a denial less than twice a second.
const STRIPES: usize = 1 << 16;

pub(super) struct DenialCache {
    at_most: Micros,
    denials: Cache<Fingerprint, Arc<Remembered>>,
    /// How often this process has written to the counters of each stripe.
    writes: Box<[AtomicU32]>,
    /// When the last denial ends. While nobody is denied, no request need look.
    all_valid_until: AtomicU64,
}

struct Remembered {
    statuses: Box<[Status]>,
    /// Waits count down from here, so that they are never too short.
    received_at: Micros,
    /// This counts from the asking, so that a denial never outlives its wait.
    valid_until: Micros,
    /// From here one request asks the backend again, so that the others need not all ask at once.
    refresh_from: Micros,
    is_being_refreshed: AtomicBool,
    writes: u32,
}

/// How things stood before the backend was asked.
pub(crate) struct Miss {
    asked_at: Micros,
    writes: u32,
}

impl DenialCache {
    pub(super) fn new(at_most: Micros) -> Self {
        let writes = (0..STRIPES).map(|_| AtomicU32::new(0)).collect();
        Self { at_most, denials: Cache::new(CAPACITY), writes, all_valid_until: 0.into() }
    }

    /// Adds the statuses, if the same request was denied a moment ago.
    pub(super) fn recall(
        &self,
        checks: &[Check<'_>],
        statuses: &mut Statuses,
        now: Micros,
    ) -> Result<(), Miss> {
        let stripe = |check: &Check<'_>| self.stripe(check.counter()).load(SeqCst);
        let writes = checks.iter().map(stripe).fold(0, u32::wrapping_add);
        let miss = Miss { asked_at: now, writes };
        if now >= self.all_valid_until.load(SeqCst) || is_peek(checks) {
            return Err(miss);
        }
        let is_usable = |denial: &Arc<Remembered>| {
            denial.writes == writes
                && (denial.received_at..denial.valid_until).contains(&now)
                && (now < denial.refresh_from || denial.is_being_refreshed.swap(true, SeqCst))
        };
        let denial = self.denials.get(&fingerprint(checks)).filter(is_usable).ok_or(miss)?;
        let elapsed = now - denial.received_at;
        statuses.extend(denial.statuses.iter().map(|status| status.after(elapsed)));
        Ok(())
    }

    /// Notes what the request wrote, and remembers it if the backend denied it.
    pub(super) fn learn(
        &self,
        miss: Miss,
        checks: &[Check<'_>],
        statuses: &[Status],
        clock: &Clock,
    ) {
        let admitted = counter::admits(statuses);
        for (check, status) in checks.iter().zip(statuses) {
            let began_lockout = check.lockout() > 0 && status.locked_for() == check.lockout();
            if (admitted && check.op.take() > 0) || began_lockout {
                self.forget(check.counter());
            }
        }
        // If a write has overtaken this reply, `miss.writes` is behind and the denial is never used.
        if admitted
            || self.at_most == 0
            || is_peek(checks)
            || statuses.iter().any(|status| status.origin != Origin::Backend)
        {
            return;
        }

        let lifetime = statuses.iter().map(unchanged_for).fold(self.at_most, Micros::min);
        let refresh_after = self.at_most - self.at_most / 10;
        let denial = Remembered {
            statuses: statuses.into(),
            received_at: clock.now(),
            valid_until: miss.asked_at.saturating_add(lifetime),
            refresh_from: miss.asked_at.saturating_add(refresh_after),
            is_being_refreshed: AtomicBool::new(false),
            writes: miss.writes,
        };
        self.all_valid_until.fetch_max(denial.valid_until, SeqCst);
        self.denials.insert(fingerprint(checks), Arc::new(denial));
    }

    /// Voids every denial that involves the counter, and every one that is on its way.
    pub(super) fn forget(&self, counter: Fingerprint) {
        self.stripe(counter).fetch_add(1, SeqCst);
    }

    fn stripe(&self, counter: Fingerprint) -> &AtomicU32 {
        &self.writes[counter.0[0] as usize % STRIPES]
    }
}

/// A peek is asked in order to learn the present state.
fn is_peek(checks: &[Check<'_>]) -> bool {
    checks.iter().any(|check| matches!(check.op, Op::Peek { .. }))
}

/// For how long asking again would get the same verdict from this limit, and start no lockout.
fn unchanged_for(status: &Status) -> Micros {
    match (status.locked_for(), status.verdict()) {
        (0, Verdict::Wait(wait)) => wait,
        (0, _) => Micros::MAX,
        (locked_for, _) => locked_for,
    }
}

fn fingerprint(checks: &[Check<'_>]) -> Fingerprint {
    checks.iter().fold(Fingerprint::default(), |so_far, check| {
        let ([high, low], quota) = (check.counter().0, check.quota());
        let (need, lockout, shadow) = (check.op.need(), check.lockout(), check.limit.shadow.into());
        let fields = [high, low, quota.limit, quota.capacity, check.cost, need, lockout, shadow];
        so_far.and(fields.map(u64::to_le_bytes).as_flattened())
    })
}

impl fmt::Debug for DenialCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DenialCache").field("at_most", &self.at_most).finish_non_exhaustive()
    }
}
