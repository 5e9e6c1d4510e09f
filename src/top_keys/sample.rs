//! Which decisions a thread notes. Noting one takes several times as long as making it.
//!
//! A thread notes them all unless they come faster than one in [`SPACING`], for longer than [`BURST`].
//! It then notes one, counts it for a few hundred, and skips that many.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::clock::{MILLISECOND, Micros};

const SPACING: Duration = Duration::from_micros(25);
/// 5,000 decisions at once are still all noted.
const BURST: Duration = Duration::from_millis(125);
/// The number is random up to this, so that no rhythm of requests can hide a key.
const MOST_SKIPPED: u32 = 512;
/// So that a flood's end leaves no later decision unnoted.
const LONGEST_SKIP: Micros = 20 * MILLISECOND;

/// Threads that share a stripe may race here, which only moves the sample.
#[derive(Default)]
pub(super) struct Skipping {
    left: AtomicU32,
    until: AtomicU64,
}

impl Skipping {
    #[inline]
    pub(super) fn skips(&self, now: Micros) -> bool {
        let left = self.left.load(Relaxed);
        self.left.store(left.saturating_sub(1), Relaxed);
        left > 0 && now < self.until.load(Relaxed)
    }

    pub(super) fn start(&self, decisions: u32, now: Micros) {
        self.left.store(decisions, Relaxed);
        self.until.store(now + LONGEST_SKIP, Relaxed);
    }
}

/// It goes by the real time, since it is about the processor's work, whatever clock the limiter has.
#[derive(Default)]
pub(super) struct Load {
    /// When the decisions that have been noted would have ended, had they come evenly spaced.
    clear_at: Option<Instant>,
}

impl Load {
    /// Counts one noted decision.
    pub(super) fn decisions_to_skip(&mut self) -> u32 {
        let now = Instant::now();
        let clear_at = self.clear_at.map_or(now, |at| at.max(now)) + SPACING;
        self.clear_at = Some(clear_at.min(now + BURST));
        if clear_at > now + BURST { fastrand::u32(1..=MOST_SKIPPED) } else { 0 }
    }
}
