//! The command line.

use std::{net::SocketAddr, path::PathBuf};

use http::Uri;
use tower_quota::Quota;

/// An LLM gateway in front of a mock model. Its API keys are free-key, pro-key and thrifty-key.
#[derive(clap::Parser)]
#[command(name = "gateway")]
pub(crate) struct Flags {
    /// Where the gateway listens
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:3000")]
    pub(crate) listen: SocketAddr,

    /// Count in this Redis, and not in memory
    #[arg(long, value_name = "URL", conflicts_with = "postgres")]
    pub(crate) redis: Option<String>,
    /// Count in this Postgres, and not in memory
    #[arg(long, value_name = "URL")]
    pub(crate) postgres: Option<String>,
    /// The longest that a request waits for Redis or Postgres
    #[arg(long, value_name = "DURATION", default_value = "200ms")]
    pub(crate) deadline: jiff::SignedDuration,
    /// How many replicas divide each quota while Redis or Postgres is down
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub(crate) replicas: u32,

    /// Follow the settings in this JSON file. With ADMIN_TOKEN in the environment, also serve /admin
    #[arg(long, value_name = "FILE")]
    pub(crate) settings: Option<PathBuf>,

    /// How often all replicas together may call the model
    #[arg(long, value_name = "QUOTA", default_value = "40/second")]
    pub(crate) pace: Quota,
    /// How many of the model's tokens all replicas together may use
    #[arg(long, value_name = "QUOTA", default_value = "500000/minute")]
    pub(crate) pace_tokens: Quota,
    /// Call the model at this URL, such as another replica's, and start no mock
    #[arg(long, value_name = "URL", value_parser = http_url)]
    #[arg(conflicts_with_all = ["mock_listen", "mock_quota"])]
    pub(crate) model: Option<Uri>,
    /// Where the mock model listens
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:0")]
    pub(crate) mock_listen: SocketAddr,
    /// How many calls the mock model takes before it answers 429
    #[arg(long, value_name = "QUOTA", default_value = "50/second")]
    pub(crate) mock_quota: Quota,
}

fn http_url(text: &str) -> Result<Uri, &'static str> {
    let url = text.trim().parse().ok().filter(|url: &Uri| url.scheme_str() == Some("http"));
    url.ok_or("write it like http://127.0.0.1:4000; this example has no TLS")
}
