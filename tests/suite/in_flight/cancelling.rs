//! Every way of taking slots, dropped after every number of polls.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use axum::body::Body;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::BodyExt;
use tokio::task::yield_now;
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{Charge, Count, Limit, Limiter, MemoryBackend, PaceLayer, RateLimitLayer};
use tower_quota::{RedisBackend, RedisBuilder, Rule, key};

use crate::support::{Cluster, PATIENCE, Port, Relay, Server};
use crate::support::{named, patient, quota, seconds, until};

const KEYS: [&str; 2] = ["ada", "bob"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Hold,
    Reserve,
    Acquire,
    Layer,
    Pace,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Moment {
    AfterThePoll,
    /// What it waited for has come, and is never read.
    WhenNextWoken,
}

fn slots() -> Limit {
    named("slots", "1 in flight")
}

/// A whole request, which is pending at least once while it holds its slots.
async fn request(way: Way, limiter: &Limiter) {
    let charges = KEYS.map(|key| Charge::new(&slots(), key));
    let handler = service_fn(async |_| {
        yield_now().await;
        let chunks = stream::iter(["one", "two"].map(Ok::<_, Infallible>)).then(async |chunk| {
            yield_now().await;
            chunk
        });
        Ok::<_, Infallible>(Response::new(Body::from_stream(chunks)))
    });
    match way {
        Way::Hold => {
            let _hold = limiter.hold(&slots(), KEYS[0]).await.unwrap();
            yield_now().await;
        }
        Way::Reserve => {
            let _admission = limiter.reserve(charges).await.unwrap();
            yield_now().await;
        }
        Way::Acquire => {
            let _admission = limiter.acquire(charges, PATIENCE).await.unwrap();
            yield_now().await;
        }
        Way::Layer => {
            // The response waits for this rule's refund.
            let rate = Rule::new("rate", quota("1000/s"), key::constant(KEYS[1]));
            let layer =
                RateLimitLayer::builder(limiter.clone()).rule(rate.count(Count::failures())).rule(
                    Rule::new("slots", quota("1 in flight"), key::constant(KEYS[0]))
                        .max_wait(PATIENCE),
                );
            let service = layer.build().unwrap().layer(handler);
            let response = service.oneshot(Request::new(())).await.unwrap();
            assert_eq!(response.collect().await.unwrap().to_bytes(), "onetwo");
        }
        Way::Pace => {
            let pace = PaceLayer::new(limiter.clone(), slots()).key(key::constant(KEYS[0]));
            pace.layer(handler).oneshot(Request::new(())).await.unwrap();
        }
    }
}

/// Returns whether the future finished first.
async fn drop_after(polls: usize, moment: Moment, future: impl Future<Output = ()>) -> bool {
    let (mut future, mut left) = (pin!(future), polls);
    poll_fn(|cx| {
        if left == 0 {
            return Poll::Ready(false);
        }
        left -= 1;
        match future.as_mut().poll(cx) {
            Poll::Ready(()) => Poll::Ready(true),
            Poll::Pending if left == 0 && moment == Moment::AfterThePoll => Poll::Ready(false),
            Poll::Pending => Poll::Pending,
        }
    })
    .await
}

/// Takes the first key's slot until a request waits for it.
async fn stand_in_the_way(limiter: &Limiter) -> tokio::task::JoinHandle<()> {
    let (hold, limiter) = (limiter.hold(&slots(), KEYS[0]).await.unwrap(), limiter.clone());
    tokio::spawn(async move {
        while limiter.health().waiters() == 0 {
            tokio::time::sleep(seconds(0.001)).await;
        }
        drop(hold);
    })
}

/// The observer sees only what the backend counts.
async fn sweep(limiter: &Limiter, observer: &Limiter) {
    for way in [Way::Hold, Way::Reserve, Way::Acquire, Way::Layer, Way::Pace] {
        let may_wait = !matches!(way, Way::Hold | Way::Reserve);
        for moment in [Moment::AfterThePoll, Moment::WhenNextWoken] {
            for polls in 1.. {
                let obstacle = if may_wait { Some(stand_in_the_way(limiter).await) } else { None };
                let has_finished = drop_after(polls, moment, request(way, limiter)).await;
                if let Some(obstacle) = obstacle {
                    obstacle.abort();
                    drop(obstacle.await);
                }

                let case = format!("{way:?} is dropped after {polls} polls, {moment:?}");
                assert_eq!(limiter.health().waiters(), 0, "{case}");
                for key in KEYS {
                    let used = async || observer.usage(&slots(), key).await.unwrap().used();
                    until(&format!("the slot is free: {case}"), async || used().await == 0).await;
                }
                // An answer that was still on its way must not leave anything behind either.
                limiter.flush().await.unwrap();
                if has_finished {
                    assert!(polls > 1 + usize::from(may_wait), "{case}");
                    break;
                }
            }
        }
    }
    assert!(observer.reserve(KEYS.map(|key| Charge::new(&slots(), key))).await.is_ok());
}

/// No lease can run out, and hide a release that was lost.
async fn replica(backend: RedisBuilder) -> Limiter {
    patient(backend.prefix("cancelling").lease(seconds(3_600.0))).await
}

#[tokio::test]
async fn in_memory() {
    let limiter = Limiter::new(MemoryBackend::new());
    sweep(&limiter, &limiter).await;
}

#[tokio::test]
async fn on_a_distant_server() {
    let redis = Server::start();
    let relay = Relay::start(Port::free(), redis.port.number);
    relay.set_round_trip(seconds(0.002));
    let distant = replica(RedisBackend::builder(relay.port.url())).await;
    sweep(&distant, &replica(redis.backend()).await).await;
}

#[tokio::test]
async fn on_a_cluster() {
    let backend = || Cluster::shared().backend();
    sweep(&replica(backend()).await, &replica(backend()).await).await;
}
