//! What this process keeps about one backend.

use super::AnswerOrder;
use super::denial_cache::DenialCache;
use super::flush::Unflushed;
use super::leases::Leases;
use super::lots::Lots;
use super::monitor::Monitor;
use super::write_back::SharedDebts;
use crate::backend::room::RoomListeners;

#[derive(Debug)]
pub(crate) struct Records {
    pub(crate) denials: DenialCache,
    pub(super) unflushed: Unflushed,
    pub(super) leases: Leases,
    pub(super) lots: Lots,
    pub(super) debts: SharedDebts,
    pub(super) answer_order: AnswerOrder,
    pub(crate) monitor: Monitor,
    pub(crate) listeners: RoomListeners,
}

impl Records {
    /// `backend` is its name in the log.
    pub(crate) fn new(backend: String, reporter: super::Reporter) -> Self {
        let monitor = Monitor::new(backend, reporter);
        Self {
            denials: DenialCache::new(),
            unflushed: Unflushed::default(),
            leases: Leases::default(),
            lots: Lots::default(),
            debts: SharedDebts::default(),
            answer_order: AnswerOrder::new(),
            monitor,
            listeners: RoomListeners::default(),
        }
    }
}
