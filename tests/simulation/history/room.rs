//! Nobody is refused, left asleep or passed while the backend has room for them.
//!
//! Only a write takes room away, and each write has a reading. So the readings give the least room
//! that there was at any time.

use std::collections::BTreeMap;

use super::{Algorithm, Backend, Call, Cost, Counter, Ending, History, MS, Micros, Property};
use super::{Reading, Span, Verb, Violation};

/// How often the room is looked at between readings.
const STEP: Micros = 10 * MS;
/// The slowest that a waiter asks whether another replica has released a slot.
const SLOT_POLL: Micros = 100 * MS;
/// How long each waiter that is not polled may hold up those behind it.
const PASSED_OVER_AFTER: Micros = 60 * MS;

struct Rooms<'a> {
    history: &'a History,
    readings: BTreeMap<Counter, Vec<Reading>>,
}

pub(super) fn check(history: &History) -> Vec<Violation> {
    let mut rooms = Rooms { history, readings: BTreeMap::new() };
    for reading in &history.readings {
        rooms.readings.entry(reading.counter).or_default().push(*reading);
    }
    let mut violations = Vec::new();
    for (index, call) in history.calls.iter().enumerate() {
        if call.is_by_policy() || history.setup.has_step_in(Span::new(0, call.span.to)) {
            continue;
        }
        let mut fail = |property, what| violations.push(Violation::new(property, index, what));
        if call.is(Ending::Refused) && !rooms.explains_refusal(index) {
            fail(Property::NeverRefusedWithRoom, "it was refused, and there was room".into());
        }
        let setup = &history.setup;
        if call.max_wait() == 0 || setup.is_small() || setup.is_troubled(call.replica, call.span) {
            continue;
        }
        if let Some(Span { from, to }) = rooms.needless_sleep(index) {
            fail(
                Property::NoSleepWithRoom,
                format!("it had room from {} to {} ms", from / MS, to / MS),
            );
        }
        if let Some(older) = rooms.overtaken_by(index) {
            fail(Property::NoOvertaking, format!("it passed call {older}"));
        }
    }
    violations
}

impl Rooms<'_> {
    /// The latest time at which `units` would fit, if nothing were written after `reading`.
    fn fits_by(&self, cost: &Cost, units: u64, reading: Option<&Reading>) -> Micros {
        let (limit, mut plan) = (self.history.limit(cost), self.history.plan(cost));
        plan.burst -= limit.refill_in(limit.lifetime(plan), plan);
        let Some(&Reading { at, used, whole_at, locked_until, .. }) = reading else {
            return if units <= plan.burst { 0 } else { Micros::MAX };
        };
        let has_room = match (limit.algorithm, (used + units).saturating_sub(plan.burst)) {
            (_, 0) => 0,
            _ if units > plan.burst => Micros::MAX,
            (Algorithm::Bucket, excess) => at + (excess * limit.period).div_ceil(plan.limit),
            (Algorithm::InFlight, _) => Micros::MAX,
            _ => whole_at,
        };
        has_room.max(if locked_until > at { locked_until } else { 0 })
    }

    /// Whether there was room for `units` all through the span.
    fn has_room(&self, cost: &Cost, units: u64, span: Span) -> bool {
        let readings = self.readings.get(&cost.counter).map_or(&[][..], Vec::as_slice);
        let first = readings.partition_point(|reading| reading.at < span.from);
        let mut within = readings[first..].iter().take_while(|reading| reading.at <= span.to);
        self.fits_by(cost, units, readings[..first].last()) <= span.from
            && within.all(|reading| self.fits_by(cost, units, Some(reading)) <= reading.at)
    }

    /// The older calls of its replica that may wait on the same counter under the same plan.
    fn ahead_of(&self, index: usize, cost: &Cost) -> impl Iterator<Item = (usize, &Call, u64)> {
        let (calls, cost) = (&self.history.calls, *cost);
        let (replica, began) = (calls[index].replica, calls[index].span.from);
        calls[..index].iter().enumerate().filter_map(move |(position, other)| {
            let theirs =
                other.cost_on(cost.counter).filter(|it| it.plan == cost.plan && it.max_wait > 0)?;
            (other.replica == replica && other.span.to >= began).then_some((
                position,
                other,
                theirs.units,
            ))
        })
    }

    fn explains_refusal(&self, index: usize) -> bool {
        let (history, call) = (self.history, &self.history.calls[index]);
        let is_explained = |cost: &Cost| {
            let mut units = cost.need();
            if cost.max_wait > 0 {
                units += self.ahead_of(index, cost).map(|(.., units)| units).sum::<u64>();
            }
            if history.limit(cost).algorithm == Algorithm::InFlight {
                units += self.unreported_units(call, cost);
            }
            !self.has_room(cost, units, Span::new(self.remembers_from(call, cost), call.span.to))
        };
        // One that cannot have its turn in time is refused, whether a fault is to blame, or a caller who
        // left this call or one ahead of it unpolled.
        let is_held_up = |cost: &Cost| {
            let may_hold_up =
                |it: Span| it.meets(call.span) && call.max_wait() <= PASSED_OVER_AFTER;
            self.ahead_of(index, cost).any(|(_, other, _)| other.unpolled.is_some_and(may_hold_up))
        };
        let is_kept_from_asking = history.setup.is_troubled(call.replica, call.span)
            || history.setup.is_small()
            || call.unpolled.is_some()
            || call.costs.iter().any(is_held_up);
        call.answered().any(|(cost, answer)| !answer.fits && is_explained(cost))
            || call.max_wait() > 0 && (history.is_crowded(call) || is_kept_from_asking)
    }

    /// A lease can count the takes that are under way, and what the fallback has admitted.
    fn unreported_units(&self, call: &Call, cost: &Cost) -> u64 {
        let is_beside = |other: &&Call| {
            let life = Span::new(other.span.from, other.span.to.max(other.released));
            let is_reported = other.is(Ending::Admitted)
                && !other.is_by_policy()
                && other.span.to < call.span.from;
            let may_have_lapsed = self.history.setup.is_troubled(call.replica, life)
                || self.history.setup.is_lambda(call.replica);
            other.replica == call.replica
                && !std::ptr::eq(*other, call)
                && life.meets(call.span.starting_earlier(self.history.setup.deadline))
                && (!is_reported || may_have_lapsed)
        };
        let beside = self.history.calls_on(cost.counter).filter(is_beside);
        let units = beside.map(|other| other.cost_on(cost.counter).unwrap().units).sum();
        if self.history.setup.backend == Backend::Memory { 0 } else { units }
    }

    /// The denial cache may repeat an answer from this time on, but none from before a refund or a
    /// reset that its own replica has seen land.
    fn remembers_from(&self, call: &Call, cost: &Cost) -> Micros {
        let landed = |other: &Call| {
            let (began, confirmed) = match (other.verb, other.settlement) {
                (Verb::Reset, _) if other.is(Ending::Done) => (other.span.from, other.span.to),
                (_, Some(settled)) if settled.units < other.cost_on(cost.counter)?.units => {
                    (settled.at, settled.confirmed_at.filter(|_| !other.is_by_policy())?)
                }
                _ => return None,
            };
            (other.replica == call.replica && confirmed < call.span.from).then_some(began)
        };
        let is_cached = self.history.limit(cost).algorithm != Algorithm::InFlight;
        let cache = if is_cached { self.history.setup.denial_cache } else { 0 };
        let landings = self.history.calls_on(cost.counter).filter_map(landed);
        landings.fold(call.span.from.saturating_sub(cache), Micros::max)
    }

    /// A time in which the waiter, and all who were ahead of it, would have fitted.
    fn needless_sleep(&self, index: usize) -> Option<Span> {
        let (history, call) = (self.history, &self.history.calls[index]);
        let costs: Vec<_> = call.costs.iter().filter(|cost| !history.is_shadow(cost)).collect();
        let mut allowed = self.time_to_ask(call);
        if call.span.to.saturating_sub(call.span.from) <= allowed || call.unpolled.is_some() {
            return None;
        }
        let mut queues = Vec::new();
        for cost in &costs {
            if history.limit(cost).algorithm == Algorithm::InFlight {
                allowed += if history.setup.backend == Backend::Memory { 0 } else { SLOT_POLL };
            }
            if self.gains_room_unannounced(call, cost) {
                return None;
            }
            let ahead: Vec<_> = self.ahead_of(index, cost).collect();
            let unpolled = ahead.iter().filter(|(_, other, _)| other.unpolled.is_some()).count();
            allowed += PASSED_OVER_AFTER * unpolled as u64;
            queues.push(ahead);
        }
        let end = call.span.to.min(call.span.from + call.max_wait());
        let starts = (call.span.from..end.saturating_sub(allowed)).step_by(STEP as usize);
        starts.map(|from| Span::new(from, from + allowed)).find(|&span| {
            let is_polled = |other: &Call| {
                other.unpolled.is_none_or(|it| it.from > span.from || it.to < span.to)
            };
            costs.iter().zip(&queues).all(|(cost, ahead)| {
                let present =
                    ahead.iter().filter(|(_, it, _)| it.span.to >= span.from && is_polled(it));
                // One that is not polled is passed over only once its own turn has come.
                let unpolled =
                    ahead.iter().filter(|(_, it, _)| it.span.to >= span.from && !is_polled(it));
                let fits =
                    unpolled.map(|(.., units)| *units).filter(|&it| it <= history.plan(cost).burst);
                self.has_room(cost, fits.fold(cost.need(), u64::max), span)
                    && self.has_room(
                        cost,
                        cost.need() + present.map(|(.., units)| units).sum::<u64>(),
                        span,
                    )
            })
        })
    }

    /// A waiter may need one answer to learn of room, and another to take it.
    fn time_to_ask(&self, call: &Call) -> Micros {
        let round_trips = match self.history.setup.backend {
            Backend::Memory => 0,
            Backend::Serial => 5,
            Backend::Pipelined { partitions: 1 } => 3,
            Backend::Pipelined { .. } => 3 * (call.costs.len() as u64 + 1),
        };
        round_trips * (self.history.setup.round_trip + MS) + 5 * MS
    }

    /// Another replica's refund, reset or returned lot, or a charge under a faster plan or that forgives, is seen only on waking.
    fn gains_room_unannounced(&self, call: &Call, cost: &Cost) -> bool {
        let rate = self.history.plan(cost).limit;
        let is_bucket = self.history.limit(cost).algorithm == Algorithm::Bucket;
        let mut earlier =
            self.history.calls_on(cost.counter).filter(|it| it.span.from <= call.span.to);
        earlier.any(|other| {
            // Slots are polled for, except during a pause, which only a reset can cut short.
            if self.history.limit(cost).algorithm == Algorithm::InFlight {
                return other.verb == Verb::Reset && other.replica != call.replica;
            }
            let gives_back = other.verb == Verb::Reset
                || self.history.limit(cost).longest_lifetime() > 0
                || other.settlement.is_some()
                || other.is(Ending::Cancelled)
                || other.costs.len() > 1
                || other.max_wait() > 0
                    && self.history.setup.is_troubled(other.replica, other.span);
            let is_faster = self.history.plan(other.cost_on(cost.counter).unwrap()).limit > rate;
            let mut raises = self.history.raises(other.replica, cost.counter);
            let forgives =
                raises.any(|raise| raise.to <= other.span.to) && other.span.meets(call.span);
            (gives_back || forgives) && other.replica != call.replica || is_bucket && is_faster
        })
    }

    /// An older waiter that slept all through this call's life, though this call was admitted.
    fn overtaken_by(&self, index: usize) -> Option<usize> {
        let (call, margin) =
            (&self.history.calls[index], self.time_to_ask(&self.history.calls[index]));
        let is_enforced = |cost: &&Cost| cost.max_wait > 0 && !self.history.is_shadow(cost);
        let costs = call.costs.iter().filter(is_enforced).filter(|_| call.is(Ending::Admitted));
        // A reset or a pause has the first ask again. If that one is denied, the next may be admitted beside it.
        let is_stirred = |cost: &Cost| {
            let mut writes = self
                .history
                .calls_on(cost.counter)
                .filter(|it| matches!(it.verb, Verb::Reset | Verb::Pause));
            self.history.setup.backend != Backend::Memory
                && writes.any(|it| it.span.meets(call.span.starting_earlier(margin)))
        };
        let mut ahead =
            costs.filter(|cost| !is_stirred(cost)).flat_map(|cost| self.ahead_of(index, cost));
        let was_asleep = |older: &Call| {
            older.costs.len() == 1
                && older.unpolled.is_none()
                && older.span.from + margin < call.span.from
                && older.span.to > call.span.to + margin
        };
        ahead
            .find(|(_, older, _)| was_asleep(older) && !call.has_waited)
            .map(|(position, ..)| position)
    }
}
