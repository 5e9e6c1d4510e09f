//! What pacing a client needs of a limiter, beyond waiting and pausing.

use super::{Hold, Limiter, Receipt};
use crate::clock::Clock;
use crate::counter::{Check, Status};

impl Limiter {
    pub(crate) fn clock(&self) -> &Clock {
        self.0.memory.clock()
    }

    /// Undoes an admission that nobody has heard of. On a remote backend a waiting request's checks
    /// can always be refunded.
    pub(crate) fn give_back(&self, checks: &[Check<'_>], statuses: &[Status]) {
        drop(Hold::new(self, checks, statuses));
        for (&check, status) in checks.iter().zip(statuses) {
            let receipt = Receipt::new(self, &Check { wants_receipt: true, ..check }, status);
            drop(receipt.map(|receipt| receipt.settle(0)));
        }
    }
}
