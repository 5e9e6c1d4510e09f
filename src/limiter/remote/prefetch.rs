//! A request under limits that prefetch: lots answer the checks that they can, and the backend the rest.

use std::sync::Once;

use smallvec::SmallVec;

use super::Remote;
use crate::backend::MemoryCounters;
use crate::backend::remote::{Answer, Answers, Asker, Order};
use crate::counter::{self, Check, Checks, Origin, Status, Statuses};
use crate::limit::{Limit, MAX_LIMITS, Obstacle, Terms};
use crate::limiter::observer::Observer;

/// The checks of one request that lots have served. Dropping it puts their units back.
struct Served<'a> {
    remote: &'a Remote,
    checks: &'a [Check<'a>],
    /// A bit for the position of each.
    positions: u64,
    /// Theirs alone, in order.
    statuses: &'a mut Statuses,
}

const _: () = assert!(MAX_LIMITS <= u64::BITS as usize);

/// A check that no lot has served.
struct Unserved<'a> {
    position: usize,
    check: &'a Check<'a>,
    /// If it prefetches, its terms, and the limit that the backend is asked under.
    prefetching: Option<(Terms, Limit)>,
}

/// Whether each [`Obstacle`] has been logged.
#[derive(Debug)]
pub(super) struct Reported([Once; Obstacle::COUNT]);

impl Default for Reported {
    fn default() -> Self {
        Self([const { Once::new() }; Obstacle::COUNT])
    }
}

impl Remote {
    /// Adds the statuses and returns true, if lots serve all the checks, or the rest were denied a moment
    /// ago.
    #[inline]
    pub(super) fn recall_with_lots(&self, checks: &[Check<'_>], statuses: &mut Statuses) -> bool {
        let served = Served::from_lots(self, checks, statuses);
        served.keep_if_all().is_none_or(|served| self.recall_unserved(served))
    }

    #[inline(never)]
    fn recall_unserved(&self, served: Served<'_>) -> bool {
        // Most keys have no denial, and this spares them the lists.
        if !served.checks(false).all(|(_, it)| self.counters.may_recall(it.counter())) {
            return false;
        }
        let (unserved, mut denied) = (served.unserved(), Statuses::new());
        let is_denied = self.recall_denial(&as_asked(&unserved, false), &mut denied);
        if is_denied {
            served.join(&unserved, &denied);
        }
        is_denied
    }

    /// [`Self::decide`], for checks of which some are to prefetch.
    pub(super) async fn decide_with_lots(
        &self,
        checks: &[Check<'_>],
        asker: Asker,
        puts_off: impl FnOnce(&[Answer]) -> bool,
        memory: &MemoryCounters,
        observer: &Observer,
    ) -> Statuses {
        let mut statuses = Statuses::new();
        if let Some(served) = Served::from_lots(self, checks, &mut statuses).keep_if_all() {
            let unserved = served.unserved();
            // If the caller leaves, the lots' units go back. With receipts, so do the backend's.
            let asked = as_asked(&unserved, served.positions != 0);
            let puts_off = |answers: &[Answer]| puts_off(&served.among(&unserved, answers));
            let answered = self.ask(&asked, asker, puts_off, memory, observer).await;
            let is_admitted = counter::admits(&answered);
            for (Unserved { check, prefetching, .. }, status) in unserved.iter().zip(&answered) {
                if let (Some((terms, _)), Origin::Backend) = (prefetching, status.origin) {
                    self.place(self.counters.learn_demand(check, *terms, status, is_admitted));
                }
            }
            served.join(&unserved, &answered);
        }
        statuses
    }

    /// Under `carry_over`, the fallback learns from a lot's answer as from any other.
    #[inline]
    fn place(&self, order: Option<Order>) {
        let Some(order) = order else { return };
        let limiter = self.limiter.clone();
        let number = self.counters.answer_order().number_a_question();
        self.counters.place(order, move |&charge, &status| {
            if let Some(shared) = limiter.upgrade()
                && let Some(remote) = &shared.remote
            {
                remote.fallback(&shared.memory).remember(&[charge], &[status], number);
            }
        });
    }

    fn terms(&self, limit: &Limit) -> Option<Terms> {
        let report = |&obstacle: &Obstacle| {
            self.obstacles.0[obstacle as usize].call_once(|| report_obstacle(limit, obstacle))
        };
        limit.prefetch_terms()?.inspect_err(report).ok()
    }
}

impl<'a> Served<'a> {
    #[inline]
    fn from_lots(remote: &'a Remote, checks: &'a [Check<'a>], statuses: &'a mut Statuses) -> Self {
        let mut positions = 0;
        for (position, check) in checks.iter().enumerate() {
            if check.limit.is_to_prefetch() {
                remote.place(remote.counters.spend(check, |status| {
                    positions |= 1 << position;
                    statuses.push(status);
                }));
            }
        }
        Self { remote, checks, positions, statuses }
    }

    /// Lets the units stay spent if every check was served. Otherwise it returns itself.
    #[inline]
    fn keep_if_all(self) -> Option<Self> {
        if self.statuses.len() < self.checks.len() {
            return Some(self);
        }
        std::mem::forget(self);
        None
    }

    /// The checks that lots have served, or else the others, with their positions.
    fn checks(&self, served: bool) -> impl Iterator<Item = (usize, &'a Check<'a>)> + use<'a> {
        let positions = if served { self.positions } else { !self.positions };
        self.checks.iter().enumerate().filter(move |(position, _)| positions >> position & 1 == 1)
    }

    #[inline]
    fn unserved(&self) -> SmallVec<[Unserved<'a>; 1]> {
        // Here and below, `collect` would copy the whole list twice more.
        let mut unserved = SmallVec::new();
        for (position, check) in self.checks(false) {
            let terms = self.remote.terms(check.limit);
            let prefetching = terms.map(|terms| (terms, check.limit.holding_back(terms)));
            unserved.push(Unserved { position, check, prefetching });
        }
        unserved
    }

    /// An answer for each of the request's checks, given those for the unserved ones.
    fn among(&self, unserved: &[Unserved<'_>], answers: &[Answer]) -> Answers {
        let mut all: Answers = self.statuses.iter().copied().map(Ok).collect();
        unserved
            .iter()
            .zip(answers)
            .for_each(|(it, answer)| all.insert(it.position, answer.clone()));
        all
    }

    /// Adds the statuses of the unserved checks. The lots' units stay spent unless one of those refuses.
    fn join(mut self, unserved: &[Unserved<'_>], answered: &[Status]) {
        if !counter::admits(answered) {
            self.put_back();
        }
        for (Unserved { position, check, prefetching }, mut status) in
            unserved.iter().zip(answered.iter().copied())
        {
            if prefetching.is_some() && status.origin == Origin::Backend {
                status.restate(check.quota());
            }
            self.statuses.insert(*position, status);
        }
        std::mem::forget(self);
    }

    fn put_back(&mut self) {
        for ((_, check), status) in self.checks(true).zip(self.statuses.iter_mut()) {
            self.remote.counters.unspend(check, status);
        }
    }
}

impl Drop for Served<'_> {
    fn drop(&mut self) {
        self.put_back();
        self.statuses.clear();
    }
}

/// The checks as the backend, the denial cache and the fallback see them.
#[inline]
fn as_asked<'a>(unserved: &'a [Unserved<'a>], needs_receipts: bool) -> Checks<'a> {
    let mut checks = Checks::new();
    for Unserved { check, prefetching, .. } in unserved {
        let limit = prefetching.as_ref().map_or(check.limit, |(_, limit)| limit);
        checks.push(Check {
            limit,
            wants_receipt: check.wants_receipt || needs_receipts,
            ..**check
        });
    }
    checks
}

#[cold]
fn report_obstacle(limit: &Limit, obstacle: Obstacle) {
    let (name, quota) = (limit.name(), limit.quota());
    let why = match obstacle {
        Obstacle::Log => "a log dates each unit; choose sliding-window, or remove `prefetch`",
        Obstacle::InFlight => "units in flight are held and not spent; remove `prefetch`",
        Obstacle::Lockout => "a lockout must start at the first denial; remove one of the two",
        // It may be only the smallest of the limit's plans, which is no mistake.
        Obstacle::SmallQuota => {
            return tracing::info!(
                target: "tower_quota", limit = name, %quota,
                "this quota is not prefetched, since that needs a burst of at least 100 units and \
                 100 ms of refill"
            );
        }
    };
    tracing::warn!(target: "tower_quota", limit = name, %quota, "this limit is not prefetched, since {why}");
}
