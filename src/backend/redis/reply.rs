//! The script's reply, as answers.
//!
//! It is one string: the time, a byte that says whether anything was written, and then for each
//! check a byte that says whether it fitted and the counter as it then stood. A counter is its stored
//! value, or for a log or a quota in flight a summary. For a run of equal checks it is the counter as it stood before, and a
//! u16 that says how many fitted.

use bytes::Buf;

use super::group::Group;
use crate::counter::bytes::{EXACT, read_counter, read_number};
use crate::counter::{Check, Counter, Status, Summary};

pub(super) struct Output {
    pub(super) has_written: bool,
    /// One for each group.
    pub(super) answers: Vec<smallvec::SmallVec<[Status; 1]>>,
}

/// `None` if the bytes are not a reply to these groups.
pub(super) fn parse(mut bytes: &[u8], groups: &[Group]) -> Option<Output> {
    let bytes = &mut bytes;
    let now = read_number(bytes, EXACT)?;
    let has_written = bytes.try_get_u8().ok()? == 1;
    let mut answers = Vec::with_capacity(groups.len());
    for run in groups.chunk_by(Group::is_repeated_by) {
        if let [group] = run {
            let statuses =
                group.steps.iter().map(|step| status(bytes, &step.check.as_check(), now));
            answers.push(statuses.collect::<Option<_>>()?);
        } else {
            let (mut counter, fitted) = start_of_run(bytes, &run[0].steps[0].check.as_check())?;
            for (index, group) in run.iter().enumerate() {
                let check = group.steps[0].check.as_check();
                answers.push([counter.replay(&check, index < fitted, now)].into());
            }
        }
    }
    bytes.is_empty().then_some(Output { has_written, answers })
}

fn status(bytes: &mut &[u8], check: &Check<'_>, now: u64) -> Option<Status> {
    let fits = bytes.try_get_u8().ok()? == 1;
    Some(Status::new(check, fits, read_counter(bytes, check.quota())?, now))
}

/// The counter before a run of equal checks, and how many of them fitted.
fn start_of_run(bytes: &mut &[u8], check: &Check<'_>) -> Option<(Counter<Summary>, usize)> {
    bytes.try_get_u8().ok()?;
    Some((read_counter(bytes, check.quota())?, bytes.try_get_u16_le().ok()?.into()))
}

/// Reads any bytes as the reply to a check that their first bytes choose, and then all that the
/// status can tell.
#[cfg(any(test, fuzzing))]
pub(crate) fn exercise_reply(bytes: &[u8]) -> Option<impl Sized> {
    use crate::quota::{Algorithm, Quota};

    let (&[algorithm, limit, period, need], mut bytes) = bytes.split_first_chunk()?;
    let period = std::time::Duration::from_millis(1 << (period % 35));
    let quota = Quota::new((1 << (limit % 52)) - 1, period).ok()?;
    let quota = match Algorithm::RATES.get(usize::from(algorithm) % (Algorithm::RATES.len() + 1)) {
        Some(&algorithm) => quota.with_algorithm(algorithm),
        None => Quota::per_month(quota.limit),
    };
    let (limit, key) = (crate::limit::Limit::new("fuzz", quota).ok()?, "key".into());
    let cost = 1 << (need % 64);
    let check = Check::new(&limit, &key, cost, crate::counter::Op::admit(cost, false));
    let now = read_number(&mut bytes, EXACT)?;
    let tell = |status: Status| (status.verdict(), status.remaining(), status.reset_after());
    if let Some((mut counter, fitted)) = start_of_run(&mut { bytes }, &check) {
        for index in 0..3 {
            tell(counter.replay(&check, index < fitted, now));
        }
    }
    status(&mut bytes, &check, now).map(tell)
}

#[cfg(test)]
mod tests {
    use bytes::BufMut;

    use super::*;
    use crate::quota::MAX_USED;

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
        let groups = [Group::probe("quota", Default::default())];
        let whole = [0; 9 + 1 + 52];
        assert!(parse(&whole, &groups).is_some());
        assert!(parse(&[0; 9 + 1 + 53], &groups).is_none());
        assert!((0..whole.len()).all(|length| parse(&whole[..length], &groups).is_none()));
    }
}
