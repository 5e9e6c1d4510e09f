//! The future of a limited request.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, mem};

use bytes::Bytes;
use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::ResponseBody;
use super::after::{AfterResponse, Finished};
use super::counting::Counting;
use super::deferred::Deferred;
use crate::limiter::Hold;
use crate::response::ResponseStatus;

pin_project! {
    /// The response future of [`RateLimit`](super::RateLimit).
    pub struct ResponseFuture<S, B>
    where
        S: Service<Request<B>>,
    {
        #[pin]
        state: State<S, B, S::Future, S::Response>,
    }
}

pin_project! {
    /// Most requests only ever call. The other states are boxed, to keep this small.
    #[project = Projected]
    enum State<S, B, F, R> {
        Deferred { request: Box<Deferred<S, B>> },
        Calling { #[pin] response: F, after: AfterResponse },
        Settling { counting: Box<Counting>, response: Option<Box<R>>, new_body: Option<Bytes>, hold: Option<Hold> },
        Refused { response: Box<Response<Bytes>> },
    }
}

impl<S: Service<Request<B>>, B> ResponseFuture<S, B> {
    pub(super) fn deferred(request: Deferred<S, B>) -> Self {
        Self { state: State::Deferred { request: Box::new(request) } }
    }

    #[inline]
    pub(super) fn calling(response: S::Future, after: AfterResponse) -> Self {
        Self { state: State::Calling { response, after } }
    }

    pub(super) fn refused(response: Response<Bytes>) -> Self {
        Self { state: State::Refused { response: Box::new(response) } }
    }
}

impl<S, B, ResBody> Future for ResponseFuture<S, B>
where
    S: Service<Request<B>, Response = Response<ResBody>>,
{
    type Output = Result<Response<ResponseBody<ResBody>>, S::Error>;

    /// Only what most requests need is here, so that it is small enough to be inlined.
    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Projected::Calling { response, after } = self.as_mut().project().state.project() else {
            return self.poll_other_states(cx);
        };
        let response = ready!(response.poll(cx))?;
        if after.needs_only_headers(&response) {
            // Apart, so that a response which gains no header is copied once and not twice.
            if after.headers.is_empty() {
                return Poll::Ready(Ok(response.map(ResponseBody::passing)));
            }
            return Poll::Ready(Ok(after.add_headers(response.map(ResponseBody::passing))));
        }
        let (finished, counting) = after.finish(response);
        self.count(finished, counting, cx)
    }
}

impl<S, B, ResBody> ResponseFuture<S, B>
where
    S: Service<Request<B>, Response = Response<ResBody>>,
{
    #[inline(never)]
    fn count(
        mut self: Pin<&mut Self>,
        Finished { response, new_body, hold }: Finished<ResBody>,
        counting: Option<Box<Counting>>,
        cx: &mut Context<'_>,
    ) -> Poll<<Self as Future>::Output> {
        let Some(mut counting) = counting else {
            return Poll::Ready(Ok(with_body(response, new_body, hold)));
        };
        let Some(status) = ResponseStatus::of(&response) else {
            return Poll::Ready(Ok(
                response.map(|body| ResponseBody::watching(body, Some(counting), hold))
            ));
        };
        counting.settle(status);
        let response = Some(Box::new(response));
        self.as_mut().project().state.set(State::Settling { counting, response, new_body, hold });
        self.poll_other_states(cx)
    }

    #[inline(never)]
    fn poll_other_states(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<<Self as Future>::Output> {
        let mut state = self.as_mut().project().state;
        match state.as_mut().project() {
            Projected::Deferred { request } => match ready!(request.poll_call(cx))? {
                Ok((response, after)) => state.set(State::Calling { response, after }),
                Err(refusal) => return Poll::Ready(Ok(refusal.map(ResponseBody::refusal))),
            },
            Projected::Calling { .. } => {}
            Projected::Settling { counting, response, new_body, hold } => {
                ready!(counting.poll_settled(cx));
                let response = response.take().expect("polled after completion");
                return Poll::Ready(Ok(with_body(*response, new_body.take(), hold.take())));
            }
            Projected::Refused { response } => {
                return Poll::Ready(Ok(mem::take(&mut **response).map(ResponseBody::refusal)));
            }
        }
        self.poll(cx)
    }
}

fn with_body<B>(
    response: Response<B>,
    new_body: Option<Bytes>,
    hold: Option<Hold>,
) -> Response<ResponseBody<B>> {
    response.map(|body| match (new_body, hold) {
        (Some(new_body), _) => ResponseBody::refusal(new_body),
        (None, None) => ResponseBody::passing(body),
        (None, hold) => ResponseBody::watching(body, None, hold),
    })
}

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
