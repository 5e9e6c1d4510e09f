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
    /// Renewals of leases go first, since a lease that runs out frees units that are still in use.
    renewals: VecDeque<Job>,
    jobs: VecDeque<Job>,
    /// Jobs are numbered in order, and this is the number of the first. It wraps.
    first_number: usize,
    /// For each counter whose last waiting settlement is a charge, that job's number, and its answer
    /// unless that has been given.
    last_charges: HashMap<Fingerprint, (usize, Option<Settling>)>,
}

impl Settlements {
    pub(super) fn len(&self) -> usize {
        self.renewals.len() + self.jobs.len()
    }

    /// How many settlements wait, without the renewals of leases.
    pub(super) fn backlog(&self) -> usize {
        self.jobs.len()
    }

    pub(super) fn is_full(&self) -> bool {
        self.jobs.len() >= CAPACITY
    }

    pub(super) fn front(&self) -> Option<&Job> {
        self.renewals.front().or(self.jobs.front())
    }

    /// Adds a charge to one that waits for the same counter, if no refund has come between them.
    /// Refunds are never merged, since each gives back only what its own charge still holds.
    ///
    /// If the waiting charge has already answered its caller, only a charge that nobody waits for can join
    /// it.
    pub(super) fn merge(&mut self, charge: &Job) -> Option<Option<Settling>> {
        let more = charge.is_charge().then(|| charge.request[0].as_check())?;
        let (number, settling) = self.last_charges.get(&more.counter())?;
        let job = &mut self.jobs[number.wrapping_sub(self.first_number)];
        if job.request[0].limit.quota != *more.quota()
            || (settling.is_none() && charge.caller.is_waiting())
        {
            return None;
        }
        job.age();
        let check = &mut job.request[0];
        check.op = Op::charge(check.op.take().saturating_add(more.op.take()));
        if let (JobKind::Settlement { count, .. }, JobKind::Settlement { count: more, .. }) =
            (&mut job.caller.kind, charge.caller.kind)
        {
            *count += more;
        }
        Some(settling.clone())
    }

    pub(super) fn push_back(&mut self, job: Job, settling: Option<&Settling>) {
        if job.is_renewal() {
            return self.renewals.push_back(job);
        }
        let counter = job.request[0].as_check().counter();
        let number = self.first_number.wrapping_add(self.jobs.len());
        match job.is_charge() {
            true => self
                .last_charges
                .insert(counter, (number, settling.filter(|_| job.caller.is_waiting()).cloned())),
            false => self.last_charges.remove(&counter),
        };
        self.jobs.push_back(job);
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Job> {
        self.jobs.iter_mut()
    }

    pub(super) fn push_front(&mut self, job: Job) {
        if job.is_renewal() {
            return self.renewals.push_front(job);
        }
        self.first_number = self.first_number.wrapping_sub(1);
        self.jobs.push_front(job);
    }

    pub(super) fn pop_front(&mut self) -> Option<Job> {
        if let Some(renewal) = self.renewals.pop_front() {
            return Some(renewal);
        }
        let job = self.jobs.pop_front()?;
        let counter = job.request[0].as_check().counter();
        if self.last_charges.get(&counter).is_some_and(|(number, _)| *number == self.first_number) {
            self.last_charges.remove(&counter);
        }
        self.first_number = self.first_number.wrapping_add(1);
        Some(job)
    }
}
