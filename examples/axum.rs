//! 60 requests a minute for each client address, counted in this process.
//!
//! `cargo run --example axum`, then `curl -i http://127.0.0.1:3000/`

use std::net::SocketAddr;

use axum::{Router, routing::get};
use tower_quota::{Quota, RateLimitLayer};

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let app = Router::new()
        .route("/", get("Hello\n"))
        .layer(RateLimitLayer::per_ip(Quota::per_minute(60)));

    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    println!("listening on http://{}", listener.local_addr()?);
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
}
