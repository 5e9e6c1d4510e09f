//! A call that has its units, and what its response does.

use std::{fmt, sync::Arc};

use futures_util::future::{join, join_all};
use http::{Extensions, HeaderMap, Response, StatusCode};

use super::{PaceLayer, upstream};
use crate::clock::Micros;
use crate::counter::OwnedCheck;
use crate::layer::Applied;
use crate::limiter::{Admission, Hold};
use crate::response::ResponseStatus;

/// A call that [`PaceLayer::admit`] has let go ahead.
///
/// It keeps the call's units [in flight](crate::Quota::in_flight) until it is dropped. Dropped without
/// a [report](Self::report), as when the call fails to connect, it stays charged.
#[must_use = "report the response, or the upstream's pauses are not obeyed"]
pub struct PacedCall {
    layer: Arc<PaceLayer>,
    /// In the order of the admission's outcomes.
    limits: Vec<(OwnedCheck, Applied)>,
    admission: Admission,
    hold: Option<Hold>,
    sent: Micros,
}

impl PacedCall {
    pub(super) fn new(
        layer: Arc<PaceLayer>,
        limits: Vec<(OwnedCheck, Applied)>,
        admission: Admission,
        hold: Option<Hold>,
    ) -> Self {
        let sent = layer.limiter.clock().steady_now();
        Self { layer, limits, admission, hold, sent }
    }

    /// Obeys the response, as the layer does: it pauses if the upstream asks, and refunds the rules
    /// that do not [count](crate::Rule::count) this status. A call made afterwards meets both.
    ///
    /// # Cancelling
    ///
    /// Once this has been polled, this layer's calls are paused. Other replicas' may or may not be.
    pub async fn report(&self, status: StatusCode, headers: &HeaderMap) {
        let mut response = Response::new(());
        (*response.status_mut(), *response.headers_mut()) = (status, headers.clone());
        self.hear(&response).await;
    }

    /// The decision that admitted the call, and the receipts of the rules that are
    /// [metered](crate::Rule::metered) or [have one](crate::Rule::with_receipt).
    pub fn admission(&self) -> &Admission {
        &self.admission
    }

    pub(super) async fn hear(&self, response: &Response<()>) {
        // The pause is started first, since a refund wakes the next call.
        join(self.pause(response), self.settle(response)).await;
    }

    async fn pause(&self, response: &Response<()>) {
        let PaceLayer { limiter, pauses, pause_from, max_pause, .. } = &*self.layer;
        let checks = || self.limits.iter().map(|(check, _)| check.as_check()).enumerate();
        // A pause would hold no call back under a shadow limit, or under a limit that costs the call
        // nothing.
        let narrowest = checks().rfind(|(_, check)| !check.limit.shadow && check.op.need() > 0);
        let narrowest = narrowest.map_or(0, |(index, _)| index);

        let asked = upstream::read(response.status(), response.headers(), limiter.now());
        // The settings may have turned every limit off.
        let Some(counter) = checks().nth(narrowest).map(|(_, check)| check.counter()) else {
            return;
        };
        let length = pauses.length(counter, asked, self.sent, limiter.clock().steady_now());

        let pausing = checks().filter_map(|(index, check)| {
            let mut length = length.filter(|_| index == narrowest);
            if let Some(hook) = pause_from {
                length = hook(response, check.limit.name(), length);
            }
            Some(pauses.start(limiter, check, length?.min(*max_pause)))
        });
        join_all(Vec::from_iter(pausing)).await;
    }

    /// A gRPC status that comes in the trailers is not seen, so such a call stays charged.
    async fn settle(&self, response: &Response<()>) {
        let Some(status) = ResponseStatus::of(response) else { return };
        let settlements = self.limits.iter().enumerate().filter_map(|(index, (check, limit))| {
            let receipt = || self.admission.take_receipt_at(index);
            match limit.counts(status) {
                // Not `cancel`, which would lift a pause under a limit that has a lockout.
                false => receipt().map(|receipt| receipt.settle(0)),
                true if limit.has_receipt => None,
                true => receipt().map(|receipt| receipt.settle(check.cost)),
            }
        });
        // A settlement that fails is counted in the limiter's health.
        join_all(Vec::from_iter(settlements)).await;
    }

    /// Leaves in a response what the caller may still need.
    pub(super) fn hand_over(self, extensions: &mut Extensions) {
        if let Some(hold) = self.hold {
            // An inner layer's hold stays too.
            let inner_hold = extensions.remove::<Hold>();
            extensions.insert(hold.and(inner_hold));
        }
        if self.limits.iter().any(|(_, limit)| limit.has_receipt) {
            self.admission.take_the_place_of(extensions.insert(self.admission.clone()));
        }
    }
}

impl fmt::Debug for PacedCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PacedCall").field("admission", &self.admission).finish_non_exhaustive()
    }
}
