//! The counters of a rate, as a store keeps them. Their arithmetic is that of `counter/`.

use super::value::{Value, header_bytes, put_numbers, read_header};
use crate::clock::Micros;
use crate::counter::bytes::{read_counter, read_number};
use crate::counter::{CalendarWindow, FixedWindow, SlidingLog, SlidingWindow, TokenBucket};
use crate::counter::{Chargeable, Check, Counter, Effect, Op, Status, Summary, Usage};
use crate::quota::{MAX_USED, Quota};

/// A log is read and written whole, so it is kept to 64 KiB.
const MAX_LOG_ENTRIES: usize = 4_096;

/// An algorithm's usage, as bytes.
pub(super) trait Stored: Chargeable + 'static {
    /// `None` unless the bytes are a whole value that could be real.
    fn read(bytes: &[u8], quota: &Quota) -> Option<Self>;

    /// Adds what follows the header.
    fn put(&self, bytes: &mut Vec<u8>, period: Micros);

    /// The instant from which it is as good as new, whatever plan is asked about.
    fn ends(counter: &Counter<Self>, quota: &Quota) -> Micros {
        let (usage, context) = (&counter.usage, counter.context(quota, counter.written));
        if usage.is_within(0, context) { 0 } else { usage.falls_to(0, context) }
    }
}

pub(super) struct Rate<U> {
    counter: Counter<U>,
    period: Micros,
}

impl<U: Stored> Rate<U> {
    pub(super) fn read(bytes: &[u8], quota: &Quota, now: Micros) -> Box<dyn Value> {
        let stored = || Some(read_header(&mut { bytes })?.with_usage(U::read(bytes, quota)?));
        let new = || Counter { generation: fastrand::u32(..), ..Counter::new(now) };
        Box::new(Self { counter: stored().unwrap_or_else(new), period: quota.period })
    }

    /// A copy of the counter without the excess that the check forgives. It replaces the counter only if the
    /// check changes it, or a later charge in the batch would store what a mere denial forgave.
    fn forgiven(&self, check: &Check<'_>) -> Option<Counter<U>> {
        check.forgiveness()?;
        let mut copy = self.counter.with_usage(U::read(&self.to_bytes(), check.quota())?);
        copy.forgive(check);
        Some(copy)
    }
}

impl<U: Stored> Value for Rate<U> {
    fn fits(&self, check: &Check<'_>, now: Micros) -> bool {
        self.forgiven(check).as_ref().unwrap_or(&self.counter).fits(check, now)
    }

    fn apply(
        &mut self,
        check: &Check<'_>,
        fits: bool,
        admitted: bool,
        now: Micros,
    ) -> (Status, Option<Micros>) {
        let (mut forgiven, mut status) = (self.forgiven(check), Status::unanswered(check));
        let counter = forgiven.as_mut().unwrap_or(&mut self.counter);
        let has_changed = counter.apply(check, fits, admitted, now) != Effect::None;
        if check.op == Op::Reset {
            counter.generation = fastrand::u32(..);
        }
        status.answer(fits, counter, now);
        let expires =
            has_changed.then(|| U::ends(counter, check.quota()).max(counter.locked_until));
        if let Some(forgiven) = forgiven.filter(|_| has_changed) {
            self.counter = forgiven;
        }
        (status, expires)
    }

    fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = header_bytes(&self.counter);
        self.counter.usage.put(&mut bytes, self.period);
        bytes
    }
}

/// Reads a value that is the same as in Redis.
fn read_whole(mut bytes: &[u8], quota: &Quota) -> Option<Counter<Summary>> {
    read_counter(&mut bytes, quota).filter(|_| bytes.is_empty())
}

impl Stored for TokenBucket {
    fn read(bytes: &[u8], quota: &Quota) -> Option<Self> {
        let Summary::TokenBucket(bucket) = read_whole(bytes, quota)?.usage else { return None };
        Some(bucket)
    }

    fn put(&self, bytes: &mut Vec<u8>, period: Micros) {
        let (level, period) = (self.level, u128::from(period));
        put_numbers(
            bytes,
            [(level / period) as u64, (level % period) as u64, self.limit, self.total],
        );
    }

    /// A bucket refills at least at the limit of its last charge.
    fn ends(counter: &Counter<Self>, quota: &Quota) -> Micros {
        let slowest = Quota::per(0, quota.period);
        let context = counter.context(&slowest, counter.written);
        if { counter.usage.level } == 0 { 0 } else { counter.usage.falls_to(0, context) }
    }
}

impl Stored for FixedWindow {
    fn read(bytes: &[u8], quota: &Quota) -> Option<Self> {
        let counter = read_whole(bytes, quota)?;
        let Summary::FixedWindow(window) = counter.usage else { return None };
        (window.end <= counter.written + quota.period).then_some(window)
    }

    fn put(&self, bytes: &mut Vec<u8>, _period: Micros) {
        put_numbers(bytes, [self.end, self.used]);
    }

    /// Even an unused window is kept, because a refund does not move it.
    fn ends(counter: &Counter<Self>, _quota: &Quota) -> Micros {
        counter.usage.end
    }
}

impl Stored for CalendarWindow {
    fn read(bytes: &[u8], quota: &Quota) -> Option<Self> {
        let counter = read_whole(bytes, quota)?;
        let Summary::Calendar(usage) = counter.usage else { return None };
        (usage.window.start <= counter.written).then_some(usage)
    }

    fn put(&self, bytes: &mut Vec<u8>, _period: Micros) {
        put_numbers(bytes, [self.window.start, self.window.end, self.used]);
    }

    fn ends(counter: &Counter<Self>, quota: &Quota) -> Micros {
        counter.usage.kept_until(quota)
    }
}

impl Stored for SlidingWindow {
    fn read(bytes: &[u8], quota: &Quota) -> Option<Self> {
        let Summary::SlidingWindow(window) = read_whole(bytes, quota)?.usage else { return None };
        Some(window)
    }

    fn put(&self, bytes: &mut Vec<u8>, _period: Micros) {
        put_numbers(bytes, [self.previous, self.current]);
    }
}

impl Stored for SlidingLog {
    fn read(mut bytes: &[u8], _quota: &Quota) -> Option<Self> {
        let written = read_header(&mut bytes)?.written;
        let (mut log, mut earliest, mut room) = (Self::default(), 0, MAX_USED);
        while !bytes.is_empty() {
            let at = read_number(&mut bytes, written).filter(|&at| at >= earliest)?;
            let units = read_number(&mut bytes, room).filter(|&units| units > 0)?;
            log.push(at, units);
            (earliest, room) = (at + 1, room - units);
        }
        Some(log)
    }

    /// In a log that is too long, the entries of each short stretch of time join the last of them.
    /// That can only delay an admission, and by no more than the stretch.
    fn put(&self, bytes: &mut Vec<u8>, period: Micros) {
        let is_too_long = self.len() > MAX_LOG_ENTRIES;
        let stretch = if is_too_long { period.div_ceil(MAX_LOG_ENTRIES as u64 / 2) } else { 1 };
        let entries: Vec<_> = self.entries().collect();
        for joined in entries.chunk_by(|(one, _), (next, _)| one / stretch == next / stretch) {
            let (at, _) = joined[joined.len() - 1];
            put_numbers(bytes, [at, joined.iter().map(|(_, units)| units).sum()]);
        }
    }
}
