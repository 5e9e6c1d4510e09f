//! Settles the rules that count by the response.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;

use super::Count;
use super::mistakes::MeterWatch;
use super::rules::CheckedRule;
use crate::limiter::{Admission, Settlement};
use crate::response::ResponseStatus;

pub(super) struct Counted {
    /// The rule's position among the decision's outcomes.
    index: usize,
    count: Count,
    meter_watch: Option<Arc<MeterWatch>>,
}

impl Counted {
    pub(super) fn new(index: usize, rule: &CheckedRule) -> Self {
        Self { index, count: rule.options.count.clone(), meter_watch: rule.mistakes.meter_watch() }
    }
}

/// The rules that wait for a response's status. If this is dropped before the status is known, the request
/// stays charged.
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
        for Counted { index, count, meter_watch } in self.counted.drain(..) {
            match self.admission.take_receipt_at(index) {
                None => meter_watch.iter().for_each(|watch| watch.saw_taken()),
                Some(receipt) if count.includes(status) => {
                    meter_watch.iter().for_each(|watch| watch.saw_left_behind());
                    let cost = receipt.cost();
                    self.settlements.push(receipt.settle(cost));
                }
                Some(receipt) => self.settlements.push(receipt.cancel()),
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
