//! Redis Sentinel, through the `redis` crate's sentinel client.

use std::{sync::Weak, time::Duration};

use redis::aio::MultiplexedConnection;
use redis::sentinel::{SentinelClient, SentinelClientBuilder, SentinelServerType};
use redis::{ConnectionAddr, ConnectionInfo, RedisResult, TlsMode};

use super::endpoint::{connection_config, misconfigured};
use super::url::{Access, tcp_settings};
use crate::error::Error;

/// Each look costs the primary one short connection.
const WATCH_INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct Sentinels {
    /// Never empty.
    nodes: Vec<ConnectionInfo>,
    master_name: String,
    access: Access,
}

impl Sentinels {
    pub(super) fn new(
        nodes: Vec<ConnectionInfo>,
        master_name: String,
        access: Access,
    ) -> Result<Self, Error> {
        fn login(node: &ConnectionInfo) -> (Option<&str>, Option<&str>) {
            (node.redis_settings().username(), node.redis_settings().password())
        }
        if nodes.is_empty() || master_name.is_empty() {
            return Err(Error::invalid(
                "Sentinel needs a URL and a master name, such as redis://127.0.0.1:26379 and mymaster",
            ));
        }
        if nodes.iter().any(|node| login(node) != login(&nodes[0])) {
            return Err(Error::invalid(
                "every sentinel's URL must hold the same user and password",
            ));
        }
        let sentinels = Self { nodes, master_name, access };
        sentinels.client().map_err(misconfigured)?;
        Ok(sentinels)
    }

    fn client(&self) -> RedisResult<SentinelClient> {
        let Self { nodes, master_name, access } = self;
        let addresses = nodes.iter().map(|node| node.addr().clone());
        let login = nodes[0].redis_settings();
        // A sentinel has no databases, so a number in its URL can only mean the data nodes'.
        let database = access.database.map_or(login.db(), i64::from);
        let mut builder =
            SentinelClientBuilder::new(addresses, master_name, SentinelServerType::Master)?
                .set_client_to_redis_tcp_settings(tcp_settings())
                .set_client_to_redis_db(database);
        if let Some(username) = login.username() {
            builder = builder.set_client_to_sentinel_username(username);
        }
        if let Some(password) = login.password() {
            builder = builder.set_client_to_sentinel_password(password);
        }
        if let Some(username) = &access.username {
            builder = builder.set_client_to_redis_username(username);
        }
        if let Some(password) = &access.password {
            builder = builder.set_client_to_redis_password(password);
        }
        if let ConnectionAddr::TcpTls { insecure, .. } = nodes[0].addr() {
            let mode = if *insecure { TlsMode::Insecure } else { TlsMode::Secure };
            builder = builder.set_client_to_redis_tls_mode(mode);
        }
        #[cfg(feature = "tokio-rustls-comp")]
        if let Some(certificates) = &access.certificates {
            builder = builder
                .set_client_to_sentinel_certificates(certificates.clone())
                .set_client_to_redis_certificates(certificates.clone());
        }
        builder.build()
    }

    pub(super) async fn connect(&self) -> RedisResult<(MultiplexedConnection, ConnectionAddr)> {
        let primary = self.client()?.async_get_client().await?;
        let connection =
            primary.get_multiplexed_async_connection_with_config(&connection_config()).await?;
        Ok((connection, primary.get_connection_info().addr().clone()))
    }

    /// Returns when the sentinels name another primary, or when `connection` is gone. A deposed
    /// primary takes writes until a sentinel reaches it, so no error would reveal the change.
    pub(super) async fn failover<T>(&self, primary: ConnectionAddr, connection: &Weak<T>) {
        let Ok(mut client) = self.client() else { return };
        loop {
            tokio::time::sleep(WATCH_INTERVAL).await;
            if connection.strong_count() == 0 {
                return;
            }
            if let Ok(named) = client.async_get_client().await
                && *named.get_connection_info().addr() != primary
            {
                return;
            }
        }
    }
}
