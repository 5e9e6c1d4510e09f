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
async fn an_outer_layer_leaves_single_values_and_appends_to_lists() {
    let nested = async |style| {
        let outer =
            builder().rules([global("outer", "1/1s"), global("HOUR", "7/1h")]).headers(style);
        let service = outer.build().unwrap().layer(layer(style).layer(status_service()));
        Reply::read(service.oneshot(get("/")).await.unwrap()).await
    };
    assert_eq!(nested(HeaderStyle::XRateLimit).await.header(X[0]), "2");
    assert_eq!(
        nested(HeaderStyle::Draft11).await.header("ratelimit-policy"),
        r#""hour";q=100;w=3600, "minute";q=2;w=60, "outer";q=1;w=1"#
    );
}
