//! Each algorithm's usage as one 128-bit number, whose high half is 0 under all but huge quotas.

use crate::clock::{HOUR, Micros, SECOND};
use crate::counter::{CalendarWindow, Chargeable, FixedWindow, SlidingWindow, TokenBucket};
use crate::quota::{Quota, Window};

/// What a slot keeps beside the packed number, and so need not be packed.
#[derive(Clone, Copy)]
pub(super) struct SlotFields<'a> {
    /// The quota of the last charge.
    pub(super) quota: &'a Quota,
    pub(super) written: Micros,
    /// A bucket's running total.
    pub(super) total: u64,
}

pub(super) trait Packed: Chargeable {
    fn unpack(number: u128, fields: SlotFields<'_>) -> Self;

    fn pack(&self, period: Micros, written: Micros) -> u128;

    /// What [`SlotFields::total`] must give back, while a receipt may need it.
    fn total(&self) -> u64 {
        0
    }
}

impl Packed for TokenBucket {
    fn unpack(level: u128, SlotFields { quota, total, .. }: SlotFields<'_>) -> Self {
        Self { level, limit: quota.limit, total }
    }

    fn pack(&self, _period: Micros, _written: Micros) -> u128 {
        self.level
    }

    fn total(&self) -> u64 {
        self.total
    }
}

/// The units used, and below them the time from the last write to the window's end.
impl Packed for FixedWindow {
    fn unpack(number: u128, SlotFields { quota, written, .. }: SlotFields<'_>) -> Self {
        let time_bits = bits_of(quota.period);
        let time_left = number as u64 & ((1 << time_bits) - 1);
        Self { end: written + time_left, used: (number >> time_bits) as u64 }
    }

    fn pack(&self, period: Micros, written: Micros) -> u128 {
        u128::from(self.used) << bits_of(period) | u128::from(self.end.saturating_sub(written))
    }
}

/// A period has under 64 bits. Saying so lets the compiler shift with one instruction.
fn bits_of(period: Micros) -> u32 {
    (u64::BITS - period.leading_zeros()) % u64::BITS
}

/// The low 32 bits of both counts in the low half, and their high 32 bits in the high half.
impl Packed for SlidingWindow {
    fn unpack(number: u128, _: SlotFields<'_>) -> Self {
        let quarter = |index: u32| u64::from((number >> (32 * index)) as u32);
        Self { previous: quarter(3) << 32 | quarter(1), current: quarter(2) << 32 | quarter(0) }
    }

    fn pack(&self, _period: Micros, _written: Micros) -> u128 {
        let apart = |count: u64| u128::from(count >> 32) << 64 | u128::from(count as u32);
        apart(self.previous) << 32 | apart(self.current)
    }
}

// The bits that each of a calendar's numbers has in the low half and in the high half. A window of
// whole hours, of up to a year, with under 33 million units used, needs only the low half.
const SECONDS_LEFT: Bits = Bits { low: 25, high: 8 };
const HOURS_LONG: Bits = Bits { low: 14, high: 8 };
const ODD_SECONDS_LONG: Bits = Bits { low: 0, high: 12 };
const USED: Bits = Bits { low: 25, high: 26 };

/// The time from the last write to the window's end, the window's length, and the units used.
impl Packed for CalendarWindow {
    fn unpack(number: u128, SlotFields { written, .. }: SlotFields<'_>) -> Self {
        let mut halves = Halves { low: number as u64, high: (number >> 64) as u64 };
        let end = (written / SECOND + halves.pop(SECONDS_LEFT)) * SECOND;
        let length = halves.pop(HOURS_LONG) * HOUR + halves.pop(ODD_SECONDS_LONG) * SECOND;
        Self { window: Window { start: end.saturating_sub(length), end }, used: halves.pop(USED) }
    }

    fn pack(&self, _period: Micros, written: Micros) -> u128 {
        let Window { start, end } = self.window;
        let mut halves = Halves { low: 0, high: 0 };
        halves.push(self.used, USED);
        halves.push((end - start) % HOUR / SECOND, ODD_SECONDS_LONG);
        halves.push((end - start) / HOUR, HOURS_LONG);
        halves.push((end / SECOND).saturating_sub(written / SECOND), SECONDS_LEFT);
        u128::from(halves.high) << 64 | u128::from(halves.low)
    }
}

struct Bits {
    low: u32,
    high: u32,
}

/// A stack of numbers, each with its low bits in one half and the rest in the other.
struct Halves {
    low: u64,
    high: u64,
}

impl Halves {
    fn push(&mut self, number: u64, bits: Bits) {
        self.low = self.low << bits.low | lowest(number, bits.low);
        self.high = self.high << bits.high | number >> bits.low;
    }

    fn pop(&mut self, bits: Bits) -> u64 {
        let number = lowest(self.high, bits.high) << bits.low | lowest(self.low, bits.low);
        (self.low, self.high) = (self.low >> bits.low, self.high >> bits.high);
        number
    }
}

fn lowest(number: u64, bits: u32) -> u64 {
    number & ((1 << bits) - 1)
}
