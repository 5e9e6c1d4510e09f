//! A refusal as an RFC 9457 problem.
//!
//! Nothing here needs escaping: the text is the crate's own, and names hold only letters, digits, `-`, `_` and `.`.

use std::fmt::Write;

use bytes::Bytes;
use http::{HeaderValue, Response};

use super::{Refusal, with_content_type};

const QUOTA_EXCEEDED: &str = "https://iana.org/assignments/http-problem-types#quota-exceeded";

pub(super) fn response(refusal: &Refusal) -> Response<Bytes> {
    let status = refusal.status();
    let violated = refusal.denial().filter(|denial| !denial.is_unavailable());
    let kind = if violated.is_some() { QUOTA_EXCEEDED } else { "about:blank" };
    let title = status.canonical_reason().unwrap_or_default();
    let mut body = String::with_capacity(256);
    body.extend([r#"{"type":""#, kind, r#"","title":""#, title, r#"","status":"#, status.as_str()]);
    let _strings_grow = write!(body, r#","detail":"{refusal}""#);
    if let Some(denial) = violated {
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
