//! Real Redis servers are broken while traffic runs through a limiter.

#[path = "../support/mod.rs"]
mod support;

mod cluster;
mod drill;
mod overload;
mod relay;
mod sentinel;
mod server;
