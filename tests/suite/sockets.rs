//! Real servers on real sockets.

use std::{net::SocketAddr, sync::Arc};

use axum::{Router, routing::get};
use futures_util::{StreamExt, stream};
use http::Request;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::net::{TcpListener, TcpStream};
use tonic::transport::{Endpoint, Server, server::TcpIncoming};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_quota::{Count, Limiter, MemoryBackend, RateLimitLayer, Rule, key, key::PeerAddr};

use crate::support::{self, patient, quota, send};

async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

/// The same rule in memory and on Redis.
async fn layers(prefix: &str, rule: Rule) -> [RateLimitLayer; 2] {
    let redis = patient(support::Server::shared().backend().prefix(prefix)).await;
    [Limiter::new(MemoryBackend::new()), redis]
        .map(|limiter| RateLimitLayer::builder(limiter).rule(rule.clone()).build().unwrap())
}

fn per_ip(text: &str) -> Rule {
    Rule::new("address", quota(text), key::peer_ip())
}

async fn status(address: &str, path: &str) -> u16 {
    send(address, Request::get(path).body(String::new()).unwrap()).await.status
}

pub(crate) async fn grpc_check(address: &str, service: &str, token: &str) -> tonic::Code {
    let channel = Endpoint::new(format!("http://{address}")).unwrap().connect().await.unwrap();
    let mut request = tonic::Request::new(HealthCheckRequest { service: service.into() });
    request.metadata_mut().insert("authorization", token.parse().unwrap());
    HealthClient::new(channel)
        .check(request)
        .await
        .map_or_else(|status| status.code(), |_| tonic::Code::Ok)
}

#[tokio::test]
async fn axum_shares_one_budget_among_routes_and_connections() {
    for layer in layers("axum", per_ip("5/day")).await {
        let app = (0..30)
            .fold(Router::new(), |app, n| app.route(&format!("/{n}"), get("ok")))
            .layer(layer);
        let (listener, address) = listen().await;
        tokio::spawn(
            axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
                .into_future(),
        );

        let requests =
            stream::iter(0..1_500).map(async |n| status(&address, &format!("/{}", n % 30)).await);
        let statuses: Vec<_> = requests.buffer_unordered(50).collect().await;
        assert_eq!(
            [200, 429].map(|code| statuses.iter().filter(|&&it| it == code).count()),
            [5, 1_495]
        );
    }
}

#[tokio::test]
async fn plain_hyper_is_limited_by_the_address_that_it_inserts() {
    for layer in layers("hyper", per_ip("1/day")).await {
        let (listener, address) = listen().await;
        tokio::spawn(async move {
            while let Ok((stream, peer)) = listener.accept().await {
                let hello = async |_| {
                    Ok::<_, std::convert::Infallible>(http::Response::new(String::from("ok")))
                };
                let service = ServiceBuilder::new().layer(&layer).service_fn(hello);
                let service =
                    service.map_request(move |mut request: Request<hyper::body::Incoming>| {
                        request.extensions_mut().insert(PeerAddr::from(peer));
                        request
                    });
                let http = hyper::server::conn::http1::Builder::new();
                tokio::spawn(
                    http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(service)),
                );
            }
        });
        assert_eq!([status(&address, "/").await, status(&address, "/").await], [200, 429]);
    }
}

/// grpc-go and grpc-java lose the status unless it is one HEADERS frame that ends the stream.
async fn assert_trailers_only_denial(address: &str) {
    let (client, connection) =
        h2::client::handshake(TcpStream::connect(address).await.unwrap()).await.unwrap();
    tokio::spawn(connection);
    let request = Request::post(format!("http://{address}/grpc.health.v1.Health/Check"));
    let request = request.header("content-type", "application/grpc").body(()).unwrap();
    let (response, _) = client.ready().await.unwrap().send_request(request, true).unwrap();
    let (head, mut body) = response.await.unwrap().into_parts();
    assert_eq!((head.status.as_u16(), head.headers["grpc-status"].to_str().unwrap()), (200, "8"));
    assert!(body.is_end_stream());
    // An empty DATA frame, or a second HEADERS frame, would show up here.
    assert!(body.data().await.is_none() && body.trailers().await.unwrap().is_none());
}

#[tokio::test]
async fn tonic_denies_in_one_frame_for_a_whole_server_or_one_service() {
    for is_whole_server in [true, false] {
        for layer in layers(&format!("tonic-{is_whole_server}"), per_ip("1/day")).await {
            let ((listener, address), (_, health)) =
                (listen().await, tonic_health::server::health_reporter());
            let incoming = TcpIncoming::from(listener);
            if is_whole_server {
                tokio::spawn(
                    Server::builder()
                        .layer(layer)
                        .add_service(health)
                        .serve_with_incoming(incoming),
                );
            } else {
                tokio::spawn(
                    Server::builder()
                        .add_service(layer.layer(health))
                        .serve_with_incoming(incoming),
                );
            }
            assert_eq!(grpc_check(&address, "", "").await, tonic::Code::Ok);
            assert_eq!(grpc_check(&address, "", "").await, tonic::Code::ResourceExhausted);
            assert_trailers_only_denial(&address).await;
        }
    }
}

#[tokio::test]
async fn tonic_failures_are_counted_behind_an_interceptor() {
    use tonic::Code::{NotFound, Ok, ResourceExhausted};

    for layer in layers("tonic-failures", per_ip("1/day").count(Count::failures())).await {
        let ((listener, address), (_, health)) =
            (listen().await, tonic_health::server::health_reporter());
        let health = tonic::service::interceptor::InterceptedService::new(health, Result::Ok);
        let server = Server::builder().add_service(layer.layer(health));
        tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));
        for (service, code) in [("", Ok), ("", Ok), ("unknown", NotFound), ("", ResourceExhausted)]
        {
            assert_eq!(grpc_check(&address, service, "").await, code);
        }
    }
}

/// The two ends of TLS, with a certificate for `localhost` that is made on the spot.
fn tls() -> (tokio_rustls::TlsAcceptor, tokio_rustls::TlsConnector) {
    use rustls::{ClientConfig, RootCertStore, ServerConfig, pki_types::PrivateKeyDer};

    let own = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(own.signing_key.serialize_der().into());
    #[allow(deprecated, reason = "ring is the one provider that the tests build")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let server = ServerConfig::builder_with_provider(provider.clone());
    let server = server.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let server = server.with_single_cert(vec![own.cert.der().clone()], key).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(own.cert.der().clone()).unwrap();
    let client = ClientConfig::builder_with_provider(provider);
    let client = client.with_safe_default_protocol_versions().unwrap();
    let client = client.with_root_certificates(roots).with_no_client_auth();
    (Arc::new(server).into(), Arc::new(client).into())
}

#[tokio::test]
async fn tonic_knows_its_peer_behind_the_applications_own_tls_acceptor() {
    let ((listener, address), (acceptor, connector)) = (listen().await, tls());
    let incoming = TcpIncoming::from(listener).then(move |tcp| acceptor.accept(tcp.unwrap()));
    let mut server = Server::builder().layer(RateLimitLayer::per_ip(quota("1/day")));
    let (_, health) = tonic_health::server::health_reporter();
    tokio::spawn(server.add_service(health).serve_with_incoming(incoming));

    let endpoint = Endpoint::new(format!("http://{address}")).unwrap();
    let dial = tower::service_fn(move |_| {
        let (connector, address) = (connector.clone(), address.clone());
        async move {
            let tcp = TcpStream::connect(address).await?;
            connector.connect("localhost".try_into().unwrap(), tcp).await.map(TokioIo::new)
        }
    });
    let mut client = HealthClient::new(endpoint.connect_with_connector(dial).await.unwrap());
    client.check(HealthCheckRequest::default()).await.unwrap();
    let denial = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!(denial.code(), tonic::Code::ResourceExhausted);
}
