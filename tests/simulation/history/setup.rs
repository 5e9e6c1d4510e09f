//! The limits, the backend and the faults of one run.

use super::{Document, MS, Micros, SECOND, Span};

/// The position of the limit that refuses nothing and forgets nothing, on which the books are kept.
pub(crate) const LEDGER: usize = 0;

/// After a fault, a call that it delayed may still land, and the breaker has yet to probe.
const AFTERMATH: Micros = 4 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Algorithm {
    Bucket,
    FixedWindow,
    AlignedWindow,
    SlidingWindow,
    Log,
    CalendarDay,
    InFlight,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Plan {
    pub(crate) limit: u64,
    /// It is the limit, except in a bucket.
    pub(crate) burst: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Policy {
    Local,
    CarryOver,
    Allow,
    Reject,
}

#[derive(Clone, Debug)]
pub(crate) struct Limit {
    pub(crate) algorithm: Algorithm,
    pub(crate) period: Micros,
    /// They share a counter. The first is the slowest.
    pub(crate) plans: Vec<Plan>,
    pub(crate) keys: u32,
    pub(crate) lockout: Micros,
    pub(crate) is_shadow: bool,
    pub(crate) policy: Policy,
    /// The longest wait of its rule in the layer.
    pub(crate) rule_wait: Micros,
    /// The lifetime of its lots, or 0.
    pub(crate) prefetch: Micros,
}

impl Limit {
    /// How long a lot lives under the plan, as the manual gives it. It is 0 where there are none.
    pub(crate) fn lifetime(&self, plan: Plan) -> Micros {
        match self.algorithm {
            Algorithm::Log | Algorithm::InFlight => 0,
            _ if self.lockout > 0 || plan.burst < 100 => 0,
            Algorithm::Bucket => match plan.burst / 10 * self.period / plan.limit {
                longest if longest >= self.prefetch.min(10 * MS) => longest.min(self.prefetch),
                _ => 0,
            },
            _ => self.prefetch,
        }
    }

    pub(crate) fn longest_lifetime(&self) -> Micros {
        self.plans.iter().map(|&plan| self.lifetime(plan)).max().unwrap_or(0)
    }

    /// What a bucket refills in that time under the plan.
    pub(super) fn refill_in(&self, time: Micros, plan: Plan) -> u64 {
        let is_bucket = self.algorithm == Algorithm::Bucket;
        if is_bucket { (plan.limit * time).div_ceil(self.period) } else { 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Backend {
    Memory,
    /// One call at a time, as a store takes them.
    Serial,
    /// Many calls at once, as Redis takes them. With several partitions, no call spans keys.
    Pipelined {
        partitions: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FaultKind {
    /// Every call and probe fails at once.
    Refusing,
    /// Nothing is answered.
    Silent,
    /// Probes succeed, but one call in so many fails, or loses its reply, or comes late.
    Flaky { one_in: u32 },
    /// The driver panics whenever it is called.
    Panicking,
    /// Nothing runs in the replica.
    Frozen,
    /// Every wall clock jumps, as the fault begins.
    ClockStep { by: i64 },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Fault {
    pub(crate) kind: FaultKind,
    pub(crate) span: Span,
    /// `None` for all of them.
    pub(crate) replica: Option<usize>,
    pub(crate) partition: Option<usize>,
}

impl Fault {
    /// A killed replica is one that makes no more calls, and whose backend is silent until then.
    pub(crate) const FOR_GOOD: Micros = 1_000 * SECOND;

    pub(crate) fn strikes(&self, replica: usize) -> bool {
        self.replica.is_none_or(|struck| struck == replica)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Setup {
    pub(crate) backend: Backend,
    pub(crate) replicas: usize,
    /// Whether the last replica runs only from each request until its flush, as on AWS Lambda.
    pub(crate) has_lambda: bool,
    /// A replica whose limits do not prefetch.
    pub(crate) plain_replica: Option<usize>,
    /// The wall clock's time at the start, since the Unix epoch.
    pub(crate) start: Micros,
    pub(crate) round_trip: Micros,
    /// The backend's time for each check.
    pub(crate) check_time: Micros,
    pub(crate) deadline: Micros,
    pub(crate) queue_length: usize,
    pub(crate) lease: Micros,
    pub(crate) denial_cache: Micros,
    pub(crate) max_waiting: usize,
    pub(crate) limits: Vec<Limit>,
    pub(crate) faults: Vec<Fault>,
    pub(crate) documents: Vec<Document>,
}

impl Setup {
    pub(crate) fn is_lambda(&self, replica: usize) -> bool {
        self.has_lambda && replica == self.replicas - 1
    }

    pub(super) fn is_killed(&self, replica: usize) -> bool {
        self.faults.iter().any(|fault| fault.span.to == Fault::FOR_GOOD && fault.strikes(replica))
    }

    /// The set-up that a replica makes its limits from.
    pub(crate) fn of_replica(&self, replica: usize) -> Self {
        let mut setup = self.clone();
        if self.plain_replica == Some(replica) {
            setup.limits.iter_mut().for_each(|limit| limit.prefetch = 0);
        }
        setup
    }

    /// For how long after a call that the backend answered a replica may order lots, and give them back.
    pub(super) fn lots_linger(&self, limit: &Limit) -> Micros {
        Some(limit.longest_lifetime()).filter(|&it| it > 0).map_or(0, |it| 6 * it + self.deadline)
    }

    /// How far the wall clocks have been stepped by then.
    pub(crate) fn stepped_by(&self, at: Micros) -> i64 {
        self.steps().filter(|(step_at, _)| *step_at <= at).map(|(_, by)| by).sum()
    }

    pub(super) fn has_step_in(&self, span: Span) -> bool {
        self.steps().any(|(at, _)| span.meets(Span::new(at, at)))
    }

    /// Whether a fault, or its aftermath, may have kept the replica from the backend in that time.
    pub(super) fn is_troubled(&self, replica: usize, span: Span) -> bool {
        self.faults.iter().any(|fault| {
            !matches!(fault.kind, FaultKind::ClockStep { .. })
                && fault.strikes(replica)
                && fault.span.meets(span.starting_earlier(AFTERMATH))
        })
    }

    /// Whether enough traffic can overload the backend.
    pub(super) fn is_small(&self) -> bool {
        self.check_time > 0 || self.queue_length < 1_000
    }

    fn steps(&self) -> impl Iterator<Item = (Micros, i64)> {
        self.faults.iter().filter_map(|fault| match fault.kind {
            FaultKind::ClockStep { by } => Some((fault.span.from, by)),
            _ => None,
        })
    }
}
