//! All of this process's accounts with one backend, and which of them are to be sent.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use super::account::{Account, Epochs};
use crate::clock::{self, Instant, Micros};
use crate::counter::{Check, Grant, InFlight, Lease, Op, OwnedCheck};
use crate::identity::Fingerprint;

/// Past this many accounts, a lease that could not be ended is left to run out. All other accounts
/// belong to a request that is running.
const MAX_ENDING: usize = 100_000;
/// A take or a renewal that timed out may still reach the backend. For this long after such a time-out, a
/// lease that ends leaves an empty entry there. The entry has a later epoch, so the late message counts
/// for nothing.
const FENCE: Duration = Duration::from_secs(10);
/// An empty ledger keeps this much room.
const SPARE_ACCOUNTS: usize = 1_024;

#[derive(Debug)]
pub(super) struct Ledger {
    /// Random, and small enough to be exact in Lua.
    holder: u64,
    epochs: Epochs,
    accounts: HashMap<Fingerprint, Account, foldhash::fast::RandomState>,
    /// Accounts that have changed since the backend last heard. They are sent before the renewals.
    due: VecDeque<Fingerprint>,
    /// What is left of a round of renewals, and the accounts that are being tried again.
    renewals: VecDeque<Fingerprint>,
    retries: Vec<Fingerprint>,
    last_unanswered: Option<Instant>,
    /// Whether a keeper runs.
    pub(super) is_kept: bool,
}

impl Default for Ledger {
    fn default() -> Self {
        let (epochs, accounts, due, renewals, retries) = Default::default();
        let holder = (RandomState::new().hash_one(std::process::id()) >> 12).max(1);
        Self {
            holder,
            epochs,
            accounts,
            due,
            renewals,
            retries,
            last_unanswered: None,
            is_kept: false,
        }
    }
}

impl Ledger {
    pub(super) fn is_empty(&self) -> bool {
        self.accounts.is_empty()
    }

    pub(super) fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// The lease to send with a check. If that takes units, it must be [`answered`](Self::answered).
    pub(super) fn ask(&mut self, check: &Check<'_>, length: Micros) -> Lease {
        let Self { holder, epochs, accounts, .. } = self;
        let account =
            match check.holds() {
                0 => accounts.get_mut(&check.counter()),
                _ => Some(accounts.entry(check.counter()).or_insert_with(|| {
                    Account::new(check.limit.clone(), check.key.clone(), epochs)
                })),
            };
        let Some(account) = account else { return Lease::default() };
        let lease = account.lease(*holder, length, epochs);
        account.ask(check.holds());
        lease
    }

    pub(super) fn answered(
        &mut self,
        check: &Check<'_>,
        lease: &Lease,
        answer: Option<InFlight>,
    ) -> Grant {
        let counter = check.counter();
        let account = self.accounts.get_mut(&counter).expect("an account outlives its takes");
        let grant = account.answered(check.holds(), lease.epoch, answer, &mut self.epochs);
        if answer.is_none() {
            self.last_unanswered = Some(Instant::now());
        }
        if answer.is_none_or(|answer| answer.was_reset) {
            self.mark_due(counter);
        }
        grant
    }

    /// Returns whether the units still counted, which they do not after a reset.
    pub(super) fn release(&mut self, counter: Fingerprint, units: u64, grant: Grant) -> bool {
        let account = self.accounts.get_mut(&counter).filter(|it| grant.epoch >= it.first_epoch);
        let Some(account) = account else { return false };
        let has_news = account.release(units, grant);
        if account.is_closed() {
            self.remove(counter);
        } else if has_news {
            self.mark_due(counter);
        }
        true
    }

    /// Lists the accounts for renewal, in a round that comes `every` so often.
    pub(super) fn begin_renewals(&mut self, every: Duration) {
        // A round that is still going is not restarted, or a slow one would never reach its last accounts.
        if self.renewals.is_empty() {
            self.renewals = self.oldest_first(|account| account.may_have_entry(every)).into();
        }
    }

    pub(super) fn begin_retries(&mut self) {
        std::mem::take(&mut self.retries).into_iter().for_each(|counter| self.mark_due(counter));
    }

    pub(super) fn next_due(&mut self, length: Micros) -> Option<OwnedCheck> {
        loop {
            let counter = self.due.pop_front()?;
            if let Some(account) = self.accounts.get_mut(&counter) {
                account.is_due = false;
                return self.message(counter, length);
            }
        }
    }

    pub(super) fn next_renewal(&mut self, length: Micros) -> Option<OwnedCheck> {
        loop {
            let counter = self.renewals.pop_front()?;
            if let Some(message) = self.message(counter, length) {
                return Some(message);
            }
        }
    }

    /// The counters on which the backend may not have heard of a release.
    pub(super) fn overcounted(&self) -> Vec<Fingerprint> {
        self.oldest_first(Account::may_be_overcounted)
    }

    /// In the map's own order, an account could be first in one round of renewals and last in the next.
    fn oldest_first(&self, is_wanted: impl Fn(&Account) -> bool) -> Vec<Fingerprint> {
        let mut wanted: Vec<_> = self.accounts.iter().filter(|(_, it)| is_wanted(it)).collect();
        wanted.sort_unstable_by_key(|(_, account)| account.first_epoch);
        wanted.into_iter().map(|(&counter, _)| counter).collect()
    }

    /// The check that tells the backend how the account stands.
    pub(super) fn message(&mut self, counter: Fingerprint, length: Micros) -> Option<OwnedCheck> {
        let account = self.accounts.get_mut(&counter)?;
        let needs_fence = self.last_unanswered.is_some_and(|at| at.elapsed() < FENCE);
        let fence = if needs_fence { clock::micros(FENCE).min(length) } else { 0 };
        let lease = match account.is_idle() {
            true => account.last_lease(self.holder, fence, &mut self.epochs),
            false => account.lease(self.holder, length, &mut self.epochs),
        };
        let renewal = Check::new(&account.limit, &account.key, 0, Op::Renew);
        Some(Check { lease: Some(&lease), ..renewal }.into_owned())
    }

    /// Notes whether the backend applied a [`message`](Self::message).
    pub(super) fn sent(
        &mut self,
        counter: Fingerprint,
        lease: &Lease,
        has_landed: bool,
        length: Micros,
    ) {
        if !has_landed && lease.taken > lease.released {
            self.last_unanswered = Some(Instant::now());
        }
        let is_crowded = self.accounts.len() > MAX_ENDING;
        let Some(account) = self.accounts.get_mut(&counter) else { return };
        if has_landed {
            account.landed(lease);
        }
        let has_run_out = |ending: Duration| is_crowded || clock::micros(ending) >= length;
        let gives_up = !has_landed
            && account.is_idle()
            && account.ending_since.is_some_and(|since| has_run_out(since.elapsed()));
        if account.is_closed() || gives_up {
            self.remove(counter);
        } else if !has_landed || account.is_in_doubt() {
            self.retries.push(counter);
        }
    }

    fn mark_due(&mut self, counter: Fingerprint) {
        if let Some(account) = self.accounts.get_mut(&counter).filter(|account| !account.is_due) {
            account.is_due = true;
            self.due.push_back(counter);
        }
    }

    fn remove(&mut self, counter: Fingerprint) {
        self.accounts.remove(&counter);
        if self.accounts.is_empty() {
            self.accounts.shrink_to(SPARE_ACCOUNTS);
        }
    }
}
