//! A refusal as an RFC 9457 problem.
//!
//! Nothing here needs escaping: the text is the crate's own, and names hold only plain characters.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode};

use super::{Refusal, with_content_type};

const QUOTA_EXCEEDED: &str = "https://iana.org/assignments/http-problem-types#quota-exceeded";

pub(super) fn response(refusal: &Refusal) -> Response<Bytes> {
    let (status, kind) = match refusal {
        Refusal::Denied(denial) if denial.is_unavailable() => {
            (StatusCode::SERVICE_UNAVAILABLE, "about:blank")
        }
        Refusal::Denied(_) => (StatusCode::TOO_MANY_REQUESTS, QUOTA_EXCEEDED),
        Refusal::MissingKey(_) => (StatusCode::BAD_REQUEST, "about:blank"),
        Refusal::NoPeer => (StatusCode::INTERNAL_SERVER_ERROR, "about:blank"),
    };
    let title = status.canonical_reason().unwrap_or_default();
    let mut body = String::with_capacity(256);
    body.extend([r#"{"type":""#, kind, r#"","title":""#, title, r#"","status":"#, status.as_str()]);
    body.extend([r#","detail":""#, &refusal.message(), "\""]);
    if let (Refusal::Denied(denial), StatusCode::TOO_MANY_REQUESTS) = (refusal, status) {
        let mut before = r#","violated-policies":["#;
        for outcome in denial.violations() {
            body.extend([before, "\"", outcome.name(), "\""]);
            before = ",";
        }
        body.push(']');
    }
    body.push('}');

    let content_type = const { HeaderValue::from_static("application/problem+json") };
    let mut response = with_content_type(body.into(), content_type);
    *response.status_mut() = status;
    response
}
