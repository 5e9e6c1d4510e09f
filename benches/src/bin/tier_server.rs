//! The playground's counterpart on tower-rate-tier. Usage: `tier_server REDIS_URL PER_DAY`.

use std::sync::Arc;

use axum::{Router, routing::any, serve::ListenerExt};
use tower_rate_tier::{Quota, RateTier, RedisStorage, TierIdentity, TierLimitLayer};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().collect();
    let connection = redis::Client::open(&*arguments[1])?.get_connection_manager().await?;
    let tier = RateTier::builder()
        .tier("free", Quota::per_day(arguments[2].parse()?))
        .storage(Arc::new(RedisStorage::new(connection)))
        .build();
    let layer = TierLimitLayer::new(tier).identifier_fn(|headers| {
        Some(TierIdentity::new(headers.get("x-api-key")?.to_str().ok()?.to_owned(), "free"))
    });
    let app = Router::new().fallback(any("ok")).layer(layer);

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener.tap_io(|stream| drop(stream.set_nodelay(true))), app).await?)
}
