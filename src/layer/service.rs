//! The service that a layer wraps around another.

use std::task::{Context, Poll};
use std::{mem, sync::Arc};

use http::{Request, Response};
use tower_service::Service;

use super::gate::{Epilogue, Gate, Plan};
use super::{ResponseBody, ResponseFuture};

/// The service that a [`RateLimitLayer`](super::RateLimitLayer) makes.
///
/// It never calls the inner service for a refused request, and leaves its error type unchanged.
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    inner: S,
    gate: Arc<Gate>,
}

impl<S> RateLimit<S> {
    pub(super) fn new(inner: S, gate: Arc<Gate>) -> Self {
        Self { inner, gate }
    }

    /// The instance that was polled ready may hold a permit, so it must be called or dropped.
    fn take_ready(&mut self) -> S
    where
        S: Clone,
    {
        let fresh = self.inner.clone();
        mem::replace(&mut self.inner, fresh)
    }
}

impl<S, B, ResBody> Service<Request<B>> for RateLimit<S>
where
    S: Service<Request<B>, Response = Response<ResBody>> + Clone,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, B>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (mut head, body) = request.into_parts();
        let mut plan = Plan::default();
        let verdict = match self.gate.plan(&head, &mut plan) {
            Err(refusal) => Err(refusal),
            Ok(()) if plan.outcomes.is_empty() => Ok(Epilogue::default()),
            Ok(()) => match self.gate.limiter.decide_at_once(&mut plan.outcomes) {
                Some(at) => self.gate.conclude(&mut plan, at, &mut head),
                None => {
                    return ResponseFuture::deciding(
                        self.gate.clone(),
                        plan,
                        head,
                        body,
                        self.take_ready(),
                    );
                }
            },
        };
        match verdict {
            Ok(epilogue) => {
                ResponseFuture::calling(self.inner.call(Request::from_parts(head, body)), epilogue)
            }
            Err(refusal) => {
                drop(self.take_ready());
                ResponseFuture::refused(self.gate.refuse(&refusal, &head))
            }
        }
    }
}

/// So that one gRPC service can be limited and still be added to a tonic server.
#[cfg(feature = "tonic")]
impl<S: tonic::server::NamedService> tonic::server::NamedService for RateLimit<S> {
    const NAME: &'static str = S::NAME;
}
