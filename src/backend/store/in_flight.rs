//! A counter in flight, as a store keeps it: the twin of `lua/in_flight.lua`.

use bytes::{Buf, BufMut};

use super::value::{Value, header_bytes, put_numbers, read_header};
use crate::clock::Micros;
use crate::counter::bytes::{EXACT, read_number};
use crate::counter::{Check, Counter, InFlight, Lease, Op, Status, Summary};
use crate::quota::MAX_USED;

const ENTRY_BYTES: usize = 41;

/// An entry for each process whose lease is live.
pub(crate) struct Holders(Counter<Vec<Entry>>);

#[derive(Clone, Copy)]
struct Entry {
    holder: u64,
    /// When its lease runs out.
    end: Micros,
    epoch: u64,
    taken: u64,
    released: u64,
    was_reset: bool,
}

impl Entry {
    fn read(mut bytes: &[u8]) -> Option<Self> {
        let mut next = |at_most| read_number(&mut bytes, at_most);
        let (holder, end, epoch, taken) = (next(EXACT)?, next(EXACT)?, next(EXACT)?, next(EXACT)?);
        let released = next(taken)?;
        let was_reset = bytes.try_get_u8().ok().filter(|&flag| flag <= 1)? == 1;
        Some(Self { holder, end, epoch, taken, released, was_reset })
    }

    fn units(&self) -> u64 {
        self.taken - self.released
    }
}

impl Holders {
    /// A damaged entry is left out, as one that has run out is.
    pub(crate) fn read(mut bytes: &[u8], now: Micros) -> Self {
        let header = read_header(&mut bytes).filter(|_| bytes.len().is_multiple_of(ENTRY_BYTES));
        let Some(header) = header else {
            return Self(Counter {
                generation: 0,
                written: now,
                locked_until: 0,
                usage: Vec::new(),
            });
        };
        let at = now.max(header.written);
        let entries = bytes.chunks(ENTRY_BYTES).filter_map(Entry::read);
        let usage = entries.filter(|entry| entry.end > at).collect();
        Self(Counter { generation: 0, written: at, locked_until: header.locked_until, usage })
    }

    /// The holder's entry once its lease is merged in, and the units in use then.
    fn with_lease(&self, lease: &Lease) -> (Entry, u64) {
        let Lease { holder, epoch, taken, released, .. } = *lease;
        let own = match self.0.usage.iter().find(|entry| entry.holder == holder) {
            Some(&own) if epoch == own.epoch && !own.was_reset => {
                Entry { taken: taken.max(own.taken), released: released.max(own.released), ..own }
            }
            Some(&own) if epoch <= own.epoch => own,
            _ => Entry { holder, end: 0, epoch, taken, released, was_reset: false },
        };
        let others = self.0.usage.iter().filter(|entry| entry.holder != holder);
        (own, others.map(Entry::units).fold(own.units(), u64::saturating_add))
    }

    /// The entries stay, marked, or each holder's next lease would bring its units back.
    fn reset(&mut self) {
        self.0.locked_until = 0;
        for entry in &mut self.0.usage {
            (entry.taken, entry.released, entry.was_reset) = (0, 0, true);
        }
    }

    fn renew(&mut self, own: Entry, length: Micros) {
        self.0.usage.retain(|entry| entry.holder != own.holder);
        if length > 0 {
            self.0.usage.push(Entry { end: self.0.written + length, ..own });
        }
    }
}

impl Value for Holders {
    fn fits(&self, check: &Check<'_>, _now: Micros) -> bool {
        let (_, used) = self.with_lease(&check.lease.copied().unwrap_or_default());
        let (need, is_locked) = (check.op.need(), self.0.written < self.0.locked_until);
        need == 0 || (used.saturating_add(need) <= check.quota().capacity && !is_locked)
    }

    fn apply(
        &mut self,
        check: &Check<'_>,
        fits: bool,
        admitted: bool,
        now: Micros,
    ) -> (Status, Option<Micros>) {
        let (lease, at) = (check.lease.copied().unwrap_or_default(), self.0.written);
        let (own, mut used) = self.with_lease(&lease);
        let units = if fits && admitted { check.op.take().min(MAX_USED + 1) } else { 0 };
        let mut has_changed = true;
        match check.op {
            Op::Reset => {
                self.reset();
                used = 0;
            }
            Op::Pause { length } => self.0.locked_until = self.0.locked_until.max(at + length),
            _ if !fits && check.lockout() > 0 && at >= self.0.locked_until => {
                self.0.locked_until = at + check.lockout();
            }
            // A later epoch has counted the units of every check that was under way when it began.
            op if (op == Op::Renew || units > 0) && lease.epoch == own.epoch => {
                self.renew(Entry { taken: own.taken.saturating_add(units), ..own }, lease.length);
                used = used.saturating_add(units);
            }
            _ => has_changed = false,
        }
        let (used, has_taken, was_reset) = (used.min(MAX_USED), units > 0, own.was_reset);
        let usage = InFlight { used, has_taken, was_reset, ..InFlight::default() };
        let status = Status::new(check, fits, self.0.with_usage(Summary::InFlight(usage)), now);
        let ends =
            || self.0.usage.iter().map(|entry| entry.end).fold(self.0.locked_until, u64::max);
        (status, has_changed.then(ends))
    }

    fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = header_bytes(&self.0);
        for &Entry { holder, end, epoch, taken, released, was_reset } in &self.0.usage {
            put_numbers(&mut bytes, [holder, end, epoch, taken, released]);
            bytes.put_u8(was_reset.into());
        }
        bytes
    }
}
