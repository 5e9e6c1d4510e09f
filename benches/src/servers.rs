//! The tests' servers and relay, which listen on loopback.

#![allow(dead_code, reason = "the tests use more of them")]

#[path = "../../tests/support/cluster.rs"]
mod cluster;
#[path = "../../tests/support/port.rs"]
mod port;
#[path = "../../tests/support/postgres.rs"]
mod postgres;
#[path = "../../tests/support/relay.rs"]
mod relay;
#[path = "../../tests/support/server.rs"]
mod server;
#[path = "../../tests/support/wait.rs"]
mod wait;

pub(crate) use cluster::Cluster;
pub(crate) use port::Port;
pub(crate) use postgres::Postgres;
pub(crate) use relay::Relay;
pub(crate) use server::Server;
use wait::{PATIENCE, block_until};
