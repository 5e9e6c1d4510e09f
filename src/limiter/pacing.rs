//! What pacing a client needs of a limiter, beyond waiting and pausing.

use super::{Hold, Limiter, Receipt, fallback};
use crate::clock::Clock;
use crate::counter::{Check, Origin, Status};

impl Limiter {
    pub(crate) fn clock(&self) -> &Clock {
        self.0.memory.clock()
    }

    /// The check's refusal by the fallback, if that has it paused. A [`pause`](Self::pause) reaches
    /// the fallback even when it does not reach the backend.
    pub(crate) fn paused_in_fallback(&self, check: &Check<'_>) -> Option<Status> {
        let limit = &fallback::under_share(check.limit, check.quota().local_share(1));
        let mut status = self.0.memory.run_one(&Check { limit, ..check.peek() });
        status.origin = Origin::Fallback;
        (status.refuses() && status.locked_for() > 0).then_some(status)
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
