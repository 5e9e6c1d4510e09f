//! The application's hook for credentials that change while it runs.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, FutureExt};
use tokio::runtime::Handle;
use tokio::time::timeout;

type Cause = Box<dyn std::error::Error + Send + Sync>;

const TIME_LIMIT: Duration = Duration::from_secs(2);
/// A call that blocks keeps its thread, and cannot be ended. With this many past the time limit, no
/// more are made until one returns.
const MAX_OVERDUE_CALLS: usize = 2;

/// A hook that gives a `T`. Clones share the count of its calls.
#[derive(Clone)]
pub(super) struct Hook<T> {
    hook: Arc<dyn Fn() -> BoxFuture<'static, Result<T, Cause>> + Send + Sync>,
    calls: Arc<Mutex<Vec<Call>>>,
}

/// When a call began. Its thread holds the other end, so this is dead once the call has returned.
type Call = Weak<Instant>;

impl<T: Send + 'static> Hook<T> {
    pub(super) fn new<F, E>(hook: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<T, E>> + Send + 'static,
        E: Into<Cause>,
    {
        let hook = Arc::new(move || hook().map(|result| result.map_err(Into::into)).boxed());
        Self { hook, calls: Arc::default() }
    }

    /// Runs on a thread apart, so that a hook which blocks or panics holds up no decision.
    pub(super) async fn call(&self) -> Result<T, Cause> {
        let (hook, runtime, running) = (self.hook.clone(), Handle::current(), self.begin()?);
        let call = move || {
            let _running = running;
            runtime.block_on(async { timeout(TIME_LIMIT, hook()).await })
        };
        timeout(TIME_LIMIT, tokio::task::spawn_blocking(call)).await???
    }

    fn begin(&self) -> Result<Arc<Instant>, Cause> {
        let mut calls = self.calls.lock().unwrap_or_else(PoisonError::into_inner);
        calls.retain(|call| call.strong_count() > 0);
        let overdue =
            calls.iter().filter_map(Weak::upgrade).filter(|it| it.elapsed() >= TIME_LIMIT);
        if overdue.count() >= MAX_OVERDUE_CALLS {
            return Err("its earlier calls are still blocking their threads".into());
        }
        let began = Arc::new(Instant::now());
        calls.push(Arc::downgrade(&began));
        Ok(began)
    }
}
