//! One axum application under a choice of layers. Usage: `memory_server ours|theirs|bare BURST`.

use std::net::SocketAddr;

use axum::{Router, routing::get, serve::ListenerExt};
use tower_governor::{GovernorLayer, governor::GovernorConfigBuilder};
use tower_quota::{Quota, RateLimitLayer};

#[tokio::main(worker_threads = 1)]
async fn main() -> std::io::Result<()> {
    let burst: u32 = std::env::args().nth(2).and_then(|it| it.parse().ok()).expect("a burst");
    let app = Router::new().route("/", get("ok"));
    let app = match std::env::args().nth(1).as_deref() {
        Some("ours") => {
            app.layer(RateLimitLayer::per_ip(Quota::per_minute(1).with_burst(burst.into())))
        }
        Some("theirs") => {
            let config = GovernorConfigBuilder::default().const_per_second(60);
            let config = config.const_burst_size(burst).use_headers().finish().unwrap();
            app.layer(GovernorLayer::new(config))
        }
        _ => app,
    };

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("listening on http://{}", listener.local_addr()?);
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
}
