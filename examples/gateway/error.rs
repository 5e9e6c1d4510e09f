//! The gateway's one error body: `{"error": {"code": "rate_limited", "message": "..."}}`.

use std::{fmt::Display, io, time::Duration};

use axum::response::{IntoResponse, Response};
use axum::{Json, extract::rejection::JsonRejection};
use http::{StatusCode, header::RETRY_AFTER};
use serde_json::json;
use tower_quota::{Error, Refusal, Verdict};

use crate::limits::BUDGET;

pub(crate) struct ApiError {
    status: StatusCode,
    code: &'static str,
    message: String,
    retry_after: Option<Duration>,
}

impl ApiError {
    fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self { status, code, message: message.to_string(), retry_after: None }
    }

    pub(crate) fn unknown_key() -> Self {
        let message = "send a valid API key, as in `authorization: Bearer free-key`";
        Self::new(StatusCode::UNAUTHORIZED, "unknown_key", message)
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    pub(crate) fn model_busy(retry_after: Option<Duration>) -> Self {
        let error = Self::new(StatusCode::SERVICE_UNAVAILABLE, "model_busy", "the model is busy");
        Self { retry_after, ..error }
    }

    /// The cause is logged and not sent, since it can name the gateway's own servers.
    pub(crate) fn model_failed(cause: impl Display) -> Self {
        tracing::warn!(%cause, "the model failed");
        Self::new(StatusCode::BAD_GATEWAY, "model_failed", "the model failed")
    }

    pub(crate) fn unavailable(cause: impl Display) -> Self {
        tracing::warn!(%cause, "a database failed");
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", "try again shortly")
    }
}

/// The layer adds `Retry-After` and the quota headers to these.
impl From<&Refusal> for ApiError {
    fn from(refusal: &Refusal) -> Self {
        let code = match refusal.denial() {
            Some(denial) if denial.is_unavailable() => "unavailable",
            Some(denial) if denial.decision().verdict() == Verdict::Never => "request_too_large",
            Some(denial) if denial.violations().any(|it| it.name() == BUDGET) => "over_budget",
            Some(_) => "rate_limited",
            None => "invalid_request",
        };
        Self::new(refusal.status(), code, refusal)
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        if error.is_invalid() { Self::invalid(error) } else { Self::unavailable(error) }
    }
}

impl From<io::Error> for ApiError {
    fn from(error: io::Error) -> Self {
        Self::unavailable(error)
    }
}

impl From<JsonRejection> for ApiError {
    fn from(rejection: JsonRejection) -> Self {
        Self::new(rejection.status(), "invalid_request", rejection.body_text())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let seconds =
            self.retry_after.map(|wait| [(RETRY_AFTER, wait.as_secs_f64().ceil() as u64)]);
        let body = json!({ "error": { "code": self.code, "message": self.message } });
        (self.status, seconds, Json(body)).into_response()
    }
}
