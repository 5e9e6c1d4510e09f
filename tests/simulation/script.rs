//! What a seed stands for: a set-up, and the calls that are made on it.

use fastrand::Rng;

use super::history::{Algorithm, Backend, Cost, Counter, Fault, FaultKind, LEDGER, Limit, MS};
use super::history::{Micros, Plan, Policy, SECOND, Setup, Span, Verb};

const DAY: Micros = 86_400 * SECOND;
/// The calls and the faults begin within this time.
pub(crate) const BUSY_FOR: Micros = 4 * SECOND;

pub(crate) struct Script {
    pub(crate) setup: Setup,
    pub(crate) steps: Vec<Step>,
}

/// One call, and what its caller does.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub(crate) at: Micros,
    pub(crate) replica: usize,
    pub(crate) verb: Verb,
    pub(crate) costs: Vec<Cost>,
    pub(crate) conduct: Conduct,
    /// How long it keeps its admission, or how long a pause is.
    pub(crate) lasts: Micros,
    pub(crate) settling: Option<Settling>,
    /// For the layer.
    pub(crate) timeout: Option<Timeout>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Conduct {
    Awaits,
    /// It drops the future when that is woken after so many polls.
    LeavesAtPoll(u32),
    LeavesAfter(Micros),
    /// It keeps the future, and does not poll it in this time from its start.
    Neglects(Span),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settling {
    pub(crate) units: u64,
    pub(crate) is_awaited: bool,
    /// By a meter, or for no units by cancelling.
    pub(crate) is_indirect: bool,
}

/// A `grpc-timeout` header, which means nothing unless the request is gRPC.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeout {
    pub(crate) millis: u64,
    pub(crate) is_grpc: bool,
}

pub(crate) struct Dice(Rng);

impl Dice {
    pub(crate) fn new(seed: u64) -> Self {
        Self(Rng::with_seed(seed))
    }

    pub(crate) fn one_in(&mut self, count: u32) -> bool {
        self.0.u32(..count) == 0
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())]
    }

    pub(crate) fn millis(&mut self, choices: &[u64]) -> Micros {
        self.pick(choices) * MS
    }

    /// Whole milliseconds, as timers have them.
    pub(crate) fn up_to(&mut self, most: Micros) -> Micros {
        self.0.u64(..=most / MS) * MS
    }
}

impl Script {
    pub(crate) fn new(seed: u64) -> Self {
        let mut dice = Dice::new(seed);
        let setup = dice.setup();
        let mut steps = Vec::new();
        // Each run leaves some verbs and conducts out, so that the rest meet more often.
        let verbs: Vec<_> =
            VERBS.into_iter().filter(|_| !dice.one_in(3)).chain([Verb::Acquire]).collect();
        let unruly_one_in = dice.pick(&[u32::MAX, 20, 20, 5]);
        let busy_for = dice.pick(&[BUSY_FOR / 10, BUSY_FOR / 3, BUSY_FOR]);
        for _ in 0..dice.0.usize(4..30) {
            let first = Step { at: dice.up_to(busy_for), ..dice.step(&setup, &verbs) };
            let is_crowd = dice.one_in(if first.costs[0].max_wait > 0 { 2 } else { 8 });
            let count = if is_crowd { dice.pick(&[3, 3, 8, 8, 20, 60]) } else { 1 };
            let (spacing, is_spread) = (dice.millis(&[0, 0, 0, 1, 3, 30]), dice.one_in(3));
            for number in 0..count {
                let mut step = Step { at: first.at + number * spacing, ..first.clone() };
                for Cost { counter, .. } in step.costs.iter_mut().filter(|_| is_spread) {
                    counter.key = (counter.key + number as u32) % setup.limits[counter.limit].keys;
                }
                if dice.one_in(unruly_one_in) {
                    step.conduct = dice.unruly_conduct();
                }
                steps.push(step);
            }
        }
        steps.sort_by_key(|step| step.at);
        if dice.one_in(6) {
            let direct = steps
                .iter_mut()
                .filter(|it| matches!(it.verb, Verb::CheckAll | Verb::Reserve | Verb::Acquire));
            for cost in direct.flat_map(|step| &mut step.costs) {
                cost.may_overdraw =
                    setup.limits[cost.counter.limit].algorithm != Algorithm::InFlight;
            }
        }
        Self { setup, steps }
    }
}

/// The commoner ones stand more often.
const VERBS: [Verb; 24] = {
    use Verb::*;
    [
        Check,
        CheckAll,
        CheckAll,
        CheckEach,
        CheckSync,
        Reserve,
        Reserve,
        Hold,
        Acquire,
        Acquire,
        Acquire,
        Acquire,
        Layer,
        Layer,
        Layer,
        Pace,
        Peek,
        Usage,
        Charge,
        Charge,
        Reset,
        Pause,
        Flush,
        ReplaceRules,
    ]
};

impl Dice {
    fn setup(&mut self) -> Setup {
        let pipelined = |partitions| Backend::Pipelined { partitions };
        let backend = self.pick(&[
            Backend::Memory,
            Backend::Serial,
            Backend::Serial,
            pipelined(1),
            pipelined(1),
            pipelined(3),
        ]);
        let is_shared = backend != Backend::Memory;
        let replicas = if is_shared { self.pick(&[1, 1, 2, 2, 3]) } else { 1 };
        let ledger = Limit {
            algorithm: Algorithm::FixedWindow,
            period: 366 * DAY,
            plans: vec![Plan { limit: 1 << 30, burst: 1 << 30 }],
            keys: 2,
            lockout: 0,
            is_shadow: false,
            ..self.limit()
        };
        let limits = (0..self.0.usize(1..=3)).map(|_| self.limit());
        let limits = [ledger].into_iter().chain(limits).collect();
        let mut setup = Setup {
            backend,
            replicas,
            has_lambda: replicas > 1 && self.one_in(10),
            plain_replica: None,
            // A calendar's day ends while the calls are made.
            start: 21_915 * DAY - self.up_to(BUSY_FOR),
            round_trip: if is_shared { self.millis(&[0, 2, 2, 10, 20]) } else { 0 },
            check_time: if is_shared {
                self.pick(&[0, 0, 0, 0, 0, 0, 300, 1_000, 4_000])
            } else {
                0
            },
            deadline: self.millis(&[200, 200, 200, 120]),
            queue_length: if is_shared && self.one_in(12) { 10 } else { 8_192 },
            lease: self.millis(&[600, 3_000, 30_000]),
            denial_cache: if is_shared { self.millis(&[1_000, 1_000, 0]) } else { 0 },
            max_waiting: if self.one_in(12) { 5 } else { 10_000 },
            limits,
            faults: Vec::new(),
            documents: Vec::new(),
        };
        let faults = if is_shared { self.pick(&[0, 0, 0, 1, 1, 2, 3]) } else { 0 };
        setup.faults = (0..faults).map(|_| self.fault(&setup)).collect();
        setup
    }

    fn limit(&mut self) -> Limit {
        use Algorithm::*;
        let algorithm = self.pick(&[
            Bucket,
            Bucket,
            Bucket,
            FixedWindow,
            AlignedWindow,
            SlidingWindow,
            Log,
            CalendarDay,
            InFlight,
            InFlight,
            InFlight,
        ]);
        let limit = self.pick(&[1, 1, 2, 3, 5, 12, 40]);
        let period = match algorithm {
            CalendarDay => DAY,
            InFlight => SECOND,
            _ => self.millis(&[40, 200, 500, 1_000, 3_000, 20_000]),
        };
        let mut plans = vec![Plan { limit, burst: limit }];
        match (self.0.u8(..6), algorithm) {
            (0, _) => plans.push(Plan { limit: limit * 10, burst: limit * 10 }),
            (1, Bucket) => plans.push(Plan { limit, burst: limit * 3 }),
            (2, Bucket) => plans[0].burst = 1,
            _ => {}
        }
        Limit {
            algorithm,
            period,
            plans,
            keys: self.pick(&[1, 1, 1, 1, 2, 3, 60]),
            lockout: if self.one_in(8) { self.millis(&[100, 2_000]) } else { 0 },
            is_shadow: self.one_in(14),
            policy: self.pick(&[
                Policy::Local,
                Policy::CarryOver,
                Policy::CarryOver,
                Policy::Allow,
                Policy::Reject,
            ]),
            rule_wait: self.millis(&[0, 0, 100, 1_000, 5_000]),
            prefetch: 0,
        }
    }

    fn fault(&mut self, setup: &Setup) -> Fault {
        use FaultKind::*;
        let (flaky, step) = (
            Flaky { one_in: self.pick(&[2, 5, 30]) },
            ClockStep { by: self.pick(&[-2_000_000, 3_000_000]) },
        );
        let kind =
            self.pick(&[Refusing, Refusing, Silent, Silent, flaky, flaky, flaky, Frozen, step]);
        let latest = self.pick(&[BUSY_FOR / 4, BUSY_FOR]);
        let from = self.up_to(latest);
        let partitions =
            if let Backend::Pipelined { partitions } = setup.backend { partitions } else { 1 };
        Fault {
            kind,
            span: Span::new(from, from + self.millis(&[20, 300, 1_500, 4_000])),
            replica: (kind == Frozen || self.one_in(3)).then(|| self.0.usize(..setup.replicas)),
            partition: self.one_in(2).then(|| self.0.usize(..partitions)),
        }
    }

    pub(crate) fn step(&mut self, setup: &Setup, verbs: &[Verb]) -> Step {
        use Verb::*;
        let (mut verb, limits) = (self.pick(verbs), &setup.limits);
        let most = if matches!(verb, CheckAll | Reserve | Acquire | Layer | Peek) {
            self.pick(&[1, 1, 1, 2, 3])
        } else {
            1
        };
        let mut chosen: Vec<_> = (0..most).map(|_| 1 + self.one_of(limits.len() - 1)).collect();
        if !matches!(verb, Reset | Pause | ReplaceRules)
            && self.one_in(if verb == Charge { 2 } else { 6 })
        {
            chosen[0] = LEDGER;
        }
        chosen.sort_unstable();
        chosen.dedup();
        let is_in_flight =
            chosen.iter().any(|&limit| limits[limit].algorithm == Algorithm::InFlight);
        verb = match verb {
            Check | CheckAll | CheckEach | CheckSync | Charge if is_in_flight => Reserve,
            CheckSync if setup.backend != Backend::Memory => Check,
            verb => verb,
        };
        let is_grpc = self.one_in(2);
        let timeout = (verb == Layer && self.one_in(4))
            .then(|| Timeout { millis: self.pick(&[0, 50, 2_000]), is_grpc });
        let max_wait = self.millis(&[10, 100, 500, 2_000, 2_000, 6_000, 30_000]);
        let cost = |limit: usize| Cost {
            may_overdraw: false,
            is_shadow: None,
            counter: Counter { limit, key: self.one_of(limits[limit].keys as usize) as u32 },
            plan: self.0.usize(..limits[limit].plans.len()),
            units: match verb {
                Check | CheckSync | Hold | Pace => 1,
                _ => self.pick(&[1, 1, 1, 1, 1, 2, 3]),
            },
            max_wait: match (verb, timeout) {
                (Acquire | Pace, _) => max_wait,
                (Layer, Some(Timeout { millis, is_grpc: true })) => {
                    limits[limit].rule_wait.min((millis * MS).max(1))
                }
                (Layer, _) => limits[limit].rule_wait,
                _ => 0,
            },
        };
        let costs = chosen.into_iter().map(cost).collect();
        let settling = Settling {
            units: self.pick(&[0, 0, 0, 1, 2, 5]),
            is_awaited: self.one_in(2),
            is_indirect: self.one_in(3),
        };
        Step {
            at: 0,
            replica: self.one_of(setup.replicas),
            verb,
            costs,
            conduct: Conduct::Awaits,
            lasts: self.millis(&[0, 5, 5, 50, 50, 400, 400, 3_000]),
            settling: (matches!(verb, Reserve | Acquire | Layer) && self.one_in(3))
                .then_some(settling),
            timeout,
        }
    }

    pub(crate) fn unruly_conduct(&mut self) -> Conduct {
        match self.0.u8(..4) {
            0 => Conduct::LeavesAtPoll(self.0.u32(1..5)),
            1 => Conduct::LeavesAfter(self.millis(&[1, 5, 15, 100, 700])),
            _ => {
                let from = self.millis(&[1, 1, 15, 100]);
                Conduct::Neglects(Span::new(from, from + self.millis(&[10, 200, 3_000, 9_000])))
            }
        }
    }

    /// Often the first, so that calls meet.
    pub(crate) fn one_of(&mut self, count: usize) -> usize {
        if self.one_in(2) { 0 } else { self.0.usize(..count) }
    }
}
