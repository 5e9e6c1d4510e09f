//! A direct call's denial as the reply that a layer would have sent.

use bytes::Bytes;
use http::{HeaderMap, Response};

use super::{HeaderStyle, Refusal, refuse};
use crate::decision::Denial;

fn render(denial: Denial, request_headers: &HeaderMap) -> Response<Bytes> {
    refuse(&Refusal::Denied(denial), request_headers, HeaderStyle::default(), |_| None)
}

/// A 429 or a 503, with `Retry-After`, the default quota headers and a problem body.
impl<B: From<String>> From<Denial> for Response<B> {
    fn from(denial: Denial) -> Self {
        let response = render(denial, &HeaderMap::new());
        response.map(|body| String::from_utf8_lossy(&body).into_owned().into())
    }
}

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for Denial {
    fn into_response(self) -> axum::response::Response {
        self.into()
    }
}

/// `RESOURCE_EXHAUSTED` or `UNAVAILABLE`, with `grpc-retry-pushback-ms` and a `RetryInfo` detail.
#[cfg(feature = "tonic")]
impl From<Denial> for tonic::Status {
    fn from(denial: Denial) -> Self {
        use http::{HeaderValue, header::CONTENT_TYPE};

        let grpc =
            HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(super::grpc::GRPC))]);
        let (mut head, _) = render(denial, &grpc).into_parts();
        head.headers.remove(CONTENT_TYPE);
        Self::from_header_map(&head.headers).unwrap_or_else(|| Self::resource_exhausted(""))
    }
}
