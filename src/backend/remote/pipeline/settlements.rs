//! The settlements that wait for one partition.

use std::collections::{HashMap, VecDeque};

use super::job::{Job, JobKind};
use crate::backend::remote::Settling;
use crate::counter::Op;
use crate::identity::Fingerprint;

/// Under a second of a backend's work, and some tens of megabytes.
const CAPACITY: usize = 100_000;

#[derive(Default)]
pub(super) struct Settlements {
    jobs: VecDeque<Job>,
    /// Jobs are numbered in order, and this is the number of the first. It wraps.
    first_number: usize,
    /// For each counter whose last waiting settlement is a charge, that job's number and answer.
    last_charges: HashMap<Fingerprint, (usize, Settling)>,
}

impl Settlements {
    pub(super) fn len(&self) -> usize {
        self.jobs.len()
    }

    pub(super) fn is_full(&self) -> bool {
        self.jobs.len() >= CAPACITY
    }

    pub(super) fn front(&self) -> Option<&Job> {
        self.jobs.front()
    }

    /// Adds a charge to one that waits for the same counter, if no refund has come between them.
    /// Refunds are never merged, since each gives back only what its own charge still holds.
    pub(super) fn merge(&mut self, charge: &Job) -> Option<Settling> {
        let more = charge.is_charge().then(|| charge.request[0].as_check())?;
        let (number, settling) = self.last_charges.get(&more.counter())?;
        let job = &mut self.jobs[number.wrapping_sub(self.first_number)];
        let check = &mut job.request[0];
        if check.limit.quota != *more.quota() {
            return None;
        }
        check.op = Op::charge(check.op.take().saturating_add(more.op.take()));
        if let JobKind::Settlement { count, .. } = &mut job.caller.kind {
            *count += 1;
        }
        Some(settling.clone())
    }

    /// Later charges can join this one if its answer is given.
    pub(super) fn push_back(&mut self, job: Job, settling: Option<&Settling>) {
        let counter = job.request[0].as_check().counter();
        let number = self.first_number.wrapping_add(self.jobs.len());
        match settling.filter(|_| job.is_charge()) {
            Some(settling) => self.last_charges.insert(counter, (number, settling.clone())),
            None => self.last_charges.remove(&counter),
        };
        self.jobs.push_back(job);
    }

    pub(super) fn push_front(&mut self, job: Job) {
        self.first_number = self.first_number.wrapping_sub(1);
        self.jobs.push_front(job);
    }

    pub(super) fn pop_front(&mut self) -> Option<Job> {
        let job = self.jobs.pop_front()?;
        let counter = job.request[0].as_check().counter();
        if self.last_charges.get(&counter).is_some_and(|(number, _)| *number == self.first_number) {
            self.last_charges.remove(&counter);
        }
        self.first_number = self.first_number.wrapping_add(1);
        Some(job)
    }
}
