//! Whether a limit can prefetch, and on what terms.

use std::time::Duration;

use super::Limit;
use crate::clock::{self, MILLISECOND, MINUTE, Micros};
use crate::quota::{Algorithm, Quota};

/// A smaller quota has no room for a lot that would save calls.
const LEAST_CAPACITY: u64 = 100;
/// A bucket holds back at most one part in this many of its burst.
const HELD_BACK_PARTS: u64 = 10;
/// A lifetime that the burst would cut to less than this would end before a lot was of use.
const LEAST_CUT_LIFETIME: Micros = 10 * MILLISECOND;

/// How a limit prefetches.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub(crate) lifetime: Micros,
    /// What a bucket refills in a lifetime. Units are spent up to a lifetime after they were charged, and
    /// the bucket refills meanwhile. So every caller must leave this much of the burst unused.
    pub(crate) held_back: u64,
}

/// Why a limit that is to prefetch does not.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Obstacle {
    Log,
    InFlight,
    Lockout,
    SmallQuota,
}

impl Obstacle {
    pub(crate) const COUNT: usize = Self::SmallQuota as usize + 1;
}

impl Limit {
    /// Lets a busy key take units from a shared backend ahead of need, and spend them in memory for up to
    /// `lifetime`. Start with 100 ms.
    ///
    /// The units are charged before they are spent, so no more is admitted than without it. In exchange,
    /// `remaining` is an estimate, a bucket holds back up to a tenth of its burst, and a request near the
    /// limit can be refused while units are held. [The manual](crate::guide::prefetch) says when it helps.
    ///
    /// The lifetime is rounded up to whole milliseconds, and is a minute at most. Zero turns prefetching
    /// off. It does nothing in memory, or for a log, a quota in flight, a limit with a lockout or a quota of
    /// less than 100.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_quota::test_util::FaultyBackend;
    /// # use tower_quota::{Limit, Limiter, ManualClock, MemoryBackend, Quota};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower_quota::Error> {
    /// # let limiter = Limiter::new(FaultyBackend::new(MemoryBackend::new().clock(ManualClock::new())));
    /// let api = Limit::new("api", Quota::per_month(1_000_000))?.prefetch(Duration::from_millis(100));
    ///
    /// for _ in 0..50 {
    ///     assert!(limiter.check(&api, "acme").await.is_admitted());
    /// }
    /// assert!(limiter.usage(&api, "acme").await?.used() > 50, "it has paid ahead");
    /// limiter.flush().await?;
    /// assert_eq!(limiter.usage(&api, "acme").await?.used(), 50);
    /// # Ok(())
    /// # }
    /// ```
    #[must_use]
    pub fn prefetch(mut self, lifetime: Duration) -> Self {
        self.prefetch_millis = clock::micros(lifetime).min(MINUTE).div_ceil(MILLISECOND) as u16;
        self
    }

    /// Whether it was told to prefetch. It may still meet an [`Obstacle`].
    #[inline]
    pub(crate) fn is_to_prefetch(&self) -> bool {
        self.prefetch_millis > 0
    }

    /// `None` unless it [is to prefetch](Self::is_to_prefetch).
    pub(crate) fn prefetch_terms(&self) -> Option<Result<Terms, Obstacle>> {
        let lifetime = Micros::from(self.prefetch_millis) * MILLISECOND;
        self.is_to_prefetch().then(|| match self.quota.algorithm {
            Algorithm::SlidingLog => Err(Obstacle::Log),
            Algorithm::InFlight => Err(Obstacle::InFlight),
            _ if self.lockout > 0 => Err(Obstacle::Lockout),
            _ if self.quota.capacity < LEAST_CAPACITY => Err(Obstacle::SmallQuota),
            Algorithm::TokenBucket => terms_of_bucket(&self.quota, lifetime),
            _ => Ok(Terms { lifetime, held_back: 0 }),
        })
    }

    /// The limit that the backend is asked under.
    pub(crate) fn holding_back(&self, terms: Terms) -> Self {
        let mut limit = self.clone();
        limit.quota.capacity -= terms.held_back;
        limit
    }
}

fn terms_of_bucket(quota: &Quota, wanted: Micros) -> Result<Terms, Obstacle> {
    let (limit, period) = (u128::from(quota.limit), u128::from(quota.period));
    let (most, mut lifetime) = (u128::from(quota.capacity / HELD_BACK_PARTS), u128::from(wanted));
    if limit * lifetime > most * period {
        lifetime = most * period / limit;
    }
    if limit == 0 || lifetime < wanted.min(LEAST_CUT_LIFETIME).into() {
        return Err(Obstacle::SmallQuota);
    }
    let held_back = (limit * lifetime).div_ceil(period);
    Ok(Terms { lifetime: lifetime as Micros, held_back: held_back as u64 })
}
