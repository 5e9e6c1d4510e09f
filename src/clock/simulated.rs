//! The simulation's clock, which follows Tokio's virtual time.

use std::panic::RefUnwindSafe;
use std::{fmt, sync::Arc};

use super::{Instant, Micros, micros};

#[derive(Clone)]
pub(crate) struct SimulatedClock {
    began: Instant,
    start: Micros,
    /// From the time that has passed, how far the wall clock has been stepped.
    stepped_by: Arc<dyn Fn(Micros) -> i64 + Send + Sync + RefUnwindSafe>,
}

impl SimulatedClock {
    pub(crate) fn new(
        start: Micros,
        stepped_by: impl Fn(Micros) -> i64 + Send + Sync + RefUnwindSafe + 'static,
    ) -> Self {
        Self { began: Instant::now(), start, stepped_by: Arc::new(stepped_by) }
    }

    pub(super) fn steady_now(&self) -> Micros {
        self.start + micros(self.began.elapsed())
    }

    pub(super) fn wall_now(&self) -> Micros {
        let steady = self.steady_now();
        steady.saturating_add_signed((self.stepped_by)(steady - self.start))
    }
}

impl fmt::Debug for SimulatedClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimulatedClock").finish_non_exhaustive()
    }
}
