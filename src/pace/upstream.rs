//! How long an upstream's response asks its client to stay away.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::header::{DATE, RETRY_AFTER};
use http::{HeaderMap, HeaderValue, StatusCode};

/// Far more than any real value. A longer one is ignored.
const MAX_VALUE_BYTES: usize = 1_024;
/// `Date` is in whole seconds and takes time to arrive, so a smaller difference is not skew.
const SKEW: Duration = Duration::from_secs(2);
/// A reset of this many seconds from now would be 31 years. As a Unix time it is in 2001.
const LEAST_UNIX_SECONDS: f64 = 1e9;
const LEAST_UNIX_MILLIS: f64 = 1e12;

/// `None` if it asks nothing, or nothing that makes sense.
pub(super) fn pause(status: StatusCode, headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let value = |name: &str| headers.get(name).and_then(text);
    let now = upstream_time(headers, now);
    let is_refusal =
        matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
    let retry_after = value(RETRY_AFTER.as_str()).filter(|_| is_refusal).and_then(|text| {
        number(text).map(seconds).or_else(|| until(httpdate::parse_http_date(text).ok()?, now))
    });
    let pushback = || Some(seconds(number(value("grpc-retry-pushback-ms")?)? / 1e3));
    // A refusal's own wait is more exact than a reset, which may be when the whole quota is back.
    retry_after.or_else(pushback).or_else(|| {
        let singles = spent_singles(headers).filter_map(|reset| reset_time(reset, now));
        singles.chain(spent_list_items(headers)).max()
    })
}

/// Times in a response are by the upstream's clock.
fn upstream_time(headers: &HeaderMap, now: SystemTime) -> SystemTime {
    let date = headers.get(DATE).and_then(text).and_then(|it| httpdate::parse_http_date(it).ok());
    let is_skewed =
        |date: &SystemTime| date.duration_since(now).unwrap_or_else(|it| it.duration()) > SKEW;
    date.filter(is_skewed).unwrap_or(now)
}

/// The reset beside each remainder of 0, as in `x-ratelimit-remaining-tokens` and
/// `x-ratelimit-reset-tokens`.
fn spent_singles(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    headers.iter().filter_map(|(name, value)| {
        let name = name.as_str();
        let is_quota = name.contains("ratelimit") || name.contains("rate-limit");
        let is_spent = is_quota && name.contains("remaining") && number(text(value)?)? == 0.0;
        text(headers.get(is_spent.then(|| name.replace("remaining", "reset"))?)?)
    })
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

/// Unix seconds, Unix milliseconds, seconds from now, a duration such as `6m0s`, or RFC 3339.
fn reset_time(text: &str, now: SystemTime) -> Option<Duration> {
    let since_epoch = now.duration_since(UNIX_EPOCH).ok()?;
    match number(text) {
        Some(millis @ LEAST_UNIX_MILLIS..) => seconds(millis / 1e3).checked_sub(since_epoch),
        Some(time @ LEAST_UNIX_SECONDS..) => seconds(time).checked_sub(since_epoch),
        Some(wait) => Some(seconds(wait)),
        None => match text.parse::<jiff::Timestamp>() {
            Ok(time) => time.duration_since(now.try_into().ok()?).try_into().ok(),
            Err(_) => text.parse::<jiff::SignedDuration>().ok()?.try_into().ok(),
        },
    }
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

fn until(time: SystemTime, now: SystemTime) -> Option<Duration> {
    time.duration_since(now).ok()
}
