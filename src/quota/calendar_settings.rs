//! How a program makes a calendar quota.

use std::time::{SystemTime, UNIX_EPOCH};

use super::calendar::{Anchor, MONTH, WEEK, YEAR};
use super::zone::Zone;
use super::{Algorithm, Quota};
use crate::clock::DAY;
use crate::error::Error;

/// Calendar quotas.
impl Quota {
    /// `limit` units in each calendar month, from the 1st in UTC.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_quota::{Limit, Limiter, ManualClock, MemoryBackend, Quota};
    ///
    /// // The clock starts on 1 January.
    /// let limiter = Limiter::new(MemoryBackend::new().clock(ManualClock::new()));
    /// let monthly = Limit::new("monthly", Quota::per_month(1))?;
    ///
    /// assert!(limiter.check_sync(&monthly, "ada")?.is_admitted());
    /// let wait = limiter.check_sync(&monthly, "ada")?.retry_after();
    /// assert_eq!(wait, Some(Duration::from_secs(31 * 86_400)));
    /// # Ok::<(), tower_quota::Error>(())
    /// ```
    pub const fn per_month(limit: u64) -> Self {
        Self::per(limit, MONTH).with_algorithm(Algorithm::Calendar)
    }

    /// `limit` units in each run of `months` calendar months. They are counted from January 1970, so
    /// 3 gives the quarters of the year.
    ///
    /// # Errors
    ///
    /// Unless `months` is from 1 to 12.
    ///
    /// # Example
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_quota::{Limit, Limiter, ManualClock, MemoryBackend, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// // This clock stands on 1 January 2030.
    /// let limiter = Limiter::new(MemoryBackend::new().clock(ManualClock::new()));
    /// let reports = Limit::new("reports", Quota::per_months(10, 3)?)?;
    ///
    /// let first_quarter = Duration::from_secs((31 + 28 + 31) * 86_400);
    /// assert_eq!(limiter.usage(&reports, "ada").await?.reset_after(), first_quarter);
    /// # Ok(())
    /// # }
    /// ```
    pub fn per_months(limit: u64, months: u32) -> Result<Self, Error> {
        match u64::from(months) {
            months @ 1..=12 => {
                Ok(Self::per(limit, months * MONTH).with_algorithm(Algorithm::Calendar))
            }
            _ => Err(Error::invalid("a period runs from 1 to 12 months")),
        }
    }

    /// `limit` units in each calendar year, from 1 January in UTC.
    pub const fn per_year(limit: u64) -> Self {
        Self::per(limit, YEAR).with_algorithm(Algorithm::Calendar)
    }

    /// `limit` units in each week, from midnight on Monday in UTC.
    pub const fn per_calendar_week(limit: u64) -> Self {
        Self::per(limit, WEEK).with_algorithm(Algorithm::Calendar)
    }

    /// `limit` units in each day, from midnight in UTC. [`per_day`](Self::per_day) is a bucket.
    pub const fn per_calendar_day(limit: u64) -> Self {
        Self::per(limit, DAY).with_algorithm(Algorithm::Calendar)
    }

    /// The calendar quota of this limit and period, by the clocks of a time zone.
    ///
    /// The zone is `UTC`, an offset such as `+05:30` or, with the `time-zones` feature, an IANA name
    /// in any letter case. It is looked up here, so keep the quota and do not make it for each request.
    ///
    /// ```
    /// # use tower_quota::Quota;
    /// let daily = Quota::per_calendar_day(500).in_zone("Asia/Tokyo")?;
    /// assert_eq!(daily.to_string(), "500/day in Asia/Tokyo");
    /// assert!(daily.in_zone("Asia/Atlantis").is_err());
    /// # Ok::<(), tower_quota::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the zone is not known, the period is not whole days or months, or the quota has a burst
    /// or has been given another algorithm.
    pub fn in_zone(self, zone: &str) -> Result<Self, Error> {
        let mut quota = self.on_calendar().map_err(Error::invalid)?;
        quota.calendar.zone = Zone::parse(zone).map_err(Error::invalid)?;
        Ok(quota)
    }

    /// The calendar quota of this limit and period, with windows counted from `anchor`, such as the
    /// moment that a customer subscribed. It is rounded down to a whole second.
    ///
    /// Each window begins on the anchor's day and at its time of day, in the quota's
    /// [zone](Self::in_zone). A month that lacks the day uses its last. This neither looks anything up
    /// nor allocates.
    ///
    /// ```
    /// # use std::time::{Duration, UNIX_EPOCH};
    /// # use tower_quota::Quota;
    /// let subscribed = UNIX_EPOCH + Duration::from_secs(1_769_851_800);
    /// let quota = Quota::per_month(1_000).anchored_at(subscribed)?;
    /// assert_eq!(quota.to_string(), "1000/month from 2026-01-31T09:30:00Z");
    /// # Ok::<(), tower_quota::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the anchor is not from 1970 to 2105, or the quota is one that [`in_zone`](Self::in_zone)
    /// refuses.
    pub fn anchored_at(self, anchor: SystemTime) -> Result<Self, Error> {
        let seconds = anchor.duration_since(UNIX_EPOCH).ok().map(|it| it.as_secs());
        self.with_anchor(Anchor::Instant, seconds).map_err(Error::invalid)
    }

    /// The calendar quota of this limit and period, whose present window ends at `end`, however near
    /// or far that is. It is for a billing system that gives each period's end, and is rounded up to a
    /// whole second.
    ///
    /// Once `end` has passed, windows are counted from it as from an [anchor](Self::anchored_at),
    /// which it replaces. A window that a key has opened keeps the end that it was opened with, unless
    /// it lies wholly within the last period before `end`. It then runs to `end`.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_quota::{Limit, Limiter, ManualClock, MemoryBackend, Quota};
    /// let (clock, trial) = (ManualClock::new(), Duration::from_secs(45 * 86_400));
    /// # let limiter = Limiter::new(MemoryBackend::new().clock(clock.clone()));
    /// let limit = Limit::new("calls", Quota::per_month(100).ending_at(clock.now() + trial)?)?;
    ///
    /// assert_eq!(limiter.check_sync(&limit, "ada")?.outcomes()[0].reset_after(), trial);
    /// # Ok::<(), tower_quota::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`anchored_at`](Self::anchored_at).
    pub fn ending_at(self, end: SystemTime) -> Result<Self, Error> {
        let since_epoch = end.duration_since(UNIX_EPOCH).ok();
        let seconds =
            since_epoch.map(|it| it.as_secs().saturating_add((it.subsec_nanos() > 0).into()));
        self.with_anchor(Anchor::End, seconds).map_err(Error::invalid)
    }

    /// `seconds` are `None` before 1970.
    pub(super) fn with_anchor(self, anchor: Anchor, seconds: Option<u64>) -> Result<Self, String> {
        const START_OF_2106: u64 = 4_291_747_200;
        let mut quota = self.on_calendar()?;
        let Some(seconds @ ..START_OF_2106) = seconds else {
            return Err("a calendar quota's date runs from 1970 to 2105, such as 2026-01-31".into());
        };
        (quota.calendar.anchor, quota.calendar.seconds) = (anchor, seconds as u32);
        Ok(quota)
    }

    /// This as a calendar quota, if nothing would be lost.
    pub(super) fn on_calendar(self) -> Result<Self, String> {
        let limit = self.limit;
        if !self.has_calendar_period() {
            return Err(format!(
                "a calendar counts whole days, weeks, months or a year, as in \"{limit}/day \
                 calendar\"; for a shorter window, write \"{limit}/hour aligned-window\""
            ));
        }
        let quota = self.with_algorithm(Algorithm::Calendar);
        if self.is_calendar() || self == Self::per(limit, self.period) {
            return Ok(quota);
        }
        Err(quota.has_no_options())
    }

    pub(super) fn has_no_options(self) -> String {
        format!(
            "a calendar quota has no burst and no other algorithm; write \"{self}\", and pace it \
             with a second rule"
        )
    }
}
