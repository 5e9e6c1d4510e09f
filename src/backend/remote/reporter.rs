//! Keeps the application's log writers and recorders away from requests and their deadlines.
//!
//! They may block or panic. So what a backend has to say goes to a thread that does nothing else.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, Sender};

use tokio::sync::oneshot;

/// Reports are few, so only a writer that has long been blocked lets this many gather. More are dropped.
const MOST_WAITING: usize = 10_000;

type Report = Box<dyn FnOnce() + Send>;

/// The default has no thread, and runs each report at once. That suits a backend for tests.
#[derive(Clone, Debug, Default)]
pub(crate) struct Reporter {
    thread: Option<Sender<Report>>,
    waiting: Arc<AtomicUsize>,
}

impl Reporter {
    pub(super) fn start() -> std::io::Result<Self> {
        let ((sender, reports), waiting) =
            (mpsc::channel::<Report>(), Arc::<AtomicUsize>::default());
        let reporter = Self { thread: Some(sender), waiting: waiting.clone() };
        std::thread::Builder::new().name("tower-quota".into()).spawn(move || {
            for report in reports {
                drop(catch_unwind(AssertUnwindSafe(report)));
                waiting.fetch_sub(1, SeqCst);
            }
        })?;
        Ok(reporter)
    }

    /// Runs code that logs or records. Call it with no lock held.
    pub(crate) fn report(&self, report: impl FnOnce() + Send + 'static) {
        match &self.thread {
            None => report(),
            Some(_) if self.waiting.load(SeqCst) >= MOST_WAITING => {}
            Some(thread) => {
                self.waiting.fetch_add(1, SeqCst);
                drop(thread.send(Box::new(report)));
            }
        }
    }

    /// If any reports wait, it ends when they have run.
    pub(super) fn backlog_ends(&self) -> Option<oneshot::Receiver<()>> {
        (self.waiting.load(SeqCst) > 0).then(|| {
            let (last, ended) = oneshot::channel();
            self.report(|| drop(last));
            ended
        })
    }
}
