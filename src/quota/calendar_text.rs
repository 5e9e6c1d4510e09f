//! The text form of a calendar quota: `LIMIT/PERIOD [calendar] [from DATE | until DATE] [in ZONE]`.

use std::fmt;

use jiff::civil::Time;
use jiff::fmt::temporal::{Pieces, TimeZoneAnnotationKind};
use jiff::tz::Offset;

use super::Quota;
use super::calendar::{Anchor, Calendar, MONTH, WEEK, YEAR};
use super::zone::Zone;
use crate::clock::DAY;
use crate::error::quoted;

pub(super) fn write(quota: &Quota, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let Quota { limit, period, calendar, .. } = *quota;
    match period {
        DAY => write!(f, "{limit}/day")?,
        WEEK => write!(f, "{limit}/week")?,
        MONTH => write!(f, "{limit}/month")?,
        YEAR => write!(f, "{limit}/year")?,
        _ if period.is_multiple_of(MONTH) => write!(f, "{limit}/{} months", period / MONTH)?,
        _ => write!(f, "{limit}/{}d", period / DAY)?,
    }
    let Calendar { zone, anchor, .. } = calendar;
    match (anchor, Zone::UTC.local_time(calendar.timestamp())) {
        (Anchor::Default, _) if zone == Zone::UTC && period.is_multiple_of(DAY) => {
            f.write_str(" calendar")?;
        }
        (Anchor::Default, _) => {}
        (Anchor::Local, local) if local.time() == Time::MIN => write!(f, " from {}", local.date())?,
        (Anchor::Local, local) => write!(f, " from {local}")?,
        (Anchor::Instant, _) => write!(f, " from {}", calendar.timestamp())?,
        (Anchor::End, _) => write!(f, " until {}", calendar.timestamp())?,
    }
    if zone == Zone::UTC { Ok(()) } else { write!(f, " in {zone}") }
}

/// The months in a period such as `3 months` or `year`. `None` if it speaks of neither.
pub(super) fn months(period: &str, limit: u64) -> Option<Result<u32, String>> {
    let months_in = |word: &str| match word {
        "month" | "months" | "mo" | "mos" | "mon" => Some(1),
        "quarter" | "quarters" => Some(3),
        "year" | "years" | "yr" | "yrs" | "y" => Some(12),
        _ => None,
    };
    period.split(|c: char| !c.is_alphabetic()).find_map(months_in)?;
    let (count, unit) = period.split_at(period.find(char::is_alphabetic)?);
    let count = if count.is_empty() { Some(1) } else { count.trim().parse::<u32>().ok() };
    let months = count.zip(months_in(unit)).map(|(count, each)| count.saturating_mul(each));
    Some(months.filter(|months| (1..=12).contains(months)).ok_or_else(|| {
        format!(
            "{} is not a whole number of months from 1 to 12, as in {limit}/month, \"{limit}/3 \
             months\" or {limit}/year",
            quoted(period)
        )
    }))
}

/// What a quota's text says of its calendar.
#[derive(Default)]
pub(super) struct Clauses<'a> {
    zone: Option<&'a str>,
    from: Option<&'a str>,
    until: Option<&'a str>,
}

impl<'a> Clauses<'a> {
    /// The text before the first clause, and the clauses.
    pub(super) fn split_off(mut text: &'a str) -> Result<(&'a str, Self), String> {
        let mut clauses = Self::default();
        let last = |text, word| find_last_word(text, word).map(|start| (start, word));
        while let Some((start, word)) =
            ["in", "from", "until"].into_iter().filter_map(|word| last(text, word)).max()
        {
            let clause = match word {
                "in" => &mut clauses.zone,
                "from" => &mut clauses.from,
                _ => &mut clauses.until,
            };
            let value = text[start + word.len()..].trim_matches(is_separator);
            if clause.replace(value.trim_start_matches(['=', ':']).trim()).is_some() {
                return Err(format!("it says \"{word}\" twice; keep one"));
            }
            text = &text[..start];
        }
        Ok((text, clauses))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.zone.or(self.from).or(self.until).is_none()
    }

    pub(super) fn apply(&self, quota: Quota) -> Result<Quota, String> {
        let mut quota = quota.on_calendar()?;
        let zone = self.zone.map(Zone::parse).transpose()?;
        let (text, is_end) = match (self.from, self.until) {
            (Some(_), Some(_)) => return Err("it has both \"from\" and \"until\"; keep one".into()),
            (Some(text), None) => (text, false),
            (None, Some(text)) => (text, true),
            (None, None) => {
                quota.calendar.zone = zone.unwrap_or(Zone::UTC);
                return Ok(quota);
            }
        };
        let date = Date::parse(text)?;
        quota.calendar.zone = zone.or(date.zone).unwrap_or(Zone::UTC);
        let (anchor, instant) = match (date.offset, is_end) {
            (Some(offset), true) => (Anchor::End, offset.to_timestamp(date.local)),
            (Some(offset), false) => (Anchor::Instant, offset.to_timestamp(date.local)),
            (None, true) => (Anchor::End, quota.calendar.zone.instant(date.local)),
            (None, false) => (Anchor::Local, Zone::UTC.instant(date.local)),
        };
        let seconds = instant.ok().and_then(|instant| {
            let rounds_up = is_end && instant.subsec_nanosecond() > 0;
            u64::try_from(instant.as_second() + i64::from(rounds_up)).ok()
        });
        quota.with_anchor(anchor, seconds)
    }
}

/// Reads a date as a quota's `until` does: without a time it is that day's start, and without an offset or
/// a zone it is in UTC.
#[cfg(feature = "serde")]
pub(crate) fn parse_instant(text: &str) -> Result<jiff::Timestamp, String> {
    let Date { local, offset, zone } = Date::parse(&text.to_lowercase())?;
    let instant = match offset {
        Some(offset) => offset.to_timestamp(local),
        None => zone.unwrap_or(Zone::UTC).instant(local),
    };
    // Only the last day of the year 9999 is out of range, and people write it for "never".
    Ok(instant.unwrap_or(if local.year() > 0 {
        jiff::Timestamp::MAX
    } else {
        jiff::Timestamp::MIN
    }))
}

/// A date as it was written.
struct Date {
    local: jiff::civil::DateTime,
    offset: Option<Offset>,
    /// That of its offset or its brackets. Without it, the 1st in Tokyo would recur on the 28th.
    zone: Option<Zone>,
}

impl Date {
    fn parse(text: &str) -> Result<Self, String> {
        let mut words = text.split_whitespace();
        let (date, time) = (words.next().unwrap_or_default(), words.collect::<String>());
        let starts_time = time.starts_with(|c: char| c.is_ascii_digit());
        let joined = format!("{date}{}{time}", if starts_time { "t" } else { "" });
        let joined = joined.strip_suffix("utc").map_or(joined.clone(), |it| format!("{it}z"));
        let pieces = Pieces::parse(&joined).map_err(|cause| {
            format!(
                "{} is not a date such as 2026-01-31, or an instant such as 2026-01-31T09:30:00Z: \
                 {cause}",
                quoted(text)
            )
        })?;
        let offset = pieces.to_numeric_offset();
        let zone = match pieces.time_zone_annotation().map(|it| it.kind()) {
            Some(TimeZoneAnnotationKind::Named(name)) => Some(Zone::parse(name.as_str())?),
            Some(TimeZoneAnnotationKind::Offset(offset)) => Zone::fixed(*offset),
            _ => offset.and_then(Zone::fixed),
        };
        let local = pieces.date().to_datetime(pieces.time().unwrap_or(Time::MIN));
        Ok(Self { local, offset, zone })
    }
}

/// Where `word` last stands by itself, as the end of `America/Knox_IN` does not.
fn find_last_word(text: &str, word: &str) -> Option<usize> {
    let is_in_name = |c: char| c.is_alphabetic() || c == '_';
    let stands_alone = |&start: &usize| {
        !text[..start].ends_with(is_in_name) && !text[start + word.len()..].starts_with(is_in_name)
    };
    text.rmatch_indices(word).map(|(start, _)| start).find(stands_alone)
}

/// What may stand between the clauses of any quota's text.
pub(super) fn is_separator(c: char) -> bool {
    c.is_whitespace() || c == ',' || c == ';'
}
