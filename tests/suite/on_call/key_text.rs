use std::net::{IpAddr, Ipv6Addr};

use tower_quota::{Key, KeyOrId};

use super::in_memory;
use crate::support::{limit, seeds};

fn ip(text: &str) -> Key {
    text.parse::<IpAddr>().unwrap().into()
}

#[test]
fn each_kind_of_key_has_its_text() {
    for (key, text) in [
        (Key::from(7), "number:7"),
        (Key::from(-7), "number:-7"),
        (Key::from("7"), "text:7"),
        (Key::from(""), "text:"),
        (Key::from("ada+1@example.com"), "text:ada+1@example.com"),
        (Key::from("a + number:1\n\"é"), "text:a%20+%20number:1%0A%22%C3%A9"),
        (ip("203.0.113.7"), "ip:203.0.113.7"),
        (ip("2001:db8::1"), "ip:2001:db8::/64"),
        (ip("64:ff9b:0:0:1::"), "ip:64:ff9b::/64"),
        (Key::header("X-Tenant", "acme:eu"), "header:x-tenant:acme:eu"),
        (Key::query("a:b", "c"), "query:a%3Ab:c"),
        (Key::bearer_token("sk-1"), "bearer:sk-1"),
        (Key::from(("team", 7)), "text:team + number:7"),
    ] {
        assert_eq!((key.reveal().as_str(), text.parse::<Key>().unwrap()), (text, key.clone()));
        assert!(!format!("{key:?} {:?}", KeyOrId::from(&key)).contains(text));
    }
    for text in ["method:GET + path:/a%20b", "route:/users/{id}", "param:id:7", "missing"] {
        assert_eq!(text.parse::<Key>().unwrap().reveal(), text);
    }
}

#[test]
fn a_key_reads_as_people_type_it_or_says_what_to_write_and_never_what_was_written() {
    for (typed, key) in [
        (" Header : X-Tenant : acme\r\n", Key::header("x-tenant", "acme")),
        ("text:Müller GmbH", "Müller GmbH".into()),
        ("text:100%", "100%".into()),
        ("NUMBER:007", 7.into()),
        ("203.0.113.7", ip("203.0.113.7")),
        ("ip:203.0.113.7:4711", ip("203.0.113.7")),
        ("ip:::ffff:203.0.113.7", ip("203.0.113.7")),
        ("ip:[2001:DB8::5]", ip("2001:db8::1")),
    ] {
        assert_eq!(typed.parse::<KeyOrId>().unwrap(), key.into(), "{typed}");
    }
    for (typed, advice) in [
        ("sk-secret", "text:acme"),
        ("4711", "number:7"),
        ("text", "text:acme"),
        ("number:1,000", "plain digits"),
        ("header:sk-secret", "both the name and the value"),
        ("ip:10.1.0.0/16", "never a range"),
        ("id:abcdef", "32 hex digits"),
        ("0123456789abcdef0123456789abcdef", "begin it with id:"),
        ("text:secret + sons", "its kind"),
    ] {
        let message = typed.parse::<KeyOrId>().unwrap_err().to_string();
        assert!(
            message.contains(advice) && (typed == "text" || !message.contains(typed)),
            "{message}"
        );
    }
}

#[test]
fn every_key_reads_back_from_its_text_and_its_outcome_as_the_same_counter() {
    let (limiter, limit) = (in_memory().0.build(), limit("1000000/day"));
    for seed in seeds(3_000) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let part = |rng: &mut fastrand::Rng| {
            let length = [0, 1, 4, 9, 255, 300][rng.usize(..6)];
            let bytes: Vec<u8> = (0..length)
                .map(|_| if rng.bool() { rng.u8(..) } else { b" +:%20"[rng.usize(..6)] })
                .collect();
            let text = String::from_utf8_lossy(&bytes);
            match rng.u8(..8) {
                0 => Key::from(rng.u128(..)),
                1 => Key::from(rng.i128(..) >> rng.u32(..128)),
                2 => Key::from(IpAddr::from(rng.u32(..).to_be_bytes())),
                3 => Key::network(
                    Ipv6Addr::from(rng.u128(..) >> rng.u32(..128)).into(),
                    rng.u8(..130),
                ),
                4 => Key::header(&text, &bytes),
                5 => Key::query(&text, &text),
                6 => Key::bearer_token(&bytes),
                _ => Key::from(&bytes),
            }
        };
        let key = (0..rng.u8(..3)).fold(part(&mut rng), |key, _| (key, part(&mut rng)).into());
        let text = key.reveal();
        assert!(
            text.bytes().all(|it| (b' '..=b'~').contains(&it) && !b"\"\\<>'".contains(&it)),
            "{text}"
        );

        let used = |key: Key| limiter.check_sync(&limit, key).unwrap().outcomes()[0].clone();
        let first = used(key);
        assert_eq!(used(text.parse().unwrap()).used(), first.used() + 1, "{text}");
        assert_eq!(used(first.key()).used(), first.used() + 2, "{text}");
    }
}
