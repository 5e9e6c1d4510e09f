//! A server for trying the crate with curl, grpcurl or wrk.
//!
//! `cargo run --example playground -- --help`

#[path = "common/settings_file.rs"]
mod settings_file;
#[path = "common/shutdown.rs"]
mod shutdown;

use std::path::PathBuf;
use std::{convert::Infallible, error::Error, net::SocketAddr, process::ExitCode, time::Duration};

use axum::body::Body;
use axum::extract::{Path, Request};
use axum::http::{HeaderMap, HeaderName, StatusCode};
use axum::{Json, Router, middleware, response::Response, routing::any, serve::ListenerExt};
use clap::{Parser, ValueEnum};
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio::time::Instant;
use tower_quota::key::{self, Extractor, Proxies};
use tower_quota::{Admission, Algorithm, Count, HeaderStyle, Limiter, MemoryBackend, OnFailure};
use tower_quota::{
    LimiterBuilder, ManualClock, PostgresBackend, Quota, RateLimitLayer, RedisBackend, Rule,
};

type Fallible<T> = Result<T, Box<dyn Error>>;

/// Answers 200 "ok", within its limits. /healthz is exempt, /status/CODE answers with that status,
/// /stream/MILLIS streams for that long, and grpc.health.v1.Health is served on the same port and the same budget.
#[derive(Parser)]
#[command(name = "playground")]
struct Flags {
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
    /// A rule, such as 100/minute, "1/10m burst 5" or "2 in flight". Repeat it for rules named q0, q1, ...
    #[arg(long, value_name = "TEXT", default_value = "5/minute", allow_hyphen_values = true)]
    quota: Vec<String>,
    /// token-bucket, fixed-window, aligned-window, sliding-window or sliding-log, for each quota
    /// that names none
    #[arg(long)]
    algorithm: Option<Algorithm>,
    /// ip, global or header:NAME
    #[arg(long, default_value = "ip")]
    key: String,
    /// A range of proxies whose forwarding header is believed. Repeatable
    #[arg(long, value_name = "CIDR")]
    trust_proxy: Vec<String>,
    /// The header that those proxies write
    #[arg(long, value_name = "NAME", default_value = "x-forwarded-for")]
    forwarded_header: String,
    /// The style of the quota headers
    #[arg(long, default_value = "x", ignore_case = true)]
    headers: Style,
    /// The cap on the counters in memory
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1..))]
    max_keys: u32,
    /// Count in this Redis. It need not be up yet
    #[arg(long, value_name = "URL", group = "backend")]
    redis: Option<String>,
    /// Count in the shards behind this one address, such as twemproxy's or Redis Enterprise's
    #[arg(long, value_name = "URL", group = "backend")]
    redis_sharded: Option<String>,
    /// Count in the Redis Cluster that has this node. Repeatable
    #[arg(long, value_name = "URL", group = "backend")]
    redis_cluster: Vec<String>,
    /// Count in the primary that this sentinel names. Repeatable
    #[arg(long, value_name = "URL", group = "backend", requires = "sentinel_master")]
    redis_sentinel: Vec<String>,
    /// The sentinels' name for the primary
    #[arg(long, value_name = "NAME", requires = "redis_sentinel")]
    sentinel_master: Option<String>,
    /// Count in this Postgres database. It need not be up yet
    #[arg(long, value_name = "URL", group = "backend")]
    postgres: Option<String>,
    /// What to do while Redis or Postgres fails
    #[arg(long, default_value = "local", ignore_case = true)]
    on_failure: Policy,
    /// How many processes share the quota, for when they limit locally
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    replicas: u32,
    /// A request costs this header's number, or 1 without one
    #[arg(long, value_name = "NAME")]
    cost_header: Option<HeaderName>,
    /// The handler settles the cost to this header's number
    #[arg(long, value_name = "NAME")]
    settle_header: Option<HeaderName>,
    /// Which requests count
    #[arg(long, default_value = "all", ignore_case = true)]
    count: Counted,
    /// Lock a key out for this long from its first denial, such as 2s
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    lockout: Option<Duration>,
    /// Let a busy key take units from Redis or Postgres ahead of need, and keep them this long, such as 100ms
    #[arg(long, value_name = "DURATION", value_parser = duration, allow_hyphen_values = true)]
    prefetch: Option<Duration>,
    /// Hold a request that is over a limit for up to this long, such as 2s, in place of refusing it
    #[arg(long, value_name = "DURATION", value_parser = duration, allow_hyphen_values = true)]
    max_wait: Option<Duration>,
    /// The most requests that may wait for each key
    #[arg(long, value_name = "N", default_value_t = 10_000, allow_hyphen_values = true)]
    max_waiting: usize,
    /// How long Redis or Postgres keeps a silent replica's requests in flight
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = duration, allow_hyphen_values = true)]
    lease: Duration,
    /// Decide by a clock that stands at this instant, such as 2027-01-31T09:30:00Z
    #[arg(long, value_name = "INSTANT", value_parser = standing_clock)]
    now: Option<ManualClock>,
    /// Count and report, but never refuse
    #[arg(long)]
    shadow: bool,
    /// Change the rules by name with this JSON file, as in {"q0": {"quota": "9/minute"}}. It is read again when it changes
    #[arg(long, value_name = "FILE")]
    settings: Option<PathBuf>,
    /// List the most refused keys at /top, which is exempt. It shows the keys to anyone who asks
    #[arg(long)]
    top: bool,
    /// Log each denial
    #[arg(long, short)]
    verbose: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Style {
    X,
    Draft6,
    Draft11,
    Draft12,
    None,
}

#[derive(Clone, Copy, ValueEnum)]
enum Policy {
    Local,
    CarryOver,
    Allow,
    Reject,
}

#[derive(Clone, Copy, ValueEnum)]
enum Counted {
    All,
    Failures,
    Successes,
}

fn main() -> ExitCode {
    let Err(error) = run(Flags::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

fn run(flags: Flags) -> Fallible<()> {
    let runtime = Runtime::new()?;
    let limiter = runtime.block_on(serve(flags))?;
    // A stream that outlasts the grace period frees its slot only when its runtime ends.
    drop(runtime);
    Ok(Runtime::new()?.block_on(limiter.flush())?)
}

async fn serve(flags: Flags) -> Fallible<Limiter> {
    use tracing::Level;
    use tracing_subscriber::{filter::Targets, fmt, prelude::*};

    let level = if flags.verbose { Level::DEBUG } else { Level::INFO };
    let log = fmt::layer().with_writer(std::io::stderr).with_ansi(false);
    tracing_subscriber::registry()
        .with(log)
        .with(Targets::new().with_target("tower_quota", level).with_target("settings", level))
        .init();

    let (limiter, has_top) = (limiter(&flags)?, flags.top);
    let layer = RateLimitLayer::builder(limiter.clone())
        .rules(rules(&flags)?)
        .skip(|request| request.uri.path() == "/healthz")
        .skip(move |request| has_top && request.uri.path() == "/top")
        .headers(match flags.headers {
            Style::X => HeaderStyle::XRateLimit,
            Style::Draft6 => HeaderStyle::Draft6,
            Style::Draft11 => HeaderStyle::Draft11,
            Style::Draft12 => HeaderStyle::Draft12,
            Style::None => HeaderStyle::None,
        })
        .build()?;
    if let Some(file) = &flags.settings {
        settings_file::follow(file.clone(), limiter.clone()).map_err(|error| error.to_string())?;
    }
    // Asking starts the connection, so the first request need not.
    limiter.health();

    let (_reporter, health) = tonic_health::server::health_reporter();
    let mut app = Router::new()
        .route("/status/{code}", any(status))
        .route("/stream/{millis}", any(stream))
        .route_service("/grpc.health.v1.Health/{method}", health)
        .fallback(any("ok"));
    if has_top {
        let limiter = limiter.clone();
        app = app.route("/top", any(async move || most_refused(&limiter)));
    }
    if let Some(header) = flags.settle_header {
        app = app
            .layer(middleware::from_fn(move |request, next| settle(header.clone(), request, next)));
    }
    let app = app.layer(layer).into_make_service_with_connect_info::<SocketAddr>();

    let listener = tokio::net::TcpListener::bind(flags.listen).await;
    let listener =
        listener.map_err(|error| format!("cannot listen on {}: {error}", flags.listen))?;
    let address = listener.local_addr()?;
    let stop = shutdown::requested()?;
    println!("listening on http://{address}, allowing {}", flags.quota.join(" and "));
    println!("try this a few times: curl -i http://{address}/");
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    let server = axum::serve(listener, app).with_graceful_shutdown(stop.clone());
    shutdown::drain(server, stop).await?;
    Ok(limiter)
}

fn limiter(flags: &Flags) -> Fallible<Limiter> {
    let policy = match flags.on_failure {
        Policy::Local => OnFailure::local(),
        Policy::CarryOver => OnFailure::local().carry_over(),
        Policy::Allow => OnFailure::allow(),
        Policy::Reject => OnFailure::reject(),
    };
    let limiter = on_backend(flags)?;
    Ok(if flags.top { limiter.keep_top_keys() } else { limiter }
        .on_failure(policy.replicas(flags.replicas))
        .fallback_max_keys(flags.max_keys as usize)
        .max_waiting(flags.max_waiting, flags.max_waiting.max(100_000))
        .build())
}

fn on_backend(flags: &Flags) -> Fallible<LimiterBuilder> {
    let clock = flags.now.iter().cloned();
    if let Some(url) = &flags.postgres {
        let postgres = clock.fold(PostgresBackend::builder(url), |it, clock| it.clock(clock));
        return Ok(Limiter::builder(postgres.lease(flags.lease).connect_lazy()?));
    }
    let redis = match (&flags.redis, &flags.redis_sharded, &flags.sentinel_master) {
        (Some(url), ..) => RedisBackend::builder(url),
        (_, Some(url), _) => RedisBackend::builder(url).sharded(),
        (.., Some(master)) => RedisBackend::sentinel(&flags.redis_sentinel, master),
        _ if !flags.redis_cluster.is_empty() => RedisBackend::cluster(&flags.redis_cluster),
        _ => {
            let memory = MemoryBackend::new().max_keys(flags.max_keys as usize);
            return Ok(Limiter::builder(clock.fold(memory, MemoryBackend::clock)));
        }
    };
    let redis = clock.fold(redis, |redis, clock| redis.clock(clock));
    Ok(Limiter::builder(redis.lease(flags.lease).connect_lazy()?))
}

fn rules(flags: &Flags) -> Fallible<Vec<Rule>> {
    let key = extractor(flags)?;
    let rule = |(position, text): (usize, &String)| {
        let mut rule =
            Rule::new(format!("q{position}"), quota(text, flags.algorithm)?, key.clone())
                .max_wait(flags.max_wait.unwrap_or_default())
                .lockout(flags.lockout.unwrap_or_default())
                .prefetch(flags.prefetch.unwrap_or_default())
                .count(match flags.count {
                    Counted::All => Count::all(),
                    Counted::Failures => Count::failures(),
                    Counted::Successes => Count::successes(),
                });
        if let Some(header) = flags.cost_header.clone() {
            rule = rule.cost_from(move |request| number(&request.headers, &header).unwrap_or(1));
        }
        if flags.settle_header.is_some() {
            rule = rule.with_receipt();
        }
        Ok(if flags.shadow { rule.shadow() } else { rule })
    };
    flags.quota.iter().enumerate().map(rule).collect()
}

fn quota(text: &str, algorithm: Option<Algorithm>) -> Fallible<Quota> {
    let quota: Quota = text.parse()?;
    let names_one =
        quota.algorithm() != Algorithm::TokenBucket || text.to_lowercase().contains("bucket");
    match algorithm {
        // Through the text again, so that a burst on a window is refused and not dropped.
        Some(algorithm) if !names_one => Ok(format!("{text} {algorithm}").parse()?),
        _ => Ok(quota),
    }
}

fn extractor(flags: &Flags) -> Fallible<Extractor> {
    let ranges = flags.trust_proxy.iter().flat_map(|ranges| ranges.split(','));
    let proxies = Proxies::cidrs(ranges)?.header(&flags.forwarded_header)?;
    let wanted = flags.key.trim().to_lowercase();
    match (wanted.as_str(), wanted.split_once(':')) {
        ("ip", _) => Ok(key::client_ip(proxies)),
        ("global", _) => Ok(key::constant("global")),
        (_, Some((kind, name))) if kind.trim() == "header" => Ok(key::header(name)),
        _ => Err(format!("invalid key {:?}: use ip, global or header:x-api-key", flags.key).into()),
    }
}

fn duration(text: &str) -> Result<Duration, String> {
    // A longer text can overflow humantime's sum, which then panics.
    let short = (text.len() <= 24).then(|| text.to_lowercase());
    let duration = short.and_then(|text| humantime::parse_duration(&text).ok());
    duration.ok_or_else(|| "write it like 2s or 15m".into())
}

fn standing_clock(text: &str) -> Result<ManualClock, String> {
    let instant = text.trim().parse::<jiff::Timestamp>();
    let instant =
        instant.map_err(|_| "write a date, a time and an offset: 2027-01-31T09:30:00Z")?;
    let clock = ManualClock::new();
    clock.set(instant.try_into().unwrap_or(std::time::UNIX_EPOCH));
    // The clock stops at the ends of its range.
    let shown = jiff::Timestamp::try_from(clock.now());
    let is_in_range = shown.is_ok_and(|shown| shown.as_microsecond() == instant.as_microsecond());
    is_in_range.then_some(clock).ok_or_else(|| "the clock runs from 1970 to 2112".into())
}

/// A number too large to hold is the largest cost, and not the default one.
fn number(headers: &HeaderMap, name: &HeaderName) -> Option<u64> {
    match headers.get(name)?.to_str().ok()?.trim().parse() {
        Ok(number) => Some(number),
        Err(error) => (*error.kind() == std::num::IntErrorKind::PosOverflow).then_some(u64::MAX),
    }
}

fn most_refused(limiter: &Limiter) -> Json<Value> {
    let refused = limiter.top_keys().into_iter().filter(|it| it.refused > 0);
    Json(refused.map(|it| json!({"limit": it.limit, "key": it.key, "id": it.id.to_string(), "refused": it.refused})).collect())
}

async fn status(Path(code): Path<String>) -> (StatusCode, &'static str) {
    match code.parse::<StatusCode>() {
        Ok(status) if !status.is_informational() => (status, ""),
        _ => (StatusCode::BAD_REQUEST, "use a status from 200 to 999, as in /status/404\n"),
    }
}

/// A line at once, then one every 50 ms, and the last when the time is up.
async fn stream(Path(millis): Path<u32>) -> Body {
    let end = Instant::now() + Duration::from_millis(millis.into());
    Body::from_stream(futures_util::stream::unfold(Some(Instant::now()), move |due| async move {
        let due = due?;
        tokio::time::sleep_until(due).await;
        let next = (due < end).then(|| end.min(Instant::now() + Duration::from_millis(50)));
        Some((Ok::<_, Infallible>("ok\n"), next))
    }))
}

async fn settle(header: HeaderName, request: Request, next: middleware::Next) -> Response {
    if let (Some(cost), Some(admission)) =
        (number(request.headers(), &header), request.extensions().get::<Admission>().cloned())
    {
        for outcome in admission.decision().outcomes() {
            if let Some(receipt) = admission.take_receipt(outcome.name()) {
                // The crate logs an outage once, which is enough.
                drop(receipt.settle(cost).await);
            }
        }
    }
    next.run(request).await
}
