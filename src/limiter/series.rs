//! Reports to the `metrics` crate. No label ever holds a key.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use metrics::{Key, Label, Level, Metadata, histogram};
use quick_cache::sync::Cache;

use crate::backend::remote::Answers;
use crate::clock::{MILLISECOND, Micros};
use crate::counter::{self, Check, Origin, Status};
use crate::identity::Name;
use crate::metric::{self, SharedGauge};
use crate::top_keys::share_used;

/// Naming a series by its labels allocates, so the names of this many are kept. Its handle is not:
/// an exporter deletes a series that is idle, and an old handle then records to nothing.
const KEPT_SERIES: usize = 4_096;
/// The most decisions of one thread and millisecond whose share is recorded. An exporter keeps every
/// sample until it is scraped, so a flood would otherwise fill memory.
const SHARES_PER_MILLISECOND: u32 = 100;
static METADATA: Metadata<'static> =
    Metadata::new("tower_quota", Level::INFO, Some(module_path!()));

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Event {
    Decision(&'static str),
    Fallback,
    ShareUsed,
}

pub(super) struct Series {
    names: Cache<(Name, Event), Arc<Key>>,
    is_described: AtomicBool,
}

impl Default for Series {
    fn default() -> Self {
        Self { names: Cache::new(KEPT_SERIES), is_described: false.into() }
    }
}

impl Series {
    pub(super) fn count(&self, checks: &[Check<'_>], statuses: &[Status]) {
        let admitted = counter::admits(statuses);
        let is_sampled = statuses.first().is_some_and(|first| is_sampled(first.now));
        for (check, status) in checks.iter().zip(statuses) {
            let label = match status {
                Status { fits: true, .. } if admitted => "admitted",
                Status { fits: true, .. } => "denied_by_other",
                Status { is_shadow: true, .. } => "would_deny",
                Status { origin: Origin::Uncounted, .. } => "unavailable",
                _ => "denied",
            };
            self.increment(&check.limit.name, Event::Decision(label));
            if status.origin != Origin::Backend {
                self.increment(&check.limit.name, Event::Fallback);
            }
            if is_sampled && status.origin != Origin::Uncounted {
                let series = self.named(&check.limit.name, Event::ShareUsed);
                metrics::with_recorder(|recorder| {
                    recorder.register_histogram(&series, &METADATA).record(share_used(status))
                });
            }
        }
    }

    fn increment(&self, name: &Name, event: Event) {
        let series = self.named(name, event);
        metrics::with_recorder(|recorder| {
            recorder.register_counter(&series, &METADATA).increment(1)
        });
    }

    fn named(&self, name: &Name, event: Event) -> Arc<Key> {
        let wanted = (name.clone(), event);
        self.names.get(&wanted).unwrap_or_else(|| {
            // Not as the limiter is built, since the recorder may be installed later.
            if !self.is_described.swap(true, Relaxed) {
                metric::describe_all();
            }
            let limit = Label::new("limit", name.as_str().to_owned());
            let series = Arc::new(match event {
                Event::Decision(outcome) => {
                    Key::from_parts(metric::DECISIONS, vec![limit, Label::new("outcome", outcome)])
                }
                Event::Fallback => Key::from_parts(metric::FALLBACKS, vec![limit]),
                Event::ShareUsed => Key::from_parts(metric::USED_RATIO, vec![limit]),
            });
            self.names.insert(wanted, series.clone());
            series
        })
    }
}

fn is_sampled(now: Micros) -> bool {
    thread_local!(static SAMPLED: Cell<(Micros, u32)> = const { Cell::new((0, 0)) });
    let (millisecond, (last, count)) = (now / MILLISECOND, SAMPLED.get());
    let count = if millisecond == last { count.saturating_add(1) } else { 1 };
    SAMPLED.set((millisecond, count));
    count <= SHARES_PER_MILLISECOND
}

/// Failures are left out: behind an open breaker they take no time, and would hide the trend.
pub(super) async fn time(call: impl Future<Output = Answers>) -> Answers {
    let started = Instant::now();
    let answers = call.await;
    if answers.iter().all(Result::is_ok) {
        histogram!(metric::BACKEND_SECONDS).record(started.elapsed());
    }
    answers
}

pub(super) fn add_waiters(change: i64) {
    static WAITERS: SharedGauge = SharedGauge::new(metric::WAITERS);
    WAITERS.add(change);
    WAITERS.publish();
}

pub(super) fn record_wait(waited: Micros, is_admitted: bool) {
    let waited = Duration::from_micros(waited);
    match is_admitted {
        true => histogram!(metric::WAIT_SECONDS, "outcome" => "admitted").record(waited),
        false => histogram!(metric::WAIT_SECONDS, "outcome" => "denied").record(waited),
    }
}
