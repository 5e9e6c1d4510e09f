//! Sends requests to a URL no faster than a quota, and slows down when the server says so.
//!
//! ```text
//! cargo run --example playground -- --quota 10/s
//! cargo run --example pace -- http://127.0.0.1:3000/ --quota 10/s --requests 50
//! ```

use std::{error::Error, process::ExitCode, time::Instant};

use clap::Parser;
use futures_util::{StreamExt, stream};
use http::{Request, StatusCode, Uri};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::{ServiceBuilder, ServiceExt};
use tower_quota::{Denial, Limit, Limiter, MemoryBackend, PaceLayer, Quota, RedisBackend};

/// Enough to keep a queue, so that the quota and not the server's latency sets the pace.
const AT_ONCE: usize = 64;

/// Sends GET requests under a quota, and counts how many the server refuses.
#[derive(Parser)]
#[command(name = "pace")]
struct Flags {
    /// Where to send them, such as http://127.0.0.1:3000/
    #[arg(value_parser = http_url)]
    url: Uri,
    /// Such as 10/s or "100/minute burst 5"
    #[arg(long, value_name = "TEXT", default_value = "5/minute")]
    quota: Quota,
    /// How many to send
    #[arg(long, short = 'n', value_name = "N", default_value_t = 10)]
    requests: usize,
    /// Give up on a request that would wait longer than this
    #[arg(long, value_name = "DURATION", default_value = "1h")]
    max_wait: jiff::SignedDuration,
    /// Share the budget through this Redis with other runs
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
}

#[tokio::main]
async fn main() -> ExitCode {
    let Err(error) = run(Flags::parse()).await else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

async fn run(flags: Flags) -> Result<(), Box<dyn Error>> {
    let limiter = match &flags.redis {
        Some(url) => Limiter::new(RedisBackend::connect(url).await?),
        None => Limiter::new(MemoryBackend::new()),
    };
    let pace = PaceLayer::new(limiter, Limit::new("pace", flags.quota)?);
    let client = ServiceBuilder::new()
        .layer(pace.max_wait(flags.max_wait.try_into()?))
        .service(Client::builder(TokioExecutor::new()).build_http());

    let request = Request::get(&flags.url).body(String::new())?;
    let calls = stream::repeat(request).take(flags.requests).map(|it| client.clone().oneshot(it));
    let mut results = calls.buffer_unordered(AT_ONCE).enumerate();
    let (started, [mut admitted, mut refused, mut failed, mut held_back]) =
        (Instant::now(), [0; 4]);
    while let Some((index, result)) = results.next().await {
        let (count, outcome) = match result.map(|response| response.status()) {
            Ok(status @ StatusCode::TOO_MANY_REQUESTS) => (&mut refused, status.to_string()),
            Ok(status) if status.is_server_error() => (&mut failed, status.to_string()),
            Ok(status) => (&mut admitted, status.to_string()),
            Err(error) if error.is::<Denial>() => (&mut held_back, format!("not sent: {error}")),
            Err(error) => (&mut failed, error.source().unwrap_or(&*error).to_string()),
        };
        *count += 1;
        println!(
            "{:>7.2} s  {}/{}  {outcome}",
            started.elapsed().as_secs_f64(),
            index + 1,
            flags.requests
        );
    }
    let sent = admitted + refused + failed;
    println!(
        "{sent} sent: {admitted} admitted, {refused} refused, {failed} failed; {held_back} held back"
    );
    if failed == 0 {
        Ok(())
    } else {
        Err(format!("{failed} requests to {} failed", flags.url).into())
    }
}

fn http_url(text: &str) -> Result<Uri, &'static str> {
    let url = text.trim().parse().ok().filter(|url: &Uri| url.scheme_str() == Some("http"));
    url.ok_or("write it like http://127.0.0.1:3000/; this example has no TLS")
}
