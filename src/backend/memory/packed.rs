//! Each algorithm's usage as one 128-bit number, whose high half is 0 under any usual quota.

use crate::clock::{HOUR, Micros, SECOND};
use crate::counter::{CalendarWindow, Chargeable, FixedWindow, SlidingWindow, TokenBucket};
use crate::quota::{Quota, Window};

/// What a slot keeps beside the packed number, and so need not be packed.
#[derive(Clone, Copy)]
pub(super) struct Beside<'a> {
    /// The quota of the last charge.
    pub(super) quota: &'a Quota,
    pub(super) written: Micros,
    /// A bucket's running total.
    pub(super) total: u64,
}

pub(super) trait Packed: Chargeable {
    fn unpack(number: u128, beside: Beside<'_>) -> Self;

    fn pack(&self, period: Micros, written: Micros) -> u128;

    /// What [`Beside::total`] must give back, while a receipt may need it.
    #[inline]
    fn total(&self) -> u64 {
        0
    }
}

impl Packed for TokenBucket {
    #[inline]
    fn unpack(level: u128, Beside { quota, total, .. }: Beside<'_>) -> Self {
        Self { level, limit: quota.limit, total }
    }

    #[inline]
    fn pack(&self, _period: Micros, _written: Micros) -> u128 {
        self.level
    }

    #[inline]
    fn total(&self) -> u64 {
        self.total
    }
}

/// The units used, and below them the time from the last write to the window's end.
impl Packed for FixedWindow {
    #[inline]
    fn unpack(number: u128, Beside { quota, written, .. }: Beside<'_>) -> Self {
        let time_bits = bits_of(quota.period);
        let time_left = number as u64 & ((1 << time_bits) - 1);
        Self { end: written + time_left, used: (number >> time_bits) as u64 }
    }

    #[inline]
    fn pack(&self, period: Micros, written: Micros) -> u128 {
        u128::from(self.used) << bits_of(period) | u128::from(self.end.saturating_sub(written))
    }
}

/// A period has under 64 bits. Saying so lets the compiler shift with one instruction.
#[inline]
fn bits_of(period: Micros) -> u32 {
    (u64::BITS - period.leading_zeros()) % u64::BITS
}

/// The low 32 bits of both counts in the low half, and their high 32 bits in the high half.
impl Packed for SlidingWindow {
    #[inline]
    fn unpack(number: u128, _: Beside<'_>) -> Self {
        let quarter = |index: u32| u64::from((number >> (32 * index)) as u32);
        Self { previous: quarter(3) << 32 | quarter(1), current: quarter(2) << 32 | quarter(0) }
    }

    #[inline]
    fn pack(&self, _period: Micros, _written: Micros) -> u128 {
        let apart = |count: u64| u128::from(count >> 32) << 64 | u128::from(count as u32);
        apart(self.previous) << 32 | apart(self.current)
    }
}

/// A calendar's four numbers, each as the bits that it has in the low half and in the high half. A
/// window of whole hours, of up to a year, with under 33 million units used, needs only the low half.
const CALENDAR_BITS: [(u32, u32); 4] = [
    (25, 8),  // The seconds from the last write to the window's end.
    (14, 8),  // The whole hours of its length.
    (0, 12),  // The seconds left over.
    (25, 26), // The units used.
];

impl Packed for CalendarWindow {
    #[inline]
    fn unpack(number: u128, Beside { written, .. }: Beside<'_>) -> Self {
        let (mut low, mut high) = (number as u64, (number >> 64) as u64);
        let [seconds_left, hours, seconds, used] = CALENDAR_BITS.map(|(low_bits, high_bits)| {
            take_bits(&mut low, low_bits) | take_bits(&mut high, high_bits) << low_bits
        });
        let end = (written / SECOND + seconds_left) * SECOND;
        let start = end.saturating_sub(hours * HOUR + seconds * SECOND);
        Self { window: Window { start, end }, used }
    }

    #[inline]
    fn pack(&self, _period: Micros, written: Micros) -> u128 {
        let Window { start, end } = self.window;
        let seconds_left = (end / SECOND).saturating_sub(written / SECOND);
        let numbers =
            [seconds_left, (end - start) / HOUR, (end - start) % HOUR / SECOND, self.used];
        let (mut low, mut high) = (0, 0);
        for (mut number, (low_bits, high_bits)) in numbers.into_iter().zip(CALENDAR_BITS).rev() {
            low = low << low_bits | take_bits(&mut number, low_bits);
            high = high << high_bits | number;
        }
        u128::from(high) << 64 | u128::from(low)
    }
}

/// Removes the lowest `count` bits, and returns them.
#[inline]
fn take_bits(number: &mut u64, count: u32) -> u64 {
    let bits = *number & ((1 << count) - 1);
    *number >>= count;
    bits
}
