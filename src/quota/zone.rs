//! A time zone in two bytes, so that a quota can carry one and stay `Copy`.

use std::fmt;

use jiff::civil::DateTime;
use jiff::tz::{Offset, TimeZone};
use jiff::{Timestamp, fmt::temporal::DateTimeParser};

use crate::error::quoted;

const MINUTES_IN_A_DAY: i16 = 24 * 60;

/// A number below 1,440 is a fixed offset, in minutes east of UTC. From 1,440 up it is an index among the
/// named zones.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Zone(i16);

impl Zone {
    pub(super) const UTC: Self = Self(0);

    /// Reads `UTC`, an offset such as `+05:30` or `UTC-8`, or a name such as `Asia/Tokyo`.
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let joined: String = text.split_whitespace().collect::<String>().to_lowercase();
        let offset = ["utc", "gmt"].iter().find_map(|it| joined.strip_prefix(it));
        match offset.unwrap_or(&joined) {
            "" | "z" if !joined.is_empty() => Ok(Self::UTC),
            offset if offset.starts_with(['+', '-']) => {
                Self::parse_offset(offset).ok_or_else(|| {
                    format!("{} is not an offset from UTC, such as +05:30", quoted(text))
                })
            }
            _ => {
                let words = |part: &str| part.split_whitespace().collect::<Vec<_>>().join("_");
                let name = text.split('/').map(words).collect::<Vec<_>>().join("/");
                named::index_of(&name).map(|index| Self(MINUTES_IN_A_DAY + index))
            }
        }
    }

    fn parse_offset(text: &str) -> Option<Self> {
        let (sign, digits) = text.split_at(1);
        let has_one_digit_hour = digits.split(':').next().is_some_and(|hour| hour.len() == 1);
        let padded = format!("{sign}{}{digits}", if has_one_digit_hour { "0" } else { "" });
        let zone = DateTimeParser::new().parse_time_zone(padded).ok()?;
        Self::fixed(zone.to_fixed_offset().ok()?)
    }

    /// `None` unless the offset is whole minutes, and less than a day.
    pub(super) fn fixed(offset: Offset) -> Option<Self> {
        let minutes = i16::try_from(offset.seconds() / 60).ok()?;
        (offset.seconds() % 60 == 0 && minutes.abs() < MINUTES_IN_A_DAY).then_some(Self(minutes))
    }

    pub(super) fn local_time(self, instant: Timestamp) -> DateTime {
        match self.rules() {
            Some(rules) => rules.to_datetime(instant),
            None => self.offset().to_datetime(instant),
        }
    }

    /// A time that the clocks skip moves forward by the gap, and of one that they repeat the first
    /// counts.
    pub(super) fn instant(self, local: DateTime) -> Result<Timestamp, jiff::Error> {
        match self.rules() {
            Some(rules) => rules.to_timestamp(local),
            None => self.offset().to_timestamp(local),
        }
    }

    fn rules(self) -> Option<&'static TimeZone> {
        named::at(usize::try_from(self.0 - MINUTES_IN_A_DAY).ok()?)
    }

    fn offset(self) -> Offset {
        Offset::from_seconds(i32::from(self.0) * 60).expect("a fixed offset is less than a day")
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sign, minutes) = (if self.0 < 0 { '-' } else { '+' }, self.0.abs());
        match self.rules().and_then(TimeZone::iana_name) {
            Some(name) => f.write_str(name),
            None if minutes == 0 => f.write_str("UTC"),
            None => write!(f, "{sign}{:02}:{:02}", minutes / 60, minutes % 60),
        }
    }
}

/// The named zones that this process has used. Each is loaded once, and then read without a lock.
#[cfg(feature = "time-zones")]
mod named {
    use std::collections::BTreeMap;
    use std::sync::{Mutex, OnceLock, PoisonError};

    use jiff::tz::TimeZone;

    use crate::error::quoted;
    use crate::quota::zone_data;

    /// The IANA database has about 600 names.
    const MAX_ZONES: usize = 2_048;

    static ZONES: [OnceLock<TimeZone>; MAX_ZONES] = [const { OnceLock::new() }; MAX_ZONES];
    /// By each zone's name in lower case.
    static INDICES: Mutex<BTreeMap<String, i16>> = Mutex::new(BTreeMap::new());

    pub(super) fn at(index: usize) -> Option<&'static TimeZone> {
        ZONES.get(index)?.get()
    }

    pub(super) fn index_of(name: &str) -> Result<i16, String> {
        let indices = || INDICES.lock().unwrap_or_else(PoisonError::into_inner);
        let lower_case = name.to_ascii_lowercase();
        if let Some(&index) = indices().get(&lower_case) {
            return Ok(index);
        }
        let Some(zone) = zone_data::find(name).filter(|zone| zone.iana_name().is_some()) else {
            return Err(format!(
                "{} is not a known time zone; use an IANA name such as Asia/Tokyo, or an offset \
                 such as +09:00",
                quoted(name)
            ));
        };
        let mut indices = indices();
        let next = indices.len();
        let Some(free) = ZONES.get(next) else {
            return Err(format!("a process can use at most {MAX_ZONES} named time zones"));
        };
        Ok(*indices.entry(lower_case).or_insert_with(|| {
            free.get_or_init(|| zone);
            next as i16
        }))
    }
}

#[cfg(not(feature = "time-zones"))]
mod named {
    use crate::error::quoted;

    pub(super) fn at(_index: usize) -> Option<&'static jiff::tz::TimeZone> {
        None
    }

    pub(super) fn index_of(name: &str) -> Result<i16, String> {
        Err(format!(
            "a named time zone such as {} needs tower-quota's `time-zones` feature; without it, \
             use UTC or an offset such as +09:00",
            quoted(name)
        ))
    }
}
