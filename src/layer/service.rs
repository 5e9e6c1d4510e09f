//! The service that a layer wraps around another.

use std::task::{Context, Poll};
use std::{mem, sync::Arc};

use http::{Request, Response};
use tower_service::Service;

use super::admit::{AfterResponse, Answered};
use super::config::Config;
use super::rules::Matches;
use super::{ResponseBody, ResponseFuture};
use crate::counter::Statuses;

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
        let Self { inner, config } = self;
        let (rules, mut matches) = (config.rules.load(), Matches::new());
        let verdict = match config.find_matches(&rules, &head, &mut matches) {
            Err(refusal) => Err(refusal),
            Ok(()) if matches.is_empty() => Ok(AfterResponse::default()),
            Ok(()) => {
                let (checks, mut statuses) = (rules.checks(&matches), Statuses::new());
                if let Some(pending) = config.limiter.start(&checks, &mut statuses) {
                    drop(checks);
                    let (config, rules, ready) = (config.clone(), rules.clone(), take_ready(inner));
                    return ResponseFuture::deciding(
                        config, rules, matches, pending, head, body, ready,
                    );
                }
                Answered { rules: &rules, matches: &matches, checks: &checks, statuses: &statuses }
                    .admit(config, &mut head)
            }
        };
        match verdict {
            Ok(after) => {
                ResponseFuture::calling(inner.call(Request::from_parts(head, body)), after)
            }
            Err(refusal) => {
                drop(take_ready(inner));
                ResponseFuture::refused(config.refuse(&refusal, &head))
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
