//! Redis Cluster: one connection to each node that is needed, and a map of their slots.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use redis::{ConnectionAddr, ConnectionInfo, RedisError};
use tokio::sync::Notify;

use super::access::{Access, Dialer};
use super::node::Node;
use super::race::first_success;
use super::slots::{Address, SlotMap};
use crate::error::Error;
use crate::identity::{Key, KeyId};

const ROLE: &str = "Redis Cluster node";
/// The map is read this often even without a redirect. Nodes are replaced over a cluster's life, and no
/// redirect tells of a new standby.
const REFRESH_INTERVAL: Duration = Duration::from_secs(10);
/// A map younger than this is not asked for again, however many redirects and probes there are.
const FRESH_FOR: Duration = Duration::from_millis(200);

pub(super) struct Cluster {
    /// The addresses that the application gave, at least one. They are asked when every node that was
    /// learned is gone.
    seeds: Vec<Address>,
    /// The login and TLS for every node. Each node replaces the address.
    dialer: Dialer,
    /// The seeds, the nodes of the map, and those that redirects have named since it was read.
    nodes: Mutex<HashMap<Address, Arc<Node>>>,
    map: ArcSwapOption<SlotMap>,
    refreshed_at: tokio::sync::Mutex<Option<Instant>>,
    slot_moved: Notify,
}

impl Cluster {
    pub(super) fn new(servers: Vec<ConnectionInfo>, access: &Access) -> Result<Self, Error> {
        let seed = |server: ConnectionInfo| match server.addr().clone() {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                Ok((Address { host, port }, access.dialer(server)?))
            }
            _ => Err(Error::invalid("a Redis Cluster needs redis:// or rediss:// URLs")),
        };
        let seeds = servers.into_iter().map(seed).collect::<Result<Vec<_>, _>>()?;
        let Some((_, dialer)) = seeds.first().cloned() else {
            return Err(Error::invalid(
                "the list of Redis Cluster URLs is empty; give one such as redis://127.0.0.1:7000",
            ));
        };
        let node = |(address, dialer)| (address, Arc::new(Node::new(ROLE, dialer)));
        let nodes = Mutex::new(seeds.iter().cloned().map(node).collect());
        let seeds = seeds.into_iter().map(|(address, _)| address).collect();
        let (map, refreshed_at, slot_moved) = Default::default();
        Ok(Self { seeds, dialer, nodes, map, refreshed_at, slot_moved })
    }

    pub(super) fn shards(&self) -> usize {
        self.map.load().as_ref().map_or(1, |map| map.primaries.len())
    }

    /// A wrong answer, as before the map is read, costs only a redirect.
    pub(super) fn shard_of(&self, key: &Key) -> usize {
        self.map.load().as_ref().map_or(0, |map| map.shard_of(key.id()))
    }

    /// The primary of a shard. A shard that has been removed is mapped to one that remains, so that its
    /// queue still drains.
    pub(super) fn primary(&self, shard: usize) -> Option<Arc<Node>> {
        let map = self.map.load();
        let primaries = &map.as_ref()?.primaries;
        Some(self.node(&primaries[shard % primaries.len()]))
    }

    pub(super) fn tag_on(&self, shard: usize) -> KeyId {
        let map = self.map.load();
        map.as_ref().map(|map| map.tag_on(shard % map.primaries.len())).unwrap_or_default()
    }

    /// The node that a `MOVED` or an `ASK` names, which may be in no map yet.
    pub(super) fn redirected(&self, redirect: &RedisError, from: &Node) -> Option<Arc<Node>> {
        let (host, port) = redirect.redirect_node()?.0.rsplit_once(':')?;
        let is_sender = |(_, node): &(&Address, &Arc<Node>)| std::ptr::eq(&***node, from);
        let sender = self.nodes().iter().find(is_sender).map(|(address, _)| address.clone());
        let address =
            Address::announced(host, port.parse().ok()?, sender.as_ref().unwrap_or(&self.seeds[0]));
        if redirect.code() == Some("MOVED") {
            self.slot_moved.notify_one();
        }
        Some(self.node(&address))
    }

    pub(super) async fn watch(&self) {
        loop {
            let _moved_or_due =
                tokio::time::timeout(REFRESH_INTERVAL, self.slot_moved.notified()).await;
            let _the_old_map_serves_meanwhile = self.refresh().await;
            tokio::time::sleep(FRESH_FOR).await;
        }
    }

    /// Reads the map from any node that answers. Connected nodes are asked first, so that one shard's
    /// trouble opens no new connections. Their order is random, so that a node with a stale map is not
    /// asked every time.
    pub(super) async fn refresh(&self) -> Result<(), Error> {
        let mut refreshed_at = self.refreshed_at.lock().await;
        if refreshed_at.is_some_and(|at| at.elapsed() < FRESH_FOR) {
            return Ok(());
        }
        let mut nodes: Vec<_> = self.nodes().clone().into_iter().collect();
        fastrand::shuffle(&mut nodes);
        nodes.sort_by_key(|(_, node)| !node.has_connection());
        let attempts: Vec<_> =
            nodes.iter().map(|(address, node)| read_map(address, node)).collect();
        let map = first_success(attempts).await?;

        let known = || self.seeds.iter().chain(&map.primaries).chain(&map.replicas);
        let nodes = known().map(|address| (address.clone(), self.node(address))).collect();
        *self.nodes() = nodes;
        self.map.store(Some(Arc::new(map)));
        *refreshed_at = Some(Instant::now());
        Ok(())
    }

    fn node(&self, address: &Address) -> Arc<Node> {
        let mut nodes = self.nodes();
        if let Some(node) = nodes.get(address) {
            return node.clone();
        }
        let node = Node::new(ROLE, self.dialer.at(&address.host, address.port));
        nodes.entry(address.clone()).or_insert(Arc::new(node)).clone()
    }

    fn nodes(&self) -> MutexGuard<'_, HashMap<Address, Arc<Node>>> {
        self.nodes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn read_map(address: &Address, node: &Node) -> Result<SlotMap, Error> {
    let rows = node.query(redis::cmd("CLUSTER").arg("SLOTS")).await.map_err(|error| {
        let cause = std::error::Error::source(&error).and_then(|it| it.downcast_ref::<RedisError>());
        match cause.filter(|cause| matches!(cause.code(), Some("ERR" | "NOPERM"))) {
            Some(refusal) => Error::unavailable_because(
                format!("{error}; for an address that refuses CLUSTER SLOTS, use `RedisBuilder::sharded`"),
                refusal.clone(),
            ),
            None => error,
        }
    })?;
    SlotMap::new(rows, address)
        .ok_or_else(|| Error::unavailable(format!("{node} knows of no slots")))
}
