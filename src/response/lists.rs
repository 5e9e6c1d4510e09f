//! The IETF headers that list every rule.

use http::{HeaderMap, HeaderName};

use super::{HeaderStyle, text};
use crate::clock::{Micros, SECOND};
use crate::identity::Name;
use crate::quota::{MAX_LIMIT, Quota};

const STATE: HeaderName = HeaderName::from_static("ratelimit");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");

pub(super) struct Lists(pub(super) Vec<Listed>);

pub(super) struct Listed {
    pub(super) name: Name,
    pub(super) quota: Quota,
    /// For a calendar, the length of the present window.
    pub(super) period: Micros,
    pub(super) remaining: u64,
    pub(super) reset_seconds: u64,
}

impl Lists {
    pub(super) fn append_to(&self, headers: &mut HeaderMap, style: HeaderStyle) {
        match style {
            HeaderStyle::Draft6 => self.append(headers, POLICY, draft_6_policy),
            HeaderStyle::Draft11 => self.append_named(headers, "r", "t"),
            HeaderStyle::Draft12 => self.append_named(headers, "a", "w"),
            HeaderStyle::XRateLimit | HeaderStyle::XRateLimitRelative | HeaderStyle::None => {}
        }
    }

    fn append_named(&self, headers: &mut HeaderMap, left: &str, time: &str) {
        // Here a policy's window is optional, and must be whole seconds.
        self.append(headers, POLICY, |Listed { name, quota, period, .. }| {
            let policy = format!("\"{}\";q={}", name.as_str(), quota.limit);
            Some(match period.is_multiple_of(SECOND) {
                _ if quota.is_in_flight() => format!("{policy};qu=\"concurrent-requests\""),
                true => format!("{policy};w={}", period / SECOND),
                false => policy,
            })
        });
        self.append(headers, STATE, |Listed { name, quota, remaining, reset_seconds, .. }| {
            let state = format!("\"{}\";{left}={remaining}", name.as_str());
            Some(if quota.is_in_flight() {
                state
            } else {
                format!("{state};{time}={reset_seconds}")
            })
        });
    }

    /// The drafts forbid two items of one name or, in draft 6, of one quota. The first stays.
    fn append(
        &self,
        headers: &mut HeaderMap,
        name: HeaderName,
        item: impl Fn(&Listed) -> Option<String>,
    ) {
        fn subject(item: &str) -> &str {
            item.split(';').next().unwrap_or_default().trim()
        }
        let mut added: Vec<String> = Vec::new();
        for item in self.0.iter().filter_map(item) {
            let lines = headers.get_all(&name).into_iter().filter_map(|line| line.to_str().ok());
            let mut others =
                lines.flat_map(|line| line.split(',')).chain(added.iter().map(String::as_str));
            if !others.any(|other| subject(other).eq_ignore_ascii_case(subject(&item))) {
                added.push(item);
            }
        }
        if !added.is_empty() {
            let _dropped_if_the_map_is_full = headers.try_append(name, text(&added.join(", ")));
        }
    }
}

/// Draft 6 requires a window of whole seconds, so the rate is given for the next such window up,
/// and rounded down. A quota in flight has no window, and is left out.
fn draft_6_policy(&Listed { quota, period, .. }: &Listed) -> Option<String> {
    let seconds = period.div_ceil(SECOND);
    let limit = u128::from(quota.limit) * u128::from(seconds * SECOND) / u128::from(period.max(1));
    (!quota.is_in_flight()).then(|| format!("{};w={seconds}", limit.min(MAX_LIMIT.into())))
}
