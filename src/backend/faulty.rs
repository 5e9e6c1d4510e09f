//! A backend that fails on demand.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use tokio::{sync::oneshot, time::Instant};

use super::{Backend, Built, Counters, Failure, IntoCounters, MemoryBackend, MemoryCounters};
use super::{PendingAnswer, RemoteStore};
use crate::clock::Clock;
use crate::counter::{Check, Statuses};
use crate::error::Error;
use crate::identity::Key;

/// Stands in for Redis in a test, and fails when told to. Clones share the counters and the switch.
///
/// ```
/// use tower_quota::test_util::FaultyBackend;
/// use tower_quota::{Limit, Limiter, MemoryBackend, OnFailure, Quota};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower_quota::Error> {
/// let backend = FaultyBackend::new(MemoryBackend::new());
/// let limiter = Limiter::builder(backend.clone()).on_failure(OnFailure::reject()).build();
/// let payments = Limit::new("payments", Quota::per_minute(10))?;
///
/// backend.fail();
/// assert!(limiter.check(&payments, "ada").await.into_result().unwrap_err().is_unavailable());
/// backend.recover();
/// assert!(limiter.check(&payments, "ada").await.is_admitted());
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct FaultyBackend(Arc<Switched>);

#[derive(Debug)]
struct Switched {
    store: MemoryCounters,
    is_failing: AtomicBool,
}

impl FaultyBackend {
    /// A working backend that counts in `memory`.
    pub fn new(memory: MemoryBackend) -> Self {
        Self(Arc::new(Switched { store: memory.build(), is_failing: AtomicBool::new(false) }))
    }

    /// Fails every operation from now on.
    pub fn fail(&self) {
        self.0.is_failing.store(true, SeqCst);
    }

    /// Works again, with the counters that it had.
    pub fn recover(&self) {
        self.0.is_failing.store(false, SeqCst);
    }
}

impl Backend for FaultyBackend {}

impl IntoCounters for FaultyBackend {
    fn into_counters(self) -> Built {
        Built(Counters::Remote(self.0))
    }
}

impl RemoteStore for Switched {
    fn submit(&self, checks: &[Check<'_>], _: bool, _: Instant) -> Result<PendingAnswer, Failure> {
        if let Some(error) = self.outage() {
            return Err(Failure::Down(error));
        }
        let mut statuses = Statuses::new();
        self.store.run(checks, &mut statuses);
        let (sender, answer) = oneshot::channel();
        let _receiver_is_here = sender.send(Ok(statuses[..].into()));
        Ok(answer)
    }

    fn blame_silence(&self, _: &Key) -> Failure {
        Failure::Overloaded
    }

    fn patience(&self) -> Duration {
        Duration::ZERO
    }

    fn is_atomic_across_keys(&self) -> bool {
        true
    }

    fn clock(&self) -> &Clock {
        self.store.clock()
    }

    fn outage(&self) -> Option<Error> {
        self.is_failing.load(SeqCst).then(|| Error::unavailable("the backend was told to fail"))
    }
}
