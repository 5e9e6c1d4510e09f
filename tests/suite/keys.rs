use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};

use axum::extract::connect_info::MockConnectInfo;
use axum::{Router, routing};
use http::{HeaderValue, Method};
use tower::ServiceExt;
use tower_quota::key::{self, Extractor};
use tower_quota::test_util::RequestExt;
use tower_quota::{Key, Limiter, MemoryBackend, RateLimitLayer, Rule};

use crate::layer::{get, request};
use crate::support::quota;

fn extract(extractor: &Extractor, path: &str, headers: &[(&str, &str)]) -> Option<Key> {
    extractor.extract(&request(path, headers).with_peer([203, 0, 113, 7]).into_parts().0).unwrap()
}

fn ip(text: &str) -> Key {
    text.parse::<IpAddr>().unwrap().into()
}

#[test]
fn equal_text_from_different_sources_makes_different_keys() {
    let keys = [
        Key::from("7"),
        Key::from(7),
        Key::header("a", "7"),
        Key::header("b", "7"),
        Key::query("a", "7"),
        Key::bearer_token("7"),
        Key::from(("a", "7")),
        Key::from(("1", "23")),
        Key::from(("12", "3")),
        Key::from(("123", "")),
        Key::from("123"),
        Key::from(&[203, 0, 113, 7][..]),
        Key::from("203.0.113.7"),
        ip("203.0.113.7"),
        Key::from(u128::MAX),
        Key::from(-1),
    ];
    assert_eq!(keys.iter().map(Key::id).collect::<HashSet<_>>().len(), keys.len());
}

#[test]
fn references_and_arrays_make_the_key_of_what_they_hold() {
    let (uuid, address) = ([7_u8; 16], IpAddr::from([203, 0, 113, 7]));
    assert_eq!(
        [Key::from(uuid), Key::from(&uuid), Key::from(&uuid.to_vec())],
        [(); 3].map(|()| uuid[..].into())
    );
    assert_eq!(Key::from((&7, &address, &"ada")), Key::from((7_u64, address, "ada")));
    assert_eq!(Key::from(&std::sync::Arc::<str>::from("ada")), Key::from(b"ada"));
}

#[test]
fn the_types_of_bytes_and_text_are_still_inferred() {
    let expected = Key::from("a");
    assert_eq!(Key::from(&[97][..]), expected);
    assert_eq!(Key::from("a".bytes().collect::<Vec<_>>()), expected);
    assert_eq!(Key::from(Box::from("a")), expected);
    assert_eq!(Key::from(Box::<str>::from("a").as_ref()), expected);
}

#[test]
fn addresses_are_grouped_as_clients_hold_them() {
    assert_eq!(ip("::ffff:203.0.113.7"), ip("203.0.113.7"));
    assert_eq!(ip("64:ff9b::203.0.113.7"), ip("203.0.113.7"));
    assert_eq!(ip("2001:db8::1"), ip("2001:db8::ffff:0:0:2"));
    assert_ne!(ip("2001:db8::1"), ip("2001:db8:0:1::1"));
    assert_eq!(Key::from("203.0.113.7:80".parse::<SocketAddr>().unwrap()), ip("203.0.113.7"));

    let network = |text: &str, prefix| Key::network(text.parse().unwrap(), prefix);
    assert_eq!(network("2001:db8::1", 56), network("2001:db8:0:ff::1", 56));
    assert_ne!(network("2001:db8::1", 128), network("2001:db8::2", 128));
    assert_eq!(network("2001:db8::1", 0), network("fe80::1", 0));
    assert_ne!(network("203.0.113.7", 0), network("203.0.113.8", 0));
}

#[test]
fn a_header_is_its_bytes_without_the_spaces() {
    let mut request = get("/");
    request.headers_mut().insert("x-key", HeaderValue::from_bytes(b" \xffa ").unwrap());
    let key = key::header(" X-Key ").extract(&request.into_parts().0).unwrap();
    assert_eq!(key, Some(Key::header("x-key", b"\xffa")));
}

#[test]
fn a_bearer_token_is_read_in_any_case_and_spacing() {
    let token = |value| extract(&key::bearer_token(), "/", &[("authorization", value)]);
    for value in ["Bearer abc", "bearer   abc ", "BEARER\tabc"] {
        assert_eq!(token(value), Some(Key::bearer_token("abc")));
    }
    for value in ["Basic abc", "Bearer", "Bearer ", "Bearerabc", ""] {
        assert_eq!(token(value), None, "{value}");
    }
}

#[test]
fn a_query_parameter_is_decoded_and_must_appear_once() {
    let param = |path| extract(&key::query("key"), path, &[]);
    for path in ["/?key=a+b", "/?x=1&key=a%20b", "/?%6bey=%61+b&keys=2"] {
        assert_eq!(param(path), Some(Key::query("key", "a b")));
    }
    for path in ["/", "/?key", "/?key=", "/?key=a&%6bey=a"] {
        assert_eq!(param(path), None, "{path}");
    }
    assert!(param("/?key=%ff%zz").is_some());
}

#[test]
fn another_spelling_of_a_method_or_path_is_no_new_budget() {
    let method = |method| {
        let mut head = get("/").into_parts().0;
        head.method = method;
        key::method().extract(&head).unwrap()
    };
    assert_eq!(method(Method::HEAD), method(Method::GET));
    assert_ne!(method(Method::POST), method(Method::GET));

    let path = |path| extract(&key::path(), path, &[]);
    assert_eq!(path("/%61?x=1"), path("/a"));
    assert_ne!(path("/b"), path("/a"));
}

#[test]
fn or_takes_the_first_present_and_and_needs_both() {
    let either = key::header("a").or(key::peer_ip());
    assert_eq!(extract(&either, "/", &[("a", "1")]), Some(Key::header("a", "1")));
    assert_eq!(extract(&either, "/", &[]), Some(ip("203.0.113.7")));

    let both = key::header("a").and(key::from_fn(|_| Some(2))).and(key::constant("3"));
    assert_eq!(extract(&both, "/", &[("a", "1")]), Some((Key::header("a", "1"), 2, "3").into()));
    assert_eq!(extract(&both, "/", &[]), None);
}

#[tokio::test]
async fn axum_supplies_routes_parameters_and_mock_peers() {
    for (key, statuses) in [
        (key::matched_route(), [200, 429, 429, 200]),
        (key::path_param("id"), [200, 429, 200, 429]),
        (key::peer_ip(), [200, 429, 429, 429]),
    ] {
        let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new()));
        let app = Router::new()
            .route("/users/{id}", routing::get("ok"))
            .route("/teams/{id}", routing::get("ok"))
            .layer(layer.rule(Rule::new("rule", quota("1/day"), key)).build().unwrap())
            .layer(MockConnectInfo(SocketAddr::from(([203, 0, 113, 7], 1))));
        for (path, status) in
            ["/users/a", "/users/%61", "/users/b", "/teams/a"].into_iter().zip(statuses)
        {
            assert_eq!(app.clone().oneshot(get(path)).await.unwrap().status(), status, "{path}");
        }
    }
}

#[tokio::test]
async fn a_path_keeps_the_prefix_that_its_router_is_nested_under() {
    let layer = RateLimitLayer::builder(Limiter::new(MemoryBackend::new()));
    let layer = layer.rule(Rule::new("rule", quota("1/day"), key::path())).build().unwrap();
    let list = Router::new().route("/list", routing::get("ok")).layer(layer);
    let app = Router::new().nest("/users", list.clone()).nest("/orders", list);
    for (path, status) in [("/users/list", 200), ("/orders/list", 200), ("/users/list", 429)] {
        assert_eq!(app.clone().oneshot(get(path)).await.unwrap().status(), status, "{path}");
    }
}
