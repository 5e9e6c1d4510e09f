//! Real Redis and Postgres servers are broken, slowed and moved while traffic runs through a limiter.

#[path = "../support/mod.rs"]
mod support;

mod cluster;
mod credentials;
mod distance;
mod drill;
mod histories;
mod host;
mod in_flight;
mod load;
mod outages;
mod overload;
mod postgres;
mod runtimes;
mod sentinel;
mod server;
mod settlements;
mod sharded;
mod topology;
mod waiting;
