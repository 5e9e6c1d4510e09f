//! The kinds of Redis, and how each finds the server of a shard.

use std::sync::Arc;

use super::access::Access;
#[cfg(feature = "redis-cluster")]
use super::cluster::Cluster;
use super::node::{Node, Source};
#[cfg(feature = "redis-sentinel")]
use super::sentinel::Sentinels;
use super::url;
use crate::error::Error;

/// A deployment as the application gave it.
pub(super) enum Target {
    Url(String),
    Pool(deadpool_redis::Pool),
    #[cfg(feature = "redis-cluster")]
    Cluster(Vec<String>),
    #[cfg(feature = "redis-sentinel")]
    Sentinel {
        urls: Vec<String>,
        master_name: String,
    },
}

pub(super) enum Deployment {
    /// A server, or a proxy.
    OneAddress(Arc<Node>),
    #[cfg(feature = "redis-cluster")]
    Cluster(Box<Cluster>),
    #[cfg(feature = "redis-sentinel")]
    Sentinel(Box<Sentinels>),
}

impl Deployment {
    /// The deployment, and its name in messages.
    pub(super) fn new(target: Target, access: &Access) -> Result<(Self, String), Error> {
        let node = match target {
            Target::Url(url) => Node::new("Redis at", access.dialer(url::parse(&url)?)?),
            Target::Pool(pool) if access.is_empty() => {
                Node::named("the pool's Redis".into(), Source::Pool(pool))
            }
            Target::Pool(_) => {
                return Err(Error::invalid(
                    "a pool brings its own user, password, database and TLS; set them on the pool",
                ));
            }
            #[cfg(feature = "redis-cluster")]
            Target::Cluster(urls) => {
                let seeds = url::parse_all(&urls)?;
                let name = format!("Redis Cluster at {}", url::addresses(&seeds));
                return Ok((Self::Cluster(Box::new(Cluster::new(seeds, access)?)), name));
            }
            #[cfg(feature = "redis-sentinel")]
            Target::Sentinel { urls, master_name } => {
                let (servers, master) =
                    (url::parse_all(&urls)?, crate::error::quoted(&master_name));
                let name =
                    format!("Redis {master} of the sentinels at {}", url::addresses(&servers));
                let sentinels = Sentinels::new(servers, master_name, access)?;
                return Ok((Self::Sentinel(Box::new(sentinels)), name));
            }
        };
        let name = node.to_string();
        Ok((Self::OneAddress(Arc::new(node)), name))
    }

    /// The server that is believed to hold the shard.
    #[cfg_attr(not(feature = "redis-cluster"), allow(unused_variables))]
    pub(super) fn node(&self, shard: usize) -> Option<Arc<Node>> {
        match self {
            Self::OneAddress(node) => Some(node.clone()),
            #[cfg(feature = "redis-cluster")]
            Self::Cluster(cluster) => cluster.primary(shard),
            #[cfg(feature = "redis-sentinel")]
            Self::Sentinel(sentinels) => sentinels.primary(),
        }
    }

    /// Makes a new connection to the shard's server.
    pub(super) async fn connect(&self, shard: usize) -> Result<Arc<Node>, Error> {
        #[cfg(feature = "redis-sentinel")]
        if let Self::Sentinel(sentinels) = self {
            return sentinels.connect().await;
        }
        let node = self.node(shard).ok_or_else(|| Error::unavailable("no server is known"))?;
        node.reconnect().await.map(|()| node)
    }

    /// Follows the changes that no failed call would reveal, for as long as there can be any.
    pub(super) async fn watch(&self) {
        match self {
            Self::OneAddress(_) => {}
            #[cfg(feature = "redis-cluster")]
            Self::Cluster(cluster) => cluster.watch().await,
            #[cfg(feature = "redis-sentinel")]
            Self::Sentinel(sentinels) => sentinels.watch().await,
        }
    }

    #[cfg(feature = "redis-cluster")]
    pub(super) fn cluster(&self) -> Option<&Cluster> {
        if let Self::Cluster(cluster) = self { Some(cluster) } else { None }
    }
}
