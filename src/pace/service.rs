//! The service that a layer wraps around a client.

use std::task::{Context, Poll};
use std::{pin::pin, sync::Arc};

use futures_util::future::BoxFuture;
use http::{Request, Response};
use tower_service::Service;

use super::client::InnerClient;
use super::turn::Turn;
use super::{BoxError, PaceLayer};
use crate::response;

/// The service that a [`PaceLayer`] makes.
///
/// It is always ready. When a call's turn comes, it readies a clone of the inner service, takes its
/// units, and is sent. It holds none of that service's capacity while it waits for its limits.
#[derive(Clone, Debug)]
pub struct Pace<S> {
    inner: S,
    layer: Arc<PaceLayer>,
}

impl<S> Pace<S> {
    pub(super) fn new(inner: S, layer: Arc<PaceLayer>) -> Self {
        Self { inner, layer }
    }

    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// The inner service, to change.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// The inner service, without its pacing.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

impl<S, B, ResBody> Service<Request<B>> for Pace<S>
where
    S: Service<Request<B>, Response = Response<ResBody>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<BoxError>,
    B: Send + 'static,
    ResBody: Send,
{
    type Response = Response<ResBody>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (inner, layer) = (self.inner.clone(), self.layer.clone());
        Box::pin(async move {
            let (mut head, body) = request.into_parts();
            let clock = layer.limiter.clock();
            let turn = Turn::new(layer.clone(), &head)?;
            let deadline = turn.grpc_deadline();
            let client = InnerClient::<S, B>::new(inner, clock, turn.spare_time());
            let call = client.watch(turn.wait(Some(&client)), deadline).await??;
            if let Some(deadline) = deadline {
                let left = deadline.saturating_sub(clock.steady_now());
                response::set_grpc_timeout(&mut head.headers, left.max(1));
            }

            // The future may hold a permit that the next call is waiting for. So it lives until the
            // response's pause is in force.
            let mut sent = pin!(client.into_ready().call(Request::from_parts(head, body)));
            let (head, body) = sent.as_mut().await.map_err(Into::into)?.into_parts();
            let mut response = Response::from_parts(head, ());
            call.hear(&response).await;
            call.hand_over(response.extensions_mut());
            Ok(response.map(|()| body))
        })
    }
}
