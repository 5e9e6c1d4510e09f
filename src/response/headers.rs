//! The headers that tell a client how its quota stands.

use http::{HeaderMap, HeaderName};

use super::{number, retry_seconds, text};
use crate::clock::SECOND;
use crate::counter::{Status, Verdict};
use crate::identity::Name;
use crate::quota::Quota;

const X_NAMES: [HeaderName; 3] = [
    HeaderName::from_static("x-ratelimit-limit"),
    HeaderName::from_static("x-ratelimit-remaining"),
    HeaderName::from_static("x-ratelimit-reset"),
];
const DRAFT_6_NAMES: [HeaderName; 3] = [
    HeaderName::from_static("ratelimit-limit"),
    HeaderName::from_static("ratelimit-remaining"),
    HeaderName::from_static("ratelimit-reset"),
];
const STATE: HeaderName = HeaderName::from_static("ratelimit");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");

/// Which quota headers a layer puts on admitted and denied responses.
///
/// The single-valued ones describe the rule nearest to exhaustion, and are left alone if something
/// inside the layer has set them. The lists describe every rule, and are appended to. The reset time
/// is that until the quota is whole, or on a denial the same as `Retry-After`.
///
/// The IETF styles are versions of draft-ietf-httpapi-ratelimit-headers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HeaderStyle {
    /// `X-RateLimit-Limit`, `X-RateLimit-Remaining`, and `X-RateLimit-Reset` in Unix seconds.
    #[default]
    XRateLimit,
    /// The same, with `X-RateLimit-Reset` in seconds from now.
    XRateLimitRelative,
    /// `RateLimit-Limit`, `RateLimit-Remaining`, `RateLimit-Reset`, and `RateLimit-Policy: 100;w=60`.
    Draft6,
    /// `RateLimit: "name";r=50;t=30` and `RateLimit-Policy: "name";q=100;w=60`.
    Draft11,
    /// `RateLimit: "name";a=50;w=30` and `RateLimit-Policy: "name";q=100;w=60`.
    Draft12,
    /// No quota headers. A denial still says when to retry.
    None,
}

/// What the headers will say. It is small, because it waits in the response's future.
#[derive(Debug, Default)]
pub(crate) struct QuotaHeaders {
    style: HeaderStyle,
    /// The limit, remaining and reset of the nearest rule.
    nearest: Option<[u64; 3]>,
    listed: Vec<Listed>,
}

#[derive(Debug)]
struct Listed {
    name: Name,
    quota: Quota,
    remaining: u64,
    reset_seconds: u64,
}

impl QuotaHeaders {
    #[inline]
    pub(crate) fn new<'a>(
        style: HeaderStyle,
        rules: impl Iterator<Item = (&'a Name, &'a Status)> + Clone,
    ) -> Self {
        match style {
            HeaderStyle::None => Self::default(),
            style => Self::describe(style, rules),
        }
    }

    fn describe<'a>(
        style: HeaderStyle,
        rules: impl Iterator<Item = (&'a Name, &'a Status)> + Clone,
    ) -> Self {
        let refusals = rules.clone().filter(|(_, status)| status.refuses());
        let wait = match refusals.map(|(_, status)| status.verdict()).max() {
            Some(Verdict::Unavailable) => return Self::default(),
            verdict => verdict.and_then(Verdict::wait),
        };
        let reset_seconds = |status: &Status| match wait {
            Some(wait) => retry_seconds(wait),
            None => status.reset_after().div_ceil(SECOND),
        };
        let shown = || rules.clone().filter(|(_, status)| status.is_shown());

        let nearness = |status: &Status| {
            let requests_left = status.remaining() / status.cost.max(1);
            (status.verdict(), std::cmp::Reverse(requests_left), status.reset_after())
        };
        let nearest =
            shown().map(|(_, status)| status).max_by(|a, b| nearness(a).cmp(&nearness(b)));
        let nearest = nearest.map(|status| {
            let reset = match style {
                HeaderStyle::XRateLimit => {
                    let wait = wait.unwrap_or_else(|| status.reset_after());
                    status.now.saturating_add(wait).div_ceil(SECOND)
                }
                _ => reset_seconds(status),
            };
            [status.quota.capacity, status.remaining(), reset]
        });
        let listed = |(name, status): (&Name, &Status)| Listed {
            name: name.clone(),
            quota: status.quota,
            remaining: status.remaining(),
            reset_seconds: reset_seconds(status),
        };
        let has_lists = !matches!(style, HeaderStyle::XRateLimit | HeaderStyle::XRateLimitRelative);
        Self {
            style,
            nearest,
            listed: if has_lists { shown().map(listed).collect() } else { Vec::new() },
        }
    }

    #[inline]
    pub(crate) fn add_to(&self, headers: &mut HeaderMap) {
        let Some(nearest) = self.nearest else { return };
        match self.style {
            HeaderStyle::XRateLimit | HeaderStyle::XRateLimitRelative => {
                set(headers, X_NAMES, nearest)
            }
            HeaderStyle::Draft6 => {
                set(headers, DRAFT_6_NAMES, nearest);
                self.append(headers, POLICY, |rule| {
                    format!("{}{}", rule.quota.limit, window(rule))
                });
            }
            HeaderStyle::Draft11 => self.append_named(headers, "r", "t"),
            HeaderStyle::Draft12 => self.append_named(headers, "a", "w"),
            HeaderStyle::None => {}
        }
    }

    fn append_named(&self, headers: &mut HeaderMap, left: &str, time: &str) {
        self.append(headers, POLICY, |rule| {
            format!("\"{}\";q={}{}", rule.name.as_str(), rule.quota.limit, window(rule))
        });
        self.append(headers, STATE, |Listed { name, remaining, reset_seconds, .. }| {
            format!("\"{}\";{left}={remaining};{time}={reset_seconds}", name.as_str())
        });
    }

    /// The drafts forbid two items of one name or, in draft 6, of one quota. The first stays.
    fn append(&self, headers: &mut HeaderMap, name: HeaderName, item: impl Fn(&Listed) -> String) {
        fn subject(item: &str) -> &str {
            item.split(';').next().unwrap_or_default().trim()
        }
        let mut added: Vec<String> = Vec::new();
        for item in self.listed.iter().map(item) {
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

fn set(headers: &mut HeaderMap, names: [HeaderName; 3], values: [u64; 3]) {
    for (name, value) in names.into_iter().zip(values) {
        if let Ok(entry) = headers.try_entry(name) {
            let _dropped_if_the_map_is_full = entry.or_try_insert_with(|| number(value));
        }
    }
}

/// A policy's window is optional, and must be whole seconds.
fn window(rule: &Listed) -> String {
    let period = rule.quota.period;
    if period.is_multiple_of(SECOND) { format!(";w={}", period / SECOND) } else { String::new() }
}
