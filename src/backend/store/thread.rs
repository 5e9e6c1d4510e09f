//! The thread on which one store runs.
//!
//! A store is the application's code, and may block. On the thread that all backends share, that would
//! stop every deadline, its own included.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{FutureExt, LocalBoxFuture};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::timeout;

use super::batch::{Change, StoreBatch};
use super::{Store, StoreError};
use crate::backend::remote::Failure;
use crate::clock::Micros;
use crate::error::Error;

/// An update goes on for this long after its callers' deadline, since it may hold settlements.
const OVERTIME: Duration = Duration::from_secs(2);

/// A [`Store`] that can be boxed.
pub(super) trait AnyStore: Send {
    fn update<'a>(
        &'a mut self,
        batch: &'a StoreBatch,
    ) -> LocalBoxFuture<'a, Result<(), StoreError>>;
}

impl<S: Store> AnyStore for S {
    fn update<'a>(
        &'a mut self,
        batch: &'a StoreBatch,
    ) -> LocalBoxFuture<'a, Result<(), StoreError>> {
        // Inside the future, so that a panic in making the store's own future is caught too.
        async move { Store::update(self, batch).await }.boxed_local()
    }
}

/// Dropping it ends the thread, which drops the store.
pub(super) struct StoreThread {
    pub(super) name: String,
    time_limit: Duration,
    /// One permit, which travels with each task. So nothing piles up behind a store that hangs.
    turn: Arc<Semaphore>,
    tasks: mpsc::UnboundedSender<Task>,
}

struct Task {
    batch: StoreBatch,
    /// `None` if the time ran out.
    done: oneshot::Sender<Option<Result<(), StoreError>>>,
    _turn: OwnedSemaphorePermit,
}

impl StoreThread {
    pub(super) fn start(
        name: String,
        store: Box<dyn AnyStore>,
        deadline: Duration,
    ) -> Result<Self, Error> {
        let (time_limit, (tasks, waiting)) = (deadline + OVERTIME, mpsc::unbounded_channel());
        let run = move || match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => runtime.block_on(serve(store, waiting, time_limit)),
            Err(error) => tracing::error!(target: "tower_quota", %error, "cannot run a store"),
        };
        let started = std::thread::Builder::new().name("tower-quota-store".into()).spawn(run);
        let failed =
            |cause| Error::unavailable(format!("cannot start a thread for {name}: {cause}"));
        started.map_err(failed)?;
        Ok(Self { name, time_limit, turn: Arc::new(Semaphore::new(1)), tasks })
    }

    /// Waits until the store has finished with its last batch.
    pub(super) async fn wait_for_turn(&self) -> Result<OwnedSemaphorePermit, Error> {
        let turn = timeout(self.time_limit, self.turn.clone().acquire_owned()).await;
        turn.ok().and_then(Result::ok).ok_or_else(|| self.silence())
    }

    /// Has the store carry out the work on these keys, and returns what the work found.
    pub(super) async fn update<T: Send + 'static>(
        &self,
        keys: Vec<String>,
        work: impl Fn(Micros, &[&[u8]]) -> (Vec<Change>, T) + Send + Sync + 'static,
    ) -> Result<T, Failure> {
        let ((batch, finding), (done, ended)) = (StoreBatch::new(keys, work), oneshot::channel());
        let task =
            Task { batch, done, _turn: self.wait_for_turn().await.map_err(Failure::Unreachable)? };
        let _a_refused_task_is_dropped = self.tasks.send(task);
        // The thread keeps the same limit, but cannot while the store blocks it.
        let Ok(ending) = timeout(self.time_limit, ended).await else {
            return Err(Failure::Down(self.silence()));
        };
        let found = finding.take();
        // Without the writes that `apply` returns, the store cannot have changed anything.
        let failure = if found.is_some() { Failure::Down } else { Failure::Unreachable };
        Err(failure(match (ending, found) {
            (Ok(Some(Ok(()))), Some(found)) => return Ok(found),
            (Ok(Some(Ok(()))), None) => self.failure("it never called `StoreBatch::apply`".into()),
            (Ok(Some(Err(cause))), _) => self.failure(cause),
            (Ok(None), _) => self.silence(),
            (Err(_), _) => self.failure("its thread has stopped".into()),
        }))
    }

    pub(super) fn failure(&self, cause: StoreError) -> Error {
        Error::unavailable_because(format!("{} failed: {cause}", self.name), cause)
    }

    fn silence(&self) -> Error {
        Error::unavailable(format!("{} did not answer within {:?}", self.name, self.time_limit))
    }
}

async fn serve(
    mut store: Box<dyn AnyStore>,
    mut tasks: mpsc::UnboundedReceiver<Task>,
    time_limit: Duration,
) {
    while let Some(Task { batch, done, _turn }) = tasks.recv().await {
        let update = AssertUnwindSafe(timeout(time_limit, store.update(&batch))).catch_unwind();
        let ending = update.await.map_or_else(|_| Some(Err("it panicked".into())), Result::ok);
        drop(_turn);
        let _the_caller_may_have_left = done.send(ending);
    }
}
