//! Whether a partition is connected, and whether it is worth waiting for.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt};

use super::driver::Driver;
use crate::clock::Instant;
use crate::error::Error;

/// One failure may be a lost packet. This many in a row are an outage.
const FAILURES_TO_OPEN: u32 = 3;
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Breaker {
    state: State,
    failures_in_a_row: u32,
    /// Only a write resets this count, since a standby or a full server still answers reads.
    failures_since_write: u32,
}

enum State {
    Connected,
    /// The connection is made again when there is work.
    Disconnected,
    Connecting(BoxFuture<'static, Result<(), Error>>),
    /// At the start, and in an outage.
    AwaitingProbe {
        at: Instant,
    },
    Probing {
        since: Instant,
        probe: BoxFuture<'static, Result<Duration, Error>>,
    },
}

/// How an attempt to connect ended.
pub(super) enum Attempt {
    Connected,
    ConnectionFailed(Error),
    /// A probe succeeded, and took this round trip.
    Proved(Duration),
    ProbeFailed(Error),
}

impl Breaker {
    pub(super) fn new(is_proved: bool) -> Self {
        let unproved = State::AwaitingProbe { at: Instant::now() };
        let state = if is_proved { State::Connected } else { unproved };
        Self { state, failures_in_a_row: 0, failures_since_write: 0 }
    }

    pub(super) fn is_connected(&self) -> bool {
        matches!(self.state, State::Connected)
    }

    pub(super) fn is_attempting(&self) -> bool {
        matches!(self.state, State::Connecting(_) | State::Probing { .. })
    }

    pub(super) fn next_probe(&self) -> Option<Instant> {
        if let State::AwaitingProbe { at } = self.state { Some(at) } else { None }
    }

    /// Starts to connect or to probe, if that is due or `is_urgent`.
    pub(super) fn attempt(
        &mut self,
        driver: &Arc<impl Driver>,
        partition: usize,
        has_work: bool,
        is_urgent: bool,
    ) {
        match self.state {
            State::Disconnected if has_work => {
                let driver = driver.clone();
                self.state =
                    State::Connecting(async move { driver.connect(partition).await }.boxed());
            }
            State::AwaitingProbe { at } if is_urgent || at <= Instant::now() => {
                let driver = driver.clone();
                let probe = async move { driver.probe(partition).await }.boxed();
                self.state = State::Probing { since: Instant::now(), probe };
            }
            _ => {}
        }
    }

    /// A probe that took longer than `good_enough` proves nothing.
    pub(super) fn poll_attempt(
        &mut self,
        cx: &mut Context<'_>,
        good_enough: Duration,
        too_slow: impl FnOnce() -> Error,
    ) -> Poll<Attempt> {
        let (state, attempt) = match &mut self.state {
            State::Connecting(connect) => match ready!(connect.poll_unpin(cx)) {
                Ok(()) => (State::Connected, Attempt::Connected),
                Err(error) => (State::Disconnected, Attempt::ConnectionFailed(error)),
            },
            State::Probing { since, probe } => match ready!(probe.poll_unpin(cx)) {
                Ok(round_trip) if round_trip <= good_enough => {
                    self.record_reply(true);
                    (State::Connected, Attempt::Proved(round_trip))
                }
                result => {
                    let error = result.err().unwrap_or_else(too_slow);
                    (
                        State::AwaitingProbe { at: *since + PROBE_INTERVAL },
                        Attempt::ProbeFailed(error),
                    )
                }
            },
            _ => return Poll::Pending,
        };
        self.state = state;
        Poll::Ready(attempt)
    }

    pub(super) fn record_reply(&mut self, has_written: bool) {
        self.failures_in_a_row = 0;
        if has_written {
            self.failures_since_write = 0;
        }
    }

    /// The connection was found closed, which is no failure.
    pub(super) fn record_disconnection(&mut self) {
        if self.is_connected() {
            self.state = State::Disconnected;
        }
    }

    /// Notes a failed call, and returns whether it begins an outage. The connection is replaced, since any
    /// failure may mean that the address now leads elsewhere.
    ///
    /// If reads were answered between the failures, a probe decides whether this is an outage. A sound
    /// backend that denies every request writes nothing, so its count of failures would never be reset.
    pub(super) fn record_failure(&mut self) -> bool {
        self.record_disconnection();
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        self.failures_since_write = self.failures_since_write.saturating_add(1);
        let needs_probe = self.failures_since_write >= FAILURES_TO_OPEN;
        if needs_probe && matches!(self.state, State::Disconnected | State::Connecting(_)) {
            self.state = State::AwaitingProbe { at: Instant::now() };
        }
        self.failures_in_a_row >= FAILURES_TO_OPEN
    }
}
