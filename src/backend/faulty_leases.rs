//! The faulty backend's side of a lease: the twin of `lua/in_flight.lua`, for a single holder.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use super::MemoryCounters;
use crate::counter::{Check, InFlight, Lease, Op, Statuses};
use crate::identity::Fingerprint;

#[derive(Debug, Default)]
pub(super) struct Entries(Mutex<HashMap<Fingerprint, Entry>>);

#[derive(Debug, Default)]
struct Entry {
    lease: Lease,
    was_reset: bool,
}

impl Entry {
    fn merge(&mut self, told: &Lease) {
        let Self { lease, was_reset } = self;
        if told.epoch > lease.epoch {
            (*lease, *was_reset) = (*told, false);
        } else if told.epoch == lease.epoch && !*was_reset {
            lease.taken = lease.taken.max(told.taken);
            lease.released = lease.released.max(told.released);
        }
    }
}

impl Entries {
    /// Runs the checks in `memory`, which counts an entry's units only for that long.
    pub(super) fn run(&self, memory: &MemoryCounters, checks: &[Check<'_>]) -> Statuses {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let in_flight = || checks.iter().enumerate().filter(|(_, it)| it.quota().is_in_flight());
        let mut generations = HashMap::new();
        for (_, check) in in_flight() {
            let entry = entries.entry(check.counter()).or_default();
            check.lease.inspect(|lease| entry.merge(lease));
            let units = entry.lease.taken - entry.lease.released;
            generations
                .entry(check.counter())
                .or_insert_with(|| memory.hold(check.counter(), units));
        }
        let mut statuses = Statuses::new();
        memory.run(checks, &mut statuses);

        for (index, check) in in_flight() {
            let (status, entry) =
                (&mut statuses[index], entries.entry(check.counter()).or_default());
            let usage = InFlight { was_reset: entry.was_reset, ..status.in_flight() };
            status.answer_in_flight(status.fits, usage);
            if check.op == Op::Reset {
                (entry.lease.taken, entry.lease.released, entry.was_reset) = (0, 0, true);
            } else if usage.has_taken && check.lease.is_some_and(|it| it.epoch == entry.lease.epoch)
            {
                entry.lease.taken += check.holds();
            }
        }
        for (counter, generation) in generations {
            memory.release(counter, u64::MAX, generation);
            let is_unused =
                |it: &Entry| it.lease.length == 0 || (it.lease.taken == 0 && !it.was_reset);
            if entries.get(&counter).is_some_and(is_unused) {
                entries.remove(&counter);
            }
        }
        statuses
    }
}
