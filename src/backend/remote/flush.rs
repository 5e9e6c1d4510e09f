//! Waiting for the work that began before a flush, and for none that began after it.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::watch;

/// Holds up every flush that begins while it lives.
pub(super) type FlushGuard = watch::Receiver<()>;

/// A channel for each stretch of time between flushes. It closes when its last guard is dropped.
#[derive(Debug, Default)]
pub(super) struct Unflushed(Mutex<Channels>);

#[derive(Debug, Default)]
struct Channels {
    current: watch::Sender<()>,
    earlier: Vec<watch::Sender<()>>,
}

impl Unflushed {
    pub(super) fn guard(&self) -> FlushGuard {
        self.channels().current.subscribe()
    }

    pub(super) async fn wait(&self) {
        let unfinished = {
            let Channels { current, earlier } = &mut *self.channels();
            earlier.push(std::mem::take(current));
            earlier.retain(|channel| !channel.is_closed());
            earlier.clone()
        };
        for channel in unfinished {
            channel.closed().await;
        }
    }

    fn channels(&self) -> MutexGuard<'_, Channels> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
