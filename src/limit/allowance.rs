//! What a quota hook answers.

use std::{fmt, str::FromStr};

use crate::error::Error;
use crate::quota::Quota;

/// What [`Rule::quota_from`](crate::Rule::quota_from) grants a request.
///
/// The hook may also return a [`Quota`], or an `Option` of either, where `None` is the default.
///
/// The text forms, for `FromStr` and serde, are `default`, `unlimited` and any quota's.
///
/// ```
/// use tower_quota::{Allowance, Quota};
///
/// assert_eq!("Unlimited".parse::<Allowance>()?, Allowance::Unlimited);
/// assert_eq!("100/hour".parse::<Allowance>()?, Quota::per_hour(100).into());
/// # Ok::<(), tower_quota::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Allowance {
    /// The rule's own quota.
    Default,
    /// This quota. With another algorithm or period than the rule's, it counts on a separate counter.
    Quota(Quota),
    /// The rule does not apply, and counts nothing.
    Unlimited,
}

impl From<Quota> for Allowance {
    fn from(quota: Quota) -> Self {
        Self::Quota(quota)
    }
}

impl<A: Into<Allowance>> From<Option<A>> for Allowance {
    fn from(allowance: Option<A>) -> Self {
        allowance.map_or(Self::Default, Into::into)
    }
}

impl fmt::Display for Allowance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.pad("default"),
            Self::Quota(quota) => quota.fmt(f),
            Self::Unlimited => f.pad("unlimited"),
        }
    }
}

impl FromStr for Allowance {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim() {
            word if word.eq_ignore_ascii_case("default") => Ok(Self::Default),
            word if word.eq_ignore_ascii_case("unlimited") => Ok(Self::Unlimited),
            _ => text.parse().map(Self::Quota).map_err(|error| {
                Error::invalid(format!("{error}; an allowance may also be unlimited or default"))
            }),
        }
    }
}

serde_as_text!(Allowance);
