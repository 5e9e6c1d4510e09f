//! How long an upstream's response asks its client to stay away.
//!
//! It is read by a few principles, and knows no vendor. An application reads anything else in
//! [`pause_from`](super::PaceLayer::pause_from).

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::header::{AGE, DATE};
use http::{HeaderMap, HeaderValue, StatusCode};

/// Far more than any real value. A longer one is ignored.
const MAX_VALUE_BYTES: usize = 1_024;
/// `Date` is in whole seconds and takes time to arrive, so a smaller difference is not skew.
const SKEW: Duration = Duration::from_secs(2);
/// A wait of this many seconds would be 31 years. As a Unix time it is in 2001.
const LEAST_UNIX_SECONDS: f64 = 1e9;
const LEAST_UNIX_MILLIS: f64 = 1e12;

/// What a response says of when to call again.
#[derive(Clone, Copy, Default)]
pub(super) struct Asked {
    pub(super) wait: Option<Duration>,
    /// Whether it is a 429 that names no wait.
    pub(super) needs_back_off: bool,
    /// Whether it shows that the upstream takes calls, as even a 404 does.
    pub(super) was_served: bool,
}

/// A wait as it was written. A span is the better, since it holds whatever the two clocks say.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Wait {
    /// With the time that is left until it.
    Instant(Duration),
    Span(Duration),
}

impl Wait {
    fn length(self) -> Duration {
        let (Self::Instant(length) | Self::Span(length)) = self;
        length
    }
}

pub(super) fn read(status: StatusCode, headers: &HeaderMap, now: SystemTime) -> Asked {
    // A cache gives an age of 0 to what it has just fetched.
    if header(headers, AGE.as_str()).and_then(number).is_some_and(|age| age > 0.0) {
        return Asked::default();
    }
    let now = upstream_time(headers, now);
    let is_refusal = status == StatusCode::TOO_MANY_REQUESTS;
    let is_error = status.as_u16() >= 400;

    let pushback = header(headers, "grpc-retry-pushback-ms").and_then(number);
    let pushback = pushback.map(|millis| Wait::Span(seconds(millis / 1e3)));
    let named = retry_afters(headers, now).filter(|_| is_error).chain(pushback).max();
    let named = named.map(Wait::length);
    // A refusal's own wait is more exact than a reset, which may be when the whole quota is back.
    let reset = || resets(headers, is_refusal, now).chain(spent_list_items(headers)).max();
    let is_some_time = |wait: &Duration| !wait.is_zero();
    let wait = named.filter(is_some_time).or_else(reset).filter(is_some_time);
    Asked {
        wait,
        needs_back_off: is_refusal && named.is_none() && wait.is_none(),
        was_served: !is_refusal && status.as_u16() < 500,
    }
}

/// Times in a response are by the upstream's clock.
fn upstream_time(headers: &HeaderMap, now: SystemTime) -> SystemTime {
    let date = header(headers, DATE.as_str()).and_then(|it| httpdate::parse_http_date(it).ok());
    let is_skewed =
        |date: &SystemTime| date.duration_since(now).unwrap_or_else(|it| it.duration()) > SKEW;
    date.filter(is_skewed).unwrap_or(now)
}

/// `Retry-After`, and its kin such as `retry-after-ms` and `x-ms-retry-after-ms`.
fn retry_afters(headers: &HeaderMap, now: SystemTime) -> impl Iterator<Item = Wait> {
    headers.iter().filter_map(move |(name, value)| {
        let name = name.as_str();
        name.trim_end_matches("-ms").ends_with("retry-after").then(|| wait(name, value, now))?
    })
}

/// The resets of the quotas that are spent, as in `x-ratelimit-reset-tokens` beside an
/// `x-ratelimit-remaining-tokens` of 0. In a refusal, a quota that gives no remainder is spent too.
fn resets(
    headers: &HeaderMap,
    is_refusal: bool,
    now: SystemTime,
) -> impl Iterator<Item = Duration> {
    let spent = headers.iter().filter_map(move |(name, value)| {
        let name = Some(name.as_str()).filter(|it| it.contains("limit") && it.contains("reset"))?;
        let quota = name.trim_end_matches("-ms").replace("reset-after", "reset");
        let remainder = header(headers, &quota.replace("reset", "remaining")).and_then(number);
        let is_spent = remainder.map_or(is_refusal, |remainder| remainder == 0.0);
        Some((quota, wait(name, value, now).filter(|_| is_spent)?))
    });
    // One quota can give its reset in several forms. Sorted from the greatest, its best comes first.
    let mut spent: Vec<_> = spent.collect();
    spent.sort_unstable_by(|a, b| b.cmp(a));
    spent.dedup_by(|a, b| a.0 == b.0);
    spent.into_iter().map(|(_, wait)| wait.length())
}

/// The IETF's `RateLimit`, as `"name";r=0;t=30`, `"name";a=0;w=30` or `remaining=0, reset=30`.
fn spent_list_items(headers: &HeaderMap) -> impl Iterator<Item = Duration> {
    let lines = headers.get_all("ratelimit").into_iter().filter_map(text);
    let items = lines.flat_map(|line| line.split(move |c| c == ',' && line.contains(';')));
    items.filter_map(|item| {
        let parameter = |names: [&str; 3]| {
            let mut pairs = item.split([';', ',']).filter_map(|pair| pair.split_once('='));
            number(pairs.find(|(name, _)| names.contains(&name.trim()))?.1.trim())
        };
        let is_spent = parameter(["r", "a", "remaining"])? == 0.0;
        parameter(["t", "w", "reset"]).filter(|_| is_spent).map(seconds)
    })
}

/// Seconds or, under a name that ends in `-ms`, milliseconds; a duration such as `6m0s`; a Unix time
/// in either unit; an HTTP date; or RFC 3339. `None` for an instant that has passed.
fn wait(name: &str, value: &HeaderValue, now: SystemTime) -> Option<Wait> {
    let text = text(value)?;
    let since_epoch = match number(text) {
        Some(millis @ LEAST_UNIX_MILLIS..) => seconds(millis / 1e3),
        Some(millis) if name.ends_with("-ms") => return Some(Wait::Span(seconds(millis / 1e3))),
        Some(time @ LEAST_UNIX_SECONDS..) => seconds(time),
        Some(span) => return Some(Wait::Span(seconds(span))),
        None => match text.parse::<jiff::SignedDuration>() {
            Ok(span) => return span.try_into().ok().map(Wait::Span),
            Err(_) => date(text)?,
        },
    };
    let left = since_epoch.checked_sub(now.duration_since(UNIX_EPOCH).ok()?)?;
    (!left.is_zero()).then_some(Wait::Instant(left))
}

/// The time from the Unix epoch to an HTTP date, or to one in RFC 3339.
fn date(text: &str) -> Option<Duration> {
    match httpdate::parse_http_date(text) {
        Ok(date) => date.duration_since(UNIX_EPOCH).ok(),
        Err(_) => text.parse::<jiff::Timestamp>().ok()?.as_duration().try_into().ok(),
    }
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).and_then(text)
}

fn text(value: &HeaderValue) -> Option<&str> {
    (value.len() <= MAX_VALUE_BYTES).then(|| value.to_str().ok())?.map(str::trim)
}

/// Digits, perhaps with a fraction.
fn number(text: &str) -> Option<f64> {
    text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.').then(|| text.parse().ok())?
}

/// Rounded to a microsecond, since a double holds a Unix time no better.
fn seconds(number: f64) -> Duration {
    Duration::from_micros((number * 1e6).round() as u64)
}
