use std::sync::LazyLock;

use tower_quota::{Key, RedisBackend, RedisBuilder};

use super::{Server, block_until};

const SLOTS: u16 = 16_384;

/// Three primaries, each with a third of the slots.
pub(crate) struct Cluster {
    pub(crate) nodes: [Server; 3],
}

impl Cluster {
    pub(crate) const CONFIG: &str = "cluster-enabled yes\ncluster-require-full-coverage no\n";

    pub(crate) fn shared() -> &'static Self {
        static SHARED: LazyLock<Cluster> = LazyLock::new(|| {
            let cluster = Cluster::start();
            cluster.nodes.iter().for_each(Server::stop_at_exit);
            cluster
        });
        &SHARED
    }

    pub(crate) fn start() -> Self {
        let nodes = [(); 3].map(|()| Server::with(Self::CONFIG));
        for (index, node) in nodes.iter().enumerate() {
            add_slots(node, (0..SLOTS).filter(|&slot| Self::first_owner(slot) == index));
            node.run(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
        }
        for (from, to) in [(0, 1), (0, 2), (1, 2)] {
            nodes[from].run(&format!("CLUSTER MEET 127.0.0.1 {}", nodes[to].port.number));
        }
        let cluster = Self { nodes };
        cluster.wait_until_whole();
        cluster
    }

    /// Gives every slot to one node that was started with [`Self::CONFIG`].
    pub(crate) fn of_one(node: &Server) {
        add_slots(node, 0..SLOTS);
        block_until("the cluster is whole", || node.info_has("CLUSTER INFO", "cluster_state:ok"));
    }

    pub(crate) fn wait_until_whole(&self) {
        let is_whole = |node: &Server| {
            ["cluster_state:ok", "cluster_slots_ok:16384"]
                .iter()
                .all(|it| node.info_has("CLUSTER INFO", it))
        };
        block_until("the cluster is whole", || self.nodes.iter().all(is_whole));
    }

    pub(crate) fn backend(&self) -> RedisBuilder {
        RedisBackend::cluster(self.nodes.iter().map(Server::url))
    }

    fn first_owner(slot: u16) -> usize {
        usize::from(slot) * 3 / usize::from(SLOTS)
    }

    pub(crate) fn slot_of(&self, key: impl Into<Key>) -> u16 {
        self.nodes[0].get(&format!("CLUSTER KEYSLOT {}", key.into().id()))
    }

    /// Keys that this node held at the start.
    pub(crate) fn keys_on(&self, node: usize) -> impl Iterator<Item = u32> {
        (0..).filter(move |&key| Self::first_owner(self.slot_of(key)) == node)
    }
}

fn add_slots(node: &Server, slots: impl Iterator<Item = u16>) {
    let slots: Vec<_> = slots.map(|slot| slot.to_string()).collect();
    node.run(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
}
