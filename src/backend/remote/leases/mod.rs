//! Units in flight on a remote backend.
//!
//! The backend has one entry for each process on a counter. Here the [`ledger`] has an [`account`] for
//! each counter, whose [`Lease`] goes with every check on it. Releasing only changes the account, so it
//! never waits and no queue can drop it. The [`keeper`] sends what no check has carried.

mod account;
mod keeper;
mod ledger;

use std::sync::{Mutex, MutexGuard, PoisonError};

use futures_util::future::{FutureExt, join_all};
use ledger::Ledger;
use smallvec::SmallVec;
use tokio::sync::Notify;

use super::pipeline::restarting;
use super::{Answer, RemoteCounters, answer};
use crate::clock::{self, Micros};
use crate::counter::{Check, Checks, Grant, InFlight, Lease, OwnedCheck, Status, admits};
use crate::error::Error;
use crate::identity::Fingerprint;

/// How many leases a flush sends at once.
const FLUSH_BATCH: usize = 1_024;
/// The lease of a backend that needs none: as long as a stored value can hold with ease.
const ENDLESS: Micros = 30 * 366 * clock::DAY;

/// Counters whose lease has been lowered, each with the units that are certain to have come free.
type Released = SmallVec<[(Fingerprint, u64); 2]>;

#[derive(Debug, Default)]
pub(super) struct Leases {
    ledger: Mutex<Ledger>,
    news: Notify,
}

impl Leases {
    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A request with checks in flight, from before it is sent until it is decided. If it is dropped
/// sooner, whatever it may have taken is released.
pub(crate) struct LeasedChecks<'a> {
    remote: &'a RemoteCounters,
    checks: &'a [Check<'a>],
    /// One for each check, until the request is decided.
    leases: SmallVec<[Option<Lease>; 2]>,
}

impl<'a> LeasedChecks<'a> {
    pub(crate) fn new(remote: &'a RemoteCounters, checks: &'a [Check<'a>]) -> Self {
        let (length, mut ledger) = (remote.lease_length(), remote.leases().ledger());
        let lease =
            |check: &Check<'_>| check.quota().is_in_flight().then(|| ledger.ask(check, length));
        let leases = checks.iter().map(lease).collect();
        // Renewals start as the take is sent, since a caller may leave its answer unread for longer than a
        // lease.
        remote.attend_to(ledger);
        Self { remote, checks, leases }
    }

    /// The checks, with their leases.
    pub(crate) fn checks(&self) -> Checks<'_> {
        let pairs = self.checks.iter().zip(&self.leases);
        pairs.map(|(&check, lease)| Check { lease: lease.as_ref(), ..check }).collect()
    }

    /// Takes the backend's answers and the final statuses. Each check that holds units from now on gets
    /// its grant, and must be [released](RemoteCounters::release).
    pub(crate) fn decided(mut self, answers: &[Answer], statuses: &mut [Status]) {
        let (is_admitted, leases) = (admits(statuses), std::mem::take(&mut self.leases));
        let mut released = Released::new();
        let mut ledger = self.remote.leases().ledger();
        for (index, check, lease) in takes(self.checks, &leases) {
            let status = &mut statuses[index];
            let is_held = is_admitted && status.fits;
            let answer = match &answers[index] {
                Ok(status) => Some(status.in_flight()),
                // The take never reached the backend and the fallback holds nothing for it, just as if it
                // had been denied.
                Err(failure) if !failure.may_have_run() && !is_held => Some(InFlight::default()),
                Err(_) => None,
            };
            let (grant, mut usage) = (ledger.answered(check, lease, answer), status.in_flight());
            if is_held {
                usage.grant = Grant { generation: usage.grant.generation, ..grant };
            } else {
                ledger.release(check.counter(), check.holds(), grant);
                released.extend(grant.is_in_lease.then(|| (check.counter(), 0)));
                // Another shard, or the failure policy, refused what this one had taken.
                let given_back = if usage.has_taken { check.holds() } else { 0 };
                usage =
                    InFlight { used: usage.used.saturating_sub(given_back), ..InFlight::default() };
            }
            status.answer_in_flight(status.fits, usage);
        }
        self.remote.announce(ledger, &released);
    }
}

impl Drop for LeasedChecks<'_> {
    fn drop(&mut self) {
        if self.leases.is_empty() {
            return;
        }
        let (mut ledger, mut released) = (self.remote.leases().ledger(), Released::new());
        for (_, check, lease) in takes(self.checks, &self.leases) {
            let grant = ledger.answered(check, lease, None);
            ledger.release(check.counter(), check.holds(), grant);
            released.push((check.counter(), 0));
        }
        self.remote.announce(ledger, &released);
    }
}

/// The checks that take units in flight, each with its index and its lease.
fn takes<'a>(
    checks: &'a [Check<'a>],
    leases: &'a [Option<Lease>],
) -> impl Iterator<Item = (usize, &'a Check<'a>, &'a Lease)> {
    let pairs = checks.iter().zip(leases).enumerate().filter(|(_, (check, _))| check.holds() > 0);
    pairs.filter_map(|(index, (check, lease))| Some((index, check, lease.as_ref()?)))
}

impl RemoteCounters {
    pub(crate) fn release(&self, counter: Fingerprint, units: u64, grant: Grant) {
        let mut ledger = self.leases().ledger();
        let freed = if ledger.release(counter, units, grant) { units } else { 0 };
        self.announce(ledger, &[(counter, freed)]);
    }

    /// Tells the backend, and this process's waiters, of changes to the ledger.
    fn announce(&self, ledger: MutexGuard<'_, Ledger>, released: &[(Fingerprint, u64)]) {
        self.attend_to(ledger);
        released.iter().for_each(|&(counter, freed)| self.listeners().tell(counter, freed));
    }

    /// Waits until the backend knows of every release so far.
    pub(super) async fn flush_leases(&self) -> Result<(), Error> {
        let (length, counters) = (self.lease_length(), self.leases().ledger().overcounted());
        let mut result = Ok(());
        for batch in counters.chunks(FLUSH_BATCH) {
            let messages =
                batch.iter().filter_map(|&it| self.leases().ledger().message(it, length));
            let sent = join_all(messages.map(|message| self.send_lease(&message))).await;
            result = sent.into_iter().fold(result, Result::and);
        }
        // The keeper may have nothing left to keep.
        self.leases().news.notify_one();
        result
    }

    /// Sees to it that the accounts are renewed, and that their news is sent.
    fn attend_to(&self, mut ledger: MutexGuard<'_, Ledger>) {
        match self.0.lease() {
            Some(_) if ledger.is_empty() => {}
            Some(_) if ledger.is_kept => {
                if ledger.has_due() {
                    drop(ledger);
                    self.leases().news.notify_one();
                }
            }
            Some(length) => {
                ledger.is_kept = true;
                drop(ledger);
                let this = self.clone();
                self.0.spawn(restarting(move || keeper::keep(this.clone(), length)).boxed());
            }
            None => {
                let due: Vec<_> = std::iter::from_fn(|| ledger.next_due(ENDLESS)).collect();
                drop(ledger);
                due.iter().for_each(|message| drop(self.send_lease(message).now_or_never()));
            }
        }
    }

    /// Queues the message at once. The future notes its end in the ledger.
    fn send_lease(
        &self,
        message: &OwnedCheck,
    ) -> impl Future<Output = Result<(), Error>> + use<'_> {
        let check = message.as_check();
        let (counter, lease) = (check.counter(), check.lease.copied().unwrap_or_default());
        answer::settled(self.0.settle(check)).map(move |answer| {
            self.leases().ledger().sent(counter, &lease, answer.is_ok(), self.lease_length());
            Ok(answer.map(drop)?)
        })
    }

    fn lease_length(&self) -> Micros {
        self.0.lease().map_or(ENDLESS, clock::micros)
    }

    fn leases(&self) -> &Leases {
        &self.0.records().leases
    }
}
