//! Which lane a key takes.
//!
//! A cluster has a lane for each shard, so that a dead shard fills no healthy shard's queue and
//! opens no healthy shard's breaker. This is not routing: the cluster client still finds the node,
//! so a map that is out of date costs no correctness.

use std::sync::Arc;

#[cfg(feature = "redis-cluster")]
use {super::cluster::Shard, redis::cluster_routing::Slot, std::collections::HashMap};

use super::lane::Lane;
use crate::identity::KeyId;

pub(super) struct Lanes {
    /// Never empty.
    lanes: Vec<Arc<Lane>>,
    /// In the order of `lanes`, once the cluster has been reached.
    #[cfg(feature = "redis-cluster")]
    shards: Vec<Shard>,
    #[cfg(feature = "redis-cluster")]
    by_slot: HashMap<Slot, usize>,
}

impl Default for Lanes {
    fn default() -> Self {
        Self {
            lanes: vec![Arc::default()],
            #[cfg(feature = "redis-cluster")]
            shards: Vec::new(),
            #[cfg(feature = "redis-cluster")]
            by_slot: HashMap::new(),
        }
    }
}

impl Lanes {
    pub(super) fn iter(&self) -> impl Iterator<Item = &Lane> {
        self.lanes.iter().map(Arc::as_ref)
    }

    #[cfg_attr(not(feature = "redis-cluster"), allow(unused_variables))]
    pub(super) fn of(&self, tag: KeyId) -> &Lane {
        #[cfg(feature = "redis-cluster")]
        if self.lanes.len() > 1
            && let Some(&index) = self.by_slot.get(&Slot::for_key(tag.to_string()))
        {
            return &self.lanes[index];
        }
        &self.lanes[0]
    }

    /// The lanes for these shards, if they differ. A primary that remains keeps its lane.
    #[cfg(feature = "redis-cluster")]
    pub(super) fn regrouped(&self, shards: &[Shard]) -> Option<Self> {
        if shards.is_empty() || shards == self.shards {
            return None;
        }
        let lane = |shard: &Shard| {
            let known = self.shards.iter().position(|known| known.primary == shard.primary);
            known.map(|index| self.lanes[index].clone()).unwrap_or_default()
        };
        let mut by_slot = HashMap::new();
        for (index, shard) in shards.iter().enumerate() {
            let slots = shard.slots.iter().cloned().flatten().filter_map(Slot::new);
            by_slot.extend(slots.map(|slot| (slot, index)));
        }
        Some(Self { lanes: shards.iter().map(lane).collect(), shards: shards.to_vec(), by_slot })
    }
}
