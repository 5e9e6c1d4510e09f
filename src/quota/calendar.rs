//! Where a calendar quota's windows begin and end.

use jiff::civil::{self, DateTime};
use jiff::{Span, Timestamp};

use super::zone::Zone;
use super::{Algorithm, Quota};
use crate::clock::{DAY, Micros, SECOND};

/// The mean Gregorian month. No multiple up to a year is whole days, so a quota's period says whether
/// it counts months or days. Redis keys hold it, so it never changes.
pub(super) const MONTH: Micros = 2_629_746 * SECOND;
pub(super) const YEAR: Micros = 12 * MONTH;
pub(super) const WEEK: Micros = 7 * DAY;

/// What a calendar quota has beyond its period. It fits in the bytes that pad every other quota.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(Rust, packed)]
pub(super) struct Calendar {
    /// From the start of 1970, read as `anchor` says.
    pub(super) seconds: u32,
    pub(super) zone: Zone,
    pub(super) anchor: Anchor,
}

/// What the windows are counted from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Anchor {
    /// A 1st of January for months, and a Monday for days.
    Default,
    /// A date and a time on the zone's clocks.
    Local,
    Instant,
    /// An instant before which no window ends.
    End,
}

impl Calendar {
    pub(super) const DEFAULT: Self = Self { seconds: 0, zone: Zone::UTC, anchor: Anchor::Default };

    pub(super) fn timestamp(self) -> Timestamp {
        Timestamp::from_second(self.seconds.into()).expect("2106 is within jiff's range")
    }
}

/// From `start` up to, and not including, `end`. Both are whole seconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Window {
    pub(crate) start: Micros,
    pub(crate) end: Micros,
}

impl Quota {
    #[inline]
    pub(crate) const fn is_calendar(&self) -> bool {
        matches!(self.algorithm, Algorithm::Calendar)
    }

    pub(super) const fn has_calendar_period(&self) -> bool {
        self.period.is_multiple_of(DAY) || self.period.is_multiple_of(MONTH)
    }

    /// The exact end, if the quota has one.
    #[inline]
    pub(crate) fn exact_end(&self) -> Option<Micros> {
        (self.calendar.anchor == Anchor::End).then(|| Micros::from(self.calendar.seconds) * SECOND)
    }

    /// The window that runs up to the exact end.
    pub(crate) fn last_window(&self) -> Option<Window> {
        self.exact_end().map(|end| self.window_at(end.saturating_sub(1)))
    }

    /// How far a window that opens after the exact end may be lengthened, once the next exact end is
    /// known. Months differ by three days at most, and summer time adds to that.
    pub(crate) fn doubt(&self) -> Micros {
        if self.exact_end().is_some() { self.doubt_under_any_anchor() } else { 0 }
    }

    pub(crate) fn doubt_under_any_anchor(&self) -> Micros {
        if self.is_calendar() && self.period.is_multiple_of(MONTH) { 4 * DAY } else { 0 }
    }

    /// The calendar's window that holds `at`.
    #[inline(never)]
    pub(crate) fn window_at(&self, at: Micros) -> Window {
        // Far past any clock, and far short of the year 9999 where jiff's dates end.
        let at = at.min(1 << 55) as i64;
        let boundaries = Boundaries::of(self);
        // The mean period gives the right number, or one beside it.
        let mut number = (at - boundaries.roughly_first).div_euclid(self.period as i64);
        let (mut start, mut end) = (boundaries.nth(number), boundaries.nth(number + 1));
        while at < start {
            number -= 1;
            (start, end) = (boundaries.nth(number), start);
        }
        while at >= end {
            number += 1;
            (start, end) = (end, boundaries.nth(number + 1));
        }
        if self.calendar.anchor == Anchor::End {
            end = end.max(boundaries.roughly_first);
        }
        Window { start: start.max(0) as Micros, end: end as Micros }
    }
}

/// The instants at which windows meet, numbered from the anchor in both directions.
struct Boundaries<'a> {
    quota: &'a Quota,
    /// The anchor on the zone's clocks.
    local: DateTime,
    /// Exact if the anchor is an instant, and otherwise wrong by the zone's offset.
    roughly_first: i64,
}

impl<'a> Boundaries<'a> {
    fn of(quota: &'a Quota) -> Self {
        let Calendar { zone, anchor, .. } = quota.calendar;
        let first = quota.calendar.timestamp();
        let local = match anchor {
            Anchor::Default if quota.period.is_multiple_of(MONTH) => civil::date(1970, 1, 1).into(),
            Anchor::Default => civil::date(1970, 1, 5).into(),
            Anchor::Local => Zone::UTC.local_time(first),
            Anchor::Instant | Anchor::End => zone.local_time(first),
        };
        Self { quota, local, roughly_first: first.as_microsecond() }
    }

    /// Each is counted from the anchor and not from the last, so a short month moves no later one.
    fn nth(&self, number: i64) -> i64 {
        let Quota { period, calendar: Calendar { zone, anchor, .. }, .. } = *self.quota;
        // The anchor's own instant is used as it is, since its local time may be one that the clocks show
        // twice.
        if number == 0 && matches!(anchor, Anchor::Instant | Anchor::End) {
            return self.roughly_first;
        }
        let span = match period.is_multiple_of(MONTH) {
            true => Span::new().months(number * (period / MONTH) as i64),
            false => Span::new().days(number * (period / DAY) as i64),
        };
        let date = self.local.date().checked_add(span);
        let instant = date.and_then(|date| zone.instant(date.to_datetime(self.local.time())));
        instant.expect("anchors and instants are far within jiff's range").as_microsecond()
    }
}
