//! One layer's way of answering, for its own decisions and for its handlers'.

use std::sync::Once;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, Method, Response, StatusCode, request::Parts, response};
use http_body::Body;
use http_body_util::BodyExt;

use super::grpc::{self, ContentType};
use super::{HeaderStyle, QuotaHeaders, Refusal, headers, number, problem, retry_seconds};
use crate::decision::{Decision, Denial};

type DenialHook = Box<dyn Fn(&Parts, &Denial) -> Response<Bytes> + Send + Sync>;
type RefusalHook = Box<dyn Fn(&Refusal) -> Option<Response<Bytes>> + Send + Sync>;
type HeadersHook = Box<dyn Fn(&Decision, &mut HeaderMap) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Renderer {
    pub(crate) style: HeaderStyle,
    pub(crate) headers_from: Option<HeadersHook>,
    pub(crate) denial_response: Option<DenialHook>,
    refusal_response: Option<RefusalHook>,
}

impl Renderer {
    pub(crate) fn without_hooks(style: HeaderStyle) -> Self {
        Self { style, ..Self::default() }
    }

    #[inline]
    pub(crate) fn has_hooks(&self) -> bool {
        self.headers_from.is_some()
            || self.denial_response.is_some()
            || self.refusal_response.is_some()
    }

    /// The body is read at once, because the layer's body type cannot hold another.
    pub(crate) fn set_refusal_response<B: Body>(
        &mut self,
        hook: impl Fn(&Refusal) -> Response<B> + Send + Sync + 'static,
    ) {
        let unready = Once::new();
        self.refusal_response = Some(Box::new(move |refusal| {
            let (head, body) = hook(refusal).into_parts();
            let Some(Ok(body)) = body.collect().now_or_never() else {
                unready.call_once(|| {
                    tracing::error!(
                        target: "tower_quota",
                        "the body from refusal_response failed or was not ready at once, so the \
                         default is sent; return text, bytes or JSON, and not a stream"
                    );
                });
                return None;
            };
            Some(Response::from_parts(head, body.to_bytes()))
        }));
    }

    /// The reply in the request's own protocol.
    pub(crate) fn refuse(&self, refusal: &Refusal, request: &Parts) -> Response<Bytes> {
        match ContentType::of(&request.headers) {
            Some(content_type) => self.refuse_grpc(refusal, content_type),
            None if request.method == Method::HEAD => {
                let (mut head, body) = self.refuse_http(refusal, Some(request)).into_parts();
                let body = withhold_body(&mut head, &body);
                Response::from_parts(head, body)
            }
            None => self.refuse_http(refusal, Some(request)),
        }
    }

    pub(super) fn refuse_grpc(&self, refusal: &Refusal, kind: ContentType<'_>) -> Response<Bytes> {
        let mut response = grpc::trailers_only(refusal, kind);
        if let Some(denial) = refusal.denial() {
            self.add_headers(denial.decision(), response.headers_mut());
        }
        response
    }

    pub(super) fn refuse_http(
        &self,
        refusal: &Refusal,
        request: Option<&Parts>,
    ) -> Response<Bytes> {
        let mut response =
            self.custom(refusal, request).unwrap_or_else(|| problem::response(refusal));
        if let Some(decision) = refusal.denial().map(Denial::decision) {
            if let Some(wait) = decision.worst().wait() {
                response.headers_mut().entry(RETRY_AFTER).or_insert(number(retry_seconds(wait)));
            }
            self.add_headers(decision, response.headers_mut());
        }
        response
    }

    /// Makes the default rendering of a handler's denial this layer's. Returns the new body, if any.
    ///
    /// Whatever else the handler or an inner layer added stays, and so does a status that it chose.
    pub(crate) fn restyle(
        &self,
        refusal: &Refusal,
        request: Option<&Parts>,
        head: &mut response::Parts,
    ) -> Option<Bytes> {
        headers::remove_default(&mut head.headers);
        let custom = (head.status == refusal.status()).then(|| self.custom(refusal, request));
        let body = custom.flatten().map(|custom| {
            let (custom, body) = custom.into_parts();
            for name in [CONTENT_TYPE, CONTENT_LENGTH, CONTENT_ENCODING] {
                head.headers.remove(name);
            }
            head.status = custom.status;
            head.headers.extend(custom.headers);
            head.extensions.extend(custom.extensions);
            body
        });
        self.add_headers(refusal.denial()?.decision(), &mut head.headers);
        body
    }

    pub(crate) fn add_headers(&self, decision: &Decision, headers: &mut HeaderMap) {
        let mut quota_headers = QuotaHeaders::empty(self.style);
        quota_headers.describe(decision.named());
        if decision.is_admitted() {
            quota_headers.add_to(headers, false);
        } else {
            quota_headers.add_missing_to(headers);
        }
        self.add_own_headers(decision, headers);
    }

    pub(crate) fn add_own_headers(&self, decision: &Decision, headers: &mut HeaderMap) {
        if let Some(hook) = &self.headers_from {
            hook(decision, headers);
        }
    }

    fn custom(&self, refusal: &Refusal, request: Option<&Parts>) -> Option<Response<Bytes>> {
        let mut response = match (&self.denial_response, refusal.denial(), request) {
            (Some(hook), Some(denial), Some(request)) => hook(request, denial),
            _ => self.refusal_response.as_ref()?(refusal)?,
        };
        // A hook that makes only a body leaves the status at its default.
        if response.status() == StatusCode::OK {
            *response.status_mut() = refusal.status();
        }
        Some(response)
    }
}

/// The empty body of a reply to HEAD, whose head tells the length of the body that GET would get. hyper's
/// HTTP/2 server would send that body, and the client would take it for a protocol error.
pub(crate) fn withhold_body(head: &mut response::Parts, body: &Bytes) -> Bytes {
    head.headers.entry(CONTENT_LENGTH).or_insert(body.len().into());
    Bytes::new()
}
