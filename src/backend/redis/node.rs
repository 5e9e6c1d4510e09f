//! One server, and the one connection that is kept to it.

use std::pin::pin;
use std::{fmt, sync::Arc, time::Duration};

use arc_swap::ArcSwapOption;
use deadpool::managed::Manager as _;
use futures_util::future::poll_immediate;
use redis::aio::ConnectionLike;
use redis::{FromRedisValue, Pipeline, RedisError, RedisResult, Value};
use tokio::time::timeout;

use super::access::{CONNECT_TIMEOUT, Connection, Dialer};
use crate::backend::remote::Disconnected;
use crate::error::Error;

/// Longer than any deadline. A pool's connections would otherwise give up after 500 ms.
const POOL_RESPONSE_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) struct Node {
    /// For messages. It holds no credentials.
    name: String,
    source: Source,
    connection: ArcSwapOption<Connection>,
    /// Of the calls that find no connection, one dials and the others wait for it.
    dialing: tokio::sync::Mutex<()>,
}

pub(super) enum Source {
    Dialer(Box<Dialer>),
    Pool(deadpool_redis::Pool),
}

impl Node {
    /// The node is named in messages by its `role` and its address.
    pub(super) fn new(role: &str, dialer: Dialer) -> Self {
        Self::named(format!("{role} {}", dialer.address()), Source::Dialer(Box::new(dialer)))
    }

    pub(super) fn named(name: String, source: Source) -> Self {
        Self { name, source, connection: ArcSwapOption::empty(), dialing: Default::default() }
    }

    #[cfg(feature = "redis-cluster")]
    pub(super) fn has_connection(&self) -> bool {
        self.connection.load().is_some()
    }

    /// Replaces the connection. The old one closes when its last call ends.
    pub(super) async fn reconnect(&self) -> Result<(), Error> {
        self.connection.store(None);
        self.dial().await.map_err(|cause| self.failed(cause))
    }

    async fn dial(&self) -> RedisResult<()> {
        let connection = match &self.source {
            Source::Dialer(dialer) => dialer.dial().await?,
            Source::Pool(pool) => {
                let created = timeout(CONNECT_TIMEOUT, pool.manager().create()).await;
                let mut connection = created.map_err(std::io::Error::from)??;
                connection.set_response_timeout(POOL_RESPONSE_TIMEOUT);
                connection.into()
            }
        };
        self.connection.store(Some(Arc::new(connection)));
        Ok(())
    }

    /// Sends the commands in one write, if a connection is open. The server's errors are among the
    /// values.
    pub(super) async fn send(
        &self,
        commands: &Pipeline,
    ) -> Result<RedisResult<Vec<Value>>, Disconnected> {
        let kept = self.connection.load_full().ok_or(Disconnected)?;
        let mut connection = kept.handle.clone();
        let mut replies = pin!(connection.req_packed_commands(commands, 0, commands.len()));
        match poll_immediate(&mut replies).await {
            // The connection's task runs on this thread, so it cannot have sent anything yet. An error
            // this early means that the connection had already closed.
            Some(Err(_)) => {
                self.connection.compare_and_swap(&kept, None);
                Err(Disconnected)
            }
            Some(replies) => Ok(replies),
            None => Ok(replies.await),
        }
    }

    /// Sends the commands once, on a new connection if need be, and gives up after `time_limit`.
    pub(super) async fn ask(
        &self,
        commands: &Pipeline,
        time_limit: Duration,
    ) -> RedisResult<Vec<Value>> {
        let ask = async {
            if let Ok(replies) = self.send(commands).await {
                return replies;
            }
            let dialing = self.dialing.lock().await;
            if self.connection.load().is_none() {
                self.dial().await?;
            }
            drop(dialing);
            let closed = || Err(std::io::Error::from(std::io::ErrorKind::BrokenPipe).into());
            self.send(commands).await.unwrap_or_else(|Disconnected| closed())
        };
        let kept = self.connection.load_full();
        timeout(time_limit, ask).await.unwrap_or_else(|elapsed| {
            self.connection.compare_and_swap(&kept, None);
            Err(std::io::Error::from(elapsed).into())
        })
    }

    #[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
    pub(super) async fn query<T: FromRedisValue>(&self, command: &redis::Cmd) -> Result<T, Error> {
        let mut commands = Pipeline::new();
        let replies = self.ask(commands.add_command(command.clone()), CONNECT_TIMEOUT).await;
        last_reply(replies).map_err(|cause| self.failed(cause))
    }

    pub(super) fn failed(&self, cause: RedisError) -> Error {
        let text = cause.to_string();
        let advice = match cause.code() {
            Some("NOCLOCK") => {
                "; the server refuses TIME in scripts, so supply a clock with \
                 `RedisBuilder::clock(Clock::system())`"
            }
            Some("MOVED" | "CROSSSLOT") => {
                "; the server has hash slots, so use `RedisBackend::cluster` for a node of a Redis \
                 Cluster, or `RedisBuilder::sharded` for one address in front of shards"
            }
            // As rustls and OpenSSL put it.
            _ if ["not valid for name", "mismatch"].iter().any(|words| text.contains(words)) => {
                "; if the certificate names a host that is not dialled, give that name to \
                 `RedisBuilder::tls_server_name`"
            }
            _ => "",
        };
        Error::unavailable_because(format!("{self} failed: {text}{advice}"), cause)
    }
}

pub(super) fn read<T: FromRedisValue>(reply: Value) -> RedisResult<T> {
    Ok(T::from_redis_value(reply.extract_error()?)?)
}

pub(super) fn last_reply<T: FromRedisValue>(replies: RedisResult<Vec<Value>>) -> RedisResult<T> {
    read(replies?.pop().unwrap_or(Value::Nil))
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
