//! The future of a limited request.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, mem, sync::Arc};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, Response, request::Parts};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::ResponseBody;
use super::admit::{AfterResponse, Answered};
use super::config::Config;
use super::counting::Counting;
use super::rules::{Matches, Rules};
use crate::limiter::Pending;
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
    /// Only the states that must wait for a backend are boxed.
    #[project = Projected]
    enum State<S, B, F, R> {
        Deciding {
            verdict: BoxFuture<'static, Result<(Parts, AfterResponse), Response<Bytes>>>,
            waiting: Option<Box<(S, B)>>,
        },
        Calling { #[pin] response: F, after: AfterResponse },
        Settling { counting: Box<Counting>, response: Option<Box<R>> },
        Refused { response: Response<Bytes> },
    }
}

impl<S: Service<Request<B>>, B> ResponseFuture<S, B> {
    pub(super) fn deciding(
        config: Arc<Config>,
        rules: Arc<Rules>,
        matches: Matches,
        pending: Pending,
        mut head: Parts,
        body: B,
        ready: S,
    ) -> Self {
        let verdict = Box::pin(async move {
            let checks = rules.checks(&matches);
            let statuses = config.limiter.finish(&checks, pending).await;
            let answered =
                Answered { rules: &rules, matches: &matches, checks: &checks, statuses: &statuses };
            match answered.admit(&config, &mut head) {
                Ok(after) => Ok((head, after)),
                Err(refusal) => Err(config.refuse(&refusal, &head)),
            }
        });
        Self { state: State::Deciding { verdict, waiting: Some(Box::new((ready, body))) } }
    }

    #[inline]
    pub(super) fn calling(response: S::Future, after: AfterResponse) -> Self {
        Self { state: State::Calling { response, after } }
    }

    pub(super) fn refused(response: Response<Bytes>) -> Self {
        Self { state: State::Refused { response } }
    }
}

impl<S, B, ResBody> Future for ResponseFuture<S, B>
where
    S: Service<Request<B>, Response = Response<ResBody>>,
{
    type Output = Result<Response<ResponseBody<ResBody>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.project().state;
        loop {
            let next = match state.as_mut().project() {
                Projected::Deciding { verdict, waiting } => match ready!(verdict.as_mut().poll(cx))
                {
                    Ok((head, after)) => {
                        let (mut service, body) = *waiting.take().expect("a state is left once");
                        let response = service.call(Request::from_parts(head, body));
                        State::Calling { response, after }
                    }
                    Err(response) => State::Refused { response },
                },
                Projected::Calling { response, after } => {
                    let mut response = ready!(response.poll(cx))?;
                    after.headers.add_to(response.headers_mut());
                    let Some(mut counting) = after.counting.take() else {
                        return Poll::Ready(Ok(response.map(ResponseBody::passing)));
                    };
                    let Some(status) = ResponseStatus::of(&response) else {
                        return Poll::Ready(Ok(
                            response.map(|body| ResponseBody::watching(body, counting))
                        ));
                    };
                    counting.settle(status);
                    State::Settling { counting, response: Some(Box::new(response)) }
                }
                Projected::Settling { counting, response } => {
                    ready!(counting.poll_settled(cx));
                    let response = response.take().expect("polled after completion");
                    return Poll::Ready(Ok(response.map(ResponseBody::passing)));
                }
                Projected::Refused { response } => {
                    return Poll::Ready(Ok(mem::take(response).map(ResponseBody::refusal)));
                }
            };
            state.set(next);
        }
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
