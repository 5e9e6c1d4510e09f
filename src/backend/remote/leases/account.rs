//! What this process holds on one counter, and how much of that the backend is known to count.
//!
//! The backend keeps two totals for this process, `taken` and `released`, and counts their difference.
//! Every message carries both, and the backend keeps the greater of its own and the message's. A message
//! can therefore be lost, repeated or overtaken. Only one thing cannot be mended that way: a take that
//! got no answer, which the backend may or may not have added. Then the account starts a new *epoch*,
//! whose totals replace the old ones, and in which a late take of the old epoch adds nothing.
//!
//! These hold between calls:
//!
//! 1. `asking <= live`, and `live` is all that running requests hold or have asked for.
//! 2. Within an epoch, `released <= taken`, and neither falls.
//! 3. `taken - released` covers every unit that is held, unless the account is in doubt. A unit that
//!    the fallback admitted puts it in doubt, so the next epoch counts that unit.
//! 4. A new epoch counts all of `live`, even the takes that are under way. It may count too many for a
//!    round trip, and never too few.
//! 5. The account is forgotten only when nothing is live and the backend has no entry, or when that
//!    entry's lease has run out.
//!
//! | A take ends | In its own epoch | In a later one, which counted it already |
//! |---|---|---|
//! | Admitted | `taken` grows, and `released` does when the hold is dropped | `released` grows when the hold is dropped |
//! | Denied, or never sent | Nothing changes | `released` grows at once |
//! | With no answer | The account is in doubt | `released` grows when the request lets go |
//! | With news of a reset | A new epoch counts only the takes under way, and older holds release nothing | The news is old, and changes nothing |

use std::time::Duration;

use crate::clock::{Instant, Micros};
use crate::counter::{Grant, InFlight, Lease};
use crate::identity::Key;
use crate::limit::Limit;
use crate::quota::MAX_USED;

/// A new epoch counts every take that is under way as granted, which can refuse others for a round
/// trip. So while takes are under way, a doubt starts one only this often.
const LEAST_EPOCH: Duration = Duration::from_millis(100);

/// Numbers the epochs of all of a holder's accounts, so that a new account supersedes an old one.
#[derive(Debug, Default)]
pub(super) struct Epochs(u64);

impl Epochs {
    fn next(&mut self) -> u64 {
        self.0 += 1;
        self.0
    }
}

#[derive(Debug)]
pub(super) struct Account {
    pub(super) limit: Limit,
    pub(super) key: Key,
    /// The units that are held or asked for.
    live: u128,
    /// The part of `live` that is asked for and not yet answered.
    asking: u128,
    /// Grants from before this are of an earlier account, or from before a reset.
    pub(super) first_epoch: u64,
    epoch: u64,
    epoch_began: Instant,
    taken: u128,
    released: u128,
    /// Whether a take of this epoch went unanswered, so that the backend's total is unknown.
    is_in_doubt: bool,
    /// Whether the backend may have an entry.
    is_stored: bool,
    /// The epoch of the first [`last_lease`](Self::last_lease) that was sent since anything was taken. On
    /// a slow backend, a second may be sent before the first has landed.
    ending_epoch: Option<u64>,
    /// Since when nothing has been held, and only ending the lease is left to do.
    pub(super) ending_since: Option<Instant>,
    /// Whether it is listed to be sent.
    pub(super) is_due: bool,
}

impl Account {
    pub(super) fn new(limit: Limit, key: Key, epochs: &mut Epochs) -> Self {
        let epoch = epochs.next();
        Self {
            limit,
            key,
            live: 0,
            asking: 0,
            first_epoch: epoch,
            epoch,
            epoch_began: Instant::now(),
            taken: 0,
            released: 0,
            is_in_doubt: false,
            is_stored: false,
            ending_epoch: None,
            ending_since: None,
            is_due: false,
        }
    }

    /// Whether nothing is held or asked for.
    pub(super) fn is_idle(&self) -> bool {
        self.live == 0
    }

    /// Whether the account can be forgotten.
    pub(super) fn is_closed(&self) -> bool {
        self.is_idle() && !self.is_stored
    }

    /// Whether the backend may have an entry to renew. A first take that is still unanswered counts only
    /// once it has been out for `too_long`, since it may have been granted and its answer left unread.
    pub(super) fn may_have_entry(&self, too_long: Duration) -> bool {
        self.is_stored || self.epoch_began.elapsed() >= too_long
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.is_in_doubt
    }

    /// Whether the backend may count more than is held.
    pub(super) fn may_be_overcounted(&self) -> bool {
        self.is_idle() || self.is_in_doubt || self.released > 0
    }

    /// What to tell the backend now.
    pub(super) fn lease(&mut self, holder: u64, length: Micros, epochs: &mut Epochs) -> Lease {
        let may_end_doubt = || self.asking == 0 || self.epoch_began.elapsed() >= LEAST_EPOCH;
        // The totals must stay exact in Lua.
        if (self.is_in_doubt && may_end_doubt()) || self.released > u32::MAX.into() {
            self.begin_epoch(epochs);
        }
        let released = self.released as u64;
        let taken = released + (self.taken - self.released).min(MAX_USED.into()) as u64;
        Lease { holder, length, epoch: self.epoch, taken, released }
    }

    /// The message that ends an idle account's lease. It has an epoch to itself, so that it cannot undo a
    /// later take if it arrives late.
    pub(super) fn last_lease(&mut self, holder: u64, length: Micros, epochs: &mut Epochs) -> Lease {
        let last = Lease { holder, length, epoch: epochs.next(), ..Lease::default() };
        self.ending_epoch.get_or_insert(last.epoch);
        self.begin_epoch(epochs);
        self.ending_since.get_or_insert(self.epoch_began);
        last
    }

    /// The backend has applied this lease.
    pub(super) fn landed(&mut self, lease: &Lease) {
        self.is_stored &= self.ending_epoch.is_none_or(|ending| lease.epoch < ending);
    }

    /// Notes a take that is sent with the present [`lease`](Self::lease).
    pub(super) fn ask(&mut self, units: u64) {
        self.live += u128::from(units);
        self.asking += u128::from(units);
    }

    /// Notes the backend's answer, if it gave one, to a take of `epoch`. The units stay live until
    /// they are [released](Self::release), even if they were refused.
    pub(super) fn answered(
        &mut self,
        units: u64,
        epoch: u64,
        answer: Option<InFlight>,
        epochs: &mut Epochs,
    ) -> Grant {
        if epoch == self.epoch && answer.is_some_and(|answer| answer.was_reset) {
            self.live = self.asking;
            self.begin_epoch(epochs);
            self.first_epoch = self.epoch;
        }
        self.asking -= u128::from(units);
        let has_taken = answer.is_some_and(|answer| answer.has_taken);
        if epoch == self.epoch {
            self.taken += u128::from(if has_taken { units } else { 0 });
            self.is_in_doubt |= answer.is_none();
        }
        let is_in_lease = has_taken || epoch != self.epoch;
        if is_in_lease || answer.is_none() {
            (self.is_stored, self.ending_epoch, self.ending_since) = (true, None, None);
        }
        Grant { epoch: self.epoch, is_in_lease, ..Grant::default() }
    }

    /// Returns whether the backend has to be told.
    pub(super) fn release(&mut self, units: u64, grant: Grant) -> bool {
        self.live -= u128::from(units);
        let is_in_lease = grant.is_in_lease || grant.epoch != self.epoch;
        self.released += u128::from(if is_in_lease { units } else { 0 });
        is_in_lease || self.is_in_doubt || self.is_idle()
    }

    fn begin_epoch(&mut self, epochs: &mut Epochs) {
        (self.epoch, self.epoch_began) = (epochs.next(), Instant::now());
        (self.taken, self.released, self.is_in_doubt) = (self.live, 0, false);
    }
}
