//! The distinct quotas of one shard's counters, each stored once. They are kept without their anchors,
//! of which each customer may have one.

use std::collections::HashMap;
use std::ops::Index;

use super::pool::{Handle, Pool};
use crate::quota::Quota;

#[derive(Debug, Default)]
pub(super) struct Quotas {
    pool: Pool<Shared>,
    handles: HashMap<Quota, Handle, foldhash::fast::RandomState>,
}

#[derive(Debug)]
struct Shared {
    quota: Quota,
    users: usize,
}

impl Quotas {
    pub(super) fn acquire(&mut self, quota: &Quota) -> Handle {
        let quota = quota.unanchored();
        let add = || self.pool.insert(Shared { quota, users: 0 });
        let handle = *self.handles.entry(quota).or_insert_with(add);
        self.pool[handle].users += 1;
        handle
    }

    pub(super) fn release(&mut self, handle: Handle) {
        let shared = &mut self.pool[handle];
        shared.users -= 1;
        if shared.users == 0 {
            self.handles.remove(&shared.quota);
            self.pool.remove(handle);
        }
    }
}

impl Index<Handle> for Quotas {
    type Output = Quota;

    #[inline]
    fn index(&self, handle: Handle) -> &Quota {
        &self.pool[handle].quota
    }
}
