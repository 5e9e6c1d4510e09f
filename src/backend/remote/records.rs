//! What this process keeps about one backend.

use super::denial_cache::DenialCache;
use super::flush::Unflushed;
use super::leases::Leases;
use super::monitor::Monitor;
use crate::backend::room::RoomListeners;

#[derive(Debug)]
pub(crate) struct Records {
    pub(super) denials: DenialCache,
    pub(super) unflushed: Unflushed,
    pub(super) leases: Leases,
    pub(crate) monitor: Monitor,
    pub(crate) listeners: RoomListeners,
}

impl Records {
    /// `backend` is its name in the log.
    pub(crate) fn new(backend: String) -> Self {
        let monitor = Monitor::new(backend);
        Self {
            denials: DenialCache::new(),
            unflushed: Unflushed::default(),
            leases: Leases::default(),
            monitor,
            listeners: RoomListeners::default(),
        }
    }
}
