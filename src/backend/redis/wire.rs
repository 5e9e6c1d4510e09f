//! A batch of groups as the arguments of one script call.
//!
//! The keys are the distinct counters. The one argument is little-endian binary, in which every
//! quantity is a double, because that is what Lua computes with:
//!
//! | Part | Fields |
//! |---|---|
//! | header | now or -1 for Redis's own, expiry margin, u32 generation for new counters, u16 quota count |
//! | parts of the script to build | a u8 each for buckets, fixed windows, sliding windows, logs, quotas in flight, calendars, locks or refunds, and repeats |
//! | the short way | a u8 that says whether the program is a lone take from a bucket |
//! | each quota | u8 algorithm, period, limit, capacity, ceiling, lockout, the limit from which and the time before which an excess is forgiven |
//! | each calendar quota | the start and the end of its present window, of the one before and of the one after; those of the window up to its exact end, or 0; how much longer to keep a window past that |
//! | each instruction | u8 kind, u16 first and last key number, u16 quota number, need, amount |
//! | after a refund | u32 generation, instant of the charge, running total after it |
//! | after a repeat | u16 count |
//! | under a quota in flight | the lease: holder, length, epoch, taken, released |
//!
//! This format never outlives a call, so it can change freely. [`super::reply`] reads the answer.

use std::collections::HashMap;
use std::hash::Hash;

use bytes::BufMut;

use super::group::{Group, Step};
use crate::clock::{Clock, Micros};
use crate::counter::{Lease, Op, Ticket};
use crate::limit::Forgiveness;
use crate::quota::{Algorithm, MAX_USED, Quota};

pub(super) struct Arguments<'a> {
    pub(super) keys: Vec<&'a str>,
    pub(super) program: Vec<u8>,
}

impl<'a> Arguments<'a> {
    /// `server_time` is Redis's own, if it has said that this machine's is far off.
    pub(super) fn new(
        groups: &'a [Group],
        supplied_clock: Option<&Clock>,
        server_time: Option<Micros>,
    ) -> Self {
        let mut program = Program::expecting(groups.len());
        for run in groups.chunk_by(Group::is_repeated_by) {
            match &run[0].steps[..] {
                [step] if run.len() > 1 => program.push(step, Opcode::Repeat(run.len() as u16)),
                [step] => program.push(step, Opcode::of(step, Opcode::Decide)),
                steps => program.push_together(steps),
            }
        }
        Self { program: program.to_bytes(supplied_clock, server_time), keys: program.keys.in_order }
    }

    pub(super) fn size(&self) -> usize {
        self.program.len() + self.keys.iter().map(|key| key.len()).sum::<usize>()
    }
}

/// What the script does with a check.
#[derive(Clone, Copy, PartialEq)]
enum Opcode {
    /// Judges and applies a request's only check.
    Decide,
    /// Changes nothing, and has no reply. A denial denies the whole request.
    Judge,
    JudgeInShadow,
    /// Acts on the earliest verdict that is waiting.
    Apply,
    /// Decides this many equal requests.
    Repeat(u16),
    Refund(Ticket),
    Reset,
    Pause,
    Renew,
}

impl Opcode {
    fn of(step: &Step, if_judged: Self) -> Self {
        match step.check.op {
            Op::Take { .. } | Op::Peek { .. } => if_judged,
            Op::Refund { ticket, .. } => Self::Refund(ticket),
            Op::Reset => Self::Reset,
            Op::Pause { .. } => Self::Pause,
            Op::Renew => Self::Renew,
        }
    }

    /// Its number in `lua/header.lua`.
    fn code(self) -> u8 {
        match self {
            Self::Decide => 1,
            Self::Judge => 2,
            Self::JudgeInShadow => 3,
            Self::Apply => 4,
            Self::Repeat(_) => 5,
            Self::Refund(_) => 6,
            Self::Reset => 7,
            Self::Pause => 8,
            Self::Renew => 9,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Action {
    kind: Opcode,
    quota: u16,
    need: u64,
    /// The units to take or give back, or the length of a pause.
    amount: u64,
}

/// One action on a range of keys. A batch of like requests from different clients is one of these,
/// which spares Lua unpacking each.
struct Instruction {
    action: Action,
    first_key: u16,
    last_key: u16,
    lease: Option<Lease>,
}

struct Program<'a> {
    keys: Numbering<&'a str>,
    /// Each quota, with the length of its lockout.
    quotas: Numbering<(Quota, Micros, Forgiveness)>,
    instructions: Vec<Instruction>,
}

impl<'a> Program<'a> {
    fn expecting(groups: usize) -> Self {
        let (keys, quotas) = (Numbering::expecting(groups), Numbering::expecting(1));
        Self { keys, quotas, instructions: Vec::new() }
    }

    /// All are judged before any is applied, so that a denial by one charges none.
    fn push_together(&mut self, steps: &'a [Step]) {
        for step in steps.iter().filter(|step| Opcode::of(step, Opcode::Apply) == Opcode::Apply) {
            self.push(
                step,
                if step.check.limit.shadow { Opcode::JudgeInShadow } else { Opcode::Judge },
            );
        }
        steps.iter().for_each(|step| self.push(step, Opcode::of(step, Opcode::Apply)));
    }

    fn push(&mut self, step: &'a Step, kind: Opcode) {
        let check = step.check.as_check();
        let only_judges = matches!(kind, Opcode::Judge | Opcode::JudgeInShadow);
        let lockout = if only_judges { 0 } else { check.lockout() };
        let amount = match check.op {
            Op::Refund { units, .. } => units,
            Op::Pause { length } => length,
            op => op.take(),
        };
        let forgiveness = check.forgiveness().unwrap_or(Forgiveness::NONE);
        let quota = self.quotas.number((*check.quota(), lockout, forgiveness));
        let action = Action { kind, quota, need: check.op.need(), amount };
        let key = self.keys.number(&step.redis_key);
        let lease = check.quota().is_in_flight().then(|| check.lease.copied().unwrap_or_default());
        let may_extend = kind == Opcode::Decide && lease.is_none();
        match self.instructions.last_mut() {
            Some(last) if may_extend && last.action == action && last.last_key + 1 == key => {
                last.last_key = key;
            }
            _ => {
                self.instructions.push(Instruction { action, first_key: key, last_key: key, lease })
            }
        }
    }

    fn has_kind(&self, is_wanted: impl Fn(Opcode) -> bool) -> bool {
        self.instructions.iter().any(|instruction| is_wanted(instruction.action.kind))
    }

    /// Whether the program is a single take from a bucket, which `lua/usual_take.lua` may then try.
    fn is_lone_take(&self) -> bool {
        let [Instruction { action, last_key: 1, .. }] = &self.instructions[..] else {
            return false;
        };
        let (quota, _, forgiveness) = self.quotas.in_order[0];
        quota.algorithm == Algorithm::TokenBucket
            && forgiveness.before() == 0
            && action.kind == Opcode::Decide
            && action.need > 0
            && action.need == action.amount
    }

    fn parts_to_build(&self) -> [bool; 8] {
        let uses =
            |algorithm| self.quotas.in_order.iter().any(|(it, ..)| it.algorithm == algorithm);
        [
            uses(Algorithm::TokenBucket),
            uses(Algorithm::FixedWindow) || uses(Algorithm::AlignedWindow),
            uses(Algorithm::SlidingWindow),
            uses(Algorithm::SlidingLog),
            uses(Algorithm::InFlight),
            uses(Algorithm::Calendar),
            self.quotas.in_order.iter().any(|&(_, lockout, _)| lockout > 0)
                || self.has_kind(|kind| matches!(kind, Opcode::Refund(_) | Opcode::Pause)),
            self.has_kind(|kind| matches!(kind, Opcode::Repeat(_))),
        ]
    }

    fn to_bytes(&self, supplied_clock: Option<&Clock>, server_time: Option<Micros>) -> Vec<u8> {
        let quotas = &self.quotas.in_order;
        let mut bytes = Vec::with_capacity(31 + 57 * quotas.len() + 25 * self.instructions.len());
        let supplied_time = supplied_clock.map(Clock::now);
        bytes.put_f64_le(supplied_time.map_or(-1.0, |now| now as f64));
        put_numbers(&mut bytes, [supplied_clock.map_or(0, Clock::expiry_margin)]);
        bytes.put_u32_le(fastrand::u32(..));
        bytes.put_u16_le(quotas.len() as u16);
        bytes.extend(self.parts_to_build().map(u8::from));
        bytes.put_u8(self.is_lone_take().into());
        for (quota, lockout, forgiveness) in quotas {
            bytes.put_u8(code(quota.algorithm));
            put_numbers(&mut bytes, [quota.period, quota.limit, quota.capacity]);
            put_numbers(
                &mut bytes,
                [
                    quota.ceiling(),
                    *lockout,
                    forgiveness.lowest_limit().unwrap_or(0),
                    forgiveness.before(),
                ],
            );
        }
        let mut time = supplied_time.or(server_time);
        for (quota, ..) in quotas.iter().filter(|(quota, ..)| quota.is_calendar()) {
            put_windows(&mut bytes, quota, *time.get_or_insert_with(|| Clock::system().now()));
        }
        self.instructions.iter().for_each(|instruction| instruction.put(&mut bytes));
        bytes
    }
}

impl Instruction {
    fn put(&self, bytes: &mut Vec<u8>) {
        let Action { kind, quota, need, amount } = self.action;
        bytes.put_u8(kind.code());
        [self.first_key, self.last_key, quota].into_iter().for_each(|it| bytes.put_u16_le(it));
        put_numbers(bytes, [need, amount].map(|units| units.min(MAX_USED + 1)));
        match kind {
            Opcode::Repeat(count) => bytes.put_u16_le(count),
            Opcode::Refund(ticket) => {
                bytes.put_u32_le(ticket.generation);
                put_numbers(bytes, [ticket.at, ticket.total]);
            }
            _ => {}
        }
        if let Some(Lease { holder, length, epoch, taken, released }) = self.lease {
            put_numbers(bytes, [holder, length, epoch, taken, released]);
        }
    }
}

/// The algorithm's place in the list in `lua/batch.lua`.
fn code(algorithm: Algorithm) -> u8 {
    match algorithm {
        Algorithm::TokenBucket => 1,
        Algorithm::FixedWindow => 2,
        Algorithm::AlignedWindow => 3,
        Algorithm::SlidingWindow => 4,
        Algorithm::SlidingLog => 5,
        Algorithm::InFlight => 6,
        Algorithm::Calendar => 7,
    }
}

/// Writes the calendar's present window and the two beside it. The script takes whichever holds its own
/// time, so this machine's clock may be off by up to a window.
fn put_windows(bytes: &mut Vec<u8>, quota: &Quota, time: Micros) {
    let present = quota.window_at(time);
    let (before, after) =
        (quota.window_at(present.start.saturating_sub(1)), quota.window_at(present.end));
    for window in [present, before, after] {
        put_numbers(bytes, [window.start, window.end]);
    }
    let last = quota.last_window().unwrap_or_default();
    put_numbers(bytes, [last.start, last.end, quota.doubt()]);
}

fn put_numbers<const N: usize>(bytes: &mut Vec<u8>, numbers: [u64; N]) {
    for number in numbers {
        bytes.put_f64_le(number as f64);
    }
}

/// Numbers distinct values from 1, as Lua counts.
struct Numbering<T> {
    in_order: Vec<T>,
    numbers: HashMap<T, u16>,
}

impl<T: Copy + Eq + Hash> Numbering<T> {
    fn expecting(count: usize) -> Self {
        Self { in_order: Vec::with_capacity(count), numbers: HashMap::with_capacity(count) }
    }

    fn number(&mut self, value: T) -> u16 {
        // Most batches have one quota.
        if self.in_order.last() == Some(&value) {
            return self.in_order.len() as u16;
        }
        *self.numbers.entry(value).or_insert_with(|| {
            self.in_order.push(value);
            self.in_order.len() as u16
        })
    }
}
