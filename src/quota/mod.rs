//! How much is allowed, in what time, counted how.

mod algorithm;
mod calendar;
mod calendar_settings;
mod calendar_text;
mod number;
mod text;
mod zone;
#[cfg(feature = "time-zones")]
mod zone_data;

use std::time::Duration;

pub use algorithm::Algorithm;
use calendar::Calendar;
pub(crate) use calendar::Window;
#[cfg(feature = "serde")]
pub(crate) use calendar_text::parse_instant;

use crate::clock::{self, DAY, HOUR, MILLISECOND, MINUTE, Micros, SECOND};
use crate::error::Error;

/// The most that a `RateLimit` header can carry.
pub(crate) const MAX_LIMIT: u64 = 999_999_999_999_999;
/// The most that a counter holds, debt included.
pub(crate) const MAX_USED: u64 = 2 * MAX_LIMIT;
pub(crate) const MAX_PERIOD: Micros = 366 * DAY;
/// The longest that a bucket may take to refill, which keeps every instant exact in Lua.
const MAX_REFILL_TIME: Micros = 36_525 * DAY;

/// How many units may be used in what time, such as 100 a minute. A request costs one unit unless
/// it is given another cost.
///
/// Limits and bursts saturate at 999,999,999,999,999. At limit 0, every cost but 0 is refused.
///
/// # Text form
///
/// `FromStr`, `Display` and, with the `serde` feature, `Serialize` and `Deserialize` use
/// `LIMIT/PERIOD [burst N] [ALGORITHM]`, `LIMIT in flight` or, for a [calendar](Self::per_month),
/// `LIMIT/PERIOD [calendar] [from DATE | until DATE] [in ZONE]`. They take any letter case and spacing,
/// up to 256 bytes. Every quota survives the round trip.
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
    /// For a calendar, the mean length of a window.
    pub(crate) period: Micros,
    pub(crate) algorithm: Algorithm,
    /// The default one under any other algorithm.
    calendar: Calendar,
}

const _: () = assert!(size_of::<Quota>() == 32, "every check copies its quota");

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

    /// `limit` units in 24 hours, from a bucket that starts full and refills all day. So one day can admit
    /// twice `limit`. For at most `limit` from midnight to midnight, use
    /// [`per_calendar_day`](Self::per_calendar_day).
    pub const fn per_day(limit: u64) -> Self {
        Self::per(limit, DAY)
    }

    /// At most `limit` units held at once, such as a customer's open streams.
    ///
    /// A [`Hold`](crate::Hold) keeps the units until it is dropped. Nobody knows when that will be,
    /// so this quota's [`period`](Self::period) is a nominal second. So is a denial's wait, unless the
    /// limit [sets another](crate::Limit::in_flight_retry_after).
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
    ///
    /// # Example
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_quota::Quota;
    ///
    /// let quota = Quota::new(300, Duration::from_secs(15 * 60))?;
    /// assert_eq!(quota, "300 per 15 minutes".parse()?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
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
        Self {
            limit,
            capacity: limit,
            period,
            algorithm: Algorithm::TokenBucket,
            calendar: Calendar::DEFAULT,
        }
    }

    /// A token bucket of this rate that holds `burst` units, up to 100 years of refill.
    ///
    /// The burst is all that can be used at once, and not an extra: 1 is an even pace, and 0 refuses
    /// every request. Only a bucket has a burst, so this also selects [`Algorithm::TokenBucket`].
    /// A quota [in flight](Self::in_flight) or on a [calendar](Self::per_month) has no even rate, and
    /// stays as it is.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_quota::{Limit, Limiter, ManualClock, MemoryBackend, Quota};
    /// # let limiter = Limiter::new(MemoryBackend::new().clock(ManualClock::new()));
    /// let even = Limit::new("even", Quota::per_second(10).with_burst(1))?;
    ///
    /// assert!(limiter.check_sync(&even, "ada")?.is_admitted());
    /// assert_eq!(limiter.check_sync(&even, "ada")?.retry_after(), Some(Duration::from_millis(100)));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub const fn with_burst(mut self, burst: u64) -> Self {
        if self.is_in_flight() || self.is_calendar() {
            return self;
        }
        self.algorithm = Algorithm::TokenBucket;
        let most = self.longest_refill(MAX_LIMIT);
        self.capacity = if burst < most { burst } else { most };
        self
    }

    /// The same limit and period, counted by `algorithm`. Any but the bucket drops the burst, and
    /// [`Algorithm::InFlight`] the period too.
    ///
    /// A calendar quota under another algorithm keeps only its mean [`period`](Self::period). A period
    /// that is not whole days or months has no calendar, and gets [`Algorithm::AlignedWindow`] in place of
    /// [`Algorithm::Calendar`].
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_quota::{Algorithm, Charge, Limit, Limiter, ManualClock, MemoryBackend, Quota};
    /// # let limiter = Limiter::new(MemoryBackend::new().clock(ManualClock::new()));
    /// let quota = Quota::per_minute(2).with_algorithm(Algorithm::FixedWindow);
    /// let window = Limit::new("window", quota)?;
    ///
    /// assert!(limiter.check_all_sync([Charge::new(&window, "ada").cost(2)])?.is_admitted());
    /// // A bucket would have room again after 30 seconds.
    /// assert_eq!(limiter.check_sync(&window, "ada")?.retry_after(), Some(Duration::from_secs(60)));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub const fn with_algorithm(mut self, algorithm: Algorithm) -> Self {
        self.algorithm = algorithm;
        if !self.is_calendar() {
            self.calendar = Calendar::DEFAULT;
        } else if !self.has_calendar_period() {
            self.algorithm = Algorithm::AlignedWindow;
        }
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

    /// The period. For a calendar quota it is the mean, in which a month is 30.436875 days, and
    /// [`Outcome::period`](crate::Outcome::period) gives the true one.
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

    /// This without its zone and anchor, which matter only as a window opens.
    pub(crate) fn unanchored(&self) -> Self {
        Self { calendar: Calendar::DEFAULT, ..*self }
    }

    /// If this is a calendar that names no zone and no anchor, it takes those of `other`. A new amount then
    /// leaves a customer's billing day where it is.
    pub(crate) fn on_calendar_of(self, other: &Self) -> Self {
        let inherits = self.calendar == Calendar::DEFAULT && self.counts_with(other);
        if inherits { Self { calendar: other.calendar, ..self } } else { self }
    }

    /// Whether one limit has the same counters under both.
    #[inline]
    pub(crate) fn counts_with(&self, other: &Self) -> bool {
        (self.algorithm, self.period) == (other.algorithm, other.period)
    }

    /// Whether the two allow the same amounts. Two quotas of one counter differ in nothing else but
    /// their calendars.
    #[inline]
    pub(crate) fn has_amounts_of(&self, other: &Self) -> bool {
        self.limit == other.limit && self.capacity == other.capacity
    }

    /// The same quota with each amount divided, and rounded up.
    pub(crate) fn share(self, replicas: u32) -> Self {
        let share = |units: u64| units.div_ceil(replicas.into());
        Self { limit: share(self.limit), capacity: share(self.capacity), ..self }
    }

    /// What one replica allows while the backend is down: its share, rounded up.
    ///
    /// It does not know what a key has used of a calendar's window, and would hand out a second month.
    /// So that share comes evenly, from a bucket that holds an hour of it.
    pub(crate) fn local_share(self, replicas: u32) -> Self {
        /// Even a small quota should ride out a short outage, if this is at most a tenth of it.
        const LEAST_BURST: u64 = 10;

        let share @ Self { limit, .. } = self.share(replicas);
        if !self.is_calendar() {
            return share;
        }
        let hourly = limit.div_ceil(self.period / HOUR);
        Self::per(limit, self.period).with_burst(hourly.max(LEAST_BURST.min(limit.div_ceil(10))))
    }
}
