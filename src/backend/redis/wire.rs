//! A batch of jobs as the arguments of one script call.
//!
//! The keys are the distinct counters. The one argument is little-endian binary, in which every
//! quantity is a double, because that is what Lua computes with:
//!
//! | Part | Fields |
//! |---|---|
//! | header | now or -1 for Redis's own, expiry margin, u32 seed for generations, u16 quota count |
//! | each quota | u8 algorithm, period, limit, capacity, ceiling, lockout, u8 shadow |
//! | each step | u8 kind, u16 key number, u16 quota number, need, take |
//! | after a refund | u32 generation, instant of the charge, running total after it |
//! | after a repeated demand | u16 count |
//!
//! This format never outlives a call, so it can change freely. [`super::reply`] reads the answer.

use std::collections::HashMap;
use std::hash::Hash;

use bytes::BufMut;

use super::job::Job;
use crate::clock::Clock;
use crate::counter::Op;
use crate::quota::{Algorithm, MAX_USED};

const DEMAND: u8 = 1;
const LAST_DEMAND: u8 = 2;
const REFUND: u8 = 3;
const RESET: u8 = 4;
const REPEATED: u8 = 5;
const PAUSE: u8 = 6;

pub(super) struct Request<'a> {
    pub(super) keys: Vec<&'a str>,
    pub(super) program: Vec<u8>,
    /// If so, it must never be sent twice.
    pub(super) has_refund: bool,
}

impl<'a> Request<'a> {
    pub(super) fn new(jobs: &'a [Job], supplied_clock: Option<&Clock>) -> Self {
        let (mut keys, mut quotas) = (Numbering::expecting(jobs.len()), Numbering::expecting(1));
        let mut steps = Vec::with_capacity(jobs.len() * 24);
        for run in jobs.chunk_by(Job::is_repeated_by) {
            let job = &run[0];
            for (index, step) in job.steps.iter().enumerate() {
                let check = step.check.as_check();
                let (kind, amount) = match check.op {
                    Op::Refund { units, .. } => (REFUND, units),
                    Op::Reset => (RESET, 0),
                    Op::Pause { length } => (PAUSE, length),
                    op if run.len() > 1 => (REPEATED, op.take()),
                    op if index + 1 < job.steps.len() => (DEMAND, op.take()),
                    op => (LAST_DEMAND, op.take()),
                };
                steps.put_u8(kind);
                steps.put_u16_le(keys.number(step.redis_key.as_str()));
                let terms = (*check.quota(), check.lockout(), check.limit.shadow);
                steps.put_u16_le(quotas.number(terms));
                let amounts = [check.op.need(), amount];
                put_numbers(&mut steps, amounts.map(|units| units.min(MAX_USED + 1)));
                if let Op::Refund { ticket, .. } = check.op {
                    steps.put_u32_le(ticket.generation);
                    put_numbers(&mut steps, [ticket.at, ticket.total]);
                } else if run.len() > 1 {
                    steps.put_u16_le(run.len() as u16);
                }
            }
        }

        let mut program = Vec::with_capacity(24 + 42 * quotas.in_order.len() + steps.len());
        program.put_f64_le(supplied_clock.map_or(-1.0, |clock| clock.now() as f64));
        put_numbers(&mut program, [supplied_clock.map_or(0, Clock::expiry_margin)]);
        program.put_u32_le(fastrand::u32(..));
        program.put_u16_le(quotas.in_order.len() as u16);
        for (quota, lockout, shadow) in quotas.in_order {
            program.put_u8(code(quota.algorithm));
            put_numbers(&mut program, [quota.period, quota.limit, quota.capacity]);
            put_numbers(&mut program, [quota.ceiling(), lockout]);
            program.put_u8(shadow.into());
        }
        program.extend(steps);

        let has_refund = jobs.iter().any(|job| matches!(job.steps[0].check.op, Op::Refund { .. }));
        Self { keys: keys.in_order, program, has_refund }
    }

    pub(super) fn size(&self) -> usize {
        self.program.len() + self.keys.iter().map(|key| key.len()).sum::<usize>()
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
    }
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
