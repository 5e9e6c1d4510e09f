//! What a quota hook answers.

use crate::quota::Quota;

/// What [`Rule::quota_from`](crate::Rule::quota_from) grants a request.
///
/// The hook may also return a [`Quota`], or an `Option` of either, where `None` is the default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Allowance {
    /// The rule's own quota.
    Default,
    /// This quota. If its algorithm or period is not the rule's, so is its counter.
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
