//! What an operator needs on call. `docs/runbook.md` walks through it.

use std::path::PathBuf;

use axum::extract::{Path, Query, Request, State};
use axum::routing::{get, post};
use axum::{Json, Router, body::Bytes, middleware::map_request};
use http::{StatusCode, request::Parts};
use serde_json::{Value, json};
use tokio::fs;
use tower_quota::{Key, RateLimitLayer, key};

use crate::{error::ApiError, organisations, settings_file};

type Admin = State<(RateLimitLayer, PathBuf)>;
type Reply = Result<Json<Value>, ApiError>;

/// `settings` is the file that every replica follows.
pub(crate) fn router(token: &str, limits: RateLimitLayer, settings: PathBuf) -> Router {
    // Digests are compared, so that the time it takes tells nothing of the token.
    let id = Key::bearer_token(token).id();
    let authorise = move |head: Parts, body| async move {
        let sent = key::bearer_token().extract(&head).ok().flatten().filter(|it| it.id() == id);
        sent.map(|_| Request::from_parts(head, body)).ok_or(StatusCode::UNAUTHORIZED)
    };
    let read = async |State((_, file)): Admin| fs::read(file).await.map_err(ApiError::from);
    Router::new()
        .route("/admin/top", get(top))
        .route("/admin/settings", get(read).put(write))
        .route("/admin/unblock/{organisation}", post(unblock))
        .route_layer(map_request(authorise))
        .with_state((limits, settings))
}

async fn top(State((limits, _)): Admin) -> Json<Value> {
    Json(json!(limits.limiter().top_keys()))
}

/// The file is replaced in one step, so that no replica reads half of it.
async fn write(State((limits, file)): Admin, body: Bytes) -> Reply {
    let settings = settings_file::parse(&body).map_err(ApiError::invalid)?;
    let draft = file.with_extension(fastrand::u64(..).to_string());
    fs::write(&draft, body).await?;
    fs::rename(draft, file).await?;
    Ok(Json(json!({ "warnings": limits.limiter().apply(&settings)? })))
}

/// The month's budget is reset only with `?calendar=budget`.
async fn unblock(State((limits, _)): Admin, Path(id): Path<u64>, query: Query<Value>) -> Reply {
    let found = organisations::by_id(id).await.map_err(ApiError::unavailable)?;
    let mut head = Request::new(()).into_parts().0;
    head.extensions.insert(found.ok_or_else(|| ApiError::invalid("no such organisation"))?);
    let (decision, calendar) = (limits.explain(&head).await?, query["calendar"].as_str());
    let done = limits.limiter().unblock(decision.outcomes(), calendar.as_slice()).await?;
    Ok(Json(done.into_iter().map(|(limit, what)| (limit, what.to_string())).collect()))
}
