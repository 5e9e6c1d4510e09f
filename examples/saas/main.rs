//! The limits that an API sells, shared by every replica.
//!
//! Start `redis-server` or set `REDIS_URL`, run `cargo run --example saas`, and try
//!
//! ```text
//! curl -i -H 'authorization: Bearer free-key' http://127.0.0.1:3000/reports
//! curl -i -H 'authorization: Bearer pro-key' -d 'one two three' http://127.0.0.1:3000/complete
//! curl -i --json '{"account":"ada","password":"wrong"}' http://127.0.0.1:3000/login
//! ```
//!
//! `limits.rs` has the rules, `routes.rs` the handlers, and `accounts.rs` the authentication.

mod accounts;
mod limits;
mod routes;
#[path = "../common/shutdown.rs"]
mod shutdown;

use std::{env, net::SocketAddr};

use axum::{middleware, routing::get, routing::post};
use tokio::net::TcpListener;
use tonic::transport::{Server, server::TcpIncoming};
use tower::ServiceBuilder;
use tower_quota::{Limiter, OnFailure, RedisBackend};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let setting = |name, default: &str| env::var(name).unwrap_or_else(|_| default.to_owned());

    let limiter =
        Limiter::builder(RedisBackend::connect(setting("REDIS_URL", "redis://127.0.0.1")).await?)
            .on_failure(OnFailure::local().replicas(2))
            .on_decision(limits::report_shadow_denials)
            .build();
    let layer = limits::layer(limiter.clone())?;
    let state =
        routes::App { limiter: limiter.clone(), logins_by_account: limits::logins_by_account()? };

    // Authentication comes first, so that the rules can see the account.
    let http = axum::Router::new()
        .route("/healthz", get("ok"))
        .route("/reports", get(routes::reports))
        .route("/login", post(routes::login))
        .route("/complete", post(routes::complete))
        .layer(layer.clone())
        .layer(middleware::map_request(async |request| accounts::authenticate(request)))
        .with_state(state)
        .into_make_service_with_connect_info::<SocketAddr>();
    let http_listener = TcpListener::bind(setting("HTTP_ADDR", "127.0.0.1:3000")).await?;

    // The health service stands in for the product's own gRPC API.
    let (_reporter, grpc_api) = tonic_health::server::health_reporter();
    let grpc = Server::builder()
        .layer(ServiceBuilder::new().map_request(accounts::authenticate).layer(layer))
        .add_service(grpc_api);
    let grpc_listener = TcpListener::bind(setting("GRPC_ADDR", "127.0.0.1:50051")).await?;

    let stop = shutdown::requested()?;
    println!("listening on http://{}", http_listener.local_addr()?);
    println!("gRPC on http://{}", grpc_listener.local_addr()?);
    let http = axum::serve(http_listener, http).with_graceful_shutdown(stop.clone());
    let grpc = grpc.serve_with_incoming_shutdown(TcpIncoming::from(grpc_listener), stop.clone());
    let (http, grpc) =
        tokio::join!(shutdown::drain(http, stop.clone()), shutdown::drain(grpc, stop));
    // A completion settles its tokens as its stream ends, and nothing else waits for that.
    limiter.flush().await?;
    http?;
    Ok(grpc?)
}
