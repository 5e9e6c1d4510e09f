//! Redis Cluster, through the `redis` crate's cluster client.

use std::{ops::RangeInclusive, time::Duration};

use futures_util::future::try_join;
use redis::cluster::{ClusterClient, ClusterClientBuilder};
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::SingleNodeRoutingInfo;
use redis::{
    ConnectionInfo, ErrorKind, RedisError, RedisResult, ServerErrorKind, Value, from_redis_value,
};

use super::connection::{command, evaluate};
use super::script;
use super::url::{Access, tcp_settings};
use super::wire::Request;

/// A frozen node holds up a new connection for twice this, and so delays recovery.
const NODE_TIMEOUT: Duration = Duration::from_millis(500);
/// The client would otherwise sleep 1.28 s or more on `TRYAGAIN`, far past any deadline.
const RETRY_PAUSE: Duration = Duration::from_millis(2);
/// Enough to reconnect and then to follow a `MOVED` and an `ASK`.
const RETRIES: u32 = 5;

/// The client repeats a command after an I/O error, which is safe for a charge (doubt errs towards
/// refusing) but not for a refund. So refunds go through a second client that repeats nothing.
pub(super) struct Clients {
    retrying: ClusterClient,
    once: ClusterClient,
}

pub(super) struct Connections {
    retrying: ClusterConnection,
    once: ClusterConnection,
    pub(super) shards: Vec<Shard>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Shard {
    /// The primary's node id.
    pub(super) primary: String,
    pub(super) slots: Vec<RangeInclusive<u16>>,
}

impl Clients {
    #[cfg_attr(not(feature = "tokio-rustls-comp"), allow(unused_variables))]
    pub(super) fn new(
        nodes: Vec<ConnectionInfo>,
        access: &Access,
        deadline: Duration,
    ) -> RedisResult<Self> {
        let client = |retries| {
            let pause = RETRY_PAUSE.as_millis() as u64;
            let builder = ClusterClientBuilder::new(nodes.clone())
                .tcp_settings(tcp_settings())
                .connection_timeout(NODE_TIMEOUT)
                // Past the deadline, so that nobody is left waiting for a repeat of a slow command.
                .response_timeout(NODE_TIMEOUT.max(2 * deadline))
                .retries(retries)
                .min_retry_wait(pause / 2)
                .max_retry_wait(pause);
            #[cfg(feature = "tokio-rustls-comp")]
            if let Some(certificates) = access.certificates.clone() {
                return builder.certs(certificates).build();
            }
            builder.build()
        };
        Ok(Self { retrying: client(RETRIES)?, once: client(0)? })
    }

    pub(super) async fn connect(&self) -> RedisResult<Connections> {
        let both = try_join(self.retrying.get_async_connection(), self.once.get_async_connection());
        let (mut retrying, once) = both.await?;
        let ranges = redis::cmd("CLUSTER").arg("SLOTS").query_async(&mut retrying).await?;
        Ok(Connections { retrying, once, shards: shards(ranges) })
    }
}

impl Connections {
    pub(super) async fn run(&self, request: &Request<'_>) -> RedisResult<Vec<u8>> {
        let connection = if request.has_refund { &self.once } else { &self.retrying };
        // A redirect proves that the script did not run. The caller's deadline ends the loop.
        let is = |error: &RedisError, kind| error.kind() == ErrorKind::Server(kind);
        loop {
            let reply = match evaluate(connection.clone(), request).await {
                Err(error) if is(&error, ServerErrorKind::Ask) => self.ask(error, request).await,
                reply => reply,
            };
            match reply {
                Err(error) if is(&error, ServerErrorKind::Moved) => {
                    tokio::time::sleep(RETRY_PAUSE).await
                }
                reply => return reply,
            }
        }
    }

    /// The client that repeats nothing cannot follow `ASK`. The other can run out of retries, because
    /// it sends `ASKING` apart from the command, and a concurrent request may come between them.
    async fn ask(&self, redirect: RedisError, request: &Request<'_>) -> RedisResult<Vec<u8>> {
        let address = redirect.redirect_node().and_then(|(node, _slot)| node.rsplit_once(':'));
        let Some((host, Ok(port))) = address.map(|(host, port)| (host.to_owned(), port.parse()))
        else {
            return Err(redirect);
        };
        let mut pipeline = redis::pipe();
        pipeline.cmd("ASKING").add_command(command("EVAL", script::SOURCE, request));
        let node = SingleNodeRoutingInfo::ByAddress { host, port };
        let reply = self.once.clone().route_pipeline(pipeline, 1, 1, node).await?.pop();
        Ok(from_redis_value(reply.unwrap_or(Value::Nil).extract_error()?)?)
    }
}

/// Each row is the first slot, the last slot, and then the primary as host, port and node id.
fn shards(rows: Vec<Vec<Value>>) -> Vec<Shard> {
    let range = |row: Vec<Value>| {
        let mut row = row.into_iter();
        let (first, last) =
            (from_redis_value(row.next()?).ok()?, from_redis_value(row.next()?).ok()?);
        let id = row.next()?.into_sequence().ok()?.into_iter().nth(2)?;
        Some((from_redis_value::<String>(id).ok()?, first..=last))
    };
    let mut ranges: Vec<(String, RangeInclusive<u16>)> =
        rows.into_iter().filter_map(range).collect();
    ranges.sort_by(|a, b| (&a.0, a.1.start()).cmp(&(&b.0, b.1.start())));
    let shard = |ranges: &[(String, RangeInclusive<u16>)]| Shard {
        primary: ranges[0].0.clone(),
        slots: ranges.iter().map(|(_, slots)| slots.clone()).collect(),
    };
    ranges.chunk_by(|a, b| a.0 == b.0).map(shard).collect()
}
