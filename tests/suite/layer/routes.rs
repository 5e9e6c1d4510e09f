use axum::{Router, body::Body, routing::any};
use http::{Method, Request};
use tower::ServiceExt;
use tower_quota::Rule;

use super::{Tester, builder, global, layer};

fn closed() -> Rule {
    global("closed", "0/1h")
}

async fn is_limited(app: &Router, method: Method, path: &str) -> bool {
    let request = Request::builder().method(method).uri(path).body(Body::empty()).unwrap();
    app.clone().oneshot(request).await.unwrap().status() == 429
}

#[tokio::test]
async fn a_route_matches_wherever_the_layer_is() {
    let routes = || Router::new().route("/login", any("ok")).route("/other", any("ok"));
    let limit = |route| layer(closed().route(route));
    for app in [
        Router::new().nest("/api", routes().layer(limit("/api/login"))),
        Router::new().nest("/api", routes().route_layer(limit("/api/login"))),
        Router::new().nest("/api", routes().layer(limit("/login"))),
        Router::new().nest_service("/api", routes().layer(limit("/api/login"))),
        Router::new().nest("/api", routes()).layer(limit("/api/login")),
    ] {
        assert!(is_limited(&app, Method::POST, "/api/login?next=/").await);
        assert!(!is_limited(&app, Method::POST, "/api/other").await);
    }
}

#[tokio::test]
async fn routes_have_parameters_may_overlap_and_name_grpc_methods() {
    let routes = [
        "/users/{id}",
        "/users/{name}",
        " /files/{*rest} ",
        "/pkg.Chat/Send",
        "/pkg.Admin/{method}",
    ];
    let layer = layer(routes.into_iter().fold(closed(), Rule::route));
    let limited = ["/users/7", "/files/a/b", "/pkg.Chat/Send", "/pkg.Admin/Ban"];
    assert_eq!(layer.statuses(&limited).await, [429; 4]);
    let free = ["/users", "/users/7/posts", "/file/a", "/pkg.Chat/SendAll"];
    assert_eq!(layer.statuses(&free).await, [200; 4]);
}

#[tokio::test]
async fn methods_narrow_a_rule_and_get_includes_head() {
    let app = |rule| Router::new().fallback(any("ok")).layer(layer(rule));
    let reads = app(closed().methods([Method::GET]));
    let logins = app(closed().methods([Method::POST]).route("/login"));
    for (method, path, expected) in [
        (Method::GET, "/login", [true, false]),
        (Method::HEAD, "/", [true, false]),
        (Method::POST, "/login", [false, true]),
        (Method::POST, "/", [false, false]),
    ] {
        let found = [
            is_limited(&reads, method.clone(), path).await,
            is_limited(&logins, method, path).await,
        ];
        assert_eq!(found, expected, "{path}");
    }
}

#[test]
fn a_route_that_could_never_match_is_refused() {
    for (rule, advice) in [
        (closed().route("login"), "begin it with a slash"),
        (closed().route("POST /login"), "begin it with a slash"),
        (closed().route("/users/:id"), "{id}"),
        (closed().route("/files/*"), "{*rest}"),
        (closed().route("/search?q=1"), "only the path"),
        (closed().route("/café"), "percent-encoded"),
        (closed().route("/users/{id"), "/users/{id}"),
        (closed().methods([]), "Method::POST"),
    ] {
        let error = builder().rule(rule).build().unwrap_err().to_string();
        assert!(error.contains("rule closed") && error.contains(advice), "{error}");
    }
}
