//! The layer, called as a service with no socket.

mod grpc;
mod headers;
mod mistakes;
mod pitfalls;
mod rendering;
mod responses;
mod routes;
mod rules;
mod several_rules;

use std::convert::Infallible;

use axum::body::Body;
use http::{Request, Response};
use tower::util::BoxCloneSyncService;
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{
    Limiter, ManualClock, MemoryBackend, RateLimitLayer, RateLimitLayerBuilder, Rule, key,
};

use crate::support::{Reply, quota};

pub(crate) fn request(path: &str, headers: &[(&str, &str)]) -> Request<Body> {
    let request = headers.iter().fold(Request::get(path), |request, (n, v)| request.header(*n, *v));
    request.body(Body::empty()).unwrap()
}

pub(crate) fn get(path: &str) -> Request<Body> {
    request(path, &[])
}

/// Answers `/404` with 404, and any path that is not a status with 200.
pub(crate) fn status_service() -> BoxCloneSyncService<Request<Body>, Response<Body>, Infallible> {
    BoxCloneSyncService::new(service_fn(async |request: Request<Body>| {
        let status: u16 = request.uri().path()[1..].parse().unwrap_or(200);
        Ok(Response::builder().status(status).body(Body::empty()).unwrap())
    }))
}

pub(crate) trait Tester {
    async fn send(&self, request: Request<Body>) -> Reply;

    async fn statuses(&self, paths: &[&str]) -> Vec<u16> {
        let mut statuses = Vec::new();
        for path in paths {
            statuses.push(self.send(get(path)).await.status);
        }
        statuses
    }
}

impl Tester for RateLimitLayer {
    async fn send(&self, request: Request<Body>) -> Reply {
        Reply::read(self.layer(status_service()).oneshot(request).await.unwrap()).await
    }
}

/// The Unix time at which a manual clock starts.
const START: u64 = 1_893_456_000;

/// On a clock that stands still.
fn builder() -> RateLimitLayerBuilder {
    RateLimitLayer::builder(Limiter::new(MemoryBackend::new().clock(ManualClock::new())))
}

fn global(name: &str, text: &str) -> Rule {
    Rule::new(name, quota(text), key::constant("all"))
}

fn layer(rule: Rule) -> RateLimitLayer {
    builder().rule(rule).build().unwrap()
}

/// The reply to the second of two equal requests.
async fn second(layer: &RateLimitLayer, headers: &[(&str, &str)]) -> Reply {
    layer.send(request("/", headers)).await;
    layer.send(request("/", headers)).await
}
