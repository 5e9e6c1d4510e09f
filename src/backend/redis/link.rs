//! The one connection that is kept, and its replacement.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures_util::future::{BoxFuture, FutureExt, Shared};
use tokio::task::AbortHandle;

use super::connection::Connection;
use crate::error::Error;

pub(super) type Connected = Result<Arc<Connection>, Error>;
pub(super) type Attempt = Shared<BoxFuture<'static, Connected>>;

#[derive(Default)]
pub(super) struct Link(Mutex<State>);

#[derive(Default)]
struct State {
    current: Option<Arc<Connection>>,
    attempt: Option<(Attempt, AbortHandle)>,
}

impl Link {
    pub(super) fn current(&self) -> Option<Arc<Connection>> {
        self.state().current.clone()
    }

    /// Joins the attempt to connect that is under way, or starts `connect`. It runs as a task, so
    /// it goes on past the deadline of the request that wanted it.
    pub(super) fn attempt(
        &self,
        connect: impl Future<Output = Connected> + Send + 'static,
    ) -> Attempt {
        let mut state = self.state();
        if let Some((attempt, _)) = state.attempt.as_ref().filter(|(_, task)| !task.is_finished()) {
            return attempt.clone();
        }
        let task = tokio::spawn(connect);
        let handle = task.abort_handle();
        let stopped = |why| Err(Error::unavailable(format!("connecting to Redis stopped: {why}")));
        let attempt = task.map(move |joined| joined.unwrap_or_else(stopped)).boxed().shared();
        state.attempt = Some((attempt.clone(), handle));
        attempt
    }

    pub(super) fn install(&self, connection: Arc<Connection>) {
        let mut state = self.state();
        (state.current, state.attempt) = (Some(connection), None);
    }

    pub(super) fn is_current(&self, connection: &Arc<Connection>) -> bool {
        self.current().is_some_and(|current| Arc::ptr_eq(&current, connection))
    }

    pub(super) fn discard(&self, connection: &Arc<Connection>) {
        self.state().current.take_if(|current| Arc::ptr_eq(current, connection));
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if let Some((_, task)) = &self.state().attempt {
            task.abort();
        }
    }
}
