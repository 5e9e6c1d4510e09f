//! Whether a limit refuses, only counts, or does nothing.

use std::{fmt, str::FromStr};

use crate::error::{Error, quoted};

/// What [`Settings`](crate::Settings) have a limit do.
///
/// The text forms, for `FromStr`, `Display` and serde, are `enforce`, `shadow` and `off`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// It refuses what is over it, even if the code makes it a shadow.
    Enforce,
    /// It counts and reports, but never refuses, as with [`Limit::shadow`](crate::Limit::shadow).
    Shadow,
    /// It does not apply: it counts nothing, has no outcome in a decision, and issues no receipt.
    Off,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Enforce => "enforce",
            Self::Shadow => "shadow",
            Self::Off => "off",
        })
    }
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let is_named = |mode: &Self| mode.to_string().eq_ignore_ascii_case(text.trim());
        [Self::Enforce, Self::Shadow, Self::Off].into_iter().find(is_named).ok_or_else(|| {
            Error::invalid(format!("invalid mode {}: use enforce, shadow or off", quoted(text)))
        })
    }
}

serde_as_text!(Mode);
