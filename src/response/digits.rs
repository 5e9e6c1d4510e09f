//! Numbers as header values. Allocating one costs as much as a check, so the common ones are kept.

use std::sync::OnceLock;

use http::HeaderValue;

/// Most limits and remainders are small. Their digits are in a table.
#[inline]
pub(super) fn number(value: u64) -> HeaderValue {
    const DIGITS: usize = 4;
    const TABLED: usize = 10_usize.pow(DIGITS as u32);
    static BYTES: [u8; TABLED * DIGITS] = {
        let (mut bytes, mut at) = ([0; TABLED * DIGITS], 0);
        while at < TABLED * DIGITS {
            let power = 10_usize.pow((DIGITS - 1 - at % DIGITS) as u32);
            bytes[at] = b'0' + (at / DIGITS / power % 10) as u8;
            at += 1;
        }
        bytes
    };
    static PADDED: &str = match str::from_utf8(&BYTES) {
        Ok(padded) => padded,
        Err(_) => unreachable!(),
    };
    if value >= TABLED as u64 {
        return value.into();
    }
    let (end, length) = ((value as usize + 1) * DIGITS, value.max(1).ilog10() as usize + 1);
    HeaderValue::from_static(&PADDED[end - length..end])
}

/// A service has few distinct limits, so the first to land in each of a few cells is kept there.
pub(super) fn limit(value: u64) -> HeaderValue {
    /// A prime, so that round numbers spread out.
    const CELLS: usize = 61;
    static KEPT: [OnceLock<(u64, HeaderValue)>; CELLS] = [const { OnceLock::new() }; CELLS];
    // Cloning a static value counts no references.
    let keep = || (value, HeaderValue::from_static(value.to_string().leak()));
    match KEPT[(value % CELLS as u64) as usize].get_or_init(keep) {
        (kept, digits) if *kept == value => digits.clone(),
        _ => number(value),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn numbers_are_the_same_whether_or_not_they_are_kept() {
        for value in (0..10_100).chain([u64::MAX]) {
            assert_eq!(super::number(value), value.to_string());
            assert_eq!(super::limit(value), value.to_string());
        }
    }
}
