//! The service that a layer wraps around another.

use std::task::{Context, Poll};
use std::{mem, sync::Arc};

use http::{Request, Response, request::Parts};
use tower_service::Service;

use super::after::AfterResponse;
use super::config::Config;
use super::decide::{self, Stop};
use super::deferred::Deferred;
use super::{ResponseBody, ResponseFuture};

/// The service that a [`RateLimitLayer`](super::RateLimitLayer) makes.
///
/// It never calls the inner service for a refused request, and leaves its error type unchanged.
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    inner: S,
    config: Arc<Config>,
}

impl<S> RateLimit<S> {
    pub(super) fn new(inner: S, config: Arc<Config>) -> Self {
        Self { inner, config }
    }

    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// The inner service, to change.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// The inner service, without its limits.
    pub fn into_inner(self) -> S {
        self.inner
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
        let mut after = AfterResponse::new(&self.config.renderer, &head);
        match decide::at_once(&self.config, &mut head, &mut after) {
            Ok(()) => {
                ResponseFuture::calling(self.inner.call(Request::from_parts(head, body)), after)
            }
            Err(stop) => self.stop(stop, head, body),
        }
    }
}

impl<S: Clone> RateLimit<S> {
    #[inline(never)]
    fn stop<B>(&mut self, stop: Stop, head: Parts, body: B) -> ResponseFuture<S, B>
    where
        S: Service<Request<B>>,
    {
        let ready = take_ready(&mut self.inner);
        match stop {
            Stop::Refused(refusal) => {
                ResponseFuture::refused(self.config.renderer.refuse(&refusal, &head))
            }
            Stop::Undecided(undecided) => {
                let spare = undecided.may_wait().then(|| self.inner.clone());
                let deciding = undecided.decide(self.config.clone(), head);
                ResponseFuture::deferred(Deferred::new(deciding, ready, spare, body))
            }
        }
    }
}

/// The instance that was polled ready may hold a permit, so it must be called or dropped.
fn take_ready<S: Clone>(service: &mut S) -> S {
    let fresh = service.clone();
    mem::replace(service, fresh)
}

/// So that one gRPC service can be limited and still be added to a tonic server.
#[cfg(feature = "tonic")]
impl<S: tonic::server::NamedService> tonic::server::NamedService for RateLimit<S> {
    const NAME: &'static str = S::NAME;
}
