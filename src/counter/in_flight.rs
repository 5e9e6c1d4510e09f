//! Units that stay in use until their holder lets go.

use std::num::NonZeroU32;

use super::{Context, Usage};
use crate::clock::{MILLISECOND, Micros};

/// A counter in flight, as the answer to a check tells it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct InFlight {
    pub(crate) used: u64,
    /// Whether the check took its units.
    pub(crate) has_taken: bool,
    /// Whether a remote backend was reset, and has forgotten what this process held before.
    pub(crate) was_reset: bool,
    pub(crate) grant: Grant,
    /// The wait that the limit tells a denied caller, if it has set one.
    pub(crate) wait_millis: Option<NonZeroU32>,
}

/// What a release must present, so that it frees nothing that was taken after a reset.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Grant {
    /// That of the count in this process's memory.
    pub(crate) generation: u32,
    /// That of the [`Lease`], on a remote backend.
    pub(crate) epoch: u64,
    /// Whether the lease's `taken` includes the units in that epoch. It does in any later one.
    pub(crate) is_in_lease: bool,
}

/// What one process tells a remote backend of the units that it holds on one counter.
///
/// Within an epoch both totals only grow, and the backend keeps the greater of its own and these. A
/// later epoch replaces them, and an earlier one changes nothing. So a lease can be lost, repeated or
/// overtaken, and the next one puts the count right.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Lease {
    pub(crate) holder: u64,
    /// How long the backend is to keep it. 0 removes it.
    pub(crate) length: Micros,
    pub(crate) epoch: u64,
    pub(crate) taken: u64,
    pub(crate) released: u64,
}

impl Usage for InFlight {
    fn used(&self, _context: Context<'_>) -> u64 {
        self.used
    }

    /// Nobody knows, so it is the limit's guess, or else the quota's nominal period.
    fn falls_to(&self, _units: u64, context: Context<'_>) -> Micros {
        let guess = self.wait_millis.map(|millis| Micros::from(millis.get()) * MILLISECOND);
        context.at + guess.unwrap_or(context.quota.period)
    }
}
