//! When the first request of a queue may ask the backend.
//!
//! Asking is a *turn*. The newest answer to a turn is the queue's *forecast* of the counter.
//!
//! | The first request may ask | When |
//! |---|---|
//! | Beside others | The forecast is certain of room for it and for all who have asked since |
//! | Alone | The forecast says that it should fit by now, or there is no forecast, or there is news of room |
//! | Not at all | For a while after a call has failed. That *back-off* doubles until a turn is answered |
//!
//! A wrong forecast costs a call or a moment, and never admits anyone, since the backend decides.

use std::sync::Weak;

use crate::clock::{MILLISECOND, Micros, SECOND};
use crate::counter::Status;
use crate::quota::Algorithm;

const SHORTEST_BACK_OFF: Micros = 10 * MILLISECOND;
const LONGEST_BACK_OFF: Micros = SECOND;

#[derive(Debug, Default)]
pub(super) struct Turns {
    forecast: Option<Forecast>,
    /// Whether the counter may have more room than the forecast says.
    has_news: bool,
    backs_off_until: Micros,
    /// The length of the last back-off, or 0 if a turn has been answered since.
    back_off: Micros,
    /// The latest turn that had begun when the back-off last doubled. Turns that fail together double it once.
    backed_off_after: u64,
    /// How many turns there have been, which is also the number of the latest.
    count: u64,
    /// The units of all turns, less those that this process has freed.
    claimed: i128,
    /// How many turns have not ended, leaving out those that are written off.
    open: usize,
    /// Turns up to this number are no longer waited for.
    written_off: u64,
    /// The backend keeps this alive until it has answered the latest turn. So the queue can see an answer
    /// come, even to a request that nobody polls.
    latest_call: Weak<()>,
    /// When the queue first saw that the backend had answered all open turns.
    answered_since: Option<Micros>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Turn {
    number: u64,
    units: u64,
    /// [`Turns::claimed`] as this turn began, with its own units.
    claimed: i128,
    began: Micros,
}

/// How a turn ended.
pub(super) enum Ending {
    Answered(Answer),
    /// The call failed, or was shed.
    Failed,
    /// The request has moved to another queue, or has been dropped.
    Abandoned,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Answer {
    pub(super) status: Status,
    /// Whether the key is locked out, so that every request would be refused.
    pub(super) is_locked_out: bool,
    /// When to ask again whatever the status says, since room can come that nobody announces.
    pub(super) expires: Micros,
}

#[derive(Debug)]
struct Forecast {
    answer: Answer,
    turn: Turn,
    received: Micros,
}

impl Turns {
    /// When the first request, which needs `units`, may ask.
    pub(super) fn next_at(&self, units: u64) -> Micros {
        let alone = match &self.forecast {
            _ if self.open > 0 => Micros::MAX,
            Some(forecast) if !self.has_news => {
                forecast.fits_at(units).unwrap_or(0).min(forecast.answer.expires)
            }
            _ => 0,
        };
        alone.max(self.backs_off_until).min(self.certain_at(units))
    }

    /// From when there is room for `units` beside all that has been claimed, unless others take it.
    ///
    /// The wait counts from when the forecast was received. The backend made it earlier, so the result
    /// errs towards being late.
    pub(super) fn certain_at(&self, units: u64) -> Micros {
        let Some(Forecast { answer, turn, received }) = &self.forecast else { return Micros::MAX };
        let wanted = self.claimed - turn.claimed + i128::from(units);
        let wait = if answer.is_locked_out { Some(0) } else { answer.status.wait_for(wanted) };
        wait.map_or(Micros::MAX, |wait| received.saturating_add(wait).max(self.backs_off_until))
    }

    /// A time before which `units` are known not to fit, or 0.
    pub(super) fn no_room_before(&self, units: u64) -> Micros {
        let forecast = self.forecast.as_ref().filter(|_| self.open == 0 && !self.has_news);
        forecast.map_or(0, |forecast| match &forecast.answer {
            Answer { is_locked_out: true, .. } => 0,
            Answer { status, .. } if status.quota.is_in_flight() && status.locked_for() == 0 => 0,
            Answer { status, .. } if status.quota.is_in_flight() => {
                forecast.turn.began + status.locked_for()
            }
            _ => forecast.fits_at(units).unwrap_or(0),
        })
    }

    /// The units of the queue's first turn while that is open, or else 0.
    ///
    /// A queue begins with a request that has just been denied. That request asks again at once, in case
    /// room came before there was a queue to hear of it. It will most likely be denied again, so newcomers
    /// count it as ahead of them.
    pub(super) fn units_asked_again(&self) -> u64 {
        if (self.count, self.open) == (1, 1) { self.claimed.try_into().unwrap_or(0) } else { 0 }
    }

    pub(super) fn is_anyone_asking(&self) -> bool {
        self.open > 0
    }

    /// The forecast, with its waits counted down to `now`.
    pub(super) fn status(&self, now: Micros) -> Option<Status> {
        let Forecast { answer, received, .. } = self.forecast.as_ref()?;
        Some(answer.status.after(now.saturating_sub(*received)))
    }

    pub(super) fn hear_of_room(&mut self, freed: u64) {
        self.has_news = true;
        self.claimed -= i128::from(freed);
    }

    pub(super) fn begin(&mut self, units: u64, now: Micros) -> Turn {
        (self.has_news, self.answered_since) = (false, None);
        self.count += 1;
        self.open += 1;
        self.claimed += i128::from(units);
        Turn { number: self.count, units, claimed: self.claimed, began: now }
    }

    pub(super) fn await_call(&mut self, call: Weak<()>) {
        self.latest_call = call;
    }

    pub(super) fn end(&mut self, turn: Turn, ending: Ending, now: Micros) {
        // The turn was written off because nobody polled its request, so its answer is stale.
        if turn.number <= self.written_off {
            return;
        }
        self.open -= 1;
        let is_newest = self.forecast.as_ref().is_none_or(|it| it.turn.number < turn.number);
        match ending {
            Ending::Answered(answer) => {
                self.back_off = 0;
                if is_newest {
                    let forecast = Forecast { answer, turn, received: now };
                    self.forecast = answer.status.is_binding().then_some(forecast);
                }
            }
            Ending::Failed => {
                if turn.number > self.backed_off_after {
                    (self.back_off, self.backed_off_after) = (2 * self.back_off, self.count);
                }
                self.back_off = self.back_off.clamp(SHORTEST_BACK_OFF, LONGEST_BACK_OFF);
                (self.has_news, self.backs_off_until) = (true, now + jittered(self.back_off));
            }
            Ending::Abandoned => self.has_news = true,
        }
    }

    /// Stops waiting for requests that have had their answers for `patience`, and have not run.
    pub(super) fn write_off_the_unpolled(&mut self, patience: Micros, now: Micros) {
        let is_answered = self.open > 0 && self.latest_call.strong_count() == 0;
        if is_answered && now >= *self.answered_since.get_or_insert(now) + patience {
            (self.open, self.written_off, self.has_news) = (0, self.count, true);
        }
    }
}

impl Forecast {
    /// When to ask for `units`, so that the question reaches the backend just as they fit. `None` if
    /// only the backend can tell.
    fn fits_at(&self, units: u64) -> Option<Micros> {
        let status = &self.answer.status;
        let is_own_denial = !status.fits && units == self.turn.units;
        let wait = match status.quota.algorithm {
            // A denial's own wait is right even if the fallback made it from a cached denial of another
            // cost.
            algorithm if is_own_denial && algorithm != Algorithm::InFlight => {
                status.verdict().wait()
            }
            // A cost that can never fit must ask, since only an answer can refuse a request.
            _ if units > status.quota.capacity => None,
            // A log's summary knows only when the request that it denied will fit.
            Algorithm::SlidingLog => None,
            _ => Some(status.wait_for(units.into()).unwrap_or(Micros::MAX)),
        };
        Some(self.turn.began.saturating_add(wait?))
    }
}

/// Up to a quarter shorter, so that queues which began together spread out.
pub(super) fn jittered(time: Micros) -> Micros {
    time - fastrand::u64(..=time / 4)
}
