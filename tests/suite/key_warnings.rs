//! Keys that would limit nobody, or the wrong people, are warned about. Sound ones are not.

use tower_quota::key::{self, Extractor, Proxies};

use crate::proxies::head;
use crate::support::Logs;

const XFF: &str = "x-forwarded-for";
const PROXY: Option<&str> = Some("10.0.0.1");

fn client_ip(proxies: &str) -> Extractor {
    key::client_ip(proxies.parse().unwrap())
}

#[test]
fn proxies_that_do_not_match_the_traffic_are_warned_about_once() {
    for (proxies, header, line, advice) in [
        ("172.16.0.0/12", XFF, "203.0.113.7", "10.0.0.1 sent x-forwarded-for"),
        ("none header fly-client-ip", "fly-client-ip", "203.0.113.7", "no proxy is trusted"),
        ("1 hop", XFF, "203.0.113.7, 10.2.0.1", "10.2.0.1 sent x-forwarded-for"),
        ("10.0.0.0/24", XFF, "203.0.113.7, 10.2.0.1", "10.2.0.1 sent x-forwarded-for"),
        ("10.0.0.0/8", "x-real-ip", "203.0.113.7", "it does send x-real-ip"),
        ("1 hop header cf-connecting-ip", XFF, "203.0.113.7", "never sent cf-connecting-ip"),
        ("1 hop", XFF, "unknown", "is not an address"),
        ("2 hops", XFF, "203.0.113.7", "count only the proxies that append"),
        ("0.0.0.0/0", XFF, "198.51.100.9, 203.0.113.7", "name your proxies"),
    ] {
        let (logs, proxies) = (Logs::capture(), proxies.parse::<Proxies>().unwrap());
        let request = head(PROXY, header, &[line]);
        proxies.client_address(&request);
        assert_eq!(logs.lines_with(advice), 1, "an exemption by {proxies} is warned about too");
        key::client_ip(proxies).extract(&request).unwrap();
        assert_eq!(logs.lines_with("WARN"), 1, "{advice}");
    }
}

#[test]
fn a_proxy_that_names_no_client_is_told_from_its_health_checks() {
    let unnamed = head(PROXY, XFF, &[""; 0]);
    for (has_named_one, warnings) in [(false, 1), (true, 0)] {
        let (logs, key) = (Logs::capture(), client_ip("10.0.0.0/8"));
        (0..99).for_each(|_| drop(key.extract(&unnamed)));
        assert_eq!(logs.lines_with("WARN"), 0);
        if has_named_one {
            key.extract(&head(PROXY, XFF, &["203.0.113.7"])).unwrap();
        }
        (0..200).for_each(|_| drop(key.extract(&unnamed)));
        assert_eq!(logs.lines_with("never sent x-forwarded-for"), warnings);
    }
}

#[test]
fn sound_proxies_are_not_warned_about_whatever_a_client_sends() {
    let logs = Logs::capture();
    for (proxies, peer, header, line) in [
        ("none", Some("203.0.113.7"), XFF, "forged"),
        ("10.0.0.0/8", Some("203.0.113.7"), XFF, "forged"),
        ("10.0.0.0/8", PROXY, XFF, "forged, 10.9.9.9, 203.0.113.7, 10.2.0.1"),
        ("10.0.0.0/8", PROXY, XFF, "10.3.0.7"),
        ("10.0.0.0/24", PROXY, XFF, "192.168.0.7"),
        ("2 hops", None, XFF, "203.0.113.7, unix:"),
        ("2 hops header cf-connecting-ip", PROXY, "cf-connecting-ip", "203.0.113.7"),
        ("0.0.0.0/0 header fly-client-ip", PROXY, "fly-client-ip", "203.0.113.7"),
    ] {
        client_ip(proxies).extract(&head(peer, header, &[line])).unwrap();
        assert_eq!(logs.lines_with("WARN"), 0, "{proxies}: {line}");
    }
}

#[test]
fn an_extractor_that_cannot_mean_what_it_says_is_warned_about_as_it_is_made() {
    type Make = fn() -> Extractor;
    let mistakes: [(Make, &str); 5] = [
        (|| key::header("X-Forwarded-For"), "use key::client_ip"),
        (|| key::peer_ip().or(key::bearer_token()), "never used"),
        (|| key::path().and(key::method()).or(key::peer_ip()), "never used"),
        (|| key::query("k").or(key::constant(0)).or(key::peer_ip()), "never used"),
        (|| key::client_network(Proxies::none(), 24), "use 48, 56 or 64"),
    ];
    for (make, advice) in mistakes {
        let logs = Logs::capture();
        drop(make());
        assert_eq!([logs.lines_with(advice), logs.lines_with("WARN")], [1, 1], "{advice}");
    }

    let logs = Logs::capture();
    drop(key::header("x-api-key").and(key::path()).or(key::client_network(Proxies::none(), 48)));
    drop(client_ip("1 hop").or(key::constant("local")));
    assert_eq!(logs.lines_with("WARN"), 0);
}
