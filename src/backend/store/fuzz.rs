//! Any bytes as a stored value, under every operation.

use std::time::Duration;

use super::checks;
use crate::counter::bytes::{EXACT, read_number};
use crate::counter::{Check, Lease, Op, Ticket};
use crate::limit::Limit;
use crate::quota::{Algorithm, Quota};

/// The first five bytes choose a quota, a cost and an order of operations, the next eight are the time,
/// and the rest is the value. Returns whether that was read as a counter in use.
///
/// It panics if an operation does, or if what is written is not read back as the same.
pub(crate) fn exercise_store(bytes: &[u8]) -> Option<bool> {
    let (&[algorithm, limit, period, cost, first_op], mut bytes) = bytes.split_first_chunk()?;
    let units = (1 << (limit % 52)) - 1;
    let quota = Quota::new(units, Duration::from_millis(1 << (period % 35))).ok()?;
    let quota = match Algorithm::RATES.get(usize::from(algorithm % 7)) {
        Some(&algorithm) => quota.with_algorithm(algorithm),
        None if algorithm % 7 == 5 => Quota::in_flight(units),
        None => Quota::per_month(units),
    };
    let limit = Limit::new("fuzz", quota).ok()?.lockout(Duration::from_secs((period % 2).into()));
    let (key, cost, now) =
        ("key".into(), 1 << (cost % 64), read_number(&mut bytes, EXACT - EXACT / 1_000)?);
    let lease = Lease { holder: 1, length: 1_000_000, epoch: 1, taken: 2, released: 1 };
    let check = |op| Check::new(&limit, &key, cost, op);
    let look = |bytes: &[u8]| {
        let (mut value, peek) = (checks::read(bytes, &quota, now), check(Op::Peek { need: cost }));
        let fits = value.fits(&peek, now);
        value.apply(&peek, fits, fits, now).0
    };

    let (mut value, before) = (checks::read(bytes, &quota, now), look(bytes));
    let ticket = Ticket { at: now.min(before.ticket().at), ..before.ticket() };
    let (refund, pause) = (Op::Refund { units: cost, ticket }, Op::Pause { length: 1 });
    let mut ops = [refund, Op::admit(cost, false), Op::charge(cost), Op::Renew, pause, Op::Reset];
    ops.rotate_left(usize::from(first_op % 6));
    for op in ops {
        let check = Check { lease: Some(&lease), ..check(op) };
        let fits = value.fits(&check, now);
        let (status, _) = value.apply(&check, fits, fits, now);
        std::hint::black_box((status.verdict(), status.remaining(), status.reset_after()));
        // Long logs are merged as they are written, and units in flight depend on the lease.
        if !quota.is_in_flight() && bytes.len() < 60_000 {
            assert_eq!(look(&value.to_bytes()).used(), status.used(), "after {op:?}");
        }
    }
    Some(before.used() > 0)
}

#[cfg(test)]
mod tests {
    use bytes::BufMut;

    use super::*;
    use crate::quota::MAX_USED;

    #[test]
    fn any_value_is_counted_or_replaced_without_a_panic() {
        let mut rng = fastrand::Rng::with_seed(1);
        let odd =
            [f64::NAN, f64::INFINITY, -1.0, 0.5, 0.0, 0.0, 1.0, EXACT as f64, MAX_USED as f64];
        let number = |rng: &mut fastrand::Rng| match rng.u8(..5) {
            0 => odd[rng.usize(..odd.len())],
            _ => (rng.u64(..) >> rng.u32(12..64)) as f64,
        };
        let mut in_use = [0; 7];
        for _ in 0..100_000 {
            let algorithm = rng.u8(..7);
            let mut bytes = [&[algorithm][..], &rng.u32(..).to_le_bytes()].concat();
            bytes.put_f64_le(number(&mut rng));
            bytes.put_u32_le(rng.u32(..));
            let numbers = match algorithm {
                5 => 7,
                6 => 5,
                _ => 2 * rng.u8(2..4),
            };
            (0..numbers).for_each(|_| bytes.put_f64_le(number(&mut rng)));
            bytes.extend((algorithm == 5).then(|| rng.u8(..3)));
            in_use[usize::from(algorithm)] += u32::from(exercise_store(&bytes) == Some(true));
        }
        assert!(in_use.iter().all(|&count| count > 50), "{in_use:?}");
    }
}
