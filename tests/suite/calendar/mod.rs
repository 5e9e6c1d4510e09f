//! Calendar quotas: their text, their windows, and what differs between backends.

mod outage;
mod playground;
mod redis;
mod text;
mod windows;

use std::ops::Range;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tower_quota::Quota;

use crate::support::quota;

pub(crate) const HOUR: Duration = Duration::from_secs(3_600);
pub(crate) const DAY: Duration = Duration::from_secs(86_400);
pub(crate) const TICK: Duration = Duration::from_micros(1);

/// Between them they skip midnight, repeat it, move by half an hour and lose a whole day.
const ZONES: [&str; 10] = [
    "UTC",
    "-03:30",
    "Asia/Tokyo",
    "Asia/Kathmandu",
    "America/New_York",
    "America/Sao_Paulo",
    "America/Havana",
    "Australia/Lord_Howe",
    "Pacific/Apia",
    "Africa/Casablanca",
];

/// A date, or a date and a time, in UTC.
pub(crate) fn utc(text: &str) -> SystemTime {
    let local: jiff::civil::DateTime = text.parse().unwrap();
    jiff::tz::Offset::UTC.to_timestamp(local).unwrap().try_into().unwrap()
}

pub(crate) fn between(start: &str, end: &str) -> Range<SystemTime> {
    utc(start)..utc(end)
}

/// A whole second from 1972 to 2104.
pub(crate) fn any_time(rng: &mut fastrand::Rng) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(rng.u64(63_072_000..4_228_588_800))
}

pub(crate) fn any_zone(rng: &mut fastrand::Rng) -> &'static str {
    ZONES[rng.usize(..ZONES.len())]
}

pub(crate) fn any_period(rng: &mut fastrand::Rng) -> &'static str {
    ["day", "week", "10d", "month", "month", "3 months", "year"][rng.usize(..7)]
}

/// `rate` with any zone, and any kind of anchor.
pub(crate) fn any_calendar(rate: &str, rng: &mut fastrand::Rng) -> Quota {
    let (zone, time) = (any_zone(rng), any_time(rng));
    let plain = quota(&format!("{rate} in {zone}"));
    let date = &jiff::Timestamp::try_from(time).unwrap().to_string()[..10];
    match rng.u8(..6) {
        0 => plain,
        1 => plain.ending_at(time).unwrap(),
        2 => quota(&format!("{rate} from {date} in {zone}")),
        3 => quota(&format!("{rate} from {date}T02:30 in {zone}")),
        _ => plain.anchored_at(time).unwrap(),
    }
}
