//! Keeps the application's log writers and recorders away from requests and their deadlines.
//!
//! They may block or panic. So what a backend has to say goes to a thread that does nothing else. Reports
//! are rare, and that thread runs only while there are any.

use std::collections::VecDeque;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::oneshot;

/// Only a writer that has long been blocked lets this many gather. More are dropped.
const MOST_WAITING: usize = 10_000;

/// The default has no thread, and runs each report at once. That suits a backend for tests.
#[derive(Clone, Default)]
pub(crate) struct Reporter(Option<Arc<Mutex<Backlog>>>);

#[derive(Default)]
struct Backlog {
    reports: VecDeque<Box<dyn FnOnce() + Send>>,
    has_thread: bool,
}

impl Reporter {
    pub(super) fn on_a_thread() -> Self {
        Self(Some(Arc::default()))
    }

    /// Runs code that logs or records. Call it with no lock held.
    pub(crate) fn report(&self, report: impl FnOnce() + Send + 'static) {
        let Some(shared) = &self.0 else { return report() };
        let mut backlog = lock(shared);
        if backlog.reports.len() < MOST_WAITING {
            backlog.reports.push_back(Box::new(report));
        }
        if !backlog.has_thread {
            let (shared, thread) =
                (shared.clone(), std::thread::Builder::new().name("tower-quota".into()));
            backlog.has_thread = thread.spawn(move || run(&shared)).is_ok();
        }
    }

    /// If any reports wait, it ends when they have run.
    pub(super) fn backlog_ends(&self) -> Option<oneshot::Receiver<()>> {
        self.0.as_ref().filter(|backlog| lock(backlog).has_thread)?;
        let (last, ended) = oneshot::channel();
        self.report(|| drop(last));
        Some(ended)
    }
}

fn run(shared: &Mutex<Backlog>) {
    let next = || {
        let mut backlog = lock(shared);
        backlog.has_thread = !backlog.reports.is_empty();
        backlog.reports.pop_front()
    };
    std::iter::from_fn(next).for_each(|report| drop(catch_unwind(AssertUnwindSafe(report))));
}

fn lock(backlog: &Mutex<Backlog>) -> MutexGuard<'_, Backlog> {
    backlog.lock().unwrap_or_else(PoisonError::into_inner)
}

impl fmt::Debug for Reporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reporter").finish_non_exhaustive()
    }
}
