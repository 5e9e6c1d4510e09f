use std::time::{Duration, UNIX_EPOCH};

use tower_quota::{Allowance, Key, Mode, Settings};

use super::{in_memory, json};
use crate::support::{limit, quota};

fn error(text: &str) -> String {
    serde_json::from_str::<Settings>(text).unwrap_err().to_string()
}

fn with_override(fields: &str) -> String {
    format!(
        r#"{{"api": {{"overrides": [{{"key": "number:1", "quota": "1/day"}}, {{{fields}}}]}}}}"#
    )
}

#[test]
fn a_document_survives_the_round_trip_and_its_debug_form_shows_no_key() {
    let until = Some(UNIX_EPOCH + Duration::from_micros(1_798_761_600_000_001));
    let settings = Settings::default()
        .quota("api", quota("200/hour sliding-log"))
        .mode("other", Mode::Off)
        .override_key("api", Key::bearer_token("sk-secret"), quota("5/month"), until)
        .override_key("api", Key::from(7).id(), Allowance::Unlimited, None);
    assert_eq!(json(&serde_json::to_string(&settings).unwrap()), settings);
    assert!(!format!("{settings:?}").contains("secret"));
    let removed = settings.clone().override_key("api", 7, Allowance::Default, None);
    assert!(!serde_json::to_string(&removed).unwrap().contains("unlimited"));
}

#[test]
fn case_spaces_nulls_and_other_ways_to_write_a_time_mean_the_same() {
    let clean = json(r#"{"api": {"quota": "200/hour", "mode": "shadow"}}"#);
    assert_eq!(
        json(
            "{\" api\":\r\n{\"mode\": \" SHADOW\", \"quota\": \"200 Per Hour\", \"overrides\": null}}"
        ),
        clean
    );
    assert_eq!(json(r#"{"api": {"quota": null, "mode": null}}"#), json(r#"{"api": {}}"#));

    let until = |time| {
        json(&with_override(&format!(
            r#""key": "text:a", "quota": "Unlimited", "until": "{time}""#
        )))
    };
    for time in [
        "2027-01-01",
        "2027-01-01 00:00",
        "2027-01-01t00:00:00.000z",
        " 2027-01-01 00:00:00 UTC ",
        "2027-01-01T09:00:00+09:00",
        "2027-01-01T09:00[Asia/Tokyo]",
    ] {
        assert_eq!(until(time), until("2027-01-01T00:00:00Z"), "{time}");
    }
    assert_eq!(until("9999-12-31T23:59:59Z"), until("2200-01-01"));
}

#[test]
fn an_error_names_its_place_and_its_cause() {
    let id = Key::from(1).id();
    for (text, expected) in [
        (
            r#"{"api": {"qouta": "1/day"}}"#.into(),
            r#"in "api": unknown field "qouta"; the fields are quota, mode"#,
        ),
        (
            r#"{"api": {"quota": "1,000/day"}}"#.into(),
            r#"in "api".quota: invalid quota "1,000/day""#,
        ),
        (r#"{"api": {"quota": 200}}"#.into(), r#"in "api".quota: invalid type: integer `200`"#),
        (
            r#"{"api": {"mode": "dry-run"}}"#.into(),
            r#"in "api".mode: invalid mode "dry-run": use enforce"#,
        ),
        (
            r#"{"api": {"mode": "off", "mode": "enforce"}}"#.into(),
            r#"in "api": "mode" is given twice"#,
        ),
        (r#"{"api": {}, "api": {}}"#.into(), r#"in "api": it is given twice"#),
        (r#"{"api": "1/day"}"#.into(), r#"expected "api" to have fields"#),
        (r#"{"api": {"overrides": {}}}"#.into(), r#""api".overrides to be a list"#),
        ("{\"a\\nb\": {\"c\\nd\": 1}}".into(), r#"in "a\nb": unknown field "c\nd""#),
        ("null".into(), "or {} for no settings"),
        (with_override(r#""quota": "9/day""#), r#"in "api".overrides[1]: it needs a "key""#),
        (
            with_override(r#""key": "acme""#),
            r#"in "api".overrides[1].key: invalid key: begin it with its kind"#,
        ),
        (
            with_override(&format!(r#""key": "id:{id}""#)),
            "overrides[1]: an earlier override has the same key",
        ),
        (
            with_override(r#""key": "text:a", "untill": "2027-01-01""#),
            r#"overrides[1]: unknown field "untill""#,
        ),
        (
            with_override(r#""key": "text:a", "until": "01/02/2027""#),
            r#"overrides[1].until: "01/02/2027" is not a date"#,
        ),
        (with_override(r#""key": "text:a", "until": "2027-02-30""#), "overrides[1].until: "),
        (with_override(r#""key": "text:a", "until": "1798761600""#), "overrides[1].until: "),
        (
            with_override(&format!(r#""key": "text:{}""#, "a".repeat(1_020))),
            "overrides[1].key: a key's text is at most 1024",
        ),
        (
            with_override(&format!(r#""key": "text:{}""#, "é".repeat(200))),
            "overrides[1].key: a key's text is at most 1024",
        ),
    ] {
        let message: String = error(&text as &String);
        assert!(
            message.contains(expected) && message.matches(" at line ").count() == 1,
            "{message}"
        );
    }
    drop(json(&with_override(&format!(r#""key": "text:{}""#, "a".repeat(1_019)))));
}

#[test]
fn one_override_too_many_is_refused_before_the_rest_is_read() {
    let entries = |count| {
        String::from_iter((0..count).map(|it: u32| format!(r#"{{"key":"id:{it:032x}"}},"#)))
    };
    let text = format!(
        r#"{{"a": {{"overrides": [{} {{"key": "missing"}}]}}, "b": {{"overrides": [{} not read"#,
        entries(9),
        entries(249_991)
    );
    assert!(error(&text).contains(r#"in "b".overrides[249990]: settings hold at most 250000"#));
}

#[test]
fn settings_from_code_that_are_out_of_bounds_change_nothing() {
    let (limiter, limit) = (in_memory().0.build(), limit("1/day"));
    let good = Settings::default().quota("limit", quota("5/day"));
    limiter.apply(&good).unwrap();
    let bad = good.mode("limit", Mode::Off).override_key(
        "limit",
        "a".repeat(2_000),
        quota("9/day"),
        None,
    );
    assert!(limiter.apply(&bad).unwrap_err().to_string().contains("name a longer key by its id"));
    assert_eq!(limiter.check_sync(&limit, 1).unwrap().remaining(), Some(4));
}
