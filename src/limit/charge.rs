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
    /// use tower_quota::{Charge, Limit, Limiter, MemoryBackend, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let limiter = Limiter::new(MemoryBackend::new());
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

    /// Makes the cost an estimate, which a [`Meter`](crate::Meter) will replace. Unlike a plain cost
    /// of 0, an estimate of 0 is refused when nothing remains.
    ///
    /// ```
    /// use tower_quota::{Charge, Limit, Limiter, MemoryBackend, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let limiter = Limiter::new(MemoryBackend::new());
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
