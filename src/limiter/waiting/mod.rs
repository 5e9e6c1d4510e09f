//! Waiting for room in place of being refused.
//!
//! The ordinary check is the only grant: a request queues, and checks again when it should fit.
//! Booking a time ahead would admit too many under several limits, and would leave a debt when its
//! caller gave up.
//!
//! A [`waiter`] puts its [`question`] to the backend, and between answers has a place in one of the
//! [`queues`]. Each [`queue`] keeps its requests in order, and gives them [`turns`] to ask.

mod question;
mod queue;
mod queues;
mod turns;
mod waiter;

use std::task::{Context, Poll};
use std::time::Duration;

use question::Question;
pub(super) use queues::{Caps, Queues};
use smallvec::SmallVec;
use waiter::Waiter;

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
        let mut checks = Check::of_charges(&charges).into_vec();
        checks.iter_mut().for_each(|check| check.wants_receipt = true);
        let max_waits = SmallVec::<[_; 2]>::from_elem(longest(max_wait), checks.len());
        let (statuses, waited) = self.ask_waiting(&checks, &max_waits).await;
        self.admission(&checks, &statuses, waited)
    }

    /// Refuses a key for `duration` (366 days at most), whatever its quota, on every replica.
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
        match longest(duration) {
            0 => Ok(()),
            length => self.write(Check::new(limit, &key.into(), 0, Op::Pause { length })).await,
        }
    }

    /// [`ask`](Self::ask), where each check may hold the request back for its own longest wait. Also
    /// returns how long the request waited.
    pub(crate) fn ask_waiting(
        &self,
        checks: &[Check<'_>],
        max_waits: &[Micros],
    ) -> impl Future<Output = (Vec<Status>, Micros)> {
        self.ask_waiting_with(checks, max_waits, None)
    }

    /// The same, for a request that a [`Client`] may have to send.
    pub(crate) async fn ask_waiting_with(
        &self,
        checks: &[Check<'_>],
        max_waits: &[Micros],
        client: Option<&dyn Client>,
    ) -> (Vec<Status>, Micros) {
        let arrived = self.0.memory.clock().steady_now();
        let mut waiter =
            Waiter::new(Question { limiter: self, checks, max_waits, arrived }, client);
        let statuses = waiter.run().await;
        let waited = waiter.waited();
        if waited > 0 {
            self.0.observer.waited(waited, counter::admits(&statuses));
        }
        (statuses, waited)
    }
}

/// A wait or a pause, within its stated limit.
pub(crate) fn longest(duration: Duration) -> Micros {
    clock::micros(duration).min(MAX_PERIOD)
}
