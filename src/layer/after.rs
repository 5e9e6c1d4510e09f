//! What is left to do when the inner service has answered an admitted request.

use std::sync::Arc;

use bytes::Bytes;
use http::{Method, Response, StatusCode, request::Parts};

use super::counting::Counting;
use crate::decision::Decision;
use crate::limiter::Hold;
use crate::response::{QuotaHeaders, Renderer, Reported, withhold_body};

/// This is kept in the response's future, which axum copies into a box. So whatever few requests need is
/// boxed, to keep that copy small.
pub(super) struct AfterResponse {
    pub(super) headers: QuotaHeaders,
    /// The layer's renderer, if that has hooks.
    renderer: Option<Arc<Renderer>>,
    extras: Option<Box<Extras>>,
    is_head_request: bool,
}

#[derive(Default)]
pub(super) struct Extras {
    /// For the hook that renders a denial from its request, in case the handler returns one.
    request: Option<Parts>,
    /// For the hook that writes headers.
    pub(super) decision: Option<Decision>,
    pub(super) counting: Option<Box<Counting>>,
    pub(super) hold: Option<Hold>,
}

/// A response whose head is final.
pub(super) struct Finished<B> {
    pub(super) response: Response<B>,
    /// A body to send in place of the response's own.
    pub(super) new_body: Option<Bytes>,
    pub(super) hold: Option<Hold>,
}

impl AfterResponse {
    #[inline]
    pub(super) fn new(renderer: &Arc<Renderer>, request: &Parts) -> Self {
        Self {
            headers: QuotaHeaders::empty(renderer.style),
            renderer: renderer.has_hooks().then(|| renderer.clone()),
            extras: renderer.denial_response.is_some().then(|| Extras::with_request(request)),
            is_head_request: request.method == Method::HEAD,
        }
    }

    pub(super) fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    /// Whether the response needs only [`add_headers`](Self::add_headers).
    #[inline]
    pub(super) fn needs_only_headers<B>(&self, response: &Response<B>) -> bool {
        self.extras.is_none() && response.extensions().is_empty()
    }

    #[inline]
    pub(super) fn add_headers<B>(&self, mut response: Response<B>) -> Response<B> {
        let is_refusal = response.status() == StatusCode::TOO_MANY_REQUESTS;
        self.headers.add_to(response.headers_mut(), is_refusal);
        response
    }

    /// Renders what the handler reports, and adds the headers. Also returns the rules that count by the
    /// response.
    #[inline(never)]
    pub(super) fn finish<B>(
        &mut self,
        response: Response<B>,
    ) -> (Finished<B>, Option<Box<Counting>>) {
        let Extras { request, decision, counting, hold } =
            self.extras.take().map(|extras| *extras).unwrap_or_default();
        let default = Renderer::without_hooks(self.headers.style);
        let renderer = self.renderer.as_deref().unwrap_or(&default);

        let (mut head, body) = response.into_parts();
        if let Some(decision) = &decision {
            renderer.add_own_headers(decision, &mut head.headers);
        }
        let Reported { refusal, decisions } = Reported::take(&mut head.extensions);
        let is_refusal = refusal.is_some() || head.status == StatusCode::TOO_MANY_REQUESTS;
        let new_body = refusal.and_then(|it| renderer.restyle(&it, request.as_ref(), &mut head));
        let new_body = match new_body {
            Some(body) if self.is_head_request => Some(withhold_body(&mut head, &body)),
            body => body,
        };
        decisions.iter().for_each(|decision| renderer.add_headers(decision, &mut head.headers));
        self.headers.add_to(&mut head.headers, is_refusal);
        (Finished { response: Response::from_parts(head, body), new_body, hold }, counting)
    }
}

impl Extras {
    fn with_request(request: &Parts) -> Box<Self> {
        Box::new(Self { request: Some(request.clone()), ..Self::default() })
    }
}
