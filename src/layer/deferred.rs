//! A request whose decision takes time.

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use tower_service::Service;

use super::after::AfterResponse;
use super::decide::Deciding;

pub(super) struct Deferred<S, B> {
    deciding: Deciding,
    /// From when it is admitted until the service is ready.
    admitted: Option<(Parts, AfterResponse)>,
    body: Option<B>,
    service: S,
    is_ready: bool,
    /// A clone that holds no permit, to take the ready one's place if the request has to wait.
    spare: Option<S>,
}

/// The inner service's future, or the refusal.
type Called<F> = Result<(F, AfterResponse), Response<Bytes>>;

impl<S: Service<Request<B>>, B> Deferred<S, B> {
    pub(super) fn new(deciding: Deciding, ready: S, spare: Option<S>, body: B) -> Self {
        Self { deciding, admitted: None, body: Some(body), service: ready, is_ready: true, spare }
    }

    pub(super) fn poll_call(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Called<S::Future>, S::Error>> {
        if self.admitted.is_none() {
            match self.deciding.as_mut().poll(cx) {
                Poll::Ready(Ok(admitted)) => self.admitted = Some(admitted),
                Poll::Ready(Err(refusal)) => return Poll::Ready(Ok(Err(refusal))),
                Poll::Pending => {
                    if let Some(spare) = self.spare.take() {
                        (self.service, self.is_ready) = (spare, false);
                    }
                    return Poll::Pending;
                }
            }
        }
        if !self.is_ready {
            ready!(self.service.poll_ready(cx))?;
        }
        let parts = self.admitted.take().zip(self.body.take());
        let ((head, after), body) = parts.expect("a request is sent once");
        Poll::Ready(Ok(Ok((self.service.call(Request::from_parts(head, body)), after))))
    }
}
