//! The choice of quota headers.

use std::{fmt, str::FromStr};

use crate::error::{Error, quoted};

/// Which quota headers a layer puts on admitted and denied responses.
///
/// The single-valued ones describe the rule nearest to exhaustion. If something inside the layer has
/// set them, whichever source has less remaining gives all three.
/// The lists describe every rule, and are appended to. The reset time
/// is that until the quota is whole, or on a denial the same as `Retry-After`. A quota
/// [in flight](crate::Quota::in_flight) has none.
///
/// The IETF styles are versions of draft-ietf-httpapi-ratelimit-headers.
///
/// The text forms, for `FromStr` and serde, are `x-ratelimit`, `x-ratelimit-relative`, `draft-6`,
/// `draft-11`, `draft-12` and `none`, in any letter case and with any separators.
///
/// ```
/// use tower_quota::HeaderStyle;
///
/// assert_eq!("Draft 11".parse::<HeaderStyle>()?, HeaderStyle::Draft11);
/// # Ok::<(), tower_quota::Error>(())
/// ```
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

impl HeaderStyle {
    const ALL: [Self; 6] = [
        Self::XRateLimit,
        Self::XRateLimitRelative,
        Self::Draft6,
        Self::Draft11,
        Self::Draft12,
        Self::None,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::XRateLimit => "x-ratelimit",
            Self::XRateLimitRelative => "x-ratelimit-relative",
            Self::Draft6 => "draft-6",
            Self::Draft11 => "draft-11",
            Self::Draft12 => "draft-12",
            Self::None => "none",
        }
    }
}

impl fmt::Display for HeaderStyle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for HeaderStyle {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let joined = |name: &str| name.replace(|c: char| c.is_whitespace() || "-_".contains(c), "");
        let is_wanted = |style: &Self| joined(style.name()).eq_ignore_ascii_case(&joined(text));
        Self::ALL.into_iter().find(is_wanted).ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            Error::invalid(format!("{} is not a header style: use one of {names}", quoted(text)))
        })
    }
}

serde_as_text!(HeaderStyle);
