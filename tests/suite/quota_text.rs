use std::time::Duration;

use tower_quota::{Algorithm, OnFailure, Quota};

use crate::support::{ALGORITHMS, quota, seeds};

fn per(limit: u64, millis: u64) -> Quota {
    Quota::new(limit, Duration::from_millis(millis)).unwrap()
}

#[test]
fn quotas_are_read_as_people_type_them() {
    let log = Quota::per_hour(100).with_algorithm(Algorithm::SlidingLog);
    for (expected, spellings) in [
        (
            Quota::per_minute(100),
            &["100/minute", "100 per minute", " 100 / MIN\n", "100/M", "100/60 seconds"][..],
        ),
        (
            Quota::per_second(10),
            &["10/s", "10r/s", "10 req/sec", "10 Requests Per Second", "10\u{a0}/\u{a0}s"],
        ),
        (Quota::per_second(10), &["10 rps", "10RPS", "10 qps", "10.0/s", "10 rps token-bucket"]),
        (Quota::per_minute(60), &["60rpm", "60 tpm"]),
        (Quota::per_day(10_000), &["10_000/day", "10k/day", "10 K requests per day", "0.01M/d"]),
        (per(1, 2_000), &["0.5/s", ".5/s", "0.50 rps", "1 every 2 seconds"]),
        (per(1, 8_000), &["0.125/s"]),
        (per(5, 120_000), &["2.5/min"]),
        (Quota::per_second(1_500).with_burst(2_000), &["1.5k rps burst 2k", "1_500/s burst 2_000"]),
        (Quota::per_second(0), &["0/s", "0.0/s", "0/s burst 0"]),
        (Quota::per_second(50).with_burst(0), &["50/second burst 0 (refuses all)"]),
        (per(5, 900_000), &["5/15m", "5 per 15 minutes", "5/0.25h", "5/15m token-bucket"]),
        (per(1_000, 500), &["1000/500ms", "1000/500 milliseconds", "1000/0.5s"]),
        (per(1, 5_400_000), &["1/1h30m", "1/1h 30m"]),
        (
            per(1, 600_000).with_burst(5),
            &["1/10m burst 5", "1/10m, BURST=5", "1/10m burst 5 token bucket"],
        ),
        (log, &["100/hour sliding-log", "100/hr Sliding Log", "100/h;sliding_log"]),
        (Quota::per_day(999_999_999_999_999), &["99999999999999999999999/day"]),
    ] {
        spellings.iter().for_each(|text| assert_eq!(quota(text), expected, "{text}"));
    }
}

#[test]
fn a_bad_quota_is_refused_with_the_cause_and_a_form_that_works() {
    for (text, advice) in [
        ("1,000/h", "1000/h"),
        ("1.000/h", "1000/h"),
        ("1/h burst 1 000", "burst 1000"),
        ("1.500k/h", "ambiguous"),
        ("0,5/s", "0.5/s"),
        ("0.0000000001/s", "9 decimals"),
        ("0.001/day", "1ms to 366d"),
        ("1/s burst 1.5", "not a whole number"),
        ("50/s burst 0", "50/second burst 1"),
        ("50/s burst 0", "0/s to refuse all"),
        ("200 per day, 50 per hour", "one rule for each"),
        ("200 per day; 50/h", "one rule for each"),
        ("10 rps, 100 rpm", "one rule for each"),
        ("10 rps, 100/m", "one rule for each"),
        ("-1/s", "not a whole number"),
        ("100", "100/minute"),
        ("", "100/minute"),
        ("100/60", "100/15m"),
        ("100/", "100/15m"),
        ("100/fortnight", "not a period"),
        ("100/0s", "1ms to 366d"),
        ("100/367d", "1ms to 366d"),
        ("1/18446744073709551615s 1000ms", "1/366d"),
        ("1/30500568904943w7h15s1000ms", "1/366d"),
        ("1/h burst", "not a whole number"),
        ("1/h sliding", "sliding-window"),
        ("1/h burst 5 fixed-window", "1/hour fixed-window"),
    ] {
        let message = text.parse::<Quota>().unwrap_err().to_string();
        assert!(message.contains(&format!("{text:?}")) && message.contains(advice), "{message}");
    }
    let message = "9".repeat(1 << 20).parse::<Quota>().unwrap_err().to_string();
    assert!(message.contains("256 bytes") && message.len() < 300, "{message}");
}

#[test]
fn limits_and_bursts_saturate() {
    assert_eq!(Quota::per_second(u64::MAX).limit(), 999_999_999_999_999);
    assert_eq!(Quota::per_second(u64::MAX).with_burst(u64::MAX).burst(), 999_999_999_999_999);
    assert_eq!(Quota::per_day(1).with_burst(u64::MAX).burst(), 36_525);
    assert_eq!(Quota::per_day(0).with_burst(5).burst(), 0);
    assert!(Quota::new(1, Duration::MAX).unwrap_err().is_invalid());
}

#[test]
fn every_quota_survives_text_and_serde() {
    for seed in seeds(5_000) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let unit = [1, 1_000, 1_000_000, 60_000_000, 3_600_000_000][rng.usize(..5)];
        let mut number = || rng.u64(..) >> rng.u32(..64);
        let period =
            Duration::from_micros((number() % 31_622_400_000_000 / unit * unit).max(1_000));
        let original = Quota::new(number(), period).unwrap().with_burst(number());
        let original = original.with_algorithm(ALGORITHMS[rng.usize(..5)]);
        assert_eq!(quota(&original.to_string()), original);
        assert_eq!(serde_json::from_value::<Quota>(serde_json::json!(original)).unwrap(), original);
    }
}

#[test]
fn any_text_is_a_quota_or_an_error() {
    let words = "0 1 60 99999999999999999999 . , / per s ms h d w ns k _ rps month in from until calendar utc +9 2026-01-31 burst sliding log fixed window \u{130} \u{1f980}";
    let words: Vec<_> = words.split(' ').chain([" ", "/", "1/", "1/"]).collect();
    let mut accepted = 0;
    for seed in seeds(50_000) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let text: String = (0..rng.u8(..8)).map(|_| words[rng.usize(..words.len())]).collect();
        match text.parse::<Quota>() {
            Ok(read) => accepted += u32::from(quota(&read.to_string()) == read),
            Err(error) => assert!(error.to_string().starts_with("invalid quota"), "{text}"),
        }
    }
    assert!(accepted > 100, "{accepted}");
}

#[test]
fn algorithms_and_failure_policies_come_from_files() {
    use serde_json::{from_value, json};

    for algorithm in ALGORITHMS {
        assert_eq!(json!(algorithm), json!(algorithm.to_string()));
        assert_eq!(from_value::<Algorithm>(json!(algorithm)).unwrap(), algorithm);
    }
    for (text, policy) in [
        ("local", OnFailure::local()),
        (" Allow\n", OnFailure::allow()),
        ("REJECT", OnFailure::reject()),
        ("local, replicas=3", OnFailure::local().replicas(3)),
        ("allow 2 replicas", OnFailure::allow().replicas(2)),
    ] {
        assert_eq!(from_value::<OnFailure>(json!(text)).unwrap(), policy);
        assert_eq!(from_value::<OnFailure>(json!(policy)).unwrap(), policy);
    }
    for text in ["", "open", "local 3", "local replicas -1"] {
        let message = text.parse::<OnFailure>().unwrap_err().to_string();
        assert!(message.contains(&format!("{text:?}")) && message.contains("local replicas 3"));
    }
}
