//! A stored value of any kind, and the parts that all kinds share.

use bytes::{Buf, BufMut};

use crate::clock::Micros;
use crate::counter::bytes::{EXACT, read_number};
use crate::counter::{Check, Counter, Status};

/// One counter, between being read and being written.
pub(crate) trait Value {
    fn fits(&self, check: &Check<'_>, now: Micros) -> bool;

    /// Carries the check out. `fits` is the verdict on it, and `admitted` that on its whole request.
    /// If that changes the value, it also returns the instant from which the value means nothing.
    fn apply(
        &mut self,
        check: &Check<'_>,
        fits: bool,
        admitted: bool,
        now: Micros,
    ) -> (Status, Option<Micros>);

    fn to_bytes(&self) -> Vec<u8>;
}

/// Reads the 20 bytes with which every value begins.
pub(super) fn read_header(bytes: &mut &[u8]) -> Option<Counter<()>> {
    let generation = bytes.try_get_u32_le().ok()?;
    let (written, locked_until) = (read_number(bytes, EXACT)?, read_number(bytes, EXACT * 3 / 2)?);
    Some(Counter { generation, written, locked_until, usage: () })
}

pub(super) fn header_bytes<U>(counter: &Counter<U>) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(64);
    bytes.put_u32_le(counter.generation);
    put_numbers(&mut bytes, [counter.written, counter.locked_until]);
    bytes
}

pub(super) fn put_numbers<const N: usize>(bytes: &mut Vec<u8>, numbers: [u64; N]) {
    numbers.into_iter().for_each(|number| bytes.put_f64_le(number as f64));
}
