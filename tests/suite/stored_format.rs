//! Pins format 1. Released versions share these keys, so a failure here is not fixed by editing it.

use std::net::IpAddr;
use std::time::{SystemTime, UNIX_EPOCH};

use redis::Commands;
use tower_quota::key::{self, Extractor};
use tower_quota::{Algorithm, Charge, Key, Limiter, ManualClock};

use crate::support::{ALGORITHMS, Server, limit, named, patient, seconds, seeds};

/// The first 128 bits of the SHA-256 of `t\x03ada`.
const ADA: &str = "217a3c67ab41c1bff161e2fe1c9d93b8";
const START: f64 = 1_893_456_000e6;

fn packed(numbers: &[f64]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_le_bytes()).collect()
}

/// The elements of a list, or a string as one element.
fn read(server: &Server, key: &str) -> Vec<Vec<u8>> {
    let list = server.try_run(&format!("LRANGE {key} 0 -1"));
    list.unwrap_or_else(|_| vec![server.get(&format!("GET {key}"))])
}

fn write(connection: &mut redis::Connection, key: &str, elements: &[Vec<u8>], is_list: bool) {
    connection.del::<_, ()>(key).unwrap();
    let result: Result<(), _> =
        if is_list { connection.rpush(key, elements) } else { connection.set(key, &elements[0]) };
    result.unwrap();
}

async fn start() -> (Server, ManualClock, Limiter) {
    let (server, clock) = (Server::start(), ManualClock::new());
    let limiter = patient(server.backend().clock(clock.clone())).await;
    (server, clock, limiter)
}

/// The algorithm, a log's entries, the numbers after the generation, and the units used.
type Golden = (&'static str, Vec<[f64; 2]>, Vec<f64>, u64);

/// 10 a minute with a lockout of 30 s, after a cost of 4 at 45 s, and a cost of 3 and a denial at 60 s.
fn golden() -> [Golden; 5] {
    let (first, written, locked_until) = (START + 45e6, START + 60e6, START + 90e6);
    [
        ("token-bucket", vec![], vec![written, locked_until, 4.0, 30e6, 10.0, 7.0], 5),
        ("fixed-window", vec![], vec![written, locked_until, START + 105e6, 7.0], 7),
        ("aligned-window", vec![], vec![written, locked_until, START + 120e6, 3.0], 3),
        ("sliding-window", vec![], vec![written, locked_until, 4.0, 3.0], 7),
        (
            "sliding-log",
            vec![[first, 0.0], [written, 4.0]],
            vec![written, locked_until, 7.0, written],
            7,
        ),
    ]
}

#[tokio::test]
async fn keys_and_values_are_written_as_pinned() {
    for (algorithm, entries, numbers, _) in golden() {
        let (server, clock, limiter) = start().await;
        let limit = named("api", &format!("10/minute {algorithm}")).lockout(seconds(30.0));
        for (wait, cost, is_admitted) in [(45.0, 4, true), (15.0, 3, true), (0.0, 10, false)] {
            clock.advance(seconds(wait));
            assert_eq!(
                limiter.check_all([Charge::new(&limit, "ada").cost(cost)]).await.is_admitted(),
                is_admitted
            );
        }
        let key = format!("quota:1:{{{ADA}}}:api:{algorithm}:60000000");
        assert_eq!(server.keys(), [&*key]);
        let mut stored = read(&server, &key);
        assert_eq!(stored.pop().unwrap()[4..], packed(&numbers), "{algorithm}");
        assert_eq!(stored, entries.iter().map(|entry| packed(entry)).collect::<Vec<_>>());
    }
}

#[tokio::test]
async fn pinned_values_are_read_whole() {
    let (server, clock, limiter) = start().await;
    clock.advance(seconds(60.0));
    for (algorithm, entries, numbers, used) in golden() {
        let mut elements: Vec<_> = entries.iter().map(|entry| packed(entry)).collect();
        elements.push([vec![1, 2, 3, 4], packed(&numbers)].concat());
        write(
            &mut server.connection().unwrap(),
            &format!("quota:1:{{{ADA}}}:api:{algorithm}:60000000"),
            &elements,
            !entries.is_empty(),
        );
        let decision = limiter.peek(&named("api", &format!("10/minute {algorithm}")), "ada").await;
        let outcome = &decision.outcomes()[0];
        assert_eq!(
            (outcome.used(), outcome.locked_for()),
            (used, Some(seconds(30.0))),
            "{algorithm}"
        );
    }
}

#[tokio::test]
async fn a_calendars_key_and_value_are_written_and_read_as_pinned() {
    const HOUR: f64 = 3_600e6;
    for (period, mean, start, end) in [
        ("day in Asia/Tokyo", "86400000000", START - 9.0 * HOUR, START + 15.0 * HOUR),
        ("week calendar", "604800000000", START - 24.0 * HOUR, START + 144.0 * HOUR),
        ("month", "2629746000000", START, START + 744.0 * HOUR),
        ("year from 2029-01-02", "31556952000000", START - 8_736.0 * HOUR, START + 24.0 * HOUR),
    ] {
        let (server, clock, limiter) = self::start().await;
        let limit = named("api", &format!("10/{period}")).lockout(seconds(30.0));
        clock.advance(seconds(45.0));
        limiter.charge(&limit, "ada", 10).await;
        assert!(!limiter.check(&limit, "ada").await.is_admitted());
        let key = format!("quota:1:{{{ADA}}}:api:calendar:{mean}");
        assert_eq!(server.keys(), [&*key]);
        assert_eq!(
            read(&server, &key)[0][4..],
            packed(&[START + 45e6, START + 75e6, start, end, 10.0])
        );

        let value =
            [vec![1, 2, 3, 4], packed(&[START, 0.0, START - HOUR, START + HOUR, 7.0])].concat();
        write(&mut server.connection().unwrap(), &key, &[value], false);
        let usage = limiter.usage(&limit, "ada").await.unwrap();
        let time = |micros| UNIX_EPOCH + seconds(micros / 1e6);
        assert_eq!(
            (usage.used(), usage.period()),
            (7, Some(time(START - HOUR)..time(START + HOUR)))
        );
    }
}

#[tokio::test]
async fn keys_are_framed_as_pinned() {
    use sha2::{Digest, Sha256};
    use tower::ServiceExt;

    let app = axum::Router::new().route(
        "/u/{id}",
        axum::routing::get(async |head: http::request::Parts| axum::Extension(head)),
    );
    let response = app.oneshot(crate::layer::get("/u/7")).await.unwrap();
    let extract = |extractor: Extractor| {
        extractor.extract(response.extensions().get().unwrap()).unwrap().unwrap()
    };
    let ip = |text: &str| Key::from(text.parse::<IpAddr>().unwrap());
    let long = [&b"t\xff\0\0\0\0\0\0\0\xff"[..], &[b'x'; 255]].concat();
    for (key, framed) in [
        (Key::from("ada"), &b"t\x03ada"[..]),
        (Key::from("x".repeat(255)), &long),
        (Key::from((-12, "a")), b"i\x03-12t\x01a"),
        (ip("203.0.113.7"), b"a\x04\xcb\x00\x71\x07"),
        (ip("2001:db8::1"), b"a\x11\x20\x01\x0d\xb8\0\0\0\0\0\0\0\0\0\0\0\0\x40"),
        (Key::header("X-Key", "k"), b"h\x05x-keyv\x01k"),
        (Key::query("key", "k"), b"q\x03keyv\x01k"),
        (Key::bearer_token("k"), b"b\x01k"),
        (extract(key::method()), b"m\x03GET"),
        (extract(key::path()), b"p\x04/u/7"),
        (extract(key::matched_route()), b"r\x07/u/{id}"),
        (extract(key::path_param("id")), b"n\x02idv\x017"),
    ] {
        assert_eq!(key.id().to_string(), hex::encode(&Sha256::digest(framed)[..16]), "{framed:?}");
    }

    let rule = tower_quota::Rule::new("rule", "1/s".parse().unwrap(), key::header("absent"));
    let layer =
        tower_quota::RateLimitLayer::builder(Limiter::new(tower_quota::MemoryBackend::new()))
            .rule(rule);
    let missing =
        layer.build().unwrap().explain(response.extensions().get().unwrap()).await.unwrap();
    assert_eq!(
        missing.outcomes()[0].key_id().to_string(),
        hex::encode(&Sha256::digest(b"0\0")[..16])
    );
}

#[tokio::test]
async fn a_key_expires_when_its_quota_is_whole_and_denials_leave_it_alone() {
    let server = Server::start();
    let limiter = patient(server.backend()).await;
    for algorithm in ALGORITHMS {
        server.run("FLUSHALL");
        let limit = limit(&format!("2/366d {algorithm}"));
        assert!(limiter.check(&limit, 1).await.is_admitted());
        let last = limiter.check(&limit, 1).await;
        // Redis counts the expiry from the write, which comes a moment after the script's time.
        let moment = last.time().elapsed().unwrap_or_default().as_millis() as i64 + 2;
        let key = &server.keys()[0];
        let stored = read(&server, key);
        assert!(!limiter.check(&limit, 1).await.is_admitted());
        assert_eq!(read(&server, key), stored);

        let millis = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap().as_millis() as i64;
        let whole = millis(last.time() + last.outcomes()[0].reset_after());
        let before = millis(SystemTime::now());
        let left: i64 = server.get(&format!("PTTL {key}"));
        let after = millis(SystemTime::now());
        assert!(before + left <= whole + moment && whole <= after + left, "{algorithm}");
    }
}

#[tokio::test]
async fn an_aligned_windows_key_expires_with_it_however_late_the_requests() {
    let (server, clock, limiter) = start().await;
    // A manual clock's keys are kept ten minutes longer, since it stands still.
    for (wait, left) in [(45.0, 15), (10.0, 5)] {
        clock.advance(seconds(wait));
        assert!(limiter.check(&limit("2/60s aligned-window"), 1).await.is_admitted());
        let ttl: i64 = server.get(&format!("TTL {}", server.keys()[0]));
        assert!((left - 4..=left).contains(&(ttl - 600)), "{ttl}");
    }
}

#[tokio::test]
async fn a_log_stores_no_more_entries_than_its_limit() {
    let (server, clock, limiter) = start().await;
    let log = limit("100/60s sliding-log");
    for _ in 0..100 {
        clock.advance(seconds(0.1));
        assert!(limiter.check(&log, 1).await.is_admitted());
    }
    assert!(
        limiter
            .check_each(vec![Charge::new(&log, 1); 49_900])
            .await
            .iter()
            .all(|it| !it.is_admitted())
    );
    assert_eq!(read(&server, &server.keys()[0]).len(), 100 + 1, "the entries and the trailer");
}

#[tokio::test]
async fn a_denial_and_a_full_refund_leave_no_key() {
    let (server, _, limiter) = start().await;
    for text in ["5/60s", "5/60s sliding-window", "5/60s sliding-log"] {
        let charges = [Charge::new(&limit(text), 1), Charge::new(&named("closed", "0/s"), 1)];
        assert!(!limiter.check_all(charges).await.is_admitted());
        let admission = limiter.reserve([Charge::new(&limit(text), 1)]).await.unwrap();
        admission.take_receipt("limit").unwrap().settle(0).await.unwrap();
        assert_eq!(server.keys(), [""; 0]);
    }
}

#[tokio::test]
async fn a_damaged_key_is_new_and_affects_no_other() {
    for algorithm in ALGORITHMS {
        let (server, _, limiter) = start().await;
        let limit = named("api", &format!("2/minute {algorithm}"));
        let key = format!("quota:1:{{{ADA}}}:api:{algorithm}:60000000");
        let junk =
            ["SET _ junk", "SET _ 12", "HSET _ a b", "RPUSH _ a b", "ZADD _ 1 a"].map(String::from);
        let right_length =
            [36, 52].map(|n| ["SET", "RPUSH"].map(|it| format!("{it} _ {}", "x".repeat(n))));
        for (neighbour, damage) in junk.iter().chain(right_length.as_flattened()).enumerate() {
            server.run(&format!("DEL {key}"));
            server.run(&damage.replace('_', &key));
            let charges = [Charge::new(&limit, "ada"), Charge::new(&limit, neighbour)];
            let decisions = limiter.check_each(charges.iter().cycle().take(6).cloned()).await;
            assert!(decisions.iter().all(|decision| !decision.is_fallback()));
            assert_eq!(
                decisions.iter().filter(|it| it.is_admitted()).count(),
                4,
                "{algorithm} {damage}"
            );
            assert!(server.get::<i64>(&format!("PTTL {key}")) > 0);
        }
    }
}

#[tokio::test]
async fn a_key_whose_expiry_was_removed_still_ends_and_gets_a_new_one() {
    for algorithm in ALGORITHMS {
        let (server, clock, limiter) = start().await;
        let limit = limit(&format!("1/minute {algorithm}"));
        assert!(limiter.check(&limit, 1).await.is_admitted());
        let key = &server.keys()[0];
        server.run(&format!("PERSIST {key}"));
        assert!(!limiter.check(&limit, 1).await.is_admitted());
        clock.advance(seconds(120.0));
        assert!(limiter.check(&limit, 1).await.is_admitted());
        assert!(server.get::<i64>(&format!("PTTL {key}")) > 0);
    }
}

/// Fuzzes the Lua that reads stored values, with real values that are then spoiled.
#[tokio::test]
async fn no_stored_value_fails_a_call_or_leaves_a_key_without_an_expiry() {
    let (server, clock, limiter) = start().await;
    let mut connection = server.connection().unwrap();
    let odd = [
        f64::NAN,
        f64::INFINITY,
        -1.0,
        -0.0,
        0.5,
        0.0,
        1.0,
        1e300,
        4_503_599_627_370_495.0,
        START,
        2e15 - 2.0,
    ];
    for seed in seeds(600) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (period, algorithm) = match ALGORITHMS.get(rng.usize(..6)) {
            Some(&algorithm) => (60, algorithm),
            None => (86_400, Algorithm::Calendar),
        };
        let limit =
            named("api", &format!("9/{period}s {algorithm}")).lockout(seconds(rng.u8(..2).into()));
        let key = format!("quota:1:{{{ADA}}}:api:{algorithm}:{period}000000");
        connection.del::<_, ()>(&key).unwrap();
        clock.set(ManualClock::new().now());
        let mut receipts = Vec::new();
        for _ in 0..rng.u8(1..9) {
            clock.advance(seconds(rng.f64() * 9.0));
            receipts.push(
                limiter
                    .reserve([Charge::new(&limit, "ada")])
                    .await
                    .unwrap()
                    .take_receipt("api")
                    .unwrap(),
            );
        }

        let list = connection.lrange::<_, Vec<Vec<u8>>>(&key, 0, -1);
        let is_list = list.is_ok();
        let mut elements = list.unwrap_or_else(|_| vec![connection.get(&key).unwrap()]);
        for _ in 0..rng.u8(1..4) {
            let (at, other) = (rng.usize(..elements.len()), rng.usize(..elements.len()));
            let field = elements[at].rchunks_exact_mut(8).nth(rng.usize(..6));
            match (rng.u8(..8), field) {
                (0, _) => elements.swap(at, other),
                (1, _) => elements[at].resize(rng.usize(..60), rng.u8(..)),
                (2, Some(field)) => field[rng.usize(..8)] ^= 1 << rng.u8(..8),
                (3 | 4, Some(field)) => {
                    field.copy_from_slice(&((rng.u64(..) >> rng.u8(11..64)) as f64).to_le_bytes())
                }
                (_, Some(field)) => {
                    field.copy_from_slice(&odd[rng.usize(..odd.len())].to_le_bytes())
                }
                (_, None) => {}
            }
        }
        write(&mut connection, &key, &elements, is_list);
        connection.expire::<_, ()>(&key, 600).unwrap();

        for receipt in receipts {
            clock.advance(seconds(rng.f64() * 9.0));
            let check = limiter.check_all([Charge::new(&limit, "ada").cost(rng.u64(..11))]);
            let settle = async { receipt.settle(rng.u64(..3)).await };
            let (settled, decision) = tokio::join!(settle, check);
            assert!(
                settled.is_ok() && !decision.is_fallback(),
                "seed {seed}: {settled:?} {elements:?}"
            );
        }
        assert_ne!(connection.pttl::<_, i64>(&key).unwrap(), -1, "seed {seed}");
    }
}
