//! The inner service, as one call readies it, gives it up and readies it again.

use std::future::{pending, poll_fn};
use std::marker::PhantomData;
use std::pin::pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};

use http::Request;
use tower_service::Service;

use super::BoxError;
use crate::clock::{Clock, Micros};
use crate::limiter::Client;

pub(super) struct InnerClient<'a, S, B> {
    clock: &'a Clock,
    /// Only the call's own task takes this lock. It is there because that task's wait and its watch both
    /// need the state.
    state: Mutex<State<S>>,
    body: PhantomData<fn(B)>,
}

struct State<S> {
    /// This instance is never polled, so it reserves no capacity.
    original: S,
    polled: Option<S>,
    is_ready: bool,
    busy_since: Option<Micros>,
    /// How much more time spent waiting for the service can be added to the call's longest waits.
    spare_time: Micros,
    error: Option<BoxError>,
}

impl<'a, S, B> InnerClient<'a, S, B> {
    pub(super) fn new(original: S, clock: &'a Clock, spare_time: Micros) -> Self {
        let state = State {
            original,
            polled: None,
            is_ready: false,
            busy_since: None,
            spare_time,
            error: None,
        };
        Self { clock, state: Mutex::new(state), body: PhantomData }
    }

    /// Runs the call's wait. It fails if the service does, or if that is still busy at the deadline.
    pub(super) async fn watch<T>(
        &self,
        wait: impl Future<Output = T>,
        deadline: Option<Micros>,
    ) -> Result<T, BoxError> {
        let mut wait = pin!(wait);
        let mut time_is_up = pin!(async {
            match deadline {
                Some(deadline) => self.clock.sleep_until(deadline).await,
                None => pending().await,
            }
        });
        poll_fn(|cx| {
            if let Poll::Ready(output) = wait.as_mut().poll(cx) {
                return Poll::Ready(Ok(output));
            }
            let mut state = self.state();
            match (state.error.take(), state.busy_since) {
                (Some(error), _) => Poll::Ready(Err(error)),
                (None, Some(_)) => time_is_up.as_mut().poll(cx).map(|()| Err(timed_out())),
                (None, None) => Poll::Pending,
            }
        })
        .await
    }

    pub(super) fn into_ready(self) -> S {
        let state = self.state.into_inner().unwrap_or_else(PoisonError::into_inner);
        state.polled.filter(|_| state.is_ready).expect("a call is admitted with its client ready")
    }

    fn state(&self) -> MutexGuard<'_, State<S>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<S, B> Client for InnerClient<'_, S, B>
where
    S: Service<Request<B>, Error: Into<BoxError>> + Clone + Send,
{
    /// A service that has failed is never ready, and [`watch`](Self::watch) ends the call.
    fn poll_ready(&self, cx: &mut Context<'_>) -> Poll<Micros> {
        let state = &mut *self.state();
        if state.error.is_some() {
            return Poll::Pending;
        }
        if !state.is_ready {
            let poll = state.polled.get_or_insert_with(|| state.original.clone()).poll_ready(cx);
            if poll.is_pending() {
                state.busy_since.get_or_insert_with(|| self.clock.steady_now());
            }
            if let Err(error) = ready!(poll) {
                state.error = Some(error.into());
                return Poll::Pending;
            }
            state.is_ready = true;
        }
        let busy_for = |since| self.clock.steady_now().saturating_sub(since);
        let added = state.busy_since.take().map_or(0, busy_for).min(state.spare_time);
        state.spare_time -= added;
        Poll::Ready(added)
    }

    fn release(&self) {
        let state = &mut *self.state();
        (state.polled, state.is_ready, state.busy_since) = (None, false, None);
    }
}

/// With tonic, it is the error that a `Channel` gives for a time-out.
fn timed_out() -> BoxError {
    #[cfg(feature = "tonic")]
    let error = tonic::TimeoutExpired(());
    #[cfg(not(feature = "tonic"))]
    let error = std::io::Error::from(std::io::ErrorKind::TimedOut);
    error.into()
}
