//! How a backend tells waiters that a counter's room has changed, other than by time or a charge.

use std::{fmt, sync::Arc};

use arc_swap::ArcSwap;

use crate::counter::{Check, Op};
use crate::identity::Fingerprint;

pub(crate) trait RoomListener: Send + Sync {
    /// `freed` is the units that are certain to have come free, which may be fewer than have.
    fn room_changed(&self, counter: Fingerprint, freed: u64);
}

/// One for each limiter on the backend. Call them with no lock held, since they wake tasks.
#[derive(Default)]
pub(crate) struct RoomListeners(ArcSwap<Vec<Arc<dyn RoomListener>>>);

impl RoomListeners {
    /// It also forgets the listeners whose limiters are gone.
    pub(crate) fn add(&self, listener: Arc<dyn RoomListener>) {
        self.0.rcu(|listeners| {
            let alive = listeners.iter().filter(|it| Arc::strong_count(it) > 1);
            Vec::from_iter(alive.chain([&listener]).cloned())
        });
    }

    /// The backend has carried the check out, or may have.
    #[inline]
    pub(super) fn ran(&self, check: &Check<'_>) {
        if matches!(check.op, Op::Refund { .. } | Op::Reset | Op::Pause { .. }) {
            self.tell(check.counter(), 0);
        }
    }

    pub(super) fn tell(&self, counter: Fingerprint, freed: u64) {
        self.0.load().iter().for_each(|listener| listener.room_changed(counter, freed));
    }
}

// The list is only ever replaced whole, so a panic cannot leave it half-changed.
impl std::panic::UnwindSafe for RoomListeners {}
impl std::panic::RefUnwindSafe for RoomListeners {}

impl fmt::Debug for RoomListeners {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RoomListeners").finish_non_exhaustive()
    }
}
