//! The thread that does every remote backend's I/O and keeps its deadlines.
//!
//! On one of the application's runtimes, that work would stop whenever the runtime idled, blocked or
//! ended, and a backend that is well would pass for one that has failed. There is one thread for the
//! whole process, so that a backend costs only a task and a connection.

use std::panic::AssertUnwindSafe;
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::runtime::{Builder, Handle};

use crate::backend::remote::Reporter;
use crate::error::Error;

/// So that a task which panics at once, every time, takes little of the thread.
const RESTART_AFTER: Duration = Duration::from_millis(200);

/// The threads of one process.
struct Threads {
    process: u32,
    runtime: Handle,
    reporter: Reporter,
}

pub(crate) fn runtime() -> Result<Handle, Error> {
    threads().map(|threads| threads.runtime.clone())
}

pub(crate) fn reporter() -> Reporter {
    threads().map(|threads| threads.reporter.clone()).unwrap_or_default()
}

/// Starts the threads at the first call in each process. A forked process inherits its parent's handles,
/// but not the threads.
fn threads() -> Result<&'static Threads, Error> {
    static RUNNING: Mutex<Option<&Threads>> = Mutex::new(None);
    let mut running = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
    match running.filter(|threads| threads.process == std::process::id()) {
        Some(threads) => Ok(threads),
        None => {
            let failed =
                |cause| Error::unavailable(format!("cannot start a thread for I/O: {cause}"));
            Ok(running.insert(Box::leak(Box::new(start().map_err(failed)?))))
        }
    }
}

/// If there is no thread the task is dropped, and whoever waits for it hears that it has stopped.
pub(super) fn spawn(task: impl Future<Output = ()> + Send + 'static) {
    if let Ok(Threads { runtime, .. }) = threads() {
        runtime.spawn(task);
    }
}

/// Runs a task until it ends without a panic.
pub(crate) async fn restarting<F: Future<Output = ()>>(mut task: impl FnMut() -> F) {
    while AssertUnwindSafe(task()).catch_unwind().await.is_err() {
        tokio::time::sleep(RESTART_AFTER).await;
    }
}

fn start() -> std::io::Result<Threads> {
    let (report, started) = mpsc::channel();
    let reporter = Reporter::on_a_thread();
    std::thread::Builder::new().name("tower-quota".into()).spawn(move || {
        match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                drop(report.send(Ok(runtime.handle().clone())));
                runtime.block_on(std::future::pending())
            }
            Err(error) => drop(report.send(Err(error))),
        }
    })?;
    let runtime = started.recv().map_err(std::io::Error::other)??;
    Ok(Threads { process: std::process::id(), runtime, reporter })
}
