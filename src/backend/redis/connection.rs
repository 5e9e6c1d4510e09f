//! An open connection, and how the script is run on it.

use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::{Cmd, ErrorKind, RedisResult, ServerErrorKind};

use super::script;
use super::wire::Request;

pub(super) enum Connection {
    Server(MultiplexedConnection),
    /// To the address that the sentinels named.
    #[cfg(feature = "redis-sentinel")]
    Primary(MultiplexedConnection, redis::ConnectionAddr),
    #[cfg(feature = "redis-cluster")]
    Cluster(super::cluster::Connections),
}

impl Connection {
    pub(super) async fn run(&self, request: &Request<'_>) -> RedisResult<Vec<u8>> {
        match self {
            Self::Server(connection) => evaluate(connection.clone(), request).await,
            #[cfg(feature = "redis-sentinel")]
            Self::Primary(connection, _) => evaluate(connection.clone(), request).await,
            #[cfg(feature = "redis-cluster")]
            Self::Cluster(connections) => connections.run(request).await,
        }
    }
}

/// `NOSCRIPT` is normal after a restart or a failover. `EVAL` both runs and loads the script, and in
/// a cluster it goes to one node, where `SCRIPT LOAD` would need every node to be up.
pub(super) async fn evaluate(
    mut connection: impl ConnectionLike,
    request: &Request<'_>,
) -> RedisResult<Vec<u8>> {
    match command("EVALSHA", script::sha1(), request).query_async(&mut connection).await {
        Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
            command("EVAL", script::SOURCE, request).query_async(&mut connection).await
        }
        reply => reply,
    }
}

pub(super) fn command(name: &str, script: &str, request: &Request<'_>) -> Cmd {
    let mut command = Cmd::with_capacity(request.keys.len() + 4, request.size() + 64);
    command.arg(name).arg(script).arg(request.keys.len()).arg(&request.keys);
    command.arg(request.program.as_slice());
    command
}
