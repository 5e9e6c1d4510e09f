//! The script's reply, as answers.
//!
//! It is one string: the time, a byte that says whether anything was written, and then for each
//! step a byte that says whether it fitted and the counter as it then stood. A counter is its stored
//! value, or for a log a summary. For a repeated demand it is the counter as it stood before, and a
//! u16 that says how many fitted.

use bytes::Buf;

use super::job::Job;
use crate::algorithm::{Counter, FixedWindow, SlidingLog, SlidingWindow, State, TokenBucket};
use crate::backend::Answer;
use crate::decision::Reading;
use crate::limit::Demand;
use crate::quota::{Algorithm, MAX_USED, Quota};

/// The bound that `lua/prelude.lua` keeps numbers under.
const EXACT: u64 = 1 << 52;

pub(super) struct Reply {
    pub(super) has_written: bool,
    /// One for each job.
    pub(super) answers: Vec<Answer>,
}

/// `None` if the bytes are not a reply to these jobs.
pub(super) fn parse(mut bytes: &[u8], jobs: &[Job]) -> Option<Reply> {
    let bytes = &mut bytes;
    let now = number(bytes, EXACT)?;
    let has_written = bytes.try_get_u8().ok()? == 1;
    let mut answers = Vec::with_capacity(jobs.len());
    for run in jobs.chunk_by(Job::is_repeated_by) {
        if let [job] = run {
            let readings = job.steps.iter().map(|step| reading(bytes, &step.demand, now));
            answers.push(Answer { now, readings: readings.collect::<Option<_>>()? });
        } else {
            let readings = replayed(bytes, &run[0].steps[0].demand, now)?.take(run.len());
            answers.extend(readings.map(|reading| Answer { now, readings: [reading].into() }));
        }
    }
    bytes.is_empty().then_some(Reply { has_written, answers })
}

fn reading(bytes: &mut &[u8], demand: &Demand, now: u64) -> Option<Reading> {
    let (fits, counter) = verdict_and_counter(bytes, &demand.quota)?;
    Some(counter.read(demand, fits, now))
}

fn replayed<'a>(
    bytes: &mut &[u8],
    demand: &'a Demand,
    now: u64,
) -> Option<impl Iterator<Item = Reading> + use<'a>> {
    let (_, mut counter) = verdict_and_counter(bytes, &demand.quota)?;
    let fitted = usize::from(bytes.try_get_u16_le().ok()?);
    Some((0..).map(move |index| {
        let fits = index < fitted;
        counter.apply(demand, fits, fits, now);
        counter.read(demand, fits, now)
    }))
}

fn verdict_and_counter(bytes: &mut &[u8], quota: &Quota) -> Option<(bool, Counter)> {
    let fits = bytes.try_get_u8().ok()? == 1;
    let generation = bytes.try_get_u32_le().ok()?;
    let written = number(bytes, EXACT)?;
    let locked_until = number(bytes, 2 * EXACT)?;
    Some((fits, Counter { generation, written, locked_until, state: state(bytes, quota)? }))
}

fn state(bytes: &mut &[u8], quota: &Quota) -> Option<State> {
    let mut next = |at_most| number(bytes, at_most);
    Some(match quota.algorithm {
        Algorithm::TokenBucket => {
            let (units, fraction) = (next(MAX_USED)?, next(quota.period - 1)?);
            let level = u128::from(units) * u128::from(quota.period) + u128::from(fraction);
            let limit = next(MAX_USED).filter(|&limit| limit > 0 || level == 0)?;
            State::TokenBucket(TokenBucket::new(level, limit, next(EXACT)?))
        }
        Algorithm::FixedWindow | Algorithm::AlignedWindow => {
            State::FixedWindow(FixedWindow { end: next(2 * EXACT)?, used: next(MAX_USED)? })
        }
        Algorithm::SlidingWindow => State::SlidingWindow(SlidingWindow {
            previous: next(MAX_USED)?,
            current: next(MAX_USED)?,
        }),
        // Two entries give the same answers to this demand as the whole log would.
        Algorithm::SlidingLog => {
            let (used, newest) = (next(EXACT)?, next(EXACT)?);
            let (blocking, left) = (next(EXACT)?, next(used)?);
            State::SlidingLog(Box::new(SlidingLog::of([(blocking, used - left), (newest, left)])))
        }
    })
}

fn number(bytes: &mut &[u8], at_most: u64) -> Option<u64> {
    let double = bytes.try_get_f64_le().ok()?;
    let whole = double as u64;
    (whole as f64 == double && whole <= at_most).then_some(whole)
}

/// Reads any bytes as the reply to a demand that their first bytes choose.
#[cfg(any(test, fuzzing))]
pub(crate) fn exercise_reply(bytes: &[u8]) -> Option<Reading> {
    let (&[algorithm, limit, period, need], mut bytes) = bytes.split_first_chunk()?;
    let period = std::time::Duration::from_millis(1 << (period % 35));
    let quota = Quota::new((1 << (limit % 52)) - 1, period).ok()?;
    let quota = quota.with_algorithm(Algorithm::ALL[usize::from(algorithm) % Algorithm::ALL.len()]);
    let demand = Demand::plain(quota, 1 << (need % 64), 1 << (need % 64));
    let now = number(&mut bytes, EXACT)?;
    if quota.algorithm != Algorithm::SlidingLog {
        replayed(&mut { bytes }, &demand, now).into_iter().flatten().take(3).for_each(drop);
    }
    reading(&mut bytes, &demand, now)
}

#[cfg(test)]
mod tests {
    use bytes::BufMut;

    use super::*;

    #[test]
    fn any_reply_is_read_or_refused_without_a_panic() {
        let mut rng = fastrand::Rng::with_seed(1);
        let odd =
            [f64::NAN, f64::INFINITY, -1.0, 0.5, 0.0, 0.0, 1.0, EXACT as f64, MAX_USED as f64];
        let number = |rng: &mut fastrand::Rng| match rng.u8(..4) {
            0 => odd[rng.usize(..odd.len())],
            _ => (rng.u64(..) >> rng.u32(13..64)) as f64,
        };
        let (mut read, mut refused) = (0, 0);
        for _ in 0..100_000 {
            let mut bytes = rng.u32(..).to_le_bytes().to_vec();
            bytes.put_f64_le(number(&mut rng));
            bytes.put_u8(rng.u8(..2));
            bytes.put_u32_le(rng.u32(..));
            (0..rng.u8(3..9)).for_each(|_| bytes.put_f64_le(number(&mut rng)));
            *if exercise_reply(&bytes).is_some() { &mut read } else { &mut refused } += 1;
        }
        assert!(read > 10_000 && refused > 10_000, "{read} read, {refused} refused");
    }

    #[test]
    fn a_reply_of_the_wrong_length_is_refused() {
        let jobs = [Job::probe("quota", Default::default())];
        let whole = [0; 9 + 1 + 52];
        assert!(parse(&whole, &jobs).is_some());
        assert!(parse(&[0; 9 + 1 + 53], &jobs).is_none());
        assert!((0..whole.len()).all(|length| parse(&whole[..length], &jobs).is_none()));
    }
}
