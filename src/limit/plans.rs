//! What a limit knows of the plans that its keys have, and have had.

use super::{Allowance, Limit};
use crate::clock::{Micros, SECOND};

/// Where a limit's quota came from, which decides whether the settings' quota replaces it.
#[derive(Clone, Copy, Debug, Eq)]
pub(crate) enum Basis {
    /// It is the limit's own.
    Code,
    /// It is one key's plan.
    Plan,
    /// The key's plan is unlimited, so the limit applies only while an override says so.
    UnlimitedPlan,
}

/// Two limits with the same name, quota and options are equal, however they came by the quota.
impl PartialEq for Basis {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// Which counters are read as holding no more than the present quota, because the rest was admitted
/// under a larger one.
///
/// | Algorithm | The excess is dropped if |
/// |---|---|
/// | Token bucket | Its last charge was under a limit of `from_limit` or more that is above the present one, or was before `before`. So a debt under the present plan stays |
/// | Sliding window | `from_limit` is set, or its last charge was before `before`. It stores no limit |
/// | Any other | Never, since no excess makes it refuse for longer than a spent quota does |
///
/// Only an admission or a lockout stores the result, so a denial gains a key nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Forgiveness {
    /// 0 if no limit is forgiven. Both fields saturate, and are small because each charge copies its limit.
    from_limit: u32,
    /// In seconds.
    before: u32,
}

impl Forgiveness {
    pub(crate) const NONE: Self = Self { from_limit: 0, before: 0 };

    pub(crate) fn of_limits_from(limit: u64) -> Self {
        Self { from_limit: limit.try_into().unwrap_or(u32::MAX), before: 0 }
    }

    pub(crate) fn of_charges_before(time: Micros) -> Self {
        Self { from_limit: 0, before: time.div_ceil(SECOND).try_into().unwrap_or(u32::MAX) }
    }

    pub(crate) fn lowest_limit(self) -> Option<u64> {
        (self.from_limit > 0).then_some(self.from_limit.into())
    }

    /// 0 if no time is forgiven.
    pub(crate) fn before(self) -> Micros {
        Micros::from(self.before) * SECOND
    }

    #[inline]
    pub(crate) fn is_none(&self) -> bool {
        *self == Self::NONE
    }

    /// All that either forgives.
    pub(crate) fn and(self, other: Self) -> Self {
        let limits = [self.from_limit, other.from_limit].into_iter().filter(|&limit| limit > 0);
        Self { from_limit: limits.min().unwrap_or(0), before: self.before.max(other.before) }
    }

    /// For a counter that is charged under shares of the limits, which are smaller.
    pub(crate) fn of_shares(self) -> Self {
        Self { from_limit: self.from_limit.min(1), ..self }
    }
}

impl Limit {
    /// Leaves a key whose plan is lowered no worse off than one that has just spent the lower plan.
    ///
    /// A change of plan keeps what was used. So a key that has spent 10,000 a day, and falls to 1,000, is
    /// otherwise refused for most of a day. An [override](crate::Settings::override_key) that ends is
    /// forgiven without this.
    ///
    /// Do not use it where callers share a counter at different rates, since the slower would erase what the
    /// faster has used. A request from before an upgrade is such a caller, if it waits or is charged
    /// [afterwards](crate::Charge::afterwards). A plan that differs only in its burst is not forgiven. A sliding window
    /// cannot tell a debt from a larger plan's use, and so keeps no debt.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_quota::{Limit, Limiter, ManualClock, MemoryBackend, Quota};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower_quota::Error> {
    /// # let limiter = Limiter::new(MemoryBackend::new().clock(ManualClock::new()));
    /// let free = Limit::new("daily", Quota::per_day(1_000))?.forgive_larger_plans();
    /// let trial = free.clone().with_quota(Quota::per_day(10_000));
    ///
    /// limiter.charge(&trial, "ada", 10_000).await;
    /// assert!(limiter.check(&free, "ada").await.retry_after().unwrap() < Duration::from_secs(87));
    /// # Ok(())
    /// # }
    /// ```
    #[must_use]
    pub fn forgive_larger_plans(mut self) -> Self {
        self.forgiveness = Forgiveness::of_limits_from(1);
        self
    }

    /// The same limit for a key with this plan.
    pub(crate) fn under(self, plan: Allowance) -> Self {
        match plan {
            Allowance::Default => Self { basis: Basis::Code, ..self },
            Allowance::Quota(quota) => self.with_quota(quota),
            Allowance::Unlimited => Self { basis: Basis::UnlimitedPlan, ..self },
        }
    }

    #[inline]
    pub(crate) fn plan(&self) -> Allowance {
        match self.basis {
            Basis::Code => Allowance::Default,
            Basis::Plan => Allowance::Quota(self.quota),
            Basis::UnlimitedPlan => Allowance::Unlimited,
        }
    }
}
