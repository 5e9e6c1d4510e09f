//! How much is allowed, in what time, counted how.

mod algorithm;
mod number;
mod text;

use std::time::Duration;

pub use algorithm::Algorithm;

use crate::clock::{self, DAY, HOUR, MILLISECOND, MINUTE, Micros, SECOND};
use crate::error::Error;

/// The most that a `RateLimit` header can carry.
pub(crate) const MAX_LIMIT: u64 = 999_999_999_999_999;
/// The most that a counter holds, debt included.
pub(crate) const MAX_USED: u64 = 2 * MAX_LIMIT;
pub(crate) const MAX_PERIOD: Micros = 366 * DAY;
/// The longest that a bucket may take to refill, which keeps every instant exact in Lua.
const MAX_REFILL_TIME: Micros = 36_525 * DAY;

/// An allowance, such as 100 a minute.
///
/// Limits and bursts saturate at 999,999,999,999,999. At limit 0, every cost but 0 is refused.
///
/// # Text form
///
/// `FromStr`, `Display` and, with the `serde` feature, `Serialize` and `Deserialize` use
/// `LIMIT/PERIOD [burst N] [ALGORITHM]` or `LIMIT in flight`, in any letter case and spacing, up to
/// 256 bytes. Every quota survives the round trip.
///
/// ```
/// use tower_quota::{Algorithm, Quota};
///
/// assert_eq!("100 per minute".parse::<Quota>()?, Quota::per_minute(100));
/// assert_eq!("0.5 rps".parse::<Quota>()?, "1/2s".parse()?);
/// assert_eq!("6/1h burst 2".parse::<Quota>()?, Quota::per_hour(6).with_burst(2));
/// assert_eq!(
///     Quota::per_hour(100).with_algorithm(Algorithm::SlidingLog).to_string(),
///     "100/hour sliding-log",
/// );
/// # Ok::<(), tower_quota::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Quota {
    pub(crate) limit: u64,
    /// The most that one request can cost: the burst of a bucket, and otherwise the limit.
    pub(crate) capacity: u64,
    pub(crate) period: Micros,
    pub(crate) algorithm: Algorithm,
}

impl Quota {
    /// `limit` units a second.
    pub const fn per_second(limit: u64) -> Self {
        Self::per(limit, SECOND)
    }

    /// `limit` units a minute.
    pub const fn per_minute(limit: u64) -> Self {
        Self::per(limit, MINUTE)
    }

    /// `limit` units an hour.
    pub const fn per_hour(limit: u64) -> Self {
        Self::per(limit, HOUR)
    }

    /// `limit` units in 24 hours.
    pub const fn per_day(limit: u64) -> Self {
        Self::per(limit, DAY)
    }

    /// At most `limit` units held at once, such as a customer's open streams.
    ///
    /// A [`Hold`](crate::Hold) keeps the units until it is dropped. Nobody knows when that will be,
    /// so a denial's wait, like this quota's [`period`](Self::period), is a nominal second.
    ///
    /// ```
    /// use tower_quota::Quota;
    ///
    /// assert_eq!("4 in flight".parse::<Quota>()?, Quota::in_flight(4));
    /// # Ok::<(), tower_quota::Error>(())
    /// ```
    pub const fn in_flight(limit: u64) -> Self {
        Self::per_second(limit).with_algorithm(Algorithm::InFlight)
    }

    /// `limit` units in each `period`, which is rounded up to whole microseconds.
    ///
    /// # Errors
    ///
    /// If the period is shorter than 1 ms or longer than 366 days.
    pub fn new(limit: u64, period: Duration) -> Result<Self, Error> {
        match clock::micros(period) {
            period @ MILLISECOND..=MAX_PERIOD => Ok(Self::per(limit, period)),
            _ => Err(Error::invalid(format!(
                "a period runs from 1ms to 366d, and {} is outside that",
                humantime::format_duration(period)
            ))),
        }
    }

    /// One unit in each `period`, as other limiters state a rate.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_quota::Quota;
    ///
    /// let quota = Quota::one_every(Duration::from_secs(2))?.with_burst(5);
    /// assert_eq!(quota, "1/2s burst 5".parse()?);
    /// # Ok::<(), tower_quota::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new).
    pub fn one_every(period: Duration) -> Result<Self, Error> {
        Self::new(1, period)
    }

    pub(crate) const fn per(limit: u64, period: Micros) -> Self {
        let limit = if limit < MAX_LIMIT { limit } else { MAX_LIMIT };
        Self { limit, capacity: limit, period, algorithm: Algorithm::TokenBucket }
    }

    /// A token bucket of this rate that holds `burst` units, up to 100 years of refill.
    ///
    /// The burst is all that can be used at once, and not an extra: 1 is an even pace, and 0 refuses
    /// every request. Only a bucket has a burst, so this also selects [`Algorithm::TokenBucket`].
    /// A quota [in flight](Self::in_flight) has no rate, and stays as it is.
    #[must_use]
    pub const fn with_burst(mut self, burst: u64) -> Self {
        if self.is_in_flight() {
            return self;
        }
        self.algorithm = Algorithm::TokenBucket;
        let most = self.longest_refill(MAX_LIMIT);
        self.capacity = if burst < most { burst } else { most };
        self
    }

    /// The same limit and period, counted by `algorithm`. Any but the bucket drops the burst, and
    /// [`Algorithm::InFlight`] the period too.
    #[must_use]
    pub const fn with_algorithm(mut self, algorithm: Algorithm) -> Self {
        self.algorithm = algorithm;
        if !matches!(algorithm, Algorithm::TokenBucket) {
            self.capacity = self.limit;
        }
        if self.is_in_flight() {
            self.period = SECOND;
        }
        self
    }

    /// The units allowed in each period.
    pub const fn limit(&self) -> u64 {
        self.limit
    }

    /// The most units that can be used at one instant. It is the limit unless it was set.
    pub const fn burst(&self) -> u64 {
        self.capacity
    }

    /// The period.
    pub const fn period(&self) -> Duration {
        Duration::from_micros(self.period)
    }

    /// The algorithm.
    pub const fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    #[inline]
    pub(crate) const fn is_in_flight(&self) -> bool {
        matches!(self.algorithm, Algorithm::InFlight)
    }

    /// The most that a counter under this quota holds, debt included.
    pub(crate) const fn ceiling(&self) -> u64 {
        match self.algorithm {
            Algorithm::TokenBucket => self.longest_refill(MAX_USED),
            _ => MAX_USED,
        }
    }

    const fn longest_refill(&self, at_most: u64) -> u64 {
        let units = self.limit as u128 * MAX_REFILL_TIME as u128 / self.period as u128;
        if units < at_most as u128 { units as u64 } else { at_most }
    }

    /// One replica's share, rounded up.
    pub(crate) fn divided_by(self, replicas: u32) -> Self {
        let share = |units: u64| units.div_ceil(replicas.into());
        Self { limit: share(self.limit), capacity: share(self.capacity), ..self }
    }
}
