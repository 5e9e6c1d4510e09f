//! How many checks may be sent and not yet answered. The cap must fill the way to the backend and back. It
//! should be little more than that, so that the excess of an overload waits in this process, where it can
//! be shed, and not in the backend.
//!
//! The *bare* round trip is that of a call when nothing waits in the backend. The *spare* time is the
//! deadline minus the bare round trip, and a reply is *late* by however much longer than bare it takes.
//!
//! The cap grows while replies are late by less than an eighth of the spare time. If they stay late by
//! more than a quarter, they show how fast the backend works, and the cap is cut to what it can do in
//! time. With a deadline of 200 ms and a bare round trip of 40 ms, the cap grows on replies under 60 ms
//! and is cut on those over 80 ms. Calls that get no reply within the deadline cut the cap to a quarter
//! of their checks.

use std::time::Duration;

use crate::clock::Instant;

/// Keeps a call under a millisecond of the backend's time, for the sake of its other clients. A batch
/// closes with the request that reaches this.
const MAX_BATCH: usize = 128;
/// Where calls go one at a time, one call is the whole cap. This bounds how long it holds its keys.
const MAX_SERIAL_BATCH: usize = 2_048;
/// One small call at a time.
const MIN_SIZE: usize = 16;
const MAX_SIZE: usize = 1 << 15;
/// The most batches that are not full to send in one round trip. More would cost the backend more, and
/// save each request very little time.
const SMALL_CALLS_AT_ONCE: u32 = 16;
const TIMER_TICK: Duration = Duration::from_millis(1);
/// What a check is taken to cost the backend, until replies show otherwise.
const ASSUMED_MICROS_PER_CHECK: u128 = 15;
/// For this long after calls were given up, the cap grows only as replies show that it can. A crowd of
/// waiters comes back after each lull, and would be sent the amount that had just failed.
const CAUTION: Duration = Duration::from_secs(10);

pub(super) struct SendCap {
    deadline: Duration,
    is_serial: bool,
    /// In checks.
    size: usize,
    /// The round trip when nothing waits in the backend.
    bare_round_trip: Duration,
    latest_round_trip: Duration,
    /// The round trip of the last reply alone. Only a serial backend uses it.
    previous_round_trip: Duration,
    /// Since when every reply has been late.
    late_since: Option<Instant>,
    /// When a round trip was last measured.
    learned_at: Instant,
    /// When the cap was last cut because calls were given up.
    cut_at: Option<Instant>,
}

/// What one reply shows.
pub(super) struct Sample {
    pub(super) round_trip: Duration,
    pub(super) checks: usize,
    /// The checks that were unanswered already when the call was sent.
    pub(super) ahead: usize,
    /// The checks that are unanswered or queued now, this call's among them.
    pub(super) demand: usize,
}

/// Enough checks for one round trip, plus two batches: the backend runs one while this process answers the
/// last and gathers the next.
pub(super) fn initial_size(round_trip: Duration) -> usize {
    let on_the_way = round_trip.as_micros() / ASSUMED_MICROS_PER_CHECK;
    (2 * MAX_BATCH + on_the_way as usize).min(MAX_SIZE)
}

impl SendCap {
    pub(super) fn new(deadline: Duration, round_trip: Duration, is_serial: bool) -> Self {
        let mut cap = Self {
            deadline,
            is_serial,
            previous_round_trip: round_trip,
            size: 0,
            bare_round_trip: round_trip,
            latest_round_trip: round_trip,
            late_since: None,
            learned_at: Instant::now(),
            cut_at: None,
        };
        cap.set_bare_round_trip(round_trip);
        cap.size = initial_size(cap.bare_round_trip);
        cap
    }

    /// Starts again from a probe's round trip.
    pub(super) fn restart(&mut self, round_trip: Duration) {
        let Self { size, cut_at, .. } = *self;
        *self = Self { size, cut_at, ..Self::new(self.deadline, round_trip, self.is_serial) };
        self.restore(Instant::now());
    }

    /// Undoes the cuts of an overload that is over, so that the next burst need not wait for the cap to grow.
    fn restore(&mut self, now: Instant) {
        if self.cut_at.is_none_or(|cut_at| now >= cut_at + CAUTION) {
            self.size = self.size.max(initial_size(self.bare_round_trip));
        }
    }

    /// Some time is always left spare, so that something is sent and a better time can be seen.
    fn set_bare_round_trip(&mut self, round_trip: Duration) {
        self.bare_round_trip = round_trip.min(self.deadline * 9 / 10);
    }

    pub(super) fn batch_size(&self) -> usize {
        match self.is_serial {
            true => self.size.min(MAX_SERIAL_BATCH),
            false => (self.size / 2).clamp(MIN_SIZE, MAX_BATCH),
        }
    }

    pub(super) fn has_room(&self, unanswered: usize) -> bool {
        if self.is_serial { unanswered == 0 } else { unanswered + self.batch_size() <= self.size }
    }

    /// How long after one call a batch that is not full may follow it. `None` if a reply will come
    /// sooner than a timer could.
    pub(super) fn call_spacing(&self) -> Option<Duration> {
        let spacing = (self.latest_round_trip / SMALL_CALLS_AT_ONCE).min(self.spare_time() / 8);
        (self.latest_round_trip >= 2 * TIMER_TICK).then_some(spacing)
    }

    pub(super) fn bare_round_trip(&self) -> Duration {
        self.bare_round_trip
    }

    pub(super) fn spare_time(&self) -> Duration {
        self.deadline - self.bare_round_trip
    }

    /// A decision that has waited for longer than this would be answered too late.
    pub(super) fn longest_wait(&self, unanswered: usize, now: Instant) -> Duration {
        // Slow replies from before a quiet spell are no reason to shed what comes after it.
        if unanswered == 0 && now > self.learned_at + 2 * self.deadline {
            return self.deadline;
        }
        let is_idle = unanswered == 0 && !self.is_serial;
        let expected = if is_idle { self.bare_round_trip } else { self.latest_round_trip };
        let spare = self.spare_time();
        // One slow reply does not shed what has only just come.
        self.deadline.saturating_sub(expected + spare / 4).max(spare / 4)
    }

    pub(super) fn learn(&mut self, sample: Sample, now: Instant) {
        self.learned_at = now;
        if self.is_serial {
            self.learn_serial(sample, now)
        } else {
            self.learn_pipelined(sample, now)
        }
    }

    /// These checks have had no reply within the deadline. The next go out before a reply can show why, so
    /// the cap is cut now.
    pub(super) fn give_up_on(&mut self, checks: usize, now: Instant) {
        let smaller = (checks / 4).max(MIN_SIZE);
        if checks > MIN_SIZE && smaller < self.size {
            (self.size, self.cut_at) = (smaller, Some(now));
        }
    }

    /// Whether a call that was `sent` then may have been late only because the cap was too large.
    pub(super) fn has_been_cut_since(&self, sent: Instant) -> bool {
        self.cut_at.is_some_and(|cut_at| cut_at > sent)
    }

    /// A serial backend's reply takes as long as its own batch did, which shows how large the next may be.
    /// A full batch that is answered promptly doubles the cap, so a pause costs only a few small batches.
    fn learn_serial(&mut self, Sample { round_trip, checks, demand, .. }: Sample, now: Instant) {
        // It takes two slow replies to show that the next will be slow too.
        self.latest_round_trip = round_trip.min(self.previous_round_trip);
        self.previous_round_trip = round_trip;
        if self.latest_round_trip < self.bare_round_trip || checks <= MIN_SIZE {
            self.set_bare_round_trip(self.latest_round_trip);
        }
        let (lateness, spare) =
            (round_trip.saturating_sub(self.bare_round_trip), self.spare_time());
        if demand <= MIN_SIZE {
            self.restore(now);
        } else if lateness < spare / 6 && checks >= self.size {
            self.size = (2 * self.size).min(MAX_SERIAL_BATCH);
        } else if checks > MIN_SIZE {
            // A batch that was too slow is cut further, so that the next is not at the edge again.
            let time = if lateness > spare / 3 { spare / 4 } else { spare / 3 };
            let done_in_time = checks as f64 * time.div_duration_f64(lateness);
            self.size = self.size.min(done_in_time as usize).max(MIN_SIZE);
        }
    }

    fn learn_pipelined(
        &mut self,
        Sample { round_trip, checks, ahead, demand }: Sample,
        now: Instant,
    ) {
        // A slow reply shows that the backend has moved further away only if the call was small and
        // nothing was ahead of it.
        if round_trip < self.bare_round_trip || (ahead == 0 && checks <= MIN_SIZE) {
            self.set_bare_round_trip(round_trip);
        }
        let lateness = round_trip.saturating_sub(self.bare_round_trip);
        self.late_since =
            (lateness > self.spare_time() / 4).then(|| self.late_since.unwrap_or(now));
        // A pause on either side makes many replies late at one instant, and says nothing of the next.
        if self.late_since.is_some_and(|since| now - since < self.spare_time() / 4) {
            return;
        }
        self.latest_round_trip = round_trip;
        if self.late_since.is_some() {
            let wanted = self.bare_round_trip + self.spare_time() / 5;
            let done_in_time = (ahead + checks) as f64 * wanted.div_duration_f64(round_trip);
            self.size = self.size.min(done_in_time as usize).max(MIN_SIZE);
        } else if ahead == 0 && demand <= MIN_SIZE {
            self.restore(now);
        } else if lateness < self.spare_time() / 8 && !self.has_room(demand) {
            self.size = (self.size + checks).min(MAX_SIZE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_leaves_the_cap_alone_and_lasting_lateness_cuts_it() {
        let (millis, start) = (Duration::from_millis, Instant::now());
        let mut cap = SendCap::new(millis(200), millis(150), false);
        let late = || Sample { round_trip: millis(180), checks: 1, ahead: 179, demand: 180 };
        let prompt = Sample { round_trip: millis(150), ..late() };

        (0..5).for_each(|_| cap.learn(late(), start));
        cap.learn(prompt, start + millis(10));
        cap.learn(late(), start + millis(20));
        assert_eq!(cap.size, initial_size(millis(150)));
        assert_eq!(cap.longest_wait(1, cap.learned_at), cap.longest_wait(0, cap.learned_at));

        cap.learn(late(), start + millis(40));
        assert!((159..=160).contains(&cap.size), "{} of the 160 done in 160 ms", cap.size);
    }

    #[test]
    fn a_serial_batch_grows_only_when_full_and_is_cut_to_what_was_done_in_time() {
        let (millis, now) = (Duration::from_millis, Instant::now());
        let mut cap = SendCap::new(millis(200), Duration::ZERO, true);
        let mut after = |time, checks| {
            cap.learn(Sample { round_trip: millis(time), checks, ahead: 0, demand: 5_000 }, now);
            cap.batch_size()
        };
        assert_eq!([after(1, 100), after(2, 256), after(400, 512)], [256, 512, 64]);
    }

    #[test]
    fn for_a_while_neither_a_probe_nor_a_lull_brings_back_a_cap_that_failed() {
        let (millis, now) = (Duration::from_millis, Instant::now());
        let lull = || Sample { round_trip: millis(0), checks: 1, ahead: 0, demand: 1 };
        for is_serial in [false, true] {
            let mut cap = SendCap::new(millis(200), Duration::ZERO, is_serial);
            cap.give_up_on(120, now);
            cap.restart(Duration::ZERO);
            cap.learn(lull(), now + CAUTION / 2);
            assert_eq!(cap.size, 30);
            cap.learn(lull(), now + CAUTION);
            assert_eq!(cap.size, initial_size(Duration::ZERO));
        }
    }

    /// A batch closes with a whole request, so it can be larger than the least cap.
    #[test]
    fn a_call_that_is_late_under_the_least_cap_has_no_excuse() {
        let (deadline, start) = (Duration::from_millis(200), Instant::now());
        let mut cap = SendCap::new(deadline, Duration::ZERO, true);
        let excuses = [start, start + deadline].map(|sent| {
            cap.give_up_on(MIN_SIZE + 2, sent + deadline);
            cap.has_been_cut_since(sent)
        });
        assert_eq!(excuses, [true, false]);
    }

    #[test]
    fn a_serial_batch_is_cut_before_one_is_too_slow_and_as_soon_as_one_is_given_up() {
        let (millis, now) = (Duration::from_millis, Instant::now());
        let mut cap = SendCap::new(millis(300), Duration::ZERO, true);
        cap.learn(Sample { round_trip: millis(50), checks: 40, ahead: 0, demand: 240 }, now);
        assert_eq!(cap.batch_size(), 80);
        cap.give_up_on(80, now);
        assert_eq!(cap.batch_size(), 20);
    }
}
