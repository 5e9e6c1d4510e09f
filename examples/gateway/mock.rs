//! A stand-in for a provider's model, with a rate limit of its own. All it can do is count.

use std::{convert::Infallible, time::Duration};

use axum::{Json, Router, body::Body, routing::post};
use futures_util::{StreamExt, stream};
use http::Uri;
use tokio::net::TcpListener;
use tower::BoxError;
use tower_quota::{HeaderStyle, Limiter, MemoryBackend, Quota, RateLimitLayer, Rule, key};

use crate::model::Prompt;

const TIME_PER_TOKEN: Duration = Duration::from_millis(100);

/// Serves until the runtime ends. A call over `quota` gets a 429 with `Retry-After`.
pub(crate) fn spawn(listener: TcpListener, quota: Quota) -> Result<Uri, BoxError> {
    let limiter = Limiter::builder(MemoryBackend::new())
        .on_decision(|decision| {
            if let Some(wait) = decision.retry_after() {
                tracing::info!(?wait, "the model refused a call");
            }
        })
        .build();
    let limit = RateLimitLayer::builder(limiter)
        .rule(Rule::new("calls", quota, key::constant("everyone")))
        // The gateway would obey quota headers too, and stop before it met a 429.
        .headers(HeaderStyle::None)
        .build()?;

    let url = format!("http://{}", listener.local_addr()?).parse()?;
    let app = Router::new().route("/", post(count)).layer(limit);
    tokio::spawn(axum::serve(listener, app).into_future());
    Ok(url)
}

/// Counts to the first number in the prompt, or else to 10, and stops at `max_tokens`.
async fn count(Json(prompt): Json<Prompt>) -> Body {
    let asked = prompt.text.split(|c: char| !c.is_ascii_digit()).find_map(|it| it.parse().ok());
    let last = prompt.max_tokens.min(asked.unwrap_or(10));
    Body::from_stream(stream::iter(1..=last).then(|number| async move {
        tokio::time::sleep(TIME_PER_TOKEN).await;
        Ok::<_, Infallible>(format!("{number}\n"))
    }))
}
