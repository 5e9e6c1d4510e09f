//! How a limiter is doing.

use crate::backend::MemoryCounters;
use crate::error::Error;

/// A snapshot from [`Limiter::health`](crate::Limiter::health).
#[derive(Clone, Debug)]
pub struct Health {
    outage: Option<Error>,
    keys_in_memory: usize,
    evictions: u64,
}

impl Health {
    pub(super) fn new(outage: Option<Error>, memory: &MemoryCounters) -> Self {
        Self { outage, keys_in_memory: memory.len(), evictions: memory.evictions() }
    }

    /// Whether Redis, or one of its shards, is out of use, so that the failure policy decides.
    pub fn is_degraded(&self) -> bool {
        self.outage.is_some()
    }

    /// The backend's last error, while degraded.
    pub fn last_error(&self) -> Option<&Error> {
        self.outage.as_ref()
    }

    /// The counters in the memory backend or, with Redis, in the local fallback.
    pub fn keys_in_memory(&self) -> usize {
        self.keys_in_memory
    }

    /// How many live counters have been forgotten to stay under the cap. If it grows, so should
    /// [`max_keys`](crate::MemoryBackend::max_keys).
    pub fn evictions(&self) -> u64 {
        self.evictions
    }
}
