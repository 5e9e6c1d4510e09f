//! Settles the rules that count by status.

use std::task::{Context, Poll, ready};

use futures_util::FutureExt;

use super::Count;
use crate::limiter::{Admission, Settlement};
use crate::response::ResponseStatus;

pub(super) struct Counted {
    /// Among the decision's outcomes.
    pub(super) index: usize,
    pub(super) count: Count,
}

/// Dropped before a status is known, it leaves every request charged.
pub(super) struct Counting {
    admission: Admission,
    counted: Vec<Counted>,
    settlements: Vec<Settlement>,
}

impl Counting {
    pub(super) fn new(admission: Admission, counted: Vec<Counted>) -> Self {
        Self { admission, counted, settlements: Vec::new() }
    }

    pub(super) fn settle(&mut self, status: ResponseStatus) {
        for Counted { index, count } in self.counted.drain(..) {
            if let Some(receipt) = self.admission.take_receipt_at(index) {
                let cost = receipt.cost();
                let counts = count.includes(status);
                self.settlements.push(if counts { receipt.settle(cost) } else { receipt.cancel() });
            }
        }
    }

    pub(super) fn poll_settled(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let Some(settlement) = self.settlements.last_mut() {
            if let Err(error) = ready!(settlement.poll_unpin(cx)) {
                tracing::debug!(target: "tower_quota", %error, "a settlement may have been lost");
            }
            self.settlements.pop();
        }
        Poll::Ready(())
    }
}
