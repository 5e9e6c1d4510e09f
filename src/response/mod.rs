//! From a decision to an HTTP or gRPC reply.

mod convert;
mod grpc;
mod headers;
mod problem;
mod status;

use bytes::Bytes;
pub use headers::HeaderStyle;
pub(crate) use headers::QuotaHeaders;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderValue, Response};
pub use status::ResponseStatus;

use crate::clock::{Micros, SECOND};
use crate::decision::Denial;
use crate::identity::Name;
use crate::key::NoPeer;

/// Why the inner service is not called.
#[derive(Debug)]
pub(crate) enum Refusal {
    Denied(Denial),
    MissingKey(Name),
    NoPeer,
}

impl Refusal {
    pub(crate) fn message(&self) -> String {
        match self {
            Self::Denied(denial) => denial.to_string(),
            Self::MissingKey(rule) => {
                format!("the request lacks the key that the rule {} counts by", rule.as_str())
            }
            Self::NoPeer => NoPeer::ADVICE.to_owned(),
        }
    }
}

/// The reply in the request's own protocol. `custom` may replace an HTTP denial's status and body.
pub(crate) fn refuse(
    refusal: &Refusal,
    request_headers: &HeaderMap,
    style: HeaderStyle,
    custom: impl FnOnce(&Denial) -> Option<Response<Bytes>>,
) -> Response<Bytes> {
    let denial = if let Refusal::Denied(denial) = refusal { Some(denial) } else { None };
    let mut response = match grpc::content_type(request_headers) {
        Some(content_type) => grpc::trailers_only(refusal, content_type),
        None => {
            let mut response =
                denial.and_then(custom).unwrap_or_else(|| problem::response(refusal));
            if let Some(wait) = denial.and_then(|denial| denial.decision().verdict().wait()) {
                response.headers_mut().entry(RETRY_AFTER).or_insert(number(retry_seconds(wait)));
            }
            response
        }
    };
    if let Some(decision) = denial.map(Denial::decision) {
        let rules = decision.outcomes.iter().map(|outcome| (&outcome.name, &outcome.status));
        QuotaHeaders::new(style, rules).add_to(response.headers_mut());
    }
    response
}

/// Rounded up, so that a client which obeys it is not too early.
fn retry_seconds(wait: Micros) -> u64 {
    wait.div_ceil(SECOND).max(1)
}

fn number(value: u64) -> HeaderValue {
    text(itoa::Buffer::new().format(value))
}

/// Only for the crate's own words, digits and limit names, all of which a header can hold.
fn text(value: &str) -> HeaderValue {
    HeaderValue::from_str(value).unwrap_or(const { HeaderValue::from_static("") })
}

/// Room for the headers that a refusal gets, so that the map is allocated once.
fn with_content_type(body: Bytes, content_type: HeaderValue) -> Response<Bytes> {
    let mut response = Response::new(body);
    *response.headers_mut() = HeaderMap::with_capacity(8);
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}
