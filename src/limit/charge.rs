//! One limit, one key and a cost.

use super::Limit;
use crate::identity::Key;

/// A cost to put on one key's counter of one limit.
///
/// ```
/// use tower_quota::{Charge, Limit, Limiter, MemoryBackend, Quota};
///
/// let limiter = Limiter::new(MemoryBackend::new());
/// let tokens = Limit::new("tokens", Quota::per_day(1_000))?;
///
/// let decision = limiter.check_all_sync([Charge::new(&tokens, "ada").cost(300)])?;
/// assert_eq!(decision.remaining(), Some(700));
/// # Ok::<(), tower_quota::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Charge {
    pub(crate) limit: Limit,
    pub(crate) key: Key,
    pub(crate) cost: u64,
    pub(crate) afterwards: bool,
    pub(crate) is_metered: bool,
    pub(crate) may_overdraw: bool,
}

impl Charge {
    /// A charge of one unit.
    #[inline]
    pub fn new(limit: &Limit, key: impl Into<Key>) -> Self {
        Self {
            limit: limit.clone(),
            key: key.into(),
            cost: 1,
            afterwards: false,
            is_metered: false,
            may_overdraw: false,
        }
    }

    /// Sets the cost. Cost 0 only reads: it is always admitted and has no receipt.
    #[must_use]
    pub fn cost(mut self, cost: u64) -> Self {
        self.cost = cost;
        self
    }

    /// Refuses only when nothing remains, and takes nothing yet. The
    /// [`Receipt`](crate::Receipt) from [`Limiter::reserve`](crate::Limiter::reserve) makes the
    /// charge when it is settled or dropped, so concurrent calls can overshoot the limit.
    ///
    /// [`check_all`](crate::Limiter::check_all) issues no receipt, so it never charges this.
    ///
    /// ```
    /// # use tower_quota::{Charge, Limit, Limiter, MemoryBackend, Quota};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let limiter = Limiter::new(MemoryBackend::new());
    /// let rows = Limit::new("rows", Quota::per_day(1_000))?;
    ///
    /// let admission = limiter.reserve([Charge::new(&rows, "ada").afterwards()]).await?;
    /// assert_eq!(limiter.usage(&rows, "ada").await?.used(), 0);
    /// admission.take_receipt("rows").unwrap().settle(250).await?;
    /// assert_eq!(limiter.usage(&rows, "ada").await?.used(), 250);
    /// # Ok(())
    /// # }
    /// ```
    #[must_use]
    pub fn afterwards(mut self) -> Self {
        self.afterwards = true;
        self
    }

    /// Admits the charge while anything remains, and then takes its whole cost in the same atomic step.
    /// So of many calls at once, the one that uses the quota up is the last to be admitted.
    ///
    /// The cost may be more than remains, or than the whole quota. A bucket carries the debt until it is
    /// repaid, and a window forgets it with the window. It has no effect under a quota
    /// [in flight](crate::Quota::in_flight), or beside [`afterwards`](Self::afterwards).
    ///
    /// ```
    /// # use tower_quota::{Charge, Limit, Limiter, MemoryBackend, Quota};
    /// # let limiter = Limiter::new(MemoryBackend::new());
    /// let tokens = Limit::new("tokens", Quota::per_month(1_000))?;
    /// let call = || limiter.check_all_sync([Charge::new(&tokens, "ada").cost(700).may_overdraw()]);
    ///
    /// assert!(call()?.is_admitted());
    /// assert_eq!(call()?.outcomes()[0].used(), 1_400);
    /// assert!(!call()?.is_admitted());
    /// # Ok::<(), tower_quota::Error>(())
    /// ```
    #[must_use]
    pub fn may_overdraw(mut self) -> Self {
        self.may_overdraw = true;
        self
    }

    /// Makes the cost an estimate, which a [`Meter`](crate::Meter) will replace. Unlike a plain cost
    /// of 0, an estimate of 0 is refused when nothing remains.
    ///
    /// ```
    /// # use tower_quota::{Charge, Limit, Limiter, MemoryBackend, Quota};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let limiter = Limiter::new(MemoryBackend::new());
    /// let tokens = Limit::new("tokens", Quota::per_day(1_000))?;
    /// let unknown = || Charge::new(&tokens, "ada").cost(0).metered();
    ///
    /// let mut meter = limiter.reserve([unknown()]).await?.take_meter("tokens").unwrap();
    /// meter.add(1_000);
    /// meter.settle().await?;
    /// assert!(limiter.reserve([unknown()]).await.is_err());
    /// # Ok(())
    /// # }
    /// ```
    #[must_use]
    pub fn metered(mut self) -> Self {
        self.is_metered = true;
        self
    }
}
