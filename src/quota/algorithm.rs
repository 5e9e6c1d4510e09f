//! The choice of algorithm, and its names.

use std::{fmt, str::FromStr};

use crate::error::{Error, quoted};

/// How a [`Quota`](super::Quota) is counted.
///
/// The text forms, for `FromStr`, `Display` and serde, are `token-bucket`, `fixed-window`,
/// `aligned-window`, `sliding-window`, `sliding-log`, `in-flight` and `calendar`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// A bucket of `burst` units that starts full and refills continuously at `limit / period`.
    /// It makes the same decisions as GCRA, and admits at most `burst + limit` in any one period.
    #[default]
    TokenBucket,
    /// `limit` units in a window that opens at the first admitted request. At most `2 × limit` in
    /// any one period.
    FixedWindow,
    /// `limit` units in each window, which open at multiples of the period since the Unix epoch.
    /// At most `2 × limit` in any one period.
    AlignedWindow,
    /// Aligned windows, with the previous one's count fading out as the current one passes. At most
    /// `limit` in any one period under even traffic, and `2 × limit` at worst.
    SlidingWindow,
    /// At most `limit` units in any one period, exactly. It stores up to `limit` entries for a key.
    SlidingLog,
    /// At most `limit` units held at once, as by [`Quota::in_flight`](super::Quota::in_flight).
    InFlight,
    /// `limit` units in each day, week, month or year of a calendar, as by
    /// [`Quota::per_month`](super::Quota::per_month).
    Calendar,
}

impl Algorithm {
    /// Those that count a rate over any period.
    pub(crate) const RATES: [Self; 5] = [
        Self::TokenBucket,
        Self::FixedWindow,
        Self::AlignedWindow,
        Self::SlidingWindow,
        Self::SlidingLog,
    ];

    /// Redis keys hold these names, so they never change.
    pub(crate) const fn name(self) -> &'static str {
        match self {
            Self::TokenBucket => "token-bucket",
            Self::FixedWindow => "fixed-window",
            Self::AlignedWindow => "aligned-window",
            Self::SlidingWindow => "sliding-window",
            Self::SlidingLog => "sliding-log",
            Self::InFlight => "in-flight",
            Self::Calendar => "calendar",
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Algorithm {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let joined =
            |name: &str| name.replace(|c: char| c.is_whitespace() || "-_,;".contains(c), "");
        let wanted = joined(text);
        let is_wanted = |algorithm: &Self| joined(algorithm.name()).eq_ignore_ascii_case(&wanted);
        Self::RATES.into_iter().chain([Self::InFlight, Self::Calendar]).find(is_wanted).ok_or_else(
            || {
                let names = Self::RATES.map(Self::name).join(", ");
                Error::invalid(format!("{} is not an algorithm: use one of {names}", quoted(text)))
            },
        )
    }
}

serde_as_text!(Algorithm);
