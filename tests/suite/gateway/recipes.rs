//! Two recipes that the gateway has no use for, each across two replicas on one Redis.

use axum::{Router, routing::get};
use futures_util::future::join_all;
use http::Request;
use tokio::net::TcpListener;
use tonic::{Code, transport::server::TcpIncoming};
use tower::{ServiceBuilder, ServiceExt};
use tower_quota::{Charge, Denial, Limiter, Quota, RateLimitLayer, Rule, key};

use crate::sockets::grpc_check;
use crate::support::{Server, limit, patient, seconds};

async fn replicas(prefix: &str) -> [Limiter; 2] {
    let replica = || patient(Server::shared().backend().prefix(prefix));
    [replica().await, replica().await]
}

#[derive(Clone)]
struct Account {
    id: u64,
    daily: Quota,
}

fn authenticate<B>(mut request: Request<B>) -> Request<B> {
    let is_paid = request.headers()["authorization"] == "paid";
    let daily = Quota::per_day(if is_paid { 100 } else { 2 });
    request.extensions_mut().insert(Account { id: is_paid.into(), daily });
    request
}

#[tokio::test]
async fn a_plan_that_is_spent_through_axum_is_spent_for_tonic() {
    let [for_axum, for_tonic] = replicas("one-plan").await.map(|limiter| {
        let rule = Rule::new("daily", Quota::per_day(0), key::extension(|it: &Account| it.id))
            .quota_from(|request, _| request.extensions.get().map(|it: &Account| it.daily));
        RateLimitLayer::builder(limiter).rule(rule).build().unwrap()
    });
    let http = Router::new().route("/", get("ok")).layer(for_axum);
    for expected in [200, 200, 429] {
        let request = Request::get("/").header("authorization", "free").body(String::new());
        let response = http.clone().oneshot(authenticate(request.unwrap())).await.unwrap();
        assert_eq!(response.status(), expected);
    }

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let grpc = tonic::transport::Server::builder()
        .layer(ServiceBuilder::new().map_request(authenticate).layer(for_tonic))
        .add_service(tonic_health::server::health_reporter().1);
    tokio::spawn(grpc.serve_with_incoming(TcpIncoming::from(listener)));
    assert_eq!(grpc_check(&address, "", "free").await, Code::ResourceExhausted);
    assert_eq!(grpc_check(&address, "", "paid").await, Code::Ok);
}

#[tokio::test]
async fn a_handler_that_cancels_good_logins_allows_only_the_quota_of_guesses() {
    let replicas = replicas("guesses").await;
    let failures = limit("5/hour").lockout(seconds(900.0));
    let log_in = async |n: usize, is_right: bool| {
        let attempt = replicas[n % 2].reserve([Charge::new(&failures, "ada")]).await?;
        if is_right {
            attempt.take_receipt(failures.name()).unwrap().cancel().await.unwrap();
        }
        Ok::<_, Denial>(())
    };
    for n in 0..15 {
        log_in(n, true).await.unwrap();
    }
    let guesses = join_all((0..20).map(|n| log_in(n, false))).await;
    assert_eq!(guesses.iter().filter(|guess| guess.is_ok()).count(), 5);
    let wait = log_in(0, true).await.unwrap_err().retry_after().unwrap();
    assert!((870..=900).contains(&wait.as_secs()));
}
