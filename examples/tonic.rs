//! Limits on a whole gRPC server, and on one of its services.
//!
//! `cargo run --example tonic`, then call `grpc.health.v1.Health/Check` on 127.0.0.1:50051.

use tonic::transport::Server;
use tower::Layer;
use tower_quota::{Quota, RateLimitLayer};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (_reporter, health) = tonic_health::server::health_reporter();
    let whole_server = RateLimitLayer::per_ip(Quota::per_second(100));
    let one_service = RateLimitLayer::per_ip(Quota::per_minute(10));

    let address = "127.0.0.1:50051".parse()?;
    println!("listening on {address}");
    Server::builder()
        .layer(whole_server)
        .add_service(one_service.layer(health))
        .serve(address)
        .await?;
    Ok(())
}
