//! Repeats the backend's denials, so that a flood barely reaches it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};

use quick_cache::sync::Cache;

use crate::clock::{Clock, Micros};
use crate::decision::{self, Outcome, Reading, Verdict};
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
    readings: Box<[Reading]>,
    /// By the backend's clock. The rest are by this process's.
    decided_at: Micros,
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
pub(super) struct Miss {
    asked_at: Micros,
    writes: u32,
}

impl DenialCache {
    pub(super) fn new(at_most: Micros) -> Self {
        let writes = (0..STRIPES).map(|_| AtomicU32::new(0)).collect();
        Self { at_most, denials: Cache::new(CAPACITY), writes, all_valid_until: 0.into() }
    }

    /// Fills in the outcomes and returns the time, if the same request was denied a moment ago.
    pub(super) fn recall(&self, outcomes: &mut [Outcome], now: Micros) -> Result<Micros, Miss> {
        let stripe = |outcome: &Outcome| self.stripe(outcome.counter).load(SeqCst);
        let writes = outcomes.iter().map(stripe).fold(0, u32::wrapping_add);
        let miss = Miss { asked_at: now, writes };
        if now >= self.all_valid_until.load(SeqCst) || is_peek(outcomes) {
            return Err(miss);
        }
        let is_usable = |denial: &Arc<Remembered>| {
            denial.writes == writes
                && (denial.received_at..denial.valid_until).contains(&now)
                && (now < denial.refresh_from || denial.is_being_refreshed.swap(true, SeqCst))
        };
        let denial = self.denials.get(&fingerprint(outcomes)).filter(is_usable).ok_or(miss)?;
        let elapsed = now - denial.received_at;
        for (outcome, reading) in outcomes.iter_mut().zip(&denial.readings) {
            outcome.reading = reading.after(elapsed);
        }
        Ok(denial.decided_at + elapsed)
    }

    /// Notes what the request wrote, and remembers it if the backend denied it.
    pub(super) fn learn(
        &self,
        miss: Miss,
        outcomes: &[Outcome],
        decided_at: Micros,
        clock: &Clock,
    ) {
        let admitted = decision::admits(outcomes);
        for &Outcome { demand, reading, counter, .. } in outcomes {
            let began_lockout = demand.lockout > 0 && reading.locked_for == demand.lockout;
            if (admitted && demand.take > 0) || began_lockout {
                self.forget(counter);
            }
        }
        // If a write has overtaken this reply, `miss.writes` is behind and the denial is never used.
        if admitted
            || self.at_most == 0
            || is_peek(outcomes)
            || outcomes.iter().any(Outcome::is_fallback)
        {
            return;
        }

        let lifetime = outcomes.iter().map(unchanged_for).fold(self.at_most, Micros::min);
        let refresh_after = self.at_most - self.at_most / 10;
        let denial = Remembered {
            readings: outcomes.iter().map(|outcome| outcome.reading).collect(),
            decided_at,
            received_at: clock.now(),
            valid_until: miss.asked_at.saturating_add(lifetime),
            refresh_from: miss.asked_at.saturating_add(refresh_after),
            is_being_refreshed: AtomicBool::new(false),
            writes: miss.writes,
        };
        self.all_valid_until.fetch_max(denial.valid_until, SeqCst);
        self.denials.insert(fingerprint(outcomes), Arc::new(denial));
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
fn is_peek(outcomes: &[Outcome]) -> bool {
    outcomes.iter().any(|outcome| outcome.demand.is_peek)
}

/// For how long asking again would get the same verdict from this limit, and start no lockout.
fn unchanged_for(Outcome { reading, .. }: &Outcome) -> Micros {
    match reading.verdict {
        _ if reading.locked_for > 0 => reading.locked_for,
        Verdict::Wait(wait) => wait,
        _ => Micros::MAX,
    }
}

fn fingerprint(outcomes: &[Outcome]) -> Fingerprint {
    outcomes.iter().fold(Fingerprint::default(), |so_far, outcome| {
        let (demand, [high, low]) = (&outcome.demand, outcome.counter.0);
        let (limit, capacity, shadow) = (demand.quota.limit, demand.quota.capacity, demand.shadow);
        let fields = [high, low, limit, capacity, demand.need, demand.lockout, shadow.into()];
        so_far.and(fields.map(u64::to_le_bytes).as_flattened())
    })
}

impl fmt::Debug for DenialCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DenialCache").field("at_most", &self.at_most).finish_non_exhaustive()
    }
}
