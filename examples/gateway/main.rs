//! An LLM gateway that sells plans to organisations, in front of a mock model.
//!
//! Run `cargo run --example gateway`, which needs no server, and try
//!
//! ```text
//! url=http://127.0.0.1:3000/v1 key='authorization: Bearer free-key'
//! curl -iN $url/completions -H "$key" --json '{"prompt": "count to 5"}'
//! curl -iN $url/completions -H "$key" --json '{"prompt": "count to 400", "max_tokens": 400}'
//! curl $url/usage -H "$key"
//! ```
//!
//! Leave the long answer with Ctrl-C, and the usage shows only what was sent. A third stream at
//! once, or a sixth request in quick succession, gets a 429. `pro-key` has a larger plan, and
//! `thrifty-key` a budget that soon runs out.
//!
//! Replicas share every limit through `--redis URL` or `--postgres URL`. These two share a model too:
//!
//! ```text
//! shared='--redis redis://127.0.0.1 --replicas 2'
//! cargo run --example gateway -- $shared --mock-listen 127.0.0.1:4000
//! cargo run --example gateway -- $shared --listen 127.0.0.1:3001 --model http://127.0.0.1:4000
//! ```
//!
//! Add `--mock-quota 1/5s` to the first, and the model answers quick calls with a 429. Both replicas
//! then hold their calls back for as long as its `Retry-After` says. With `--pace-tokens 500/10s`, a
//! second long answer waits until the model's tokens have been earned back.
//!
//! With `--settings FILE`, and a token in `ADMIN_TOKEN`, it also serves the `/admin` routes of
//! `docs/runbook.md`.
//!
//! | File | Its job |
//! |---|---|
//! | `routes.rs` | A request's way through the gateway. Start here |
//! | `organisations.rs` | Who is calling, and on which plan |
//! | `limits.rs` | The four limits, their headers and their usage |
//! | `model.rs` | Calls to the model, paced by requests and by tokens |
//! | `admin.rs` | Who is refused, changing the settings, and unblocking |
//! | `notices.rs` | One notice at 80% of a month's budget |
//! | `error.rs` | The error body |
//! | `flags.rs`, `mock.rs` | The command line, and the stand-in for a model |

mod admin;
mod error;
mod flags;
mod limits;
mod mock;
mod model;
mod notices;
mod organisations;
mod routes;
#[path = "../common/settings_file.rs"]
mod settings_file;
#[path = "../common/shutdown.rs"]
mod shutdown;

use std::{net::SocketAddr, process::ExitCode};

use clap::Parser;
use tokio::{net::TcpListener, runtime::Runtime};
use tower::BoxError;
use tower_quota::{Limiter, MemoryBackend, OnFailure, PostgresBackend, RedisBackend};

use crate::{flags::Flags, model::Model};

fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let Err(error) = run(&Flags::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

fn run(flags: &Flags) -> Result<(), BoxError> {
    let runtime = Runtime::new()?;
    let limiter = runtime.block_on(connect(flags))?;
    runtime.block_on(serve(flags, &limiter))?;
    // A stream that outlasts the grace period is still running. It ends with its runtime, and only
    // then settles its tokens and frees its slot, so the flush must come afterwards.
    drop(runtime);
    Ok(Runtime::new()?.block_on(limiter.flush())?)
}

async fn connect(flags: &Flags) -> Result<Limiter, BoxError> {
    let deadline = flags.deadline.try_into()?;
    let limiter = if let Some(url) = &flags.redis {
        Limiter::builder(RedisBackend::builder(url).deadline(deadline).connect().await?)
    } else if let Some(url) = &flags.postgres {
        Limiter::builder(PostgresBackend::builder(url).deadline(deadline).connect().await?)
    } else {
        Limiter::builder(MemoryBackend::new())
    };
    // Without the backend, each replica goes on limiting at its share of each quota.
    Ok(limiter
        .on_failure(OnFailure::local().replicas(flags.replicas).carry_over())
        .keep_top_keys()
        .build())
}

/// Returns after Ctrl-C or SIGTERM, once the open requests have ended or have had their time.
async fn serve(flags: &Flags, limiter: &Limiter) -> Result<(), BoxError> {
    let model_url = match &flags.model {
        Some(url) => url.clone(),
        None => mock::spawn(listen(flags.mock_listen).await?, flags.mock_quota)?,
    };
    let model = Model::new(model_url.clone(), limiter.clone(), flags.pace, flags.pace_tokens)?;
    let limits = limits::layer(limiter.clone())?;
    let mut app = routes::router(limits.clone(), model);
    // After the layers are built, so that the limiter knows their names.
    if let Some(file) = &flags.settings {
        settings_file::follow(file.clone(), limiter.clone())?;
    }
    if let Some(token) = std::env::var("ADMIN_TOKEN").ok().filter(|it| !it.trim().is_empty()) {
        let file =
            flags.settings.clone().ok_or("ADMIN_TOKEN needs --settings FILE, which may hold {}")?;
        app = app.merge(admin::router(token.trim(), limits, file));
    }

    let listener = listen(flags.listen).await?;
    let stop = shutdown::requested()?;
    println!("listening on http://{}", listener.local_addr()?);
    println!("the model is at {model_url}");
    let server = axum::serve(listener, app).with_graceful_shutdown(stop.clone());
    Ok(shutdown::drain(server, stop).await?)
}

async fn listen(address: SocketAddr) -> Result<TcpListener, String> {
    TcpListener::bind(address).await.map_err(|error| format!("cannot listen on {address}: {error}"))
}
