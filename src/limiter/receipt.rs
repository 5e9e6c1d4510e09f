//! Settling a charge afterwards.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::{cmp::Ordering, fmt};

use futures_util::future::join_all;

use super::Limiter;
use crate::counter::{Check, Op, Origin, OwnedCheck, Status, Ticket};
use crate::error::Error;
use crate::quota::Quota;

/// An admitted charge, which can be settled once, lower or higher. Dropped, it keeps its charge.
///
/// Get one from an [`Admission`](crate::Admission). It is settled where it was issued, so one from
/// the local fallback touches the shared backend only under [`carry_over`](crate::OnFailure::carry_over).
///
/// ```
/// use tower_quota::{Charge, Limit, Limiter, ManualClock, MemoryBackend, Quota};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let limiter = Limiter::new(MemoryBackend::new().clock(ManualClock::new()));
/// let tokens = Limit::new("tokens", Quota::per_minute(1_000))?;
///
/// let admission = limiter.reserve([Charge::new(&tokens, "ada").cost(500)]).await?;
/// admission.take_receipt("tokens").unwrap().settle(120).await?;
///
/// assert_eq!(limiter.peek(&tokens, "ada").await.remaining(), Some(880));
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Receipt {
    limiter: Limiter,
    /// The check that was admitted.
    check: OwnedCheck,
    /// The quota that it was counted under, which in the fallback is this replica's share.
    share: Quota,
    ticket: Ticket,
    origin: Origin,
    is_carried_over: bool,
    is_settled: bool,
}

impl Receipt {
    /// `None` if the check wants none, did not fit, or holds its units in flight.
    pub(super) fn new(limiter: &Limiter, check: &Check<'_>, status: &Status) -> Option<Self> {
        (check.wants_receipt && status.fits && !check.quota().is_in_flight()).then(|| {
            let (check, share) = (check.into_owned(), status.quota);
            let (ticket, Status { origin, is_carried_over, .. }) = (status.ticket(), *status);
            Self {
                limiter: limiter.clone(),
                check,
                share,
                ticket,
                origin,
                is_carried_over,
                is_settled: false,
            }
        })
    }

    /// The cost that was admitted.
    pub fn cost(&self) -> u64 {
        self.check.cost
    }

    /// Makes the charge `cost` in all. 0 is a refund.
    ///
    /// A lower cost never leaves the key with more than if it had been that low from the start, so
    /// it gives nothing after a reset or after its window. A higher cost is always accepted, even
    /// past the limit.
    ///
    /// The work starts at once. Await the [`Settlement`] to know that it is done, or drop it, as in a
    /// body's `poll_frame` or in a destructor. [`Limiter::flush`] waits for those that were dropped.
    ///
    /// ```
    /// use tower_quota::{Charge, Limit, Limiter, MemoryBackend, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let limiter = Limiter::new(MemoryBackend::new());
    /// let tokens = Limit::new("tokens", Quota::per_day(1_000))?;
    ///
    /// let admission = limiter.reserve([Charge::new(&tokens, "ada").cost(400)]).await?;
    /// admission.take_receipt("tokens").unwrap().settle(1_200).await?;
    /// assert_eq!(limiter.usage(&tokens, "ada").await?.used(), 1_200);
    /// # Ok(())
    /// # }
    /// ```
    pub fn settle(mut self, cost: u64) -> Settlement {
        self.settle_once(cost)
    }

    /// Takes the charge back whole, for a request that turned out not to count, such as a good login.
    ///
    /// It refunds as [`settle(0)`](Self::settle) does. It also lifts a [lockout](crate::Limit::lockout)
    /// that began after this charge was made, which `settle(0)` leaves in place.
    ///
    /// Suppose that one failed login an hour is allowed, and Ada logs in twice at once. Her first attempt
    /// takes the only unit, so her second is denied and starts a lockout. The first then turns out to be
    /// good. It should never have counted, so cancelling it ends the lockout too.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_quota::{Charge, Limit, Limiter, MemoryBackend, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let limiter = Limiter::new(MemoryBackend::new());
    /// let failures = Limit::new("failures", Quota::per_hour(1))?.lockout(Duration::from_secs(900));
    ///
    /// let attempt = limiter.reserve([Charge::new(&failures, "ada")]).await?;
    /// // A second attempt arrives before the first has ended, and starts a lockout.
    /// assert!(!limiter.check(&failures, "ada").await.is_admitted());
    /// attempt.take_receipt("failures").unwrap().cancel().await?;
    /// assert!(limiter.check(&failures, "ada").await.is_admitted());
    /// # Ok(())
    /// # }
    /// ```
    pub fn cancel(mut self) -> Settlement {
        self.ticket.lifts_lockout = true;
        self.settle_once(0)
    }

    fn settle_once(&mut self, cost: u64) -> Settlement {
        self.is_settled = true;
        let taken = self.check.op.take();
        let op = match cost.cmp(&taken) {
            Ordering::Equal => return Settlement(None),
            Ordering::Less => Op::Refund { units: taken - cost, ticket: self.ticket },
            Ordering::Greater => Op::charge(cost - taken),
        };
        if op.is_charge() && self.origin == Origin::Backend {
            self.limiter.retune(&mut self.check);
        }
        let check = Check { op, wants_receipt: false, ..self.check.as_check() };
        let shared = &self.limiter.0;
        let mut written: Option<Written> = None;
        match (self.origin, &shared.remote) {
            (Origin::Backend, Some(remote)) => {
                remote.fallback(&shared.memory).remember_charge(&check);
                written = Some(Box::pin(remote.settle(check)));
            }
            (Origin::Fallback, Some(remote)) => {
                remote.fallback(&shared.memory).settle(&check, self.share, self.is_carried_over)
            }
            (Origin::Uncounted, _) => {}
            _ => _ = shared.memory.run_one(&check),
        }
        Settlement(written)
    }
}

/// A charge that was to be made [afterwards](crate::Charge::afterwards) is made now, so that
/// disconnecting is not free.
impl Drop for Receipt {
    fn drop(&mut self) {
        if !self.is_settled {
            self.settle_once(self.cost());
        }
    }
}

type Written = Pin<Box<dyn Future<Output = Result<(), Error>> + Send + Sync>>;

/// Resolves when the backend has applied a [`Receipt::settle`]. Dropping it cancels nothing.
///
/// It has no deadline while it waits its turn. It fails if the backend does, or leaves it unanswered
/// for a deadline. A charge that was never sent is then kept until the backend is back. Any other
/// settlement is not tried again, and may be lost.
pub struct Settlement(Option<Written>);

impl Settlement {
    /// Resolves when all of them have, with the first error.
    pub(super) fn of_all(settlements: impl Iterator<Item = Self>) -> Self {
        let unwritten: Vec<_> = settlements.filter_map(|settlement| settlement.0).collect();
        if unwritten.is_empty() {
            return Self(None);
        }
        Self(Some(Box::pin(async { join_all(unwritten).await.into_iter().collect() })))
    }
}

impl Future for Settlement {
    type Output = Result<(), Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.as_mut().map_or(Poll::Ready(Ok(())), |written| written.as_mut().poll(cx))
    }
}

impl fmt::Debug for Settlement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settlement").finish_non_exhaustive()
    }
}
