//! Keeps the history of the run on this thread.

use std::cell::RefCell;
use std::time::Duration;

use tokio::time::Instant;

use super::history::{History, Micros};

thread_local! {
    static RUN: RefCell<Option<(Instant, History)>> = const { RefCell::new(None) };
}

/// The run's time counts from here.
pub(crate) fn begin(history: History) {
    RUN.set(Some((Instant::now(), history)));
}

pub(crate) fn end() -> History {
    RUN.take().expect("a run has begun").1
}

/// Does nothing outside a run.
pub(crate) fn record<T>(change: impl FnOnce(&mut History) -> T) -> Option<T> {
    RUN.with_borrow_mut(|run| run.as_mut().map(|(_, history)| change(history)))
}

pub(crate) fn instant(at: Micros) -> Instant {
    RUN.with_borrow(|run| run.as_ref().expect("a run has begun").0) + Duration::from_micros(at)
}

pub(crate) fn now() -> Micros {
    instant(0).elapsed().as_micros() as Micros
}

pub(crate) async fn sleep_until(at: Micros) {
    if at > now() {
        tokio::time::sleep_until(instant(at)).await;
    }
}
