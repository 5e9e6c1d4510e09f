//! One budget for every replica, with a readiness check and a graceful shutdown.
//!
//! Start `redis-server` or set `REDIS_URL`, and run `cargo run --example axum_redis`.

#[path = "common/shutdown.rs"]
mod shutdown;

use std::net::SocketAddr;

use axum::{Router, extract::State, http::StatusCode, routing::get};
use tower_quota::{Limiter, OnFailure, Quota, RateLimitLayer, RedisBackend, Rule, key};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = std::env::var("REDIS_URL").unwrap_or_else(|_| "redis://127.0.0.1".into());
    let limiter = Limiter::builder(RedisBackend::connect(url).await?)
        // Without Redis, each of three replicas goes on limiting at a third of the quota.
        .on_failure(OnFailure::local().replicas(3).carry_over())
        .build();
    let layer = RateLimitLayer::builder(limiter.clone())
        .rule(Rule::new("burst", Quota::per_second(5), key::peer_ip()))
        .rule(Rule::new("hourly", Quota::per_hour(1_000), key::peer_ip()))
        .build()?;

    let app = Router::new()
        .route("/", get("Hello\n"))
        .layer(layer)
        .route("/readyz", get(ready))
        .with_state(limiter.clone())
        .into_make_service_with_connect_info::<SocketAddr>();

    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    let stop = shutdown::requested()?;
    println!("listening on http://{}", listener.local_addr()?);
    shutdown::drain(axum::serve(listener, app).with_graceful_shutdown(stop.clone()), stop).await?;
    // The last responses may have left settlements on their way to Redis.
    Ok(limiter.flush().await?)
}

async fn ready(State(limiter): State<Limiter>) -> StatusCode {
    if limiter.health().is_degraded() { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK }
}
