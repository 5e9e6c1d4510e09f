//! Reports to the `metrics` crate. No label ever holds a key.

use std::sync::OnceLock;
use std::time::Instant;

use metrics::{Counter, Histogram, counter, histogram};
use quick_cache::sync::Cache;

use crate::counter::{self, Check, Origin, Status};
use crate::identity::Name;

/// Finding a metric by its labels allocates, so the handles of this many are kept.
const KEPT_HANDLES: usize = 4_096;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Event {
    Decision(&'static str),
    Fallback,
}

pub(super) struct Meters {
    counters: Cache<(Name, Event), Counter>,
    backend_seconds: OnceLock<Histogram>,
}

impl Default for Meters {
    fn default() -> Self {
        Self { counters: Cache::new(KEPT_HANDLES), backend_seconds: OnceLock::new() }
    }
}

impl Meters {
    pub(super) fn count(&self, checks: &[Check<'_>], statuses: &[Status]) {
        let admitted = counter::admits(statuses);
        for (check, status) in checks.iter().zip(statuses) {
            let label = match status {
                Status { fits: true, .. } if admitted => "admitted",
                Status { fits: true, .. } => "denied_by_other",
                Status { origin: Origin::Uncounted, .. } => "unavailable",
                Status { is_shadow: true, .. } => "would_deny",
                _ => "denied",
            };
            self.increment(&check.limit.name, Event::Decision(label));
            if status.origin != Origin::Backend {
                self.increment(&check.limit.name, Event::Fallback);
            }
        }
    }

    fn increment(&self, name: &Name, event: Event) {
        let key = (name.clone(), event);
        let counter = self.counters.get(&key).unwrap_or_else(|| {
            let limit = name.as_str().to_owned();
            let counter = match event {
                Event::Decision(outcome) => {
                    counter!("tower_quota_decisions_total", "limit" => limit, "outcome" => outcome)
                }
                Event::Fallback => counter!("tower_quota_fallbacks_total", "limit" => limit),
            };
            self.counters.insert(key, counter.clone());
            counter
        });
        counter.increment(1);
    }

    /// Failures are left out: behind an open breaker they take no time, and would hide the trend.
    pub(super) async fn time<T, E>(
        &self,
        call: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let started = Instant::now();
        let answer = call.await?;
        let seconds =
            self.backend_seconds.get_or_init(|| histogram!("tower_quota_backend_seconds"));
        seconds.record(started.elapsed());
        Ok(answer)
    }
}
