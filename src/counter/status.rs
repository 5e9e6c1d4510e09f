//! The answer to a check.

use smallvec::SmallVec;

use super::{CalendarWindow, InFlight};
use super::{Chargeable, Check, Context, Counter, FixedWindow, Summary, Ticket, Usage, backlog};
use crate::clock::{self, Micros, SECOND};
use crate::limit::Limit;
use crate::quota::{Algorithm, Quota, Window};

/// A long queue's wait saturates here, as a counter's own does.
const LONGEST_WAIT: Micros = 36_525 * clock::DAY;

/// One for each of a request's checks, in their order.
pub(crate) type Statuses = SmallVec<[Status; 4]>;

/// Ordered so that the greatest of a request's verdicts is the request's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Verdict {
    Fits,
    Wait(Micros),
    Never,
    Unavailable,
}

impl Verdict {
    pub(crate) fn wait(self) -> Option<Micros> {
        match self {
            Self::Wait(wait) => Some(wait),
            // A failed backend is probed about this often.
            Self::Unavailable => Some(SECOND),
            Self::Fits | Self::Never => None,
        }
    }
}

/// Who counted, and so whom a receipt settles with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Backend,
    Fallback,
    /// The backend failed, and the policy allowed or rejected without counting.
    Uncounted,
}

/// Whether a check fitted, and its counter as it stood afterwards.
///
/// Most callers ask only whether it fitted. So this holds the raw counter, and divides only when
/// what is used or a wait is read. The fields stay in this order: after padding, the quota would be
/// copied in misaligned pieces, which the processor stalls on.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Status {
    /// The quota that applied. In the fallback it is this replica's share.
    pub(crate) quota: Quota,
    pub(crate) cost: u64,
    need: u64,
    /// By the clock of whoever counted. Waits count from here.
    pub(crate) now: Micros,
    pub(super) counter: Counter<Summary>,
    pub(crate) fits: bool,
    pub(crate) is_shadow: bool,
    is_hidden: bool,
    /// Whether `need` is that of a whole queue, which is admitted bit by bit.
    is_queued: bool,
    pub(crate) origin: Origin,
    /// Whether `now` is by the system's steady clock, which may be ahead of the wall clock.
    pub(crate) is_steady: bool,
    /// Whether the fallback admitted it, and the backend is to be charged for it afterwards.
    pub(crate) is_carried_over: bool,
}

impl Status {
    #[inline]
    pub(crate) fn new(
        check: &Check<'_>,
        fits: bool,
        mut counter: Counter<Summary>,
        now: Micros,
    ) -> Self {
        if let Summary::InFlight(usage) = &mut counter.usage {
            usage.wait_millis = check.limit.in_flight_wait_millis;
        }
        let Limit { quota, shadow: is_shadow, is_hidden, .. } = *check.limit;
        let (cost, need) = (check.cost, check.op.need());
        Self {
            quota,
            cost,
            need,
            now,
            counter,
            fits,
            is_shadow,
            is_hidden,
            origin: Origin::Backend,
            is_steady: false,
            is_carried_over: false,
            is_queued: false,
        }
    }

    /// The status of a check that fits a counter with nothing used, until it is
    /// [answered](Self::answer). A backend that fills it in where it lies saves copying it.
    #[inline]
    pub(crate) fn unanswered(check: &Check<'_>) -> Self {
        let unused = Counter::<FixedWindow>::new(0);
        Self::new(check, true, unused.with_usage(Summary::FixedWindow(unused.usage)), 0)
    }

    /// Records the verdict, and the counter as it now stands.
    #[inline]
    pub(crate) fn answer(&mut self, fits: bool, counter: &Counter<impl Chargeable>, now: Micros) {
        // A copy of the quota, since lending a part of the status would keep all of it out of registers.
        let quota = self.quota;
        let unmet_need = if fits { 0 } else { self.need };
        let summary = counter.usage.summary(unmet_need, counter.context(&quota, now));
        (self.fits, self.counter, self.now) = (fits, counter.with_usage(summary), now);
    }

    /// Records the verdict under a quota in flight. Any lockout, and the limit's wait, stay.
    #[inline]
    pub(crate) fn answer_in_flight(&mut self, fits: bool, usage: InFlight) {
        let wait_millis = usage.wait_millis.or(self.in_flight().wait_millis);
        (self.fits, self.counter.usage) =
            (fits, Summary::InFlight(InFlight { wait_millis, ..usage }));
    }

    /// Nothing is in use unless the quota is one in flight, and was counted.
    #[inline]
    pub(crate) fn in_flight(&self) -> InFlight {
        if let Summary::InFlight(usage) = self.counter.usage { usage } else { InFlight::default() }
    }

    /// An answer that no counter gave. If it does not fit, it is [`Verdict::Unavailable`].
    pub(crate) fn uncounted(check: &Check<'_>, fits: bool, now: Micros) -> Self {
        Self { fits, now, origin: Origin::Uncounted, ..Self::unanswered(check) }
    }

    /// A refusal for a pause that only this process knows of.
    pub(crate) fn paused(check: &Check<'_>, length: Micros, now: Micros) -> Self {
        let mut status = Self { origin: Origin::Fallback, ..Self::uncounted(check, false, now) };
        status.counter.locked_until = now + length;
        status
    }

    /// A refusal that no wait can end.
    pub(crate) fn never(check: &Check<'_>, now: Micros) -> Self {
        Self { need: u64::MAX, origin: Origin::Backend, ..Self::uncounted(check, false, now) }
    }

    /// The same verdict at a later time, with its waits counted down.
    pub(crate) fn after(self, elapsed: Micros) -> Self {
        Self { now: self.now + elapsed, ..self }
    }

    /// The same counter's status for another check with the same operation and quota.
    pub(crate) fn for_check(self, check: &Check<'_>) -> Self {
        let Limit { shadow: is_shadow, is_hidden, .. } = *check.limit;
        Self { cost: check.cost, is_shadow, is_hidden, ..self }
    }

    /// Makes this the status of a request that needs `need`, after others have had `ahead`.
    pub(crate) fn queue_behind(&mut self, ahead: u64, need: u64) {
        if self.origin != Origin::Uncounted && need <= self.quota.capacity {
            (self.need, self.is_queued) = (ahead.saturating_add(need), true);
            self.fits = self.wait_in_queue() == 0;
        }
    }

    /// The status that `check` would have on this counter, after others have had `ahead`.
    ///
    /// A log's summary tells only of the need that it was asked about, so its wait stays as it is.
    pub(crate) fn at_the_back(self, check: &Check<'_>, ahead: u64) -> Self {
        let mut status = self.for_check(check);
        if self.quota.algorithm != Algorithm::SlidingLog {
            status.queue_behind(ahead, check.op.need());
        }
        status
    }

    /// How long until `units` fit at once, or `None` if time alone will not bring that about. Units that
    /// have been freed since count as negative. For a log it may be too long.
    pub(crate) fn wait_for(&self, units: i128) -> Option<Micros> {
        let room = u64::try_from(i128::from(self.quota.capacity) - units).ok()?;
        match self.quota.is_in_flight() {
            true => (self.used() <= room).then(|| self.locked_for()),
            false => Some(self.wait_until(room)),
        }
    }

    /// The counter, to be divided among `replicas`. This replica has just `taken` units from it, and has
    /// admitted `unheard` more.
    pub(crate) fn share(&self, replicas: u32, taken: u64, unheard: u64) -> super::Share {
        let Self { counter, quota, now, .. } = *self;
        super::Share { counter, quota, now, replicas, unheard, taken, may_lower: true }
    }

    /// Shows the counter as it will stand once the refund of its last charge has landed.
    pub(crate) fn undo(&mut self, refund: &Check<'_>) {
        self.counter.replay(refund, true, self.now);
    }

    /// Refuses a request that has no place to wait, even if there is room by now.
    pub(crate) fn turn_away(&mut self) {
        self.fits = false;
    }

    /// The time of the decision as a client's clock would give it.
    #[inline]
    pub(crate) fn wall_time(&self) -> Micros {
        if self.is_steady { self.now.saturating_sub(clock::steady_lead()) } else { self.now }
    }

    /// False for a check that only reads, such as one of cost 0.
    pub(crate) fn needs_room(&self) -> bool {
        self.need > 0
    }

    /// Whether this stops the request.
    #[inline]
    pub(crate) fn refuses(&self) -> bool {
        !self.fits && !self.is_shadow
    }

    /// Whether its [verdict](Self::verdict) is `Unavailable`, which takes no arithmetic to tell.
    #[inline]
    pub(crate) fn is_unavailable(&self) -> bool {
        !self.fits && self.origin == Origin::Uncounted
    }

    /// Likewise for [`Verdict::Never`].
    #[inline]
    pub(crate) fn never_fits(&self) -> bool {
        !self.fits && !self.is_unavailable() && !self.is_queued && self.need > self.quota.capacity
    }

    /// Whether its numbers bind the client.
    #[inline]
    pub(crate) fn is_binding(&self) -> bool {
        !self.is_shadow && self.origin != Origin::Uncounted
    }

    /// Whether the quota headers describe it.
    #[inline]
    pub(crate) fn is_shown(&self) -> bool {
        self.is_binding() && !self.is_hidden
    }

    #[inline]
    pub(crate) fn verdict(&self) -> Verdict {
        if self.fits {
            Verdict::Fits
        } else if self.is_unavailable() {
            Verdict::Unavailable
        } else if self.never_fits() {
            Verdict::Never
        } else if self.is_queued {
            Verdict::Wait(self.wait_in_queue().clamp(1, LONGEST_WAIT))
        } else {
            Verdict::Wait(self.wait_until(self.quota.capacity - self.need).max(1))
        }
    }

    #[inline]
    pub(crate) fn used(&self) -> u64 {
        self.counter.usage.used(self.context())
    }

    #[inline]
    pub(crate) fn remaining(&self) -> u64 {
        if self.locked_for() > 0 { 0 } else { self.quota.capacity.saturating_sub(self.used()) }
    }

    /// How long until the quota is whole again or, even if nothing is used, a calendar's window ends.
    #[inline]
    pub(crate) fn reset_after(&self) -> Micros {
        match self.window() {
            Some(window) => window.end.saturating_sub(self.now).max(self.locked_for()),
            None => self.wait_until(0),
        }
    }

    /// Under a calendar quota, the window that is open or that a charge would open.
    #[inline]
    pub(crate) fn window(&self) -> Option<Window> {
        self.quota.is_calendar().then(|| match self.counter.usage {
            Summary::Calendar(usage) => usage.current(self.context()),
            _ => CalendarWindow::default().current(self.context()),
        })
    }

    /// How much longer a lockout or a pause lasts, or 0.
    #[inline]
    pub(crate) fn locked_for(&self) -> Micros {
        let until = self.counter.locked_until;
        if self.context().at < until { until - self.now } else { 0 }
    }

    /// What a refund of the charge that this answers must present.
    pub(crate) fn ticket(&self) -> Ticket {
        let Counter { generation, written, usage, .. } = self.counter;
        let total = if let Summary::TokenBucket(bucket) = usage { bucket.total } else { 0 };
        Ticket { generation, at: written, total, lifts_lockout: false }
    }

    /// How long until the key is not locked, and at most `units` are in use.
    #[inline]
    fn wait_until(&self, units: u64) -> Micros {
        let (usage, context) = (&self.counter.usage, self.context());
        let free_at =
            if usage.is_within(units, context) { 0 } else { usage.falls_to(units, context) };
        free_at.saturating_sub(self.now).max(self.locked_for())
    }

    #[cold]
    fn wait_in_queue(&self) -> Micros {
        let context = self.context();
        let cleared = self.counter.usage.clears(self.need, context);
        let unlocked = match self.locked_for() {
            0 => 0,
            locked => locked.saturating_add(backlog::time_from_whole(self.need, &self.quota)),
        };
        unlocked.max(if cleared > context.at { cleared - self.now } else { 0 })
    }

    #[inline]
    fn context(&self) -> Context<'_> {
        self.counter.context(&self.quota, self.now)
    }
}

/// Statuses are equal if they tell a caller the same. Generations are random, and are not told.
impl PartialEq for Status {
    fn eq(&self, other: &Self) -> bool {
        let asked = |it: &Self| (it.quota, it.cost, it.is_shadow, it.origin);
        let told = |it: &Self| (it.verdict(), it.used(), it.reset_after(), it.locked_for());
        asked(self) == asked(other) && told(self) == told(other)
    }
}

impl Eq for Status {}

/// Whether a request with these answers may go ahead.
#[inline]
pub(crate) fn admits(statuses: &[Status]) -> bool {
    !statuses.iter().any(Status::refuses)
}
