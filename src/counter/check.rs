//! The question that is put to a counter.

use smallvec::SmallVec;

use super::Lease;
use crate::clock::Micros;
use crate::identity::{Fingerprint, Key};
use crate::limit::{Charge, Forgiveness, Limit};
use crate::quota::{Algorithm, Quota};

/// Inline, so that a request under a few limits allocates nothing.
pub(crate) type Checks<'a> = SmallVec<[Check<'a>; 4]>;

/// One operation on one key's counter of one limit. Answering does not change it, so it can be
/// asked again.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Check<'a> {
    pub(crate) limit: &'a Limit,
    pub(crate) key: &'a Key,
    /// What the caller asked for. The operation says what is needed and taken now.
    pub(crate) cost: u64,
    pub(crate) op: Op,
    /// Whether the answer's [`Ticket`] may be used. A backend that is told no can store less.
    pub(crate) wants_receipt: bool,
    /// For a quota in flight on a remote backend, what this process holds already.
    pub(crate) lease: Option<&'a Lease>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub(crate) enum Op {
    /// Takes `take` units if `need` are free, here and under every enforced check of the request.
    ///
    /// A need of 0 always fits, even in a lockout. With `may_lock`, not fitting starts the limit's
    /// lockout.
    Take { need: u64, take: u64, may_lock: bool },
    /// Says whether `need` units are free, and changes nothing.
    Peek { need: u64 },
    /// Gives back units of an earlier charge.
    Refund { units: u64, ticket: Ticket },
    /// Forgets the counter.
    Reset,
    /// Refuses the key for at least this long.
    Pause { length: Micros },
    /// Only tells a remote backend the check's lease.
    Renew,
}

/// Identifies a charge to the counter that took it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Ticket {
    pub(crate) generation: u32,
    pub(crate) at: Micros,
    /// A bucket's running total, just after the charge.
    pub(crate) total: u64,
    /// Whether the refund also lifts a lockout that began while the charge stood.
    pub(crate) lifts_lockout: bool,
}

impl Op {
    /// Stands in for a check that must be denied, whatever its counter or the failure policy says.
    pub(crate) const NEVER_FITS: Self = Self::Peek { need: u64::MAX };

    /// Admits `cost`. If it is to be charged `afterwards`, any room at all will do.
    #[inline]
    pub(crate) fn admit(cost: u64, afterwards: bool) -> Self {
        let (need, take) = if afterwards { (1, 0) } else { (cost, cost) };
        Self::Take { need: need.min(cost), take, may_lock: true }
    }

    /// If the cost `may_overdraw` the quota, any room at all will do, and the cost is still taken.
    #[inline]
    pub(crate) fn overdrawing(mut self, may_overdraw: bool, quota: &Quota) -> Self {
        if let Self::Take { need, take, .. } = &mut self
            && may_overdraw
            && !quota.is_in_flight()
        {
            // The take is capped at what the counter can hold on top of the quota. The counter would drop
            // any excess, and refunding the whole cost would then free the units of other charges.
            let most = quota.ceiling().saturating_sub(quota.capacity).max(quota.capacity);
            (*need, *take) = ((*need).min(1), (*take).min(most));
        }
        self
    }

    /// If the cost is only an estimate, even 0 needs room, or it would never be refused.
    #[inline]
    pub(crate) fn estimated(mut self, is_estimate: bool) -> Self {
        if let Self::Take { need, .. } = &mut self {
            *need = (*need).max(is_estimate.into());
        }
        self
    }

    /// The same, where not fitting starts the limit's lockout only if `starts_lockout`.
    #[inline]
    pub(crate) fn locking(mut self, starts_lockout: bool) -> Self {
        if let Self::Take { may_lock, .. } = &mut self {
            *may_lock = starts_lockout;
        }
        self
    }

    /// Takes `units` even past the limit.
    pub(crate) fn charge(units: u64) -> Self {
        Self::Take { need: 0, take: units, may_lock: false }
    }

    pub(crate) fn is_charge(&self) -> bool {
        matches!(self, Self::Take { need: 0, take: 1.., .. })
    }

    /// The units that must be free.
    #[inline]
    pub(crate) fn need(&self) -> u64 {
        match *self {
            Self::Take { need, .. } | Self::Peek { need } => need,
            Self::Refund { .. } | Self::Reset | Self::Pause { .. } | Self::Renew => 0,
        }
    }

    /// The units that an admission takes.
    #[inline]
    pub(crate) fn take(&self) -> u64 {
        if let Self::Take { take, .. } = *self { take } else { 0 }
    }
}

impl<'a> Check<'a> {
    #[inline]
    pub(crate) fn new(limit: &'a Limit, key: &'a Key, cost: u64, op: Op) -> Self {
        Self { limit, key, cost, op, wants_receipt: false, lease: None }
    }

    /// Admits a cost of 1.
    #[inline]
    pub(crate) fn one_unit(limit: &'a Limit, key: &'a Key) -> Self {
        Self::new(limit, key, 1, Op::admit(1, false))
    }

    /// The checks that admit these charges together.
    #[inline]
    pub(crate) fn of_charges(charges: &'a [Charge]) -> Checks<'a> {
        let mut checks = Checks::new();
        for Charge { limit, key, cost, afterwards, is_metered, may_overdraw } in charges {
            let op = Op::admit(*cost, *afterwards && !limit.quota.is_in_flight());
            let op = op.overdrawing(*may_overdraw, &limit.quota).estimated(*is_metered);
            checks.push(Self::new(limit, key, *cost, op));
        }
        if (2..=crate::limit::MAX_LIMITS).contains(&checks.len()) {
            pool_repeated_counters(&mut checks);
        }
        checks
    }

    #[inline]
    pub(crate) fn counter(&self) -> Fingerprint {
        self.limit.fingerprint.of_counter(self.key.fingerprint())
    }

    #[inline]
    pub(crate) fn quota(&self) -> &'a Quota {
        &self.limit.quota
    }

    /// The length of the lockout that this may start, lift or must outlast, or else 0.
    #[inline]
    pub(crate) fn lockout(&self) -> Micros {
        match self.op {
            Op::Take { may_lock: true, .. }
            | Op::Refund { ticket: Ticket { lifts_lockout: true, .. }, .. }
            | Op::Pause { .. } => self.limit.lockout,
            _ => 0,
        }
    }

    /// What the counter is forgiven before this reads it. A refund meets the counter as its charge left it,
    /// a quota of 0 would forgive everything, and the other algorithms have nothing to forgive.
    #[inline]
    pub(crate) fn forgiveness(&self) -> Option<Forgiveness> {
        let forgiveness = self.limit.forgiveness;
        let applies = || {
            matches!(self.op, Op::Take { .. } | Op::Peek { .. })
                && self.quota().capacity > 0
                && matches!(
                    self.quota().algorithm,
                    Algorithm::TokenBucket | Algorithm::SlidingWindow
                )
        };
        (!forgiveness.is_none() && applies()).then_some(forgiveness)
    }

    /// The units that an admission holds until they are released.
    #[inline]
    pub(crate) fn holds(&self) -> u64 {
        if self.quota().is_in_flight() { self.op.take() } else { 0 }
    }

    pub(crate) fn with_op(self, op: Op) -> Self {
        Self { op, ..self }
    }

    /// The same question, which may still start a lockout, with no charge.
    pub(crate) fn taking_nothing(mut self) -> Self {
        if let Op::Take { take, .. } = &mut self.op {
            *take = 0;
        }
        self
    }

    /// The same question, with no effect.
    pub(crate) fn peek(self) -> Self {
        self.with_op(Op::Peek { need: self.op.need() })
    }

    pub(crate) fn into_owned(self) -> OwnedCheck {
        let Self { limit, key, cost, op, wants_receipt, lease } = self;
        let lease = lease.copied().map(Box::new);
        OwnedCheck { limit: limit.clone(), key: key.clone(), cost, op, wants_receipt, lease }
    }
}

/// Charges to one counter must fit together, and not only one by one.
fn pool_repeated_counters(checks: &mut [Check<'_>]) {
    let limit = |index: usize| checks[index].limit.fingerprint;
    if !(1..checks.len()).any(|later| (0..later).any(|earlier| limit(earlier) == limit(later))) {
        return;
    }
    let pool = |check: &Check<'_>| (check.counter(), check.limit.shadow);
    let needs: SmallVec<[_; 4]> = checks.iter().map(|one| (pool(one), one.op.need())).collect();
    for (check, (own_pool, _)) in checks.iter_mut().zip(&needs) {
        if let Op::Take { need: need @ 1.., .. } = &mut check.op {
            let sharing = needs.iter().filter(|(pool, _)| pool == own_pool);
            *need = sharing.fold(0, |sum, (_, need)| sum.saturating_add(*need));
        }
    }
}

/// A [`Check`] that outlives its caller's limit and key.
#[derive(Clone, Debug)]
pub(crate) struct OwnedCheck {
    pub(crate) limit: Limit,
    pub(crate) key: Key,
    pub(crate) cost: u64,
    pub(crate) op: Op,
    pub(crate) wants_receipt: bool,
    pub(crate) lease: Option<Box<Lease>>,
}

impl OwnedCheck {
    pub(crate) fn as_check(&self) -> Check<'_> {
        let Self { ref limit, ref key, cost, op, wants_receipt, ref lease } = *self;
        Check { limit, key, cost, op, wants_receipt, lease: lease.as_deref() }
    }
}
