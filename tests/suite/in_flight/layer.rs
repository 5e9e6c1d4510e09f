use std::convert::Infallible;
use std::time::{Duration, Instant};

use axum::{Extension, Router, body::Body, routing::get};
use futures_util::{FutureExt, StreamExt, stream};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{Count, HeaderStyle, Hold, Limiter, MemoryBackend, PaceLayer, Quota};
use tower_quota::{RateLimitLayer, Rule, key};

use crate::support::{Example, Server, limit, until};

fn rule() -> Rule {
    Rule::new("streams", Quota::in_flight(1), key::constant("all"))
}

fn layer(rule: Rule, style: HeaderStyle) -> RateLimitLayer {
    let builder = RateLimitLayer::builder(Limiter::new(MemoryBackend::new()));
    builder.rule(rule).headers(style).build().unwrap()
}

fn app(layer: RateLimitLayer) -> Router {
    let chunk = || stream::iter([Ok::<_, &str>("chunk")]);
    let keep = async |Extension(hold): Extension<Hold>| (Extension(hold), "kept");
    let panics = async || -> &'static str { panic!("as this test intends") };
    Router::new()
        .route("/", get("ok"))
        .route("/endless", get(async move || Body::from_stream(chunk().chain(stream::pending()))))
        .route(
            "/broken",
            get(async move || Body::from_stream(chunk().chain(stream::iter([Err("cut")])))),
        )
        .route("/silent", get(std::future::pending::<()>))
        .route("/panic", get(panics))
        .route("/keep", get(keep))
        .route("/echo", get(echo))
        .layer(layer)
}

async fn call(app: &Router, path: &str) -> Response<Body> {
    app.clone().oneshot(Request::get(path).body(Body::empty()).unwrap()).await.unwrap()
}

async fn is_free(app: &Router) -> bool {
    call(app, "/").await.status() == 200
}

#[tokio::test]
async fn a_slot_lasts_as_long_as_the_body_however_the_rule_counts() {
    for rule in [rule(), rule().count(Count::failures()), rule().metered()] {
        let app = app(layer(rule, HeaderStyle::default()));
        let mut endless = call(&app, "/endless").await.into_body();
        endless.frame().await.unwrap().unwrap();
        assert!(!is_free(&app).await);
        drop(endless);

        let mut whole = call(&app, "/").await.into_body();
        assert!(!is_free(&app).await);
        whole.frame().await.unwrap().unwrap();
        assert!(is_free(&app).await, "though the body is not yet dropped");

        let mut broken = call(&app, "/broken").await.into_body();
        broken.frame().await.unwrap().unwrap();
        assert!(!is_free(&app).await);
        broken.frame().await.unwrap().unwrap_err();
        assert!(is_free(&app).await);
    }
}

#[tokio::test]
async fn a_time_out_or_a_panic_frees_the_slot() {
    let app = app(layer(rule(), HeaderStyle::default()));
    let mut silent = Box::pin(call(&app, "/silent"));
    assert!(silent.as_mut().now_or_never().is_none() && !is_free(&app).await);
    assert!(tokio::time::timeout(Duration::from_millis(1), silent).await.is_err());
    assert!(is_free(&app).await);

    let panicking = app.clone();
    assert!(tokio::spawn(async move { call(&panicking, "/panic").await }).await.is_err());
    assert!(is_free(&app).await);
}

#[tokio::test]
async fn a_handler_keeps_the_slots_of_every_layer_past_its_response() {
    let outer = layer(rule(), HeaderStyle::default());
    let app = app(layer(rule(), HeaderStyle::default())).layer(outer.clone());
    let hold = call(&app, "/keep").await.extensions_mut().remove::<Hold>().unwrap();
    let (head, ()) = Request::new(()).into_parts();
    assert_eq!(outer.explain(&head).await.unwrap().outcomes()[0].used(), 1);
    outer.reset(&head).await.unwrap();
    assert!(!is_free(&app).await, "the inner layer's is held too");
    drop(hold);
    assert!(is_free(&app).await);
}

/// Takes over the connection, as a WebSocket does, and echoes what comes.
async fn echo(Extension(hold): Extension<Hold>, request: Request<Body>) -> Response<Body> {
    tokio::spawn(async move {
        let _hold = hold;
        let socket = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
        let (mut from, mut to) = tokio::io::split(socket);
        tokio::io::copy(&mut from, &mut to).await
    });
    let response = Response::builder().status(101).header("connection", "upgrade");
    response.header("upgrade", "echo").body(Body::empty()).unwrap()
}

#[tokio::test]
async fn an_upgraded_connection_keeps_its_slot_until_it_closes() {
    let app = app(layer(rule(), HeaderStyle::default()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut socket = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    tokio::spawn(axum::serve(listener, app.clone()).into_future());

    let request =
        "GET /echo HTTP/1.1\r\nhost: test\r\nconnection: upgrade\r\nupgrade: echo\r\n\r\n";
    socket.write_all(request.as_bytes()).await.unwrap();
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(socket.read_u8().await.unwrap());
    }
    assert!(head.starts_with(b"HTTP/1.1 101"));
    // An echo shows that HTTP is done with the connection, and with the response.
    socket.write_u8(7).await.unwrap();
    assert_eq!(socket.read_u8().await.unwrap(), 7);
    assert!(!is_free(&app).await);

    drop(socket);
    until("the slot is free", async || is_free(&app).await).await;
}

#[tokio::test]
async fn a_grpc_call_holds_its_slot_until_its_trailers_or_its_clients_leaving() {
    use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

    let (_reporter, health) = tonic_health::server::health_reporter();
    let mut client = HealthClient::new(layer(rule(), HeaderStyle::default()).layer(health));
    let mut watching = client.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    watching.message().await.unwrap();
    let refusal = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!(refusal.code(), tonic::Code::ResourceExhausted);
    drop(watching);
    for _ in 0..2 {
        client.check(HealthCheckRequest::default()).await.unwrap();
    }
}

#[tokio::test]
async fn no_header_invents_a_reset() {
    let policy = r#"ratelimit-policy: "streams";q=1;qu="concurrent-requests""#;
    let x = ["x-ratelimit-limit: 1", "x-ratelimit-remaining: 0"];
    for (style, expected) in [
        (HeaderStyle::XRateLimit, x),
        (HeaderStyle::XRateLimitRelative, x),
        (HeaderStyle::Draft6, ["ratelimit-limit: 1", "ratelimit-remaining: 0"]),
        (HeaderStyle::Draft11, [policy, r#"ratelimit: "streams";r=0"#]),
        (HeaderStyle::Draft12, [policy, r#"ratelimit: "streams";a=0"#]),
    ] {
        let app = app(layer(rule(), style));
        let (admitted, denied) = (call(&app, "/endless").await, call(&app, "/").await);
        assert_eq!(denied.headers()["retry-after"], "1");
        for response in [admitted, denied] {
            let lines = response
                .headers()
                .iter()
                .map(|(name, it)| format!("{name}: {}", it.to_str().unwrap()));
            assert_eq!(
                lines.filter(|line| line.contains("ratelimit")).collect::<Vec<_>>(),
                expected
            );
        }
    }
}

#[tokio::test]
async fn a_paced_call_holds_its_slot_with_its_response() {
    let pace = PaceLayer::new(Limiter::new(MemoryBackend::new()), limit("1 in flight"));
    let upstream = service_fn(|_| std::future::ready(Ok::<_, Infallible>(Response::new(()))));
    let client = pace.max_wait(Duration::ZERO).layer(upstream);
    let response = client.clone().oneshot(Request::new(())).await.unwrap();
    assert!(client.clone().oneshot(Request::new(())).await.is_err());
    drop(response);
    assert!(client.oneshot(Request::new(())).await.is_ok());
}

/// Returns once the stream's first chunk has come.
pub(super) async fn open_stream(playground: &Example) -> TcpStream {
    let mut socket = TcpStream::connect(&playground.address).await.unwrap();
    socket.write_all(b"GET /stream/600000 HTTP/1.1\r\nhost: test\r\n\r\n").await.unwrap();
    let mut reply = Vec::new();
    while !reply.windows(3).any(|it| it == b"ok\n") {
        assert!(socket.read_buf(&mut reply).await.unwrap() > 0);
        assert!(reply.starts_with(b"HTTP/1.1 200"), "{}", String::from_utf8_lossy(&reply));
    }
    socket
}

#[tokio::test]
async fn a_client_that_cuts_a_stream_frees_its_slot_on_every_replica() {
    let redis = Server::start();
    let flags = format!("--quota 1-in-flight --lease 1h --redis {}", redis.url());
    let (one, other) = (Example::playground(&flags), Example::playground(&flags));
    let stream = open_stream(&one).await;
    until("it is refused", async || other.get("/", &[]).await.status == 429).await;
    drop(stream);
    until("it is admitted", async || other.get("/", &[]).await.status == 200).await;

    until("no slot is held", async || redis.keys().is_empty()).await;
    let started = Instant::now();
    assert_eq!(one.get("/stream/120", &[]).await.status, 200);
    assert!(started.elapsed() >= Duration::from_millis(120));
}
