//! Notices a caller that drops its [`Admission`](super::Admission) as soon as it has it, and so holds
//! nothing in flight. The compiler cannot warn of that, since under a rate it is the right thing to do.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;

// Tokio's instant, so that work which sleeps in a test's paused time is seen to take time.
use tokio::time::Instant;

use crate::counter::Check;
use crate::identity::Name;

/// Too short for any work that is worth a limit, and long enough to return from the call.
const AT_ONCE: Duration = Duration::from_micros(20);
const DROPPED_TO_WARN: u8 = 10;
/// How many admissions must be kept for longer before a limit is trusted. One is not enough, because a
/// thread can be paused at any moment.
const KEPT_TO_TRUST: u8 = 3;
/// Limits that share a tally can hide each other's mistake, which is the price of having no lock.
const TALLIES: usize = 256;

/// How each limit's first admissions have ended.
#[derive(Debug)]
pub(super) struct Tallies(Arc<[Tally]>);

#[derive(Debug, Default)]
struct Tally {
    dropped: AtomicU8,
    kept: AtomicU8,
}

/// Lives as long as one admission, and adds to its limit's tally as it is dropped.
#[derive(Debug)]
pub(super) struct Watch {
    tallies: Arc<[Tally]>,
    index: usize,
    limit: Name,
    began: Instant,
}

impl Default for Tallies {
    fn default() -> Self {
        Self((0..TALLIES).map(|_| Tally::default()).collect())
    }
}

impl Tallies {
    /// `None` if the checks hold nothing, or there is nothing left to find out about their limit.
    pub(super) fn watch(&self, checks: &[Check<'_>]) -> Option<Watch> {
        let limit = checks.iter().find(|check| check.holds() > 0)?.limit;
        let index = limit.fingerprint.0[0] as usize % TALLIES;
        self.0[index].is_open().then(|| Watch {
            tallies: self.0.clone(),
            index,
            limit: limit.name.clone(),
            began: Instant::now(),
        })
    }
}

impl Tally {
    fn is_open(&self) -> bool {
        self.dropped.load(Relaxed) < DROPPED_TO_WARN && self.kept.load(Relaxed) < KEPT_TO_TRUST
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let tally = &self.tallies[self.index];
        if !tally.is_open() || std::thread::panicking() {
            return;
        }
        if self.began.elapsed() >= AT_ONCE {
            tally.kept.fetch_add(1, Relaxed);
        } else if tally.dropped.fetch_add(1, Relaxed) + 1 == DROPPED_TO_WARN {
            tracing::warn!(
                target: "tower_quota",
                limit = self.limit.as_str(),
                "admissions under this quota in flight are dropped at once, so it limits nothing; \
                 keep each while its work runs, as in `let _running = limiter.acquire(..).await?;`"
            );
        }
    }
}
