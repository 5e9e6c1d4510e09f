//! How a limiter is doing.

use crate::backend::MemoryCounters;
use crate::backend::remote::RemoteCounters;
use crate::error::Error;

/// A snapshot from [`Limiter::health`](crate::Limiter::health).
#[derive(Clone, Debug)]
pub struct Health {
    outage: Option<Error>,
    is_overloaded: bool,
    lost_settlements: u64,
    pending_settlements: usize,
    keys_in_memory: usize,
    evictions: u64,
    waiters: usize,
}

impl Health {
    pub(super) fn new(
        remote: Option<&RemoteCounters>,
        memory: &MemoryCounters,
        waiters: usize,
    ) -> Self {
        let monitor = remote.map(RemoteCounters::monitor);
        Self {
            outage: remote.and_then(RemoteCounters::trouble),
            is_overloaded: monitor.is_some_and(|monitor| monitor.is_overloaded()),
            lost_settlements: monitor.map_or(0, |monitor| monitor.lost_settlements()),
            pending_settlements: remote.map_or(0, RemoteCounters::pending_settlements),
            keys_in_memory: memory.len(),
            evictions: memory.evictions(),
            waiters,
        }
    }

    /// Whether the backend, or one of its shards, is out of use, so that the failure policy decides.
    /// It is also true for a second after a request fails, if several have failed lately.
    pub fn is_degraded(&self) -> bool {
        self.outage.is_some()
    }

    /// The backend's last error, while degraded.
    pub fn last_error(&self) -> Option<&Error> {
        self.outage.as_ref()
    }

    /// Whether, within the last second, the backend was well but had no time for some requests. Those
    /// were limited locally or rejected, and it decided the rest.
    pub fn is_overloaded(&self) -> bool {
        self.is_overloaded
    }

    /// How many settlements the backend has never confirmed, because it failed or their queue was full.
    pub fn lost_settlements(&self) -> u64 {
        self.lost_settlements
    }

    /// How many settlements, charges and [carried-over](crate::OnFailure::carry_over) counters wait to
    /// be written to the backend. They are lost if the process exits first.
    pub fn pending_settlements(&self) -> usize {
        self.pending_settlements
    }

    /// The requests that are [waiting for room](crate::Limiter::acquire) in this process.
    pub fn waiters(&self) -> usize {
        self.waiters
    }

    /// The counters in the memory backend or, with any other, in the local fallback.
    pub fn keys_in_memory(&self) -> usize {
        self.keys_in_memory
    }

    /// How many live counters have been forgotten to stay under the cap. If it grows, so should
    /// [`max_keys`](crate::MemoryBackend::max_keys).
    pub fn evictions(&self) -> u64 {
        self.evictions
    }
}
