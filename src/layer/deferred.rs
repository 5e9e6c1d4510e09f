//! A request whose decision takes time.

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{Request, Response};
use tower_service::Service;

use super::after::AfterResponse;
use super::screen::Deciding;

pub(super) struct Deferred<S, B> {
    deciding: Deciding,
    /// The instance that was polled ready.
    service: S,
    body: Option<B>,
}

/// The inner service's future, or the refusal.
type Called<F> = Result<(F, AfterResponse), Response<Bytes>>;

impl<S: Service<Request<B>>, B> Deferred<S, B> {
    pub(super) fn new(deciding: Deciding, service: S, body: B) -> Self {
        Self { deciding, service, body: Some(body) }
    }

    pub(super) fn poll_call(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Called<S::Future>, S::Error>> {
        let call = |(head, after)| {
            let body = self.body.take().expect("a request is sent once");
            (self.service.call(Request::from_parts(head, body)), after)
        };
        Poll::Ready(Ok(ready!(self.deciding.as_mut().poll(cx)).map(call)))
    }
}
