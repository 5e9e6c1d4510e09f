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
use super::gate::{Epilogue, Gate, Plan};
use super::tally::Tally;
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
            verdict: BoxFuture<'static, Result<(Parts, Epilogue), Response<Bytes>>>,
            waiting: Option<Box<(S, B)>>,
        },
        Calling { #[pin] response: F, epilogue: Epilogue },
        Settling { tally: Box<Tally>, response: Option<Box<R>> },
        Refused { response: Response<Bytes> },
    }
}

impl<S: Service<Request<B>>, B> ResponseFuture<S, B> {
    pub(super) fn deciding(
        gate: Arc<Gate>,
        mut plan: Plan,
        mut head: Parts,
        body: B,
        ready: S,
    ) -> Self {
        let verdict = Box::pin(async move {
            let at = gate.limiter.decide(&mut plan.outcomes).await;
            match gate.conclude(&mut plan, at, &mut head) {
                Ok(epilogue) => Ok((head, epilogue)),
                Err(refusal) => Err(gate.refuse(&refusal, &head)),
            }
        });
        Self { state: State::Deciding { verdict, waiting: Some(Box::new((ready, body))) } }
    }

    #[inline]
    pub(super) fn calling(response: S::Future, epilogue: Epilogue) -> Self {
        Self { state: State::Calling { response, epilogue } }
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
                    Ok((head, epilogue)) => {
                        let (mut service, body) = *waiting.take().expect("a state is left once");
                        let response = service.call(Request::from_parts(head, body));
                        State::Calling { response, epilogue }
                    }
                    Err(response) => State::Refused { response },
                },
                Projected::Calling { response, epilogue } => {
                    let mut response = ready!(response.poll(cx))?;
                    epilogue.headers.add_to(response.headers_mut());
                    let Some(mut tally) = epilogue.tally.take() else {
                        return Poll::Ready(Ok(response.map(ResponseBody::passing)));
                    };
                    let Some(status) = ResponseStatus::of(&response) else {
                        return Poll::Ready(Ok(
                            response.map(|body| ResponseBody::watching(body, tally))
                        ));
                    };
                    tally.settle(status);
                    State::Settling { tally, response: Some(Box::new(response)) }
                }
                Projected::Settling { tally, response } => {
                    ready!(tally.poll_settled(cx));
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
