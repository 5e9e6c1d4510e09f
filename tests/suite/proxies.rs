use std::net::IpAddr;

use http::{HeaderName, HeaderValue, Request, request::Parts};
use tower_quota::Key;
use tower_quota::key::{self, Networks, Proxies};
use tower_quota::test_util::RequestExt;

use crate::support::{Logs, seeds};

const XFF: &str = "x-forwarded-for";
const PEER: &str = "10.0.0.1";
const CLIENT: &str = "203.0.113.7";

pub(crate) fn head(peer: Option<&str>, name: &str, lines: &[impl AsRef<[u8]>]) -> Parts {
    let mut request = Request::new(());
    for line in lines {
        let name: HeaderName = name.parse().unwrap();
        request.headers_mut().append(name, HeaderValue::from_bytes(line.as_ref()).unwrap());
    }
    peer.into_iter()
        .fold(request, |it, peer| it.with_peer(peer.parse::<IpAddr>().unwrap()))
        .into_parts()
        .0
}

fn trusted(header: &str) -> Proxies {
    Proxies::cidrs(["10.0.0.0/8"]).unwrap().header(header).unwrap()
}

#[track_caller]
fn assert_client(proxies: Proxies, head: &Parts, expected: &str) {
    let expected = Key::from(expected.parse::<IpAddr>().unwrap());
    assert_eq!(
        key::client_ip(proxies).extract(head).unwrap(),
        Some(expected),
        "{:?}",
        head.headers
    );
}

#[test]
fn x_forwarded_for_is_read_from_the_right() {
    for (lines, expected) in [
        (&["198.51.100.9, 203.0.113.7"][..], CLIENT),
        (&["198.51.100.9", "203.0.113.7,10.2.0.1"], CLIENT),
        (&["203.0.113.7", "10.3.0.1", "::ffff:10.2.0.1"], CLIENT),
        (&["203.0.113.7:50123"], CLIENT),
        (&["[2001:db8::1]:443"], "2001:db8::"),
        (&["[2001:db8::1]"], "2001:db8::"),
        (&["::ffff:203.0.113.7"], CLIENT),
        (&["\"open quote,\t203.0.113.7 "], CLIENT),
        (&["203.0.113.7, unknown"], PEER),
        (&["203.0.113.7, unknown, 10.2.0.1"], "10.2.0.1"),
        (&["10.3.0.1, 10.2.0.1"], "10.3.0.1"),
        (&["203.0.113.7:port"], PEER),
        (&[""], PEER),
        (&[","], PEER),
        (&[], PEER),
    ] {
        assert_client(trusted(XFF), &head(Some(PEER), XFF, lines), expected);
    }
}

#[test]
fn forwarded_follows_rfc_7239() {
    for (line, expected) in [
        ("for=198.51.100.9, for=203.0.113.7;proto=https", CLIENT),
        (r#"For="[2001:db8::17]:4711";proto=https"#, "2001:db8::"),
        (r#"for="203.0.113.7:_hidden", by=x; FOR=10.2.0.1"#, CLIENT),
        (r#"for=203.0.113.7;host="a,for=198.51.100.9;b""#, CLIENT),
        (r#"for=203.0.113.7;host="a\",for=198.51.100.9;\\""#, CLIENT),
        (r#"for="never closed, for=203.0.113.7"#, CLIENT),
        ("for=203.0.113.7, for=unknown", PEER),
        ("for=203.0.113.7, for=_hidden", PEER),
        ("for=203.0.113.7, proto=https", PEER),
        ("for=203.0.113.7;for=198.51.100.9", PEER),
    ] {
        assert_client(trusted("Forwarded"), &head(Some(PEER), "forwarded", &[line]), expected);
    }
}

#[test]
fn only_the_named_header_is_read_and_only_from_a_trusted_peer() {
    assert_client(trusted(XFF), &head(Some("192.0.2.5"), XFF, &[CLIENT]), "192.0.2.5");
    assert_client(trusted(XFF), &head(Some(PEER), "x-real-ip", &[CLIENT]), PEER);
    assert_client(trusted("CF-Connecting-IP"), &head(Some(PEER), XFF, &[CLIENT]), PEER);
    assert_client(Proxies::none(), &head(Some(PEER), XFF, &[CLIENT]), PEER);

    let single = head(Some(PEER), "cf-connecting-ip", &["198.51.100.9", "10.2.0.1"]);
    assert_client(trusted("CF-Connecting-IP"), &single, "10.2.0.1");
}

#[test]
fn cloudfront_puts_a_port_after_an_address_with_no_brackets() {
    const NAME: &str = "cloudfront-viewer-address";
    for (line, expected) in [
        ("2001:db8:a:1::7:50001", "2001:db8:a:1::7"),
        ("2001:db8::1:2:3:4:443", "2001:db8::1:2:3:4"),
        ("2001:db8:a:1:2:3:4:5:443", "2001:db8:a:1:2:3:4:5"),
        ("[2001:db8::7]:443", "2001:db8::7"),
        ("203.0.113.7:50001", CLIENT),
    ] {
        let head = head(Some(PEER), NAME, &[line]);
        assert_eq!(trusted(NAME).client_address(&head), expected.parse().ok());
        assert_client(trusted("CloudFront-Viewer-Address"), &head, expected);
    }
}

#[test]
fn the_peer_can_come_from_the_applications_own_extension() {
    #[derive(Clone)]
    struct Connection(IpAddr);

    fn is_unwind_safe(proxies: impl std::panic::UnwindSafe + Into<Proxies>) -> Proxies {
        proxies.into()
    }
    let own = |proxies: Proxies| is_unwind_safe(proxies.peer_from(|it: &Connection| it.0));
    let mut request = head(None, XFF, &[CLIENT]);
    request.extensions.insert(Connection(PEER.parse().unwrap()));
    assert_client(own(Proxies::none()), &request, PEER);
    assert_client(own(trusted(XFF)), &request, CLIENT);
    assert_client(own(trusted(XFF)), &head(Some(PEER), XFF, &[CLIENT]), CLIENT);
    assert!(key::peer_ip().extract(&request).unwrap_err().to_string().contains("peer_from"));
}

#[test]
fn proxies_come_from_files() {
    use serde_json::{from_value, json};

    let forwarded = head(Some(PEER), XFF, &["198.51.100.9, 203.0.113.7"]);
    for (typed, written, client) in [
        (" None\n", "none", PEER),
        ("hops=0", "none", PEER),
        ("1 hop", "1 hop", CLIENT),
        ("Hops 2", "2 hops", "198.51.100.9"),
        ("10.0.0.0/8,::1", "10.0.0.0/8, ::1/128", CLIENT),
        ("10.0.0.0/8; header: X-Real-IP", "10.0.0.0/8 header x-real-ip", PEER),
    ] {
        for text in [typed, written] {
            let proxies: Proxies = from_value(json!(text)).unwrap();
            assert_eq!(json!(proxies), json!(written));
            assert_client(proxies, &forwarded, client);
        }
    }
    for text in ["", "2", "256 hops", "header forwarded", "1 hop header", "none 10.0.0.0/8"] {
        let message = text.parse::<Proxies>().unwrap_err().to_string();
        assert!(message.contains(&format!("{text:?}")) && message.contains("2 hops"), "{message}");
    }
}

#[test]
fn counted_hops_need_no_peer_address() {
    let line = ["198.51.100.9, 203.0.113.7, 192.0.2.1"];
    assert_client(Proxies::hops(1), &head(None, XFF, &line), "192.0.2.1");
    assert_client(Proxies::hops(2), &head(None, XFF, &line), CLIENT);
    assert_client(Proxies::hops(9), &head(None, XFF, &line), "198.51.100.9");
    assert_client(Proxies::hops(2), &head(None, XFF, &["203.0.113.7, unix:"]), CLIENT);
    assert_client(Proxies::hops(0), &head(Some(PEER), XFF, &line), PEER);
    assert_eq!(key::client_ip(Proxies::hops(1)).extract(&head(None, XFF, &[""])).unwrap(), None);
    assert!(key::client_ip(trusted(XFF)).extract(&head(None, XFF, &line)).is_err());
}

#[test]
fn reading_stops_at_its_stated_limits() {
    let after_hops = |hops| [format!("{CLIENT}{}", ", 10.2.0.1".repeat(hops))];
    assert_client(trusted(XFF), &head(Some(PEER), XFF, &after_hops(31)), CLIENT);
    assert_client(trusted(XFF), &head(Some(PEER), XFF, &after_hops(32)), "10.2.0.1");

    let long = |line: String| head(Some(PEER), XFF, &[line]);
    assert_client(trusted(XFF), &long(format!("{}, {CLIENT}", "x".repeat(1 << 20))), CLIENT);
    // Cut at the limit, this would read as 3.0.113.7.
    assert_client(trusted(XFF), &long(format!("{CLIENT}{}", " ".repeat(8 * 1024 - 9))), PEER);
}

#[test]
fn nothing_that_the_client_sends_changes_its_key() {
    let pieces: [&[u8]; 12] = [
        b",",
        b";",
        b"\"",
        b"\\",
        b"for=",
        b"[",
        b"]:",
        b" ",
        b"10.0.0.2",
        b"198.51.100.9",
        b"::1",
        b"\xff",
    ];
    for seed in seeds(20_000) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let piece = |rng: &mut fastrand::Rng| match rng.u8(..4) {
            0 => vec![rng.u8(b' '..) | u8::from(rng.bool()) << 7]
                .into_iter()
                .filter(|&b| b != 0x7f)
                .collect(),
            _ => pieces[rng.usize(..pieces.len())].to_vec(),
        };
        let junk: Vec<u8> = (0..rng.u8(..24)).flat_map(|_| piece(&mut rng)).collect();
        for (name, appended) in
            [(XFF, ", 203.0.113.7"), ("forwarded", ", for=\"203.0.113.7\";by=x")]
        {
            assert_client(
                trusted(name),
                &head(Some(PEER), name, &[[&junk, appended.as_bytes()].concat()]),
                CLIENT,
            );
            assert!(
                key::client_ip(trusted(name))
                    .extract(&head(Some(PEER), name, &[&junk]))
                    .unwrap()
                    .is_some()
            );
        }
    }
}

#[test]
fn a_proxy_that_nobody_trusted_is_warned_about_once() {
    let (logs, extractor) = (Logs::capture(), key::peer_ip());
    for (peer, lines, warnings) in
        [(CLIENT, &[CLIENT][..], 0), (PEER, &[], 0), (PEER, &[CLIENT], 1), (PEER, &[CLIENT], 1)]
    {
        extractor.extract(&head(Some(peer), XFF, lines)).unwrap();
        assert_eq!(logs.lines_with("no proxy is trusted"), warnings);
    }
}

#[test]
fn cidrs_are_read_as_typed_or_refused_by_name() {
    let address = IpAddr::from([10, 1, 2, 3]);
    for cidr in [" 10.0.0.0/8 ", "10.9.9.9/8", "10.1.2.3", "::FFFF:10.0.0.0/104", "0.0.0.0/0"] {
        assert!(Networks::cidrs([cidr]).unwrap().contains(address), "{cidr}");
    }
    for cidr in ["10.0.0.0/33", "10.0.0/8", "proxy.internal", ""] {
        let message = Proxies::cidrs([cidr]).unwrap_err().to_string();
        assert!(
            message.contains(&format!("{cidr:?}")) && message.contains("10.0.0.0/8"),
            "{message}"
        );
    }
    assert!(Proxies::none().header("not a name").unwrap_err().is_invalid());
}
