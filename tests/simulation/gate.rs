//! Decides when a future is polled, as an unkind executor might.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use futures_util::FutureExt;

use super::history::Span;
use super::recorder::{instant, now};

/// More polls than this at one instant are a loop that waits for nothing.
const MOST_POLLS: u32 = 5_000;

/// The times in which nothing behind it is polled. Clones share them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Gate(Arc<Mutex<Vec<Span>>>);

impl Gate {
    pub(crate) fn close_during(&self, span: Span) {
        self.0.lock().unwrap().push(span);
    }

    /// Now and then it lets other tasks go first, so that seeds differ in their order.
    pub(crate) async fn pass<F: Future>(self, future: F) -> F::Output {
        let (mut future, mut opening) = (pin!(future), None);
        let (mut last_polled, mut polls) = (0, 0);
        poll_fn(|cx| {
            let now = now();
            let closed =
                self.0.lock().unwrap().iter().copied().find(|it| (it.from..it.to).contains(&now));
            if let Some(Span { to, .. }) = closed {
                let opening = opening.insert(Box::pin(tokio::time::sleep_until(instant(to))));
                if opening.poll_unpin(cx).is_ready() {
                    cx.waker().wake_by_ref();
                }
                return Poll::Pending;
            }
            (last_polled, polls) = (now, if now == last_polled { polls + 1 } else { 0 });
            assert!(polls < MOST_POLLS, "a task spins");
            if fastrand::u8(..8) == 0 {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            future.as_mut().poll(cx)
        })
        .await
    }
}
