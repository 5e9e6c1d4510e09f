//! Waiting for room in place of being refused.
//!
//! The ordinary check is the only grant: a request queues, and checks again when it should fit.
//! Booking a time ahead would admit too many under several limits, and would leave a debt when its
//! caller gave up.
//!
//! A [`waiter`] puts its [`question`] to the backend, and between answers has a place in one of the
//! [`queues`]. Each [`queue`] keeps its requests in order, and gives them [`turns`] to ask. A request's checks
//! are [`tuned`] by the settings, and are made again when those change.

mod question;
mod queue;
mod queues;
#[cfg(test)]
#[path = "../../../tests/unit/waiting.rs"]
mod tests;
mod tuned;
mod turns;
mod waiter;

use std::task::{Context, Poll};
use std::time::Duration;

use question::Question;
pub(super) use queues::{Caps, Queues};
use smallvec::SmallVec;
pub(crate) use tuned::{Tuned, WaitOptions};
use waiter::{Seniority, Waiter};

use super::{Admission, Limiter};
use crate::clock::{self, Micros};
use crate::counter::{self, Check, Op, Status};
use crate::decision::Denial;
use crate::error::Error;
use crate::identity::Key;
use crate::limit::{Charge, Limit};
use crate::quota::MAX_PERIOD;

/// What sends a request once it is admitted.
///
/// A request asks for admission only while its client is ready. Otherwise units that were taken one by
/// one could all be spent at once, when the client became ready.
pub(crate) trait Client: Sync {
    /// Gives the time that the request's longest waits are put back by, for having waited for this.
    fn poll_ready(&self, cx: &mut Context<'_>) -> Poll<Micros>;

    /// Gives up what being ready has reserved, since the request is about to sleep.
    fn release(&self);
}

/// How a request that could wait has ended.
pub(crate) struct Waited<'a> {
    /// Its charges, as they were last asked about.
    pub(crate) tuned: Tuned<'a>,
    pub(crate) statuses: Vec<Status>,
    pub(crate) waited: Micros,
}

impl Limiter {
    /// [`reserve`](Self::reserve), waiting up to `max_wait` (366 days at most) for room.
    ///
    /// Callers that wait on one counter of this limiter, under one quota, ask in the order they came.
    /// A call that does not wait, such as [`check`](Self::check), may pass them. Waiting needs a Tokio
    /// runtime with timers, unless the backend has a [`ManualClock`](crate::ManualClock).
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_quota::{Charge, Limit, Limiter, MemoryBackend, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let limiter = Limiter::new(MemoryBackend::new());
    /// let upstream = Limit::new("upstream", Quota::per_second(50).with_burst(1))?;
    ///
    /// let started = std::time::Instant::now();
    /// for _ in 0..3 {
    ///     limiter.acquire([Charge::new(&upstream, "all")], Duration::from_secs(5)).await?;
    /// }
    /// assert!(started.elapsed() >= Duration::from_millis(39));
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// As soon as it is known that the wait would be longer than `max_wait`, counting the callers
    /// ahead. The denial's [`retry_after`](Denial::retry_after) counts them too. It also fails at
    /// once if the key is locked out, the cost can never fit, the failure policy rejects it, or
    /// [too many](crate::LimiterBuilder::max_waiting) are waiting.
    ///
    /// # Cancelling
    ///
    /// Dropping the future gives up its place, and leaves nothing charged. One that is kept but no
    /// longer polled is passed over some 50 ms after its turn comes, and has its place again when it
    /// is polled.
    pub async fn acquire(
        &self,
        charges: impl IntoIterator<Item = Charge>,
        max_wait: Duration,
    ) -> Result<Admission, Denial> {
        let charges: Vec<_> = charges.into_iter().collect();
        let options = WaitOptions { max_wait: longest(max_wait), wants_receipt: true };
        let options = SmallVec::<[_; 2]>::from_elem(options, charges.len());
        let Waited { tuned, statuses, waited } = self.ask_waiting(&charges, &options, None).await;
        self.admission(&tuned.checks(&options), &statuses, waited)
    }

    /// Refuses a key for `duration` (366 days at most), whatever its quota has left, on every replica.
    /// A plan with another period or algorithm is another counter, which is not paused.
    ///
    /// Of several pauses the latest end wins. No refund lifts one, though a [`reset`](Self::reset)
    /// does. A caller that may wait that long waits it out.
    ///
    /// A limit that has a [lockout](Limit::lockout) treats every pause as a lockout. Callers are then
    /// refused without waiting, and receipts from before the pause refund nothing.
    /// [The guide](crate::guide::waiting#pausing-a-key) compares the two cases.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_quota::{Limit, Limiter, ManualClock, MemoryBackend, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower_quota::Error> {
    /// let limiter = Limiter::new(MemoryBackend::new().clock(ManualClock::new()));
    /// let upstream = Limit::new("upstream", Quota::per_second(100))?;
    ///
    /// limiter.pause(&upstream, "api.example.com", Duration::from_secs(30)).await?;
    /// let decision = limiter.check(&upstream, "api.example.com").await;
    /// assert_eq!(decision.retry_after(), Some(Duration::from_secs(30)));
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// If the backend fails. This process's fallback counter is paused all the same.
    ///
    /// # Cancelling
    ///
    /// Once this has been polled, the backend may or may not be paused.
    pub async fn pause(
        &self,
        limit: &Limit,
        key: impl Into<Key>,
        duration: Duration,
    ) -> Result<(), Error> {
        let key = key.into();
        // A ban drops the lockout, but a receipt from before the ban could still lift this pause as one.
        let limit =
            Limit { lockout: limit.lockout, ..self.tuned_or_lifted(limit, &key).0.into_owned() };
        self.pause_counter(&limit, &key, duration).await
    }

    /// For a limit that is under the settings already.
    pub(crate) async fn pause_counter(
        &self,
        limit: &Limit,
        key: &Key,
        duration: Duration,
    ) -> Result<(), Error> {
        match longest(duration) {
            0 => Ok(()),
            length => self.write(Check::new(limit, key, 0, Op::Pause { length })).await,
        }
    }

    /// [`ask`](Self::ask), where each charge may hold the request back for its own longest wait. The charges
    /// are not yet under the settings. A [`Client`] may have to send the request.
    pub(crate) async fn ask_waiting<'a>(
        &self,
        charges: &'a [Charge],
        options: &[WaitOptions],
        client: Option<&dyn Client>,
    ) -> Waited<'a> {
        let (mut seniority, mut elapsed, mut waited) = (Seniority::default(), 0, 0);
        loop {
            let tuned = Tuned::new(self, charges);
            // A wait that has run out stays just above 0, or the request would pass the queue.
            let left =
                |it: &WaitOptions| it.max_wait.saturating_sub(elapsed).max(it.max_wait.min(1));
            let max_waits: SmallVec<[_; 2]> = tuned.kept(options).map(left).collect();
            let (checks, arrived) = (tuned.checks(options), self.clock().steady_now());
            let question = Question {
                limiter: self,
                tuned: &tuned,
                checks: &checks,
                max_waits: &max_waits,
                arrived,
            };
            let mut waiter = Waiter::new(question, client, seniority);
            let statuses = waiter.run().await;
            waited += waiter.waited();
            let (kept, gone) = waiter.into_seniority();
            (seniority, elapsed) = (kept, elapsed + gone);
            if let Some(statuses) = statuses {
                if waited > 0 {
                    self.0.observer.waited(waited, counter::admits(&statuses));
                }
                return Waited { tuned, statuses, waited };
            }
        }
    }
}

/// A wait or a pause, within its stated limit.
pub(crate) fn longest(duration: Duration) -> Micros {
    clock::micros(duration).min(MAX_PERIOD)
}
