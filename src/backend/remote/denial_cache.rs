//! Remembers the counters of denied requests, so that a flood barely reaches the backend, and so that
//! an outage frees no spent key.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use quick_cache::sync::Cache;
use smallvec::SmallVec;

use super::answer::{Answer, is_refused};
use crate::clock::{Clock, Micros};
use crate::counter::{Check, Op, Origin, Status, Statuses, Verdict, admits};
use crate::identity::Fingerprint;

const COUNTERS: usize = 16_384;
/// A client may use several costs on one counter, and each has its own wait.
const CHECKS_PER_COUNTER: usize = 4;
/// A write to any counter of its stripe keeps a denial that is on its way from being remembered.
const STRIPES: usize = 1 << 14;
const FREEING: u32 = 1 << 16;

pub(crate) struct DenialCache {
    /// The latest first.
    counters: Cache<Fingerprint, Arc<[Remembered]>>,
    /// How often this process has written to the counters of each stripe. A write that can make room
    /// counts as [`FREEING`], so that the high half counts those.
    writes: Box<[AtomicU32]>,
}

#[derive(Clone)]
struct Remembered {
    op: Op,
    lockout: Micros,
    status: Status,
    /// Validity counts from here, so that a denial never outlives its wait.
    asked_at: Micros,
    /// Waits count down from here, so that they are never too short.
    received_at: Micros,
    /// From `asked_at`, how long asking again would get the same verdict and start no lockout.
    unchanged_for: Micros,
    is_being_refreshed: Arc<AtomicBool>,
    /// Whether a write has changed its numbers. It then only shows, in an outage, that there is no room.
    is_outdated: Arc<AtomicBool>,
}

/// How things stood before the backend was asked.
pub(super) struct Before {
    asked_at: Micros,
    writes: SmallVec<[u32; 4]>,
}

impl DenialCache {
    pub(super) fn new() -> Self {
        let writes = (0..STRIPES).map(|_| AtomicU32::new(0)).collect();
        Self { counters: Cache::new(COUNTERS), writes }
    }

    /// Adds a status for each check, or stops with `None` if the backend must be asked.
    pub(super) fn recall(
        &self,
        checks: &[Check<'_>],
        at_most: Micros,
        now: Micros,
        statuses: &mut Statuses,
    ) -> Option<()> {
        // From here one request asks the backend again, so that the others need not all ask at once.
        let refresh_after = at_most - at_most / 10;
        let mut due_for_refresh = None;
        for check in checks {
            let known = self.counters.get(&check.counter())?;
            let known = known
                .iter()
                .find(|known| known.answers(check) && !known.is_outdated.load(SeqCst))?;
            let age = known.age(now).filter(|&age| age < at_most.min(known.unchanged_for))?;
            if age >= refresh_after {
                due_for_refresh.get_or_insert_with(|| known.is_being_refreshed.clone());
            }
            statuses.push(known.status_for(check, now));
        }
        let must_ask = admits(statuses) || due_for_refresh.is_some_and(|it| !it.swap(true, SeqCst));
        (!must_ask).then_some(())
    }

    pub(super) fn knows(&self, counter: Fingerprint) -> bool {
        self.counters.contains_key(&counter)
    }

    /// A denial also answers any larger cost under its quota, and a lockout answers every cost.
    pub(super) fn standing_denial(&self, check: &Check<'_>, now: Micros) -> Option<Status> {
        let need =
            Some(check.op.need()).filter(|need| (1..=check.quota().capacity).contains(need))?;
        let stands = |known: &&Remembered| {
            let Remembered { op, status, .. } = known;
            let is_spent =
                status.quota == *check.quota() && op.need() <= need && !status.quota.is_in_flight();
            let lasts =
                if is_spent { status.verdict().wait().unwrap_or(0) } else { status.locked_for() };
            !status.fits
                && op.need() <= status.quota.capacity
                && known.age(now).is_some_and(|age| age < lasts)
        };
        let known = self.counters.get(&check.counter())?;
        let mut status = known.iter().find(stands)?.status_for(check, now);
        status.origin = Origin::Fallback;
        Some(status)
    }

    pub(super) fn before_asking(&self, checks: &[Check<'_>], now: Micros) -> Before {
        // Now too, because a caller may leave before the answer.
        checks
            .iter()
            .filter(|check| writes_even_if_refused(check.op))
            .for_each(|it| self.wrote(it));
        let writes = checks.iter().map(|check| self.stripe(check.counter()).load(SeqCst));
        Before { asked_at: now, writes: writes.collect() }
    }

    /// Notes what the request wrote, and remembers it if the backend denied it.
    pub(super) fn learn(
        &self,
        before: Before,
        checks: &[Check<'_>],
        answers: &[Answer],
        clock: &Clock,
    ) {
        let is_refused = is_refused(answers);
        for ((check, answer), writes) in checks.iter().zip(answers).zip(before.writes) {
            let has_written = |status: &Status| {
                if status.fits { check.op.take() > 0 } else { check.lockout() > 0 }
            };
            match answer {
                // A slot may come free at any moment.
                Ok(status) if !status.fits && status.quota.is_in_flight() => {
                    self.forget(check.counter());
                    if status.locked_for() > 0 {
                        let known = Remembered::new(check, *status, before.asked_at, clock.now());
                        known.is_outdated.store(true, SeqCst);
                        self.counters.insert(check.counter(), [known].into());
                    }
                }
                // A peek is asked in order to learn the present state.
                Ok(status) if is_refused && matches!(check.op, Op::Take { .. }) => {
                    let known = Remembered::new(check, *status, before.asked_at, clock.now());
                    self.remember(check.counter(), known, writes);
                }
                // Another replica has made room, or time has.
                Ok(status)
                    if status.fits && self.standing_denial(check, before.asked_at).is_some() =>
                {
                    self.forget(check.counter());
                }
                Ok(status) if has_written(status) => self.outdate(check.counter()),
                _ if writes_even_if_refused(check.op) => self.wrote(check),
                _ => {}
            }
        }
    }

    fn remember(&self, counter: Fingerprint, latest: Remembered, writes_before: u32) {
        let earlier = self.counters.get(&counter).unwrap_or_default();
        // A lockout changes the answer to every other check.
        if latest.status.locked_for() > 0 {
            earlier.iter().for_each(|known| known.is_outdated.store(true, SeqCst));
        }
        let is_kept = |known: &&Remembered| {
            (known.op, known.status.quota) != (latest.op, latest.status.quota)
        };
        let kept = earlier.iter().filter(is_kept).take(CHECKS_PER_COUNTER - 1);
        let (writes, is_outdated) =
            (|| self.stripe(counter).load(SeqCst), latest.is_outdated.clone());
        let may_have_room = || writes() / FREEING != writes_before / FREEING;
        if !may_have_room() {
            is_outdated.store(writes() != writes_before, SeqCst);
            self.counters.insert(counter, [&latest].into_iter().chain(kept).cloned().collect());
            // A write may have come between the look and the insertion.
            is_outdated.fetch_or(writes() != writes_before, SeqCst);
            if may_have_room() {
                self.counters.remove(&counter);
            }
        }
    }

    /// Notes a write that has been carried out, or may have been.
    pub(crate) fn wrote(&self, check: &Check<'_>) {
        match check.op {
            Op::Refund { .. } | Op::Reset => self.forget(check.counter()),
            _ => self.outdate(check.counter()),
        }
    }

    /// Stops repeating what is known of the counter, and every answer about it that is on its way.
    pub(super) fn outdate(&self, counter: Fingerprint) {
        self.stripe(counter).fetch_add(1, SeqCst);
        let known = self.counters.peek(&counter);
        known.iter().flat_map(|it| it.iter()).for_each(|it| it.is_outdated.store(true, SeqCst));
    }

    /// Voids them, since the counter may have room.
    fn forget(&self, counter: Fingerprint) {
        self.stripe(counter).fetch_add(FREEING, SeqCst);
        self.counters.remove(&counter);
    }

    fn stripe(&self, counter: Fingerprint) -> &AtomicU32 {
        &self.writes[counter.0[0] as usize % STRIPES]
    }
}

fn writes_even_if_refused(op: Op) -> bool {
    match op {
        Op::Take { need, take, .. } => need == 0 && take > 0,
        Op::Peek { .. } | Op::Renew => false,
        Op::Refund { .. } | Op::Reset | Op::Pause { .. } => true,
    }
}

impl Remembered {
    fn new(check: &Check<'_>, status: Status, asked_at: Micros, received_at: Micros) -> Self {
        let unchanged_for = match status.verdict() {
            _ if status.locked_for() > 0 => status.locked_for(),
            Verdict::Wait(wait) => wait,
            _ => Micros::MAX,
        };
        let (op, lockout, is_being_refreshed) = (check.op, check.lockout(), Arc::default());
        Self {
            op,
            lockout,
            status,
            asked_at,
            received_at,
            unchanged_for,
            is_being_refreshed,
            is_outdated: Arc::default(),
        }
    }

    fn answers(&self, check: &Check<'_>) -> bool {
        (self.op, self.lockout) == (check.op, check.lockout())
            && self.status.quota == *check.quota()
    }

    /// `None` if the clock has stepped back.
    fn age(&self, now: Micros) -> Option<Micros> {
        now.checked_sub(self.received_at).and(now.checked_sub(self.asked_at))
    }

    fn status_for(&self, check: &Check<'_>, now: Micros) -> Status {
        self.status.after(now - self.received_at).for_check(check)
    }
}

impl fmt::Debug for DenialCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DenialCache").finish_non_exhaustive()
    }
}
