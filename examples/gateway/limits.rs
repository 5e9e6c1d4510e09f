//! An organisation's four limits: their rules, their headers and their usage.

use axum::response::IntoResponse;
use http::{HeaderMap, HeaderName};
use serde::Serialize;
use tower_quota::{Algorithm, Decision, Error, HeaderStyle, Limit, Limiter};
use tower_quota::{OnFailure, Quota, RateLimitLayer, Rule, key};

use crate::{error::ApiError, model::estimate, organisations::Organisation};

const REQUESTS: &str = "requests";
const STREAMS: &str = "streams";
pub(crate) const TOKENS: &str = "tokens";
pub(crate) const BUDGET: &str = "budget";

/// Charges a request to all four limits, or to none. It needs the request's [`Organisation`] and
/// `Prompt` in the extensions.
pub(crate) fn layer(limiter: Limiter) -> Result<RateLimitLayer, Error> {
    RateLimitLayer::builder(limiter)
        .rule(rule(REQUESTS, |it| it.plan.requests))
        // The layer keeps the slot until the answer ends or the client leaves.
        .rule(rule(STREAMS, |it| it.plan.streams))
        .rule(rule(TOKENS, |it| it.plan.tokens).cost_from(estimate).metered())
        // Without the backend, nobody knows what is left of a month. The gateway then serves its
        // customers at its own expense, and the other three limits bound that.
        .rule(
            rule(BUDGET, |it| it.budget)
                .cost_from(estimate)
                .metered()
                .on_failure(OnFailure::allow()),
        )
        .headers(HeaderStyle::None)
        .headers_from(write_headers)
        .refusal_response(|refusal| ApiError::from(refusal).into_response())
        .build()
}

/// A rule under each organisation's own quota. A request with no organisation gets nothing.
fn rule(name: &str, quota: fn(&Organisation) -> Quota) -> Rule {
    Rule::new(name, nothing_of(name), key::extension(|it: &Organisation| it.id))
        .quota_from(move |request, _key| request.extensions.get().map(quota))
}

/// It has the period of the limit's plans, which is what settings are checked against.
fn nothing_of(name: &str) -> Quota {
    match name {
        STREAMS => Quota::in_flight(0),
        BUDGET => Quota::per_month(0),
        _ => Quota::per_minute(0),
    }
}

/// Writes headers such as `x-ratelimit-remaining-tokens`. A reset is in seconds from now.
fn write_headers(decision: &Decision, headers: &mut HeaderMap) {
    // What one replica counts during an outage is not the organisation's usage.
    for outcome in decision.outcomes().iter().filter(|outcome| !outcome.is_fallback()) {
        let mut write = |field: &str, value: u64| {
            let name = HeaderName::try_from(format!("x-ratelimit-{field}-{}", outcome.name()));
            headers.insert(name.expect("the limits' names are plain words"), value.into());
        };
        write("limit", outcome.quota().limit());
        write("remaining", outcome.remaining());
        // Nobody knows when a stream will end.
        if outcome.quota().algorithm() != Algorithm::InFlight {
            write("reset", outcome.reset_after().as_secs_f64().ceil() as u64);
        }
    }
}

/// What a billing page shows. A stream that is still running counts as its estimate.
#[derive(Serialize)]
pub(crate) struct Usage {
    plan: &'static str,
    requests: Reading,
    streams: Reading,
    tokens: Reading,
    budget: Reading,
}

#[derive(Serialize)]
struct Reading {
    limit: u64,
    used: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    renews: Option<String>,
}

/// Charges nothing. Without the backend it fails, since a page that read 0 would be wrong.
pub(crate) async fn usage(limiter: &Limiter, organisation: &Organisation) -> Result<Usage, Error> {
    let Organisation { id, plan, budget } = *organisation;
    let (requests, streams, tokens, budget) = tokio::try_join!(
        read(limiter, REQUESTS, plan.requests, id),
        read(limiter, STREAMS, plan.streams, id),
        read(limiter, TOKENS, plan.tokens, id),
        read(limiter, BUDGET, budget, id),
    )?;
    Ok(Usage { plan: plan.name, requests, streams, tokens, budget })
}

async fn read(limiter: &Limiter, name: &str, quota: Quota, id: u64) -> Result<Reading, Error> {
    let outcome = limiter.usage(&Limit::new(name, nothing_of(name))?.with_quota(quota), id).await?;
    let renews = outcome.period().map(|month| humantime::format_rfc3339(month.end).to_string());
    Ok(Reading { limit: outcome.quota().limit(), used: outcome.used(), renews })
}
