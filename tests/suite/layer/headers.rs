use tower::{Layer, ServiceExt};
use tower_quota::{HeaderStyle, RateLimitLayer};

use super::{START, Tester, builder, get, global, status_service};
use crate::support::Reply;

const X: [&str; 3] = ["x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset"];
const DRAFT_6: [&str; 4] =
    ["ratelimit-limit", "ratelimit-remaining", "ratelimit-reset", "ratelimit-policy"];
const LISTS: [&str; 2] = ["ratelimit", "ratelimit-policy"];

fn layer(style: HeaderStyle) -> RateLimitLayer {
    let rules =
        [global("hour", "100/1h"), global("minute", "2/60s"), global("shadow", "1/1h").shadow()];
    builder().rules(rules).headers(style).build().unwrap()
}

/// The headers of the second response, which is admitted, and of the third, which is denied.
async fn headers<const N: usize>(style: HeaderStyle, names: [&str; N]) -> [[String; N]; 2] {
    let layer = layer(style);
    layer.send(get("/")).await;
    let replies = [layer.send(get("/")).await, layer.send(get("/")).await];
    assert_eq!([replies[0].status, replies[1].status], [200, 429]);
    replies.map(|reply| names.map(|name| reply.header(name)))
}

#[tokio::test]
async fn x_headers_describe_the_rule_nearest_to_exhaustion() {
    let [whole, retry] = [START + 60, START + 30].map(|time| time.to_string());
    assert_eq!(headers(HeaderStyle::default(), X).await, [["2", "0", &whole], ["2", "0", &retry]]);
    assert_eq!(
        headers(HeaderStyle::XRateLimitRelative, X).await,
        [["2", "0", "60"], ["2", "0", "30"]]
    );
}

#[tokio::test]
async fn draft_6() {
    let policy = "100;w=3600, 2;w=60";
    let expected = [["2", "0", "60", policy], ["2", "0", "30", policy]];
    assert_eq!(headers(HeaderStyle::Draft6, DRAFT_6).await, expected);
}

#[tokio::test]
async fn drafts_11_and_12_are_structured_lists() {
    let policy = r#""hour";q=100;w=3600, "minute";q=2;w=60"#;
    for (style, admitted, denied) in [
        (
            HeaderStyle::Draft11,
            r#""hour";r=98;t=72, "minute";r=0;t=60"#,
            r#""hour";r=98;t=30, "minute";r=0;t=30"#,
        ),
        (
            HeaderStyle::Draft12,
            r#""hour";a=98;w=72, "minute";a=0;w=60"#,
            r#""hour";a=98;w=30, "minute";a=0;w=30"#,
        ),
    ] {
        let found = headers(style, LISTS).await;
        assert_eq!(found, [[admitted, policy], [denied, policy]]);
        for list in found.as_flattened() {
            assert_eq!(sfv::Parser::new(list).parse::<sfv::List>().unwrap().len(), 2);
        }
    }
}

#[tokio::test]
async fn the_largest_limit_and_a_fractional_period_are_still_valid() {
    let layer =
        builder().rule(global("big", "99999999999999999999/1500ms")).headers(HeaderStyle::Draft11);
    let policy = layer.build().unwrap().send(get("/")).await.header("ratelimit-policy");
    assert_eq!(policy, r#""big";q=999999999999999"#);
    assert!(sfv::Parser::new(&policy).parse::<sfv::List>().is_ok());
}

#[tokio::test]
async fn no_style_still_says_when_to_retry() {
    let names = [X[0], DRAFT_6[0], LISTS[0], LISTS[1], "retry-after"];
    assert_eq!(headers(HeaderStyle::None, names).await, [[""; 5], ["", "", "", "", "30"]]);
}

#[tokio::test]
async fn a_shadow_alone_sends_nothing() {
    let layer = builder().rule(global("shadow", "0/1h").shadow()).build().unwrap();
    let reply = layer.send(get("/")).await;
    assert_eq!((reply.status, reply.headers.len()), (200, 0));
}

#[tokio::test]
async fn an_outer_layer_replaces_looser_single_values_and_appends_to_lists() {
    let nested = async |style| {
        let outer =
            builder().rules([global("outer", "1/1s"), global("HOUR", "7/1h")]).headers(style);
        let service = outer.build().unwrap().layer(layer(style).layer(status_service()));
        Reply::read(service.oneshot(get("/")).await.unwrap()).await
    };
    assert_eq!(nested(HeaderStyle::XRateLimit).await.header(X[0]), "1");
    assert_eq!(
        nested(HeaderStyle::Draft11).await.header("ratelimit-policy"),
        r#""hour";q=100;w=3600, "minute";q=2;w=60, "outer";q=1;w=1"#
    );
}

fn relative(text: &str) -> RateLimitLayer {
    builder().rule(global("rule", text)).headers(HeaderStyle::XRateLimitRelative).build().unwrap()
}

#[tokio::test]
async fn nested_layers_describe_whichever_has_less_left() {
    for [outer, inner] in [["1/60s", "100/60s"], ["100/60s", "1/60s"]] {
        let service = relative(outer).layer(relative(inner).layer(status_service()));
        for status in [200, 429] {
            let reply = Reply::read(service.clone().oneshot(get("/")).await.unwrap()).await;
            assert_eq!(reply.status, status);
            assert_eq!(X.map(|name| reply.header(name)), ["1", "0", "60"]);
        }
    }
}

#[tokio::test]
async fn an_inner_refusal_keeps_its_headers_whatever_its_status() {
    for content_type in ["application/grpc", "text/plain"] {
        let forbidden = |_: &_| http::Response::builder().status(403).body(String::new()).unwrap();
        let inner = builder()
            .rule(global("rule", "100/hour").cost_from(|_| 60))
            .refusal_response(forbidden);
        let service = relative("5/s").layer(inner.build().unwrap().layer(status_service()));
        let call =
            || service.clone().oneshot(super::request("/", &[("content-type", content_type)]));
        call().await.unwrap();
        assert_eq!(call().await.unwrap().headers()[X[1]], "40", "{content_type}");
    }
}

#[tokio::test]
async fn single_values_come_from_one_source() {
    for (relayed, expected) in [
        (["", "4000", ""], ["5", "4", "12"]),
        (["9000", "4000", "1"], ["5", "4", "12"]),
        (["9000", "", ""], ["5", "4", "12"]),
        (["9000", "many", "1"], ["5", "4", "12"]),
        (["9000", "2", "1"], ["9000", "2", "1"]),
        (["", "2", ""], ["", "2", ""]),
    ] {
        let upstream = status_service().map_response(move |mut response| {
            for (name, value) in X.into_iter().zip(relayed).filter(|(_, value)| !value.is_empty()) {
                response.headers_mut().insert(name, value.parse().unwrap());
            }
            response
        });
        let response = relative("5/60s").layer(upstream).oneshot(get("/")).await.unwrap();
        let reply = Reply::read(response).await;
        assert_eq!(X.map(|name| reply.header(name)), expected);
    }
}

#[tokio::test]
async fn a_draft_6_policy_always_has_a_window() {
    for (text, policy) in [
        ("10/500ms", "20;w=1"),
        ("3/1500ms", "4;w=2"),
        ("999999999999999/1ms", "999999999999999;w=1"),
    ] {
        let layer = builder().rule(global("rule", text)).headers(HeaderStyle::Draft6);
        assert_eq!(layer.build().unwrap().send(get("/")).await.header("ratelimit-policy"), policy);
    }
}

#[tokio::test]
async fn a_rule_without_headers_still_refuses_with_its_wait() {
    let rules = [global("abuse", "1/60s").without_headers(), global("plan", "9/9s")];
    let layer = builder().rules(rules).headers(HeaderStyle::Draft11).build().unwrap();
    assert_eq!(layer.send(get("/")).await.header("ratelimit"), r#""plan";r=8;t=1"#);
    let denied = layer.send(get("/")).await;
    assert_eq!((denied.status, &*denied.header("retry-after")), (429, "60"));
    assert_eq!(denied.header("ratelimit-policy"), r#""plan";q=9;w=9"#);
}

#[test]
fn a_style_reads_from_text_as_people_type_it() {
    use HeaderStyle::*;
    for style in [XRateLimit, XRateLimitRelative, Draft6, Draft11, Draft12, None] {
        for text in
            [style.to_string(), format!("{style:?}"), format!(" {style} ").replace('-', "_")]
        {
            assert_eq!(text.parse::<HeaderStyle>().unwrap(), style);
        }
        assert_eq!(serde_json::from_value::<HeaderStyle>(serde_json::json!(style)).unwrap(), style);
    }
    assert!("draft 7".parse::<HeaderStyle>().unwrap_err().to_string().contains("draft-11"));
}
