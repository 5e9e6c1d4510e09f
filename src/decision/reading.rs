//! What a store says about one counter.

use crate::clock::{Micros, SECOND};

/// Ordered so that the greatest of a request's verdicts is the request's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Verdict {
    #[default]
    Fits,
    Wait(Micros),
    Never,
    Unavailable,
}

impl Verdict {
    pub(crate) fn wait(self) -> Option<Micros> {
        match self {
            Self::Wait(wait) => Some(wait),
            // A failed backend is probed about this often.
            Self::Unavailable => Some(SECOND),
            Self::Fits | Self::Never => None,
        }
    }
}

/// Which store counted, and so which one a receipt settles against.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Origin {
    #[default]
    Backend,
    Local,
    Uncounted,
}

/// Identifies a charge to the counter that took it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ticket {
    pub(crate) generation: u32,
    pub(crate) at: Micros,
    /// A bucket's running total, just after the charge.
    pub(crate) total: u64,
}

/// A counter after an operation. Lengths of time count from the decision.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reading {
    pub(crate) verdict: Verdict,
    pub(crate) used: u64,
    pub(crate) reset_after: Micros,
    pub(crate) locked_for: Micros,
    pub(crate) ticket: Ticket,
    pub(crate) origin: Origin,
}

impl Reading {
    pub(crate) fn uncounted(verdict: Verdict) -> Self {
        Self { verdict, origin: Origin::Uncounted, ..Self::default() }
    }

    /// The same reading with its waits counted down.
    pub(crate) fn after(mut self, elapsed: Micros) -> Self {
        if let Verdict::Wait(wait) = &mut self.verdict {
            *wait = wait.saturating_sub(elapsed).max(1);
        }
        self.reset_after = self.reset_after.saturating_sub(elapsed);
        self.locked_for = self.locked_for.saturating_sub(elapsed);
        self
    }
}

// Tickets are random, and are no part of what a caller is told.
impl PartialEq for Reading {
    fn eq(&self, other: &Self) -> bool {
        let told = |r: &Self| (r.verdict, r.used, r.reset_after, r.locked_for, r.origin);
        told(self) == told(other)
    }
}

impl Eq for Reading {}
