use std::time::{Duration, UNIX_EPOCH};

use tower_quota::{Algorithm, Quota};

use super::{DAY, any_calendar, any_period, utc};
use crate::support::{quota, seeds};

#[test]
fn calendar_quotas_are_read_as_people_type_them() {
    let (month, day) = (Quota::per_month(1_000), Quota::per_calendar_day(500));
    let zone = |name| day.in_zone(name).unwrap();
    let anchored = month.anchored_at(utc("2026-01-31T09:30")).unwrap();
    for (expected, shown, spellings) in [
        (month, "1000/month", &["1k per Month", " 1000 / 1 MO ", "1000 per calendar month"][..]),
        (month, "1000/month", &["1000/month in utc", "1000 requests/month, calendar"]),
        (Quota::per_months(1_000, 3).unwrap(), "1000/3 months", &["1000/3mo", "1000/quarter"]),
        (Quota::per_year(1_000), "1000/year", &["1000/12 months", "1000/1y", "1000 every year"]),
        (day, "500/day calendar", &["500/24h CALENDAR", "500/calendar day", "500/d in UTC"]),
        (Quota::per_calendar_week(500), "500/week calendar", &["500/7d calendar"]),
        (
            zone("Asia/Tokyo"),
            "500/day in Asia/Tokyo",
            &["500 PER DAY IN ASIA/TOKYO", "500/day calendar,  in asia / tokyo\n"],
        ),
        (
            zone("australia/perth"),
            "500/day in Australia/Perth",
            &["500 per day in Australia/Perth"],
        ),
        (zone("America/New_York"), "500/day in America/New_York", &["500/d in America/New York"]),
        (zone("Asia/Calcutta"), "500/day in Asia/Calcutta", &[]),
        (zone("Etc/GMT+5"), "500/day in Etc/GMT+5", &[]),
        (zone("+05:30"), "500/day in +05:30", &["500/day in UTC+5:30", "500/day in +0530"]),
        (zone("-08"), "500/day in -08:00", &["500/day in GMT -8"]),
        (
            anchored,
            "1000/month from 2026-01-31T09:30:00Z",
            &[
                "1000/MONTH FROM 2026-01-31t09:30z",
                "1000/month from 2026-01-31 09:30:00 UTC",
                "1000/month from 2026-01-31T09:30:00.999+00:00",
                "1000/month from 2026-01-31T18:30:00+09:00 in UTC",
            ],
        ),
        (
            anchored.in_zone("Asia/Tokyo").unwrap(),
            "1000/month from 2026-01-31T09:30:00Z in Asia/Tokyo",
            &[
                "1000/month in Asia/Tokyo from 2026-01-31T09:30:00Z",
                "1000/month from 2026-01-31T18:30:00+09:00[Asia/Tokyo]",
            ],
        ),
        (
            anchored.in_zone("+09:00").unwrap(),
            "1000/month from 2026-01-31T09:30:00Z in +09:00",
            &["1000/month from 2026-01-31 18:30 +09:00"],
        ),
        (
            month.ending_at(utc("2026-02-28T14:59:59.5")).unwrap().in_zone("Asia/Tokyo").unwrap(),
            "1000/month until 2026-02-28T15:00:00Z in Asia/Tokyo",
            &["1000/month until 2026-03-01 in Asia/Tokyo"],
        ),
    ] {
        assert_eq!(expected.to_string(), shown);
        spellings
            .iter()
            .chain([&shown])
            .for_each(|text| assert_eq!(quota(text), expected, "{text}"));
    }
}

#[test]
fn a_plain_day_stays_a_bucket_and_a_capital_m_a_minute() {
    assert_eq!(quota("500/day"), Quota::per_day(500));
    assert_eq!(quota("500/week").algorithm(), Algorithm::TokenBucket);
    assert_eq!(quota("500/1M"), Quota::per_minute(500));
}

#[test]
fn a_bad_calendar_is_refused_with_the_cause_and_a_form_that_works() {
    for (text, cause, advice) in [
        ("5/day in Asia/Atlantis", "not a known time zone", "Asia/Tokyo"),
        ("5/day in Etc/Unknown", "not a known time zone", "Asia/Tokyo"),
        ("5/day in", "not a known time zone", "Asia/Tokyo"),
        ("5/day in +25:00", "not an offset", "+05:30"),
        ("5/month from 2026-02-30", "\"2026-02-30\" is not a date", "2026-01-31"),
        ("5/month from 31/01/2026", "is not a date", "2026-01-31"),
        ("5/month from 1969-12-31", "1970 to 2105", "2026-01-31"),
        ("5/month until 9999-12-31", "1970 to 2105", "2026-01-31"),
        ("5/month from 2026-01-01 until 2026-02-01", "both", "keep one"),
        ("5/day in UTC in Asia/Tokyo", "twice", "keep one"),
        ("5/month burst 2", "no burst", "\"5/month\""),
        ("5/month token-bucket", "no other algorithm", "\"5/month\""),
        ("5/day calendar sliding-log", "no other algorithm", "\"5/day calendar\""),
        ("5/day in Asia/Tokyo burst 2", "no burst", "\"5/day in Asia/Tokyo\""),
        (
            "5/month from 2026-01-31 fixed-window",
            "no other algorithm",
            "\"5/month from 2026-01-31\"",
        ),
        ("5/hour in Asia/Tokyo", "whole days", "5/hour aligned-window"),
        ("5/13 months", "1 to 12", "5/3 months"),
        ("5/0 months", "1 to 12", "5/3 months"),
        ("5/1.5 months", "whole number of months", "5/3 months"),
        ("5/2 years", "1 to 12", "5/year"),
        ("2.5/month", "whole number", "5/month"),
    ] {
        let message = text.parse::<Quota>().unwrap_err().to_string();
        let (_, why) = message.split_once(&format!("{text:?}")).unwrap();
        assert!(why.contains(cause) && why.contains(advice), "{message}");
    }
}

#[test]
fn settings_lose_nothing_in_silence() {
    let (day, now) = (Quota::per_day(5), utc("2026-01-31"));
    assert_eq!(day.in_zone("UTC").unwrap(), Quota::per_calendar_day(5));
    assert_eq!(day.with_algorithm(Algorithm::Calendar), Quota::per_calendar_day(5));
    let log = day.with_algorithm(Algorithm::SlidingLog);
    for unfit in [day.with_burst(2), log, Quota::per_hour(5), Quota::in_flight(5)] {
        assert!(unfit.in_zone("UTC").unwrap_err().is_invalid());
        assert!(unfit.anchored_at(now).is_err() && unfit.ending_at(now).is_err());
    }
    // The second is what milliseconds give when they are taken for seconds.
    for time in [UNIX_EPOCH - DAY, UNIX_EPOCH + Duration::from_secs(1_769_851_800_000)] {
        assert!(day.anchored_at(time).is_err() && day.ending_at(time).is_err());
    }
    assert!(Quota::per_months(5, 0).is_err() && Quota::per_months(5, 13).is_err());

    let tokyo = quota("5/day in Asia/Tokyo");
    assert_eq!((tokyo.with_burst(2), tokyo.with_algorithm(Algorithm::Calendar)), (tokyo, tokyo));
    assert_eq!(tokyo.with_algorithm(Algorithm::TokenBucket), day);
    let hourly = Quota::per_hour(5).with_algorithm(Algorithm::Calendar);
    assert_eq!(hourly, quota("5/hour aligned-window"));
}

#[test]
fn every_calendar_quota_survives_text_and_serde() {
    for seed in seeds(2_000) {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let rate = format!("{}/{}", rng.u64(..) >> rng.u32(..64), any_period(rng));
        let original = any_calendar(&rate, rng);
        assert_eq!(quota(&original.to_string()), original);
        assert_eq!(serde_json::from_value::<Quota>(serde_json::json!(original)).unwrap(), original);
    }
}

#[test]
fn every_named_zone_survives_the_text() {
    let database = jiff::tz::TimeZoneDatabase::bundled();
    let names: Vec<_> = database.available().collect();
    assert!(names.len() > 500);
    for name in names {
        let original = Quota::per_month(5).in_zone(name.as_str()).unwrap();
        assert_eq!(quota(&format!("5 per month in {name}").to_uppercase()), original);
        assert_eq!(quota(&original.to_string()), original);
    }
}
