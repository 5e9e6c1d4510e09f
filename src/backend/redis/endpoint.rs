//! How a connection to each kind of deployment is made.

use std::{fmt, time::Duration};

use deadpool::managed::Manager as _;
use deadpool_redis::{Manager, Pool};
use redis::{AsyncConnectionConfig, RedisError, RedisResult};

use super::connection::Connection;
use super::url::Access;
use crate::error::Error;

/// Long enough for TLS across regions, and short enough that an attempt which was lost in the
/// network does not delay recovery much.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Longer than any deadline. A pool's connections would otherwise give up after 500 ms.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) struct Endpoint {
    /// For messages. It holds no credentials.
    description: String,
    pub(super) deployment: Deployment,
}

pub(super) enum Deployment {
    Server(Box<Manager>),
    Pool(Pool),
    #[cfg(feature = "redis-cluster")]
    Cluster(Box<super::cluster::Clients>),
    #[cfg(feature = "redis-sentinel")]
    Sentinel(Box<super::sentinel::Sentinels>),
}

pub(super) fn connection_config() -> AsyncConnectionConfig {
    let config = AsyncConnectionConfig::new().set_connection_timeout(Some(CONNECT_TIMEOUT));
    config.set_response_timeout(None)
}

pub(super) fn misconfigured(cause: RedisError) -> Error {
    Error::invalid(format!("invalid Redis settings: {cause}"))
}

impl Endpoint {
    pub(super) fn server(url: &str, access: &Access) -> Result<Self, Error> {
        let node = access.data_node(url)?;
        let description = format!("Redis at {}", node.addr());
        let manager = Manager::new_with_config(node, connection_config()).map_err(misconfigured)?;
        Ok(Self { description, deployment: Deployment::Server(Box::new(manager)) })
    }

    pub(super) fn pool(pool: Pool, access: &Access) -> Result<Self, Error> {
        if !access.is_empty() {
            return Err(Error::invalid(
                "a pool brings its own user, password, database and TLS; set them on the pool",
            ));
        }
        Ok(Self { description: "the pool's Redis".into(), deployment: Deployment::Pool(pool) })
    }

    #[cfg(feature = "redis-cluster")]
    pub(super) fn cluster(
        urls: &[String],
        access: &Access,
        deadline: Duration,
    ) -> Result<Self, Error> {
        let nodes = urls.iter().map(|url| access.data_node(url)).collect::<Result<Vec<_>, _>>()?;
        let description = format!("Redis Cluster at {}", super::url::addresses(&nodes));
        let clients =
            super::cluster::Clients::new(nodes, access, deadline).map_err(misconfigured)?;
        Ok(Self { description, deployment: Deployment::Cluster(Box::new(clients)) })
    }

    #[cfg(feature = "redis-sentinel")]
    pub(super) fn sentinel(
        urls: &[String],
        master_name: String,
        access: Access,
    ) -> Result<Self, Error> {
        let nodes = urls.iter().map(|url| super::url::parse(url)).collect::<Result<Vec<_>, _>>()?;
        let (name, addresses) = (crate::error::quoted(&master_name), super::url::addresses(&nodes));
        let description = format!("Redis {name} of the sentinels at {addresses}");
        let sentinels = super::sentinel::Sentinels::new(nodes, master_name, access)?;
        Ok(Self { description, deployment: Deployment::Sentinel(Box::new(sentinels)) })
    }

    pub(super) fn is_cluster(&self) -> bool {
        match self.deployment {
            #[cfg(feature = "redis-cluster")]
            Deployment::Cluster(_) => true,
            _ => false,
        }
    }

    /// Resolves the address afresh each time.
    pub(super) async fn connect(&self) -> RedisResult<Connection> {
        match &self.deployment {
            Deployment::Server(manager) => Ok(Connection::Server(manager.create().await?)),
            Deployment::Pool(pool) => {
                let created = tokio::time::timeout(CONNECT_TIMEOUT, pool.manager().create());
                let mut connection = created.await.map_err(std::io::Error::from)??;
                connection.set_response_timeout(RESPONSE_TIMEOUT);
                Ok(Connection::Server(connection))
            }
            #[cfg(feature = "redis-cluster")]
            Deployment::Cluster(clients) => Ok(Connection::Cluster(clients.connect().await?)),
            #[cfg(feature = "redis-sentinel")]
            Deployment::Sentinel(sentinels) => {
                let (connection, address) = sentinels.connect().await?;
                Ok(Connection::Primary(connection, address))
            }
        }
    }

    pub(super) fn failed(&self, cause: RedisError) -> Error {
        let advice = match cause.code() {
            Some("NOCLOCK") => {
                "; the server refuses TIME in scripts, so supply a clock with \
                 `RedisBuilder::clock(Clock::system())`"
            }
            Some("MOVED" | "CROSSSLOT") if !self.is_cluster() => {
                "; the server is part of a cluster, so use `RedisBackend::cluster`"
            }
            _ => "",
        };
        Error::unavailable_because(format!("{self} failed: {cause}{advice}"), cause)
    }

    pub(super) fn silent(&self, waited: Duration) -> Error {
        Error::unavailable(format!("{self} did not answer within {waited:?}"))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}
