//! The thread that does every remote backend's I/O and keeps its deadlines.
//!
//! On one of the application's runtimes, that work would stop whenever the runtime idled, blocked or
//! ended, and a backend that is well would pass for one that has failed. There is one thread for the
//! whole process, so that a backend costs only a task and a connection.

use std::sync::{OnceLock, mpsc};

use tokio::runtime::{Builder, Handle};

use crate::error::Error;

/// Starts the thread at the first call.
pub(crate) fn runtime() -> Result<&'static Handle, Error> {
    static RUNTIME: OnceLock<Result<Handle, Error>> = OnceLock::new();
    let failed = |cause| Error::unavailable(format!("cannot start a thread for I/O: {cause}"));
    RUNTIME.get_or_init(|| start().map_err(failed)).as_ref().map_err(Error::clone)
}

/// If there is no thread the task is dropped, and whoever waits for it hears that it has stopped.
pub(super) fn spawn(task: impl Future<Output = ()> + Send + 'static) {
    if let Ok(runtime) = runtime() {
        runtime.spawn(task);
    }
}

fn start() -> std::io::Result<Handle> {
    let (report, started) = mpsc::channel();
    std::thread::Builder::new().name("tower-quota".into()).spawn(move || {
        match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                drop(report.send(Ok(runtime.handle().clone())));
                runtime.block_on(std::future::pending())
            }
            Err(error) => drop(report.send(Err(error))),
        }
    })?;
    started.recv().map_err(std::io::Error::other)?
}
