//! Plain hyper, which needs none of the crate's features.
//!
//! `cargo run --example hyper`, then `curl -i http://127.0.0.1:3000/`

use std::convert::Infallible;

use hyper::{Request, Response, body::Incoming, server::conn::http1};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tower::ServiceBuilder;
use tower_quota::{Quota, RateLimitLayer, key::PeerAddr};

#[tokio::main]
async fn main() -> std::io::Result<()> {
    // Made once, so that every connection shares its counters.
    let limit = RateLimitLayer::per_ip(Quota::per_minute(60));

    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    println!("listening on http://{}", listener.local_addr()?);
    loop {
        let (stream, peer) = listener.accept().await?;
        let service = ServiceBuilder::new()
            .map_request(move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(PeerAddr::from(peer));
                request
            })
            .layer(limit.clone())
            .service_fn(hello);
        let service = TowerToHyperService::new(service);
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn hello(_: Request<Incoming>) -> Result<Response<String>, Infallible> {
    Ok(Response::new("Hello\n".to_owned()))
}
