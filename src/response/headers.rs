//! The headers that tell a client how its quota stands.

use std::cmp::Reverse;

use http::header::RETRY_AFTER;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::lists::{Listed, Lists};
use super::{HeaderStyle, digits, grpc, number, retry_seconds};
use crate::clock::{Micros, SECOND};
use crate::counter::{Status, Verdict};
use crate::identity::Name;

/// The limit, the remaining and the reset.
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

/// What the headers will say. It is small, because it waits in the response's future.
pub(crate) struct QuotaHeaders {
    pub(crate) style: HeaderStyle,
    has_rules: bool,
    /// A quota in flight has no reset.
    has_reset: bool,
    nearest: Nearest,
    lists: Option<Box<Lists>>,
}

/// The numbers of the rule that is nearest to exhaustion.
#[derive(Clone, Copy, Default)]
struct Nearest {
    limit: u64,
    remaining: u64,
    reset: u64,
}

impl QuotaHeaders {
    #[inline]
    pub(crate) fn empty(style: HeaderStyle) -> Self {
        Self { style, has_rules: false, has_reset: false, nearest: Nearest::default(), lists: None }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        !self.has_rules
    }

    #[inline]
    pub(crate) fn describe<'a>(
        &mut self,
        rules: impl Iterator<Item = (&'a Name, &'a Status)> + Clone,
    ) {
        if self.style != HeaderStyle::None {
            self.fill(rules);
        }
    }

    #[inline(never)]
    fn fill<'a>(&mut self, rules: impl Iterator<Item = (&'a Name, &'a Status)> + Clone) {
        let refusals = rules.clone().filter(|(_, status)| status.refuses());
        let wait = match refusals.map(|(_, status)| status.verdict()).max() {
            Some(Verdict::Unavailable) => return,
            verdict => verdict.and_then(Verdict::wait),
        };
        let shown = rules.filter(|(_, status)| status.is_shown());
        let statuses = shown.clone().map(|(_, status)| status);
        let Some(nearest) = statuses.max_by(|a, b| nearness(a).cmp(&nearness(b))) else { return };

        let reset = match self.style {
            HeaderStyle::XRateLimit => {
                let wait = wait.unwrap_or_else(|| nearest.reset_after());
                nearest.wall_time().saturating_add(wait).div_ceil(SECOND)
            }
            _ => reset_seconds(nearest, wait),
        };
        (self.has_rules, self.has_reset) = (true, !nearest.quota.is_in_flight());
        self.nearest =
            Nearest { limit: nearest.quota.capacity, remaining: nearest.remaining(), reset };
        if !matches!(self.style, HeaderStyle::XRateLimit | HeaderStyle::XRateLimitRelative) {
            let listed = |(name, status): (&Name, &Status)| Listed {
                name: name.clone(),
                quota: status.quota,
                period: status.window().map_or(status.quota.period, |it| it.end - it.start),
                remaining: status.remaining(),
                reset_seconds: reset_seconds(status, wait),
            };
            self.lists = Some(Box::new(Lists(shown.map(listed).collect())));
        }
    }

    /// Adds the headers to an admitted request's response.
    ///
    /// An inner layer or a handler may have set the single-valued headers already, and a mixture of its
    /// values and ours would make no sense. So its values all stay if it has no more remaining than we
    /// have, or if the response is its refusal. Otherwise ours replace them all.
    #[inline]
    pub(crate) fn add_to(&self, headers: &mut HeaderMap, is_refusal: bool) {
        if self.has_rules {
            self.merge_into(headers, is_refusal);
        }
    }

    fn merge_into(&self, headers: &mut HeaderMap, is_refusal: bool) {
        if let Some(names) = self.names() {
            let [_, remaining, reset] = &names;
            let theirs =
                has(headers, remaining).then(|| read_number(&headers[remaining])).flatten();
            // An inner layer's refusal has another status in gRPC, or if its hook chose one.
            let names_a_wait = || has(headers, &RETRY_AFTER) || has(headers, &grpc::PUSHBACK);
            let is_less_binding =
                |theirs| theirs > self.nearest.remaining && !is_refusal && !names_a_wait();
            if theirs.is_none_or(is_less_binding) {
                if !self.has_reset {
                    headers.remove(reset);
                }
                self.for_each_value(names, |name, value| {
                    let _dropped_if_the_map_is_full = headers.try_insert(name, value);
                });
            }
        }
        self.append_lists(headers);
    }

    /// Adds the headers to a denial's own response. Any that a hook has set stay, since they describe the
    /// same denial.
    pub(super) fn add_missing_to(&self, headers: &mut HeaderMap) {
        if let Some(names) = self.names().filter(|_| self.has_rules) {
            self.for_each_value(names, |name, value| {
                if !has(headers, &name) {
                    let _dropped_if_the_map_is_full = headers.try_insert(name, value);
                }
            });
        }
        self.append_lists(headers);
    }

    fn append_lists(&self, headers: &mut HeaderMap) {
        if let Some(lists) = &self.lists {
            lists.append_to(headers, self.style);
        }
    }

    #[inline]
    fn names(&self) -> Option<[HeaderName; 3]> {
        match self.style {
            HeaderStyle::XRateLimit | HeaderStyle::XRateLimitRelative => Some(X_NAMES),
            HeaderStyle::Draft6 => Some(DRAFT_6_NAMES),
            HeaderStyle::Draft11 | HeaderStyle::Draft12 | HeaderStyle::None => None,
        }
    }

    #[inline]
    fn for_each_value(
        &self,
        [limit, remaining, reset]: [HeaderName; 3],
        mut add: impl FnMut(HeaderName, HeaderValue),
    ) {
        add(limit, digits::limit(self.nearest.limit));
        add(remaining, number(self.nearest.remaining));
        if self.has_reset {
            add(reset, number(self.nearest.reset));
        }
    }
}

/// Removes the quota headers of the default style.
pub(super) fn remove_default(headers: &mut HeaderMap) {
    X_NAMES.into_iter().for_each(|name| drop(headers.remove(name)));
}

/// The nearest rule has the longest wait, or else room for the fewest such requests.
fn nearness(status: &Status) -> impl Ord + use<> {
    let requests_left = status.remaining() / status.cost.max(1);
    (status.verdict(), Reverse(requests_left), status.reset_after())
}

/// On a denial every rule's reset is the request's wait, since the drafts forbid a `Retry-After` that is
/// earlier than a reset.
fn reset_seconds(status: &Status, wait: Option<Micros>) -> u64 {
    wait.map_or_else(|| status.reset_after().div_ceil(SECOND), retry_seconds)
}

/// A response has few headers, and looking at each is quicker than hashing a name.
fn has(headers: &HeaderMap, wanted: &HeaderName) -> bool {
    headers.keys().any(|name| name == wanted)
}

fn read_number(value: &HeaderValue) -> Option<u64> {
    value.to_str().ok()?.trim().parse().ok()
}
