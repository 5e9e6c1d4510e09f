//! A daily quota that survives a restart, on one machine and with no server. `store.rs` is the store.
//!
//! `cargo run --example sqlite -- [FILE] [ADDRESS]`

mod store;

use std::{error::Error, net::SocketAddr};

use axum::{Router, routing::get};
use store::SqliteStore;
use tower_quota::{Limiter, Quota, RateLimitLayer, Rule, StoreBackend, key};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let file = arguments.next().unwrap_or_else(|| "quota.sqlite".into());
    let address = arguments.next().unwrap_or_else(|| "127.0.0.1:3000".into());

    let backend = StoreBackend::connect(SqliteStore::open(&file)?).await?;
    let layer = RateLimitLayer::builder(Limiter::new(backend))
        .rule(Rule::new("daily", Quota::per_day(5), key::peer_ip()))
        .build()?;
    let app = Router::new().route("/", get("Hello\n")).layer(layer);

    let listener = tokio::net::TcpListener::bind(address).await?;
    println!("listening on http://{}, allowing 5 a day, counted in {file}", listener.local_addr()?);
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
