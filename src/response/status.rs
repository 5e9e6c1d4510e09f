//! How the inner service answered.

use http::{HeaderMap, Response, StatusCode};

use super::grpc;

/// How a request ended, for [`Count::when`](crate::Count::when).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResponseStatus {
    http: StatusCode,
    grpc: Option<i32>,
}

impl ResponseStatus {
    /// `None` for a gRPC response whose status is yet to come.
    pub(crate) fn of<B>(response: &Response<B>) -> Option<Self> {
        let (http, grpc) = (response.status(), grpc_code(response.headers()));
        let is_grpc = http == StatusCode::OK && grpc::ContentType::of(response.headers()).is_some();
        (grpc.is_some() || !is_grpc).then_some(Self { http, grpc })
    }

    pub(crate) fn of_trailers(trailers: &HeaderMap) -> Option<Self> {
        Some(Self { http: StatusCode::OK, grpc: Some(grpc_code(trailers)?) })
    }

    /// The HTTP status. For gRPC it is 200, whatever happened.
    pub fn http(&self) -> StatusCode {
        self.http
    }

    /// The gRPC status code, from the headers or the trailers, if the response is gRPC.
    pub fn grpc(&self) -> Option<i32> {
        self.grpc
    }

    /// Whether the HTTP status is 400 or more, or the gRPC status is not `OK`.
    pub fn is_failure(&self) -> bool {
        self.http.as_u16() >= 400 || self.grpc.is_some_and(|code| code != 0)
    }
}

fn grpc_code(headers: &HeaderMap) -> Option<i32> {
    headers.get(grpc::STATUS)?.to_str().ok()?.trim().parse().ok()
}
