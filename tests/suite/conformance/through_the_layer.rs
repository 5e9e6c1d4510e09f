//! What the layer must do the same way whether its backend answers at once or later.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::body::{Body, Bytes};
use futures_util::{future::join_all, stream};
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::sync::Semaphore;
use tower::{Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_quota::{Admission, Count, RateLimitLayer, Rule, key};

use super::{KEY, Rig, each_algorithm};
use crate::layer::{Tester, get, request, status_service};
use crate::support::{PATIENCE, limit, quota, seconds, until};

fn rule(text: &str) -> Rule {
    Rule::new("limit", quota(text), key::constant(KEY))
}

impl Rig {
    fn layer(&self, rule: Rule) -> RateLimitLayer {
        RateLimitLayer::builder(self.limiter.clone()).rule(rule).build().unwrap()
    }
}

/// Answers with a message, and then with the gRPC status that the path names, in trailers.
async fn grpc_stream(request: Request<Body>) -> Result<Response<Body>, Infallible> {
    let status = request.uri().path()[1..].parse().unwrap();
    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), status)]);
    let frames = [Frame::data(Bytes::from("message")), Frame::trailers(trailers)];
    let body = Body::new(StreamBody::new(stream::iter(frames.map(Ok::<_, Infallible>))));
    Ok(Response::builder().header("content-type", "application/grpc").body(body).unwrap())
}

on_every_backend! {
    async fn a_denied_request_never_reaches_the_inner_service(rig) {
        let calls = Arc::new(AtomicUsize::new(0));
        let counter = calls.clone();
        let inner = status_service().map_request(move |request| {
            counter.fetch_add(1, SeqCst);
            request
        });
        let service = rig.layer(rule("2/60s")).layer(inner);
        join_all((0..5).map(|_| service.clone().oneshot(get("/")))).await;
        assert_eq!(calls.load(SeqCst), 2);
    }

    async fn a_denial_leaks_no_permit(rig) {
        let limited = ServiceBuilder::new().concurrency_limit(1).buffer(1).concurrency_limit(1);
        let service = rig.layer(rule("1/60s")).layer(limited.service(status_service()));
        // Each clone stands for a connection that stays open.
        let mut connections = vec![service; 4];
        for (index, connection) in connections.iter_mut().enumerate() {
            let ready = tokio::time::timeout(PATIENCE, connection.ready()).await.expect("a leaked permit");
            let status = ready.unwrap().call(get("/")).await.unwrap().status();
            assert_eq!(status, if index == 0 { 200 } else { 429 });
        }
    }

    async fn rules_with_different_names_count_separately(rig) {
        let other = Rule::new("other", quota("1/60s"), key::constant(KEY));
        let layer = RateLimitLayer::builder(rig.limiter.clone()).rules([rule("1/60s"), other]).build().unwrap();
        assert_eq!(layer.statuses(&["/", "/"]).await, [200, 429]);
    }

    async fn counting_failures_refunds_successes_before_the_response(rig) {
        let layer = rig.layer(rule("2/1h").count(Count::failures()));
        let paths = ["/200", "/302", "/401", "/200", "/200", "/500", "/200"];
        assert_eq!(layer.statuses(&paths).await, [200, 302, 401, 200, 200, 500, 429]);
    }

    async fn counting_successes_or_by_predicate(rig) {
        let successes = rig.layer(rule("1/1h").count(Count::successes()));
        assert_eq!(successes.statuses(&["/404", "/500", "/200", "/404"]).await, [404, 500, 200, 429]);
        let teapots = rig.layer(rule("1/2h").count(Count::when(|status| status.http() == 418)));
        assert_eq!(teapots.statuses(&["/404", "/200", "/418", "/200"]).await, [404, 200, 418, 429]);
    }

    async fn parallel_guesses_slip_past_only_a_count_made_afterwards(rig) {
        for (text, count, let_in) in [("3/1h", Count::failures(), 3), ("3/2h", Count::failures().afterwards(), 10)] {
            let (gate, arrived) = (Arc::new(Semaphore::new(0)), Arc::new(AtomicUsize::new(0)));
            let slow = service_fn(|request| async {
                arrived.fetch_add(1, SeqCst);
                drop(gate.acquire().await);
                status_service().oneshot(request).await
            });
            let service = rig.layer(rule(text).count(count)).layer(slow);
            let guesses = join_all((0..10).map(|_| service.clone().oneshot(get("/401"))));
            let open = async {
                until("the guesses arrive", async || arrived.load(SeqCst) == let_in).await;
                gate.add_permits(1);
            };
            let (responses, ()) = tokio::join!(guesses, open);
            assert_eq!(responses.iter().flatten().filter(|it| it.status() == 401).count(), let_in);
            assert_eq!(rig.used(&limit(text)).await, let_in as u64);
            assert_eq!(service.oneshot(get("/200")).await.unwrap().status(), 429);
        }
    }

    async fn good_logins_at_once_leave_no_lockout_but_real_failures_do(rig) {
        for limit in each_algorithm("10/1h") {
            let (gate, arrived) = (Semaphore::new(0), AtomicUsize::new(0));
            let slow = service_fn(|request| async {
                arrived.fetch_add(1, SeqCst);
                drop(gate.acquire().await);
                status_service().oneshot(request).await
            });
            let logins = Rule::from_limit(limit, key::constant(KEY));
            let layer = rig.layer(logins.count(Count::failures()).lockout(seconds(14_400.0)));
            let held = join_all((0..10).map(|_| layer.layer(slow).oneshot(get("/200"))));
            let eleventh = async {
                until("ten have arrived", async || arrived.load(SeqCst) == 10).await;
                assert_eq!(layer.statuses(&["/200"]).await, [429]);
                gate.add_permits(1);
            };
            tokio::join!(held, eleventh);
            assert_eq!(layer.statuses(&["/200"]).await, [200]);

            assert_eq!(layer.statuses(&["/401"; 10]).await, [401; 10]);
            assert_eq!(layer.send(get("/200")).await.header("retry-after"), "14400");
        }
    }

    async fn a_meter_charges_a_stream_when_it_ends_or_is_cut(rig) {
        for (text, estimate) in [("100/1h", 0), ("100/2h", 50)] {
            let handler = service_fn(async |request: Request<Body>| {
                if request.uri().path() != "/" {
                    return status_service().oneshot(request).await;
                }
                let mut meter = request.extensions().get::<Admission>().unwrap().take_meter("limit").unwrap();
                let chunks = (0..4).map(move |_| (meter.add(20), Ok::<_, Infallible>("chunk")).1);
                Ok(Response::new(Body::from_stream(stream::iter(chunks))))
            });
            let service = rig.layer(rule(text).cost_from(move |_| estimate).metered()).layer(handler);
            let is_used = async |used| until("it settles", async || rig.used(&limit(text)).await == used).await;

            assert_eq!(service.clone().oneshot(get("/401")).await.unwrap().status(), 401);
            assert_eq!(rig.used(&limit(text)).await, 0, "it never reached the handler");

            let mut cut = service.clone().oneshot(get("/")).await.unwrap().into_body();
            cut.frame().await.unwrap().unwrap();
            assert_eq!(rig.used(&limit(text)).await, estimate);
            drop(cut);
            is_used(20).await;

            service.clone().oneshot(get("/")).await.unwrap().into_body().collect().await.unwrap();
            is_used(100).await;
            assert_eq!(service.oneshot(get("/")).await.unwrap().status(), 429);
        }
    }

    async fn one_rule_can_be_reset_alone(rig) {
        let everyone = Rule::new("everyone", quota("9/1h"), key::constant("all"));
        let layer = RateLimitLayer::builder(rig.limiter.clone()).rules([rule("1/1h"), everyone]).build().unwrap();
        let head = get("/").into_parts().0;
        assert_eq!(layer.statuses(&["/", "/"]).await, [200, 429]);
        layer.reset_rule("limit", &head).await.unwrap();
        let explained = layer.explain(&head).await.unwrap();
        assert_eq!([0, 1].map(|rule| explained.outcomes()[rule].used()), [0, 1]);
        let error = layer.reset_rule("limt", &head).await.unwrap_err().to_string();
        assert!(error.contains(r#""limt""#) && error.contains("limit, everyone"), "{error}");
    }

    async fn a_client_that_disconnects_stays_charged(rig) {
        for (text, count) in [("3/1h", Count::failures()), ("3/2h", Count::failures().afterwards())] {
            let arrived = Semaphore::new(0);
            let hang = service_fn(|_| async {
                arrived.add_permits(1);
                std::future::pending::<Result<Response<Body>, Infallible>>().await
            });
            tokio::select! {
                _ = rig.layer(rule(text).count(count)).layer(hang).oneshot(get("/")) => panic!("answered"),
                _ = arrived.acquire() => {}
            }
            until("it is charged", async || rig.used(&limit(text)).await == 1).await;
        }
    }

    async fn a_grpc_status_in_trailers_is_counted_before_it_is_sent(rig) {
        let service = rig.layer(rule("5/1h").count(Count::failures())).layer(service_fn(grpc_stream));
        for (status, used) in [("0", 0), ("16", 1), ("0", 1)] {
            let response = service.clone().oneshot(get(&format!("/{status}"))).await.unwrap();
            let body = response.into_body().collect().await.unwrap();
            assert_eq!(body.trailers().unwrap()["grpc-status"], status);
            assert_eq!(body.to_bytes(), "message");
            assert_eq!(rig.used(&limit("5/1h")).await, used);
        }
    }

    async fn a_handler_reads_the_decision_and_settles(rig) {
        let handler = service_fn(async |request: Request<Body>| {
            let admission = request.extensions().get::<Admission>().unwrap();
            assert_eq!(admission.decision().remaining(), Some(60));
            admission.take_receipt("limit").unwrap().settle(7).await.unwrap();
            status_service().oneshot(request).await
        });
        let layer = rig.layer(rule("100/1h").cost_from(|_| 40).count(Count::failures()).with_receipt());
        assert_eq!(layer.layer(handler).oneshot(get("/")).await.unwrap().status(), 200);
        assert_eq!(rig.used(&limit("100/1h")).await, 7);
    }

    async fn replacing_the_rules_keeps_the_counters(rig) {
        let layer = rig.layer(rule("2/1h"));
        let running = layer.clone();
        assert_eq!(running.statuses(&["/", "/", "/"]).await, [200, 200, 429]);
        layer.replace_rules([]).unwrap();
        assert_eq!(running.statuses(&["/"]).await, [200]);
        layer.replace_rules([rule("3/1h")]).unwrap();
        assert!(layer.replace_rules([rule("9/1h"), rule("9/1h")]).is_err());
        assert_eq!(running.statuses(&["/", "/"]).await, [200, 429]);
    }

    async fn a_request_can_be_explained_and_reset(rig) {
        let layer = rig.layer(rule("1/1h").lockout(seconds(7_200.0)));
        let head = request("/", &[]).into_parts().0;
        assert_eq!(layer.explain(&head).await.unwrap().remaining(), Some(1));
        assert_eq!(layer.statuses(&["/", "/"]).await, [200, 429]);

        let explained = layer.explain(&head).await.unwrap();
        let outcome = explained.outcome("limit").unwrap();
        assert_eq!(outcome.key_id(), tower_quota::Key::from(KEY).id());
        assert_eq!((outcome.quota(), outcome.used()), (quota("1/1h"), 1));
        assert_eq!(outcome.locked_for(), Some(seconds(7_200.0)));

        layer.reset(&head).await.unwrap();
        assert_eq!(layer.statuses(&["/"]).await, [200]);
    }
}
