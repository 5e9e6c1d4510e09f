use tonic::{Code, Status};
use tonic_types::StatusExt;
use tower_quota::test_util::FaultyBackend;
use tower_quota::{Limiter, MemoryBackend, OnFailure, OnMissingKey, RateLimitLayer, Rule, key};

use super::{global, layer, second};
use crate::support::{named, quota, seconds};

const GRPC: [(&str, &str); 1] = [("content-type", "application/grpc")];

#[tokio::test]
async fn the_content_type_chooses_the_protocol() {
    for (sent, answered) in [
        ("application/grpc", "application/grpc"),
        ("Application/GRPC+Proto", "application/grpc+proto"),
        ("application/grpc+json", "application/grpc+json"),
        ("application/grpc-web+json; charset=utf-8", "application/grpc-web+json"),
        ("application/grpc+", "application/grpc"),
        ("application/grpc-web-text; charset=utf-8", "application/grpc-web-text"),
        ("application/grpc+\"<script>", "application/grpc"),
        ("application/grpcx", "application/problem+json"),
    ] {
        let reply = second(&layer(global("rule", "1/60s")), &[("content-type", sent)]).await;
        assert_eq!(reply.header("content-type"), answered);
        assert_eq!(reply.status, if answered.contains("grpc") { 200 } else { 429 });
    }
}

#[tokio::test]
async fn a_denial_carries_pushback_and_retry_info() {
    for (text, pushback, delay) in [
        ("1/1200100us", "1201", Some(1.2001)),
        ("1/366d", "2147483647", Some(366.0 * 86_400.0)),
        ("0/1s", "-1", None),
    ] {
        let layer = layer(global("rule", text));
        let reply = second(&layer, &GRPC).await;
        let denial =
            layer.limiter().check(&named("rule", text), "all").await.into_result().unwrap_err();
        for status in [Status::from_header_map(&reply.headers).unwrap(), denial.into()] {
            assert_eq!(status.code(), Code::ResourceExhausted);
            assert!(status.message().ends_with(": rule"));
            assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), pushback);
            let info = status.get_details_retry_info();
            assert_eq!(info.and_then(|info| info.retry_delay), delay.map(seconds));
        }
        assert_eq!(reply.body, "");
    }
}

#[tokio::test]
async fn other_refusals_have_their_own_codes() {
    let backend = FaultyBackend::new(MemoryBackend::new());
    backend.fail();
    let limiter = Limiter::builder(backend).on_failure(OnFailure::reject()).build();
    let keyless =
        Rule::new("rule", quota("1/s"), key::header("x-key")).on_missing_key(OnMissingKey::Reject);
    for (layer, code) in [
        (
            RateLimitLayer::builder(limiter).rule(global("rule", "1/s")).build().unwrap(),
            Code::Unavailable,
        ),
        (layer(keyless), Code::InvalidArgument),
        (RateLimitLayer::per_ip(quota("1/s")), Code::Internal),
    ] {
        let status = Status::from_header_map(&second(&layer, &GRPC).await.headers).unwrap();
        assert_eq!(status.code(), code);
        assert!(!status.message().is_empty());
    }
}
