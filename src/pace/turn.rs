//! A call's way from its head to its units.

use std::sync::Arc;

use http::request::Parts;

use super::{BoxError, PaceLayer, PacedCall};
use crate::clock::{MILLISECOND, Micros};
use crate::counter::{self, Check, Status};
use crate::decision::Denial;
use crate::identity::Key;
use crate::layer::Applied;
use crate::limit::Charge;
use crate::limiter::{self, Admission, Client, Tuned, WaitOptions, Waited};
use crate::response;

/// How often a call looks whether the backend has stored a pause. It can then join the queue, where a reset
/// or new settings wake it.
const LOOK_AGAIN: Micros = 100 * MILLISECOND;

pub(super) struct Turn {
    layer: Arc<PaceLayer>,
    /// The layer's own limit, and then the rules that apply.
    charges: Vec<Charge>,
    /// One for each charge.
    limits: Vec<Applied>,
    arrived: Micros,
    #[cfg_attr(not(feature = "tonic"), allow(dead_code, reason = "only tonic has a status"))]
    is_grpc: bool,
    grpc_timeout: Option<Micros>,
}

impl Turn {
    pub(super) fn new(layer: Arc<PaceLayer>, request: &Parts) -> Result<Self, BoxError> {
        let key = layer.key.extract(request)?.unwrap_or_else(Key::missing);
        let (charges, limits) = layer.rules.apply(&layer.limiter, key, request)?;
        Ok(Self {
            charges,
            limits,
            arrived: layer.limiter.clock().steady_now(),
            is_grpc: response::is_grpc(&request.headers),
            grpc_timeout: response::grpc_timeout(&request.headers),
            layer,
        })
    }

    pub(super) fn grpc_deadline(&self) -> Option<Micros> {
        self.grpc_timeout.map(|timeout| self.arrived.saturating_add(timeout))
    }

    /// How far its longest waits can be put back, and still end within its time-out.
    pub(super) fn spare_time(&self) -> Micros {
        self.timeout() - self.wait_options(0).iter().map(|it| it.max_wait).max().unwrap_or(0)
    }

    /// Waits until the call is admitted, with its client ready and no pause in force.
    pub(super) async fn wait(self, client: Option<&dyn Client>) -> Result<PacedCall, Denial> {
        let limiter = &self.layer.limiter;
        let mut waited = 0;
        let (tuned, statuses) = loop {
            let (tuned, options) = (Tuned::new(limiter, &self.charges), self.wait_options(waited));
            let checks = tuned.checks(&options);
            if let Some(paused) = self.layer.pauses.unstored(limiter, &checks) {
                let Some(length) = wait_for_pause(&checks, &paused, tuned.kept(&options)) else {
                    break (tuned, paused);
                };
                client.inspect(|client| client.release());
                let began = limiter.clock().steady_now();
                limiter.clock().sleep_until(began + length.min(LOOK_AGAIN)).await;
                waited += length.min(limiter.clock().steady_now().saturating_sub(began));
                continue;
            }
            let Waited { tuned, statuses, waited: queued } =
                limiter.ask_waiting(&self.charges, &options, client).await;
            let checks = tuned.checks(&options);
            waited += queued;
            // The backend may have admitted the call without knowing of a pause that came meanwhile.
            if !counter::admits(&statuses) || self.layer.pauses.unstored(limiter, &checks).is_none()
            {
                break (tuned, statuses);
            }
            limiter.give_back(&checks, &statuses);
        };
        let checks = tuned.checks(&self.wait_options(waited));
        let hold = limiter.conclude(&checks, &statuses, waited).map_err(|it| self.explain(it))?;
        let admission = Admission::new(limiter, &checks, &statuses, waited, None);
        let limits = checks.iter().map(|check| check.into_owned()).zip(tuned.kept(self.limits));
        Ok(PacedCall::new(self.layer, limits.collect(), admission, hold))
    }

    /// What is left of each limit's longest wait. A wait that has run out stays just above 0, since a call
    /// that may not wait at all would pass the queue.
    fn wait_options(&self, waited: Micros) -> Vec<WaitOptions> {
        let elapsed = self.layer.limiter.clock().steady_now().saturating_sub(self.arrived);
        let left = |limit: &Applied| {
            let whole = limit.max_wait.unwrap_or(limiter::longest(self.layer.max_wait));
            let left = whole.saturating_sub(waited).min(self.timeout().saturating_sub(elapsed));
            WaitOptions { max_wait: left.max(whole.min(1)), wants_receipt: limit.wants_receipt() }
        };
        self.limits.iter().map(left).collect()
    }

    fn timeout(&self) -> Micros {
        self.grpc_timeout.unwrap_or(Micros::MAX)
    }

    /// A tonic client looks for a `Status` among an error's sources, and keeps the error as the source
    /// of its own. So the caller gets the right code, and still finds the denial.
    fn explain(&self, denial: Denial) -> Denial {
        #[cfg(feature = "tonic")]
        if self.is_grpc {
            return denial.clone().with_source(tonic::Status::from(denial).into());
        }
        denial
    }
}

/// The time until the pauses end, if each of the paused limits allows the call to wait for that.
fn wait_for_pause<'a>(
    checks: &[Check<'_>],
    statuses: &[Status],
    options: impl Iterator<Item = &'a WaitOptions>,
) -> Option<Micros> {
    let mut longest = 0;
    for ((check, status), options) in checks.iter().zip(statuses).zip(options) {
        // A limit with a lockout treats every pause as a lockout, which is not waited out.
        let length = if status.refuses() { status.locked_for() } else { 0 };
        if length > if check.limit.lockout > 0 { 0 } else { options.max_wait } {
            return None;
        }
        longest = longest.max(length);
    }
    Some(longest)
}
