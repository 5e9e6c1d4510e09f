//! From a decision to an HTTP or gRPC reply.

mod convert;
mod digits;
mod grpc;
mod headers;
mod lists;
mod problem;
mod refusal;
mod renderer;
mod status;
mod style;

use bytes::Bytes;
pub(crate) use convert::Reported;
use digits::number;
pub(crate) use grpc::{is_grpc, set_timeout as set_grpc_timeout, timeout as grpc_timeout};
pub(crate) use headers::QuotaHeaders;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Response};
pub(crate) use refusal::Cause;
pub use refusal::Refusal;
pub(crate) use renderer::{Renderer, withhold_body};
pub use status::ResponseStatus;
pub use style::HeaderStyle;

use crate::clock::{Micros, SECOND};

/// Rounded up, so that a client which obeys it is not too early.
fn retry_seconds(wait: Micros) -> u64 {
    wait.div_ceil(SECOND).max(1)
}

/// Only for the crate's own words, digits and limit names, all of which a header can hold.
fn text(value: &str) -> HeaderValue {
    HeaderValue::from_str(value).unwrap_or(const { HeaderValue::from_static("") })
}

/// A response whose header map has room for the five headers of a refusal and for a `Content-Length`, so
/// that it is allocated once.
fn with_content_type(body: Bytes, content_type: HeaderValue) -> Response<Bytes> {
    let mut response = Response::new(body);
    *response.headers_mut() = HeaderMap::with_capacity(6);
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}
