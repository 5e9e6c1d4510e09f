//! A request's way through the gateway.

use axum::extract::{Request, State, rejection::JsonRejection};
use axum::middleware::map_request;
use axum::routing::{get, post};
use axum::{Extension, Json, Router, body::Body};
use http::{header::AUTHORIZATION, request::Parts};
use tower::ServiceBuilder;
use tower_quota::{Admission, Limiter, RateLimitLayer};

use crate::error::ApiError;
use crate::limits::{self, BUDGET, TOKENS, Usage};
use crate::model::{Model, Prompt};
use crate::notices;
use crate::organisations::{self, Organisation};

/// A completion passes `authenticate`, `read_prompt`, the limits and `complete`, in that order.
/// Rules are not async and see no body, so the first two leave what they find in the extensions.
pub(crate) fn router(limits: RateLimitLayer, model: Model) -> Router {
    let limiter = limits.limiter().clone();
    let limits = ServiceBuilder::new().layer(map_request(read_prompt)).layer(limits);
    Router::new()
        .route(
            "/v1/completions",
            post(complete).route_layer(limits).with_state((model, limiter.clone())),
        )
        .route("/v1/usage", get(usage).with_state(limiter))
        .route_layer(map_request(authenticate))
}

async fn authenticate(mut request: Request) -> Result<Request, ApiError> {
    let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let api_key = match header.and_then(|header| header.split_once(' ')) {
        Some((scheme, api_key)) if scheme.eq_ignore_ascii_case("bearer") => api_key.trim(),
        _ => return Err(ApiError::unknown_key()),
    };
    let found = organisations::find(api_key).await.map_err(ApiError::unavailable)?;
    request.extensions_mut().insert(found.ok_or_else(ApiError::unknown_key)?);
    Ok(request)
}

async fn read_prompt(
    mut head: Parts,
    prompt: Result<Json<Prompt>, JsonRejection>,
) -> Result<Request, ApiError> {
    head.extensions.insert(prompt?.0);
    Ok(Request::from_parts(head, Body::empty()))
}

/// The limits have reserved the most that this request can use. It pays for what it does use.
async fn complete(
    State((model, limiter)): State<(Model, Limiter)>,
    admission: Admission,
    Extension(prompt): Extension<Prompt>,
) -> Result<Body, ApiError> {
    if let Some(budget) = admission.decision().outcome(BUDGET) {
        tokio::spawn(notices::send_once(limiter, budget.clone()));
    }
    // Taken first, so that it is settled at 0 if the model fails or the client tires of waiting.
    let meter = admission.take_joint_meter([TOKENS, BUDGET]);
    Ok(prompt.metered(model.complete(&prompt).await?, meter))
}

async fn usage(
    State(limiter): State<Limiter>,
    Extension(organisation): Extension<Organisation>,
) -> Result<Json<Usage>, ApiError> {
    limits::usage(&limiter, &organisation).await.map(Json).map_err(ApiError::unavailable)
}
