//! A request whose counters cannot share a call to the backend.
//!
//! Its parts are charged in rule order, and given back if one is denied. That never admits too many,
//! but a concurrent request may be refused until the refunds land.

use std::time::Duration;

use futures_util::future::join_all;

use crate::backend::remote::answer::{is_refused, refund};
use crate::backend::remote::{Answers, Failure};
use crate::clock::Instant;
use crate::counter::{Check, Checks};
use crate::identity::Fingerprint;

/// What the counters of one call must have in common.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "redis"), allow(dead_code, reason = "only Redis has shards"))]
pub(crate) enum Sharing {
    /// Their key, and so their hash tag.
    Key,
    Counter,
}

impl Sharing {
    pub(crate) fn of(self, check: &Check<'_>) -> Fingerprint {
        match self {
            Self::Key => check.key.fingerprint(),
            Self::Counter => check.counter(),
        }
    }

    pub(crate) fn holds_for(self, checks: &[Check<'_>]) -> bool {
        checks.windows(2).all(|pair| self.of(&pair[0]) == self.of(&pair[1]))
    }
}

/// The time that there is for asking one part after another.
#[derive(Clone, Copy)]
pub(crate) struct Schedule {
    pub(crate) round_trip: Duration,
    pub(crate) finish_by: Instant,
}

impl Schedule {
    /// One part at a time is best, because a denial then touches no later key. Far from the backend that
    /// would take too long, so as many go together as must.
    fn next_wave(self, parts_left: usize) -> usize {
        let time_left = self.finish_by.saturating_duration_since(Instant::now());
        let rounds_left = time_left.as_micros() / self.round_trip.as_micros().max(1);
        parts_left.div_ceil(rounds_left.clamp(1, parts_left as u128) as usize)
    }
}

/// `ask` carries out one part, or one refund. After a denial the later parts are still judged, though
/// not charged, so that the wait is the longest of all.
pub(crate) async fn decide<'a, F: Future<Output = Answers>>(
    checks: &[Check<'a>],
    sharing: Sharing,
    schedule: Schedule,
    ask: impl Fn(Checks<'a>) -> F,
) -> Answers {
    let (mut asked, mut answers) = (checks.to_vec(), Failure::SHED.for_each_of(checks.len()));
    let parts = parts(checks, sharing);
    let mut waiting = &parts[..];
    while !waiting.is_empty() {
        let wave;
        (wave, waiting) = waiting.split_at(schedule.next_wave(waiting.len()));
        if is_refused(&answers) {
            wave.iter().flatten().for_each(|&index| asked[index] = asked[index].taking_nothing());
        }
        let calls: Vec<_> =
            wave.iter().map(|part| ask(part.iter().map(|&index| asked[index]).collect())).collect();
        for (part, part_answers) in wave.iter().zip(join_all(calls).await) {
            let has_taken = !is_refused(&part_answers);
            for (&index, answer) in part.iter().zip(part_answers) {
                answers[index] = answer;
                if !has_taken {
                    asked[index] = asked[index].taking_nothing();
                }
            }
        }
    }
    if is_refused(&answers) {
        let refunds = asked.iter().zip(&answers).enumerate();
        let (indices, calls): (Vec<_>, Vec<_>) = refunds
            .filter_map(|(index, (&check, answer))| Some((index, refund(check, answer)?)))
            .map(|(index, refund)| (index, ask([refund].into_iter().collect())))
            .unzip();
        for (index, mut refunded) in indices.into_iter().zip(join_all(calls).await) {
            if let Some(Ok(status)) = refunded.pop() {
                answers[index] = Ok(status);
            }
        }
    }
    answers
}

/// The indices of each part's checks, in order of first use. Parts with only shadow limits come last,
/// so that their shard cannot spend an enforced limit's time.
fn parts(checks: &[Check<'_>], sharing: Sharing) -> Vec<Vec<usize>> {
    let mut parts: Vec<Vec<usize>> = Vec::new();
    for (index, check) in checks.iter().enumerate() {
        match parts.iter_mut().find(|part| sharing.holds_for(&[checks[part[0]], *check])) {
            Some(part) => part.push(index),
            None => parts.push(vec![index]),
        }
    }
    parts.sort_by_key(|part| part.iter().all(|&index| checks[index].limit.shadow));
    parts
}
