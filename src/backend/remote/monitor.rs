//! Tells the log, the metrics and `health` about outages, failed calls, overload and settlements.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::answer::{Answer, Failure};
use super::reporter::Reporter;
use crate::clock::Instant;
use crate::error::Error;
#[cfg(feature = "metrics")]
use crate::metric;

/// `health` shows an overload, or failing calls, for this long after the last request that met them.
const SHOWN_FOR: Duration = Duration::from_secs(1);
/// Trouble that comes back sooner than this is not logged again.
const CALM: Duration = Duration::from_secs(10);
/// A lost packet fails a request or two. This many, with no calm between them, are trouble.
const FAILURES_TO_SHOW: u64 = 4;

#[derive(Debug)]
pub(crate) struct Monitor {
    backend: Arc<str>,
    history: Mutex<History>,
    pub(super) reporter: Reporter,
    #[cfg(feature = "metrics")]
    unreported: Arc<Unreported>,
}

#[derive(Debug, Default)]
struct History {
    partitions_out_of_use: usize,
    shedding: Spell,
    failing: Spell,
    last_failure: Option<Error>,
    losing: Spell,
    lost_settlements: u64,
    last_loss: Option<Error>,
}

/// Events of one kind, with no calm between them.
#[derive(Debug, Default)]
struct Spell {
    events: u64,
    last: Option<Instant>,
}

impl Spell {
    /// Returns how many there have been.
    fn add(&mut self) -> u64 {
        let goes_on = self.last.replace(Instant::now()).is_some_and(|last| last.elapsed() <= CALM);
        self.events = if goes_on { self.events + 1 } else { 1 };
        self.events
    }

    fn is_recent(&self) -> bool {
        self.last.is_some_and(|last| last.elapsed() < SHOWN_FOR)
    }
}

/// Losses come by the thousand, so one report carries all that have gathered.
#[cfg(feature = "metrics")]
type Unreported = std::sync::atomic::AtomicU64;

impl Monitor {
    pub(super) fn new(backend: String, reporter: Reporter) -> Self {
        Self {
            backend: backend.into(),
            history: Mutex::default(),
            reporter,
            #[cfg(feature = "metrics")]
            unreported: Arc::default(),
        }
    }

    pub(super) fn outage_began(&self, error: &Error) {
        if self.change(|history| {
            history.partitions_out_of_use += 1;
            history.partitions_out_of_use == 1
        }) {
            self.warn("is out of use, and the failure policy decides", error.clone());
        }
    }

    pub(super) fn outage_ended(&self) {
        if self.change(|history| {
            history.partitions_out_of_use -= 1;
            // The calls that opened the breaker are explained, and over.
            history.failing = Spell::default();
            history.partitions_out_of_use == 0
        }) {
            let backend = self.backend.clone();
            self.reporter.report(
                move || tracing::info!(target: "tower_quota", "decisions are back on {backend}"),
            );
        }
    }

    /// Notes why a request got no answer, unless the reason is an outage, which is known already.
    pub(crate) fn request_unanswered(&self, answers: &[Answer], is_to_be_repeated: bool) {
        match answers.iter().find_map(|answer| answer.as_ref().err()) {
            Some(Failure::Down(error) | Failure::Unreachable(error)) => self.request_failed(error),
            // A crowd of waiters may well want more than its share, and is none the worse for it.
            Some(Failure::Overloaded { .. }) if !is_to_be_repeated => self.request_shed(),
            _ => {}
        }
    }

    fn request_failed(&self, error: &Error) {
        if self.change(|history| {
            history.last_failure = Some(error.clone());
            history.partitions_out_of_use == 0 && history.failing.add() == FAILURES_TO_SHOW
        }) {
            self.warn("is failing some calls, and the failure policy decides those", error.clone());
        }
    }

    fn request_shed(&self) {
        let is_first = self.change(|history| history.shedding.add() == 1);
        #[cfg(feature = "metrics")]
        metrics::counter!(metric::SHED).increment(1);
        if is_first {
            let backend = self.backend.clone();
            self.reporter.report(move || tracing::warn!(target: "tower_quota", "{backend} is overloaded, and the excess is limited locally or rejected"));
        }
    }

    pub(crate) fn settlements_lost(&self, count: u64, error: Error) {
        if count == 0 {
            return;
        }
        let is_first = self.change(|history| {
            history.lost_settlements += count;
            history.last_loss = Some(error.clone());
            history.losing.add() == 1
        });
        #[cfg(feature = "metrics")]
        {
            use std::sync::atomic::Ordering::SeqCst;
            let unreported = self.unreported.clone();
            if unreported.fetch_add(count, SeqCst) == 0 {
                self.reporter.report(move || {
                    let lost = unreported.swap(0, SeqCst);
                    metrics::counter!(metric::LOST_SETTLEMENTS).increment(lost);
                });
            }
        }
        if is_first {
            let backend = self.backend.clone();
            self.reporter.report(
                move || tracing::warn!(target: "tower_quota", %error, "settlements for {backend} are being lost"),
            );
        }
    }

    /// The last error, while calls keep failing without the breaker opening.
    pub(super) fn failing_calls(&self) -> Option<Error> {
        let History { failing, last_failure, .. } = &*self.history();
        last_failure.clone().filter(|_| failing.events >= FAILURES_TO_SHOW && failing.is_recent())
    }

    pub(crate) fn is_overloaded(&self) -> bool {
        self.history().shedding.is_recent()
    }

    pub(crate) fn lost_settlements(&self) -> u64 {
        self.history().lost_settlements
    }

    pub(super) fn last_loss(&self) -> Option<Error> {
        self.history().last_loss.clone()
    }

    fn warn(&self, trouble: &'static str, error: Error) {
        let backend = self.backend.clone();
        self.reporter
            .report(move || tracing::warn!(target: "tower_quota", %error, "{backend} {trouble}"));
    }

    /// The lock is released before anything is reported.
    fn change(&self, change: impl FnOnce(&mut History) -> bool) -> bool {
        change(&mut self.history())
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One task's part of the process's gauge of what waits to be written.
#[cfg_attr(not(feature = "metrics"), allow(dead_code))]
pub(super) struct PendingGauge {
    reporter: Reporter,
    shown: usize,
    shown_at: Option<Instant>,
}

impl PendingGauge {
    pub(super) fn new(monitor: &Monitor) -> Self {
        Self { reporter: monitor.reporter.clone(), shown: 0, shown_at: None }
    }

    /// A backlog that keeps changing is shown ten times a second, and its end at once.
    #[cfg_attr(not(feature = "metrics"), allow(unused_variables))]
    pub(super) fn show(&mut self, pending: usize) {
        #[cfg(feature = "metrics")]
        {
            static PENDING: metric::SharedGauge =
                metric::SharedGauge::new(metric::PENDING_SETTLEMENTS);
            let (shown, at) = (self.shown, self.shown_at);
            let is_due = || pending == 0 || at.is_none_or(|at| at.elapsed() >= SHOWN_FOR / 10);
            if pending != shown && is_due() {
                (self.shown, self.shown_at) = (pending, Some(Instant::now()));
                PENDING.add(pending as i64 - shown as i64);
                self.reporter.report(|| PENDING.publish());
            }
        }
    }
}

impl Drop for PendingGauge {
    fn drop(&mut self) {
        self.show(0);
    }
}
