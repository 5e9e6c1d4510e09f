//! From a decision to an HTTP or gRPC reply.

mod convert;
mod grpc;
mod headers;
mod lists;
mod problem;
mod refusal;
mod renderer;
mod status;
mod style;

use bytes::Bytes;
pub(crate) use convert::Reported;
pub(crate) use grpc::timeout as grpc_timeout;
pub(crate) use headers::QuotaHeaders;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Response};
pub(crate) use refusal::Cause;
pub use refusal::Refusal;
pub(crate) use renderer::Renderer;
pub use status::ResponseStatus;
pub use style::HeaderStyle;

use crate::clock::{Micros, SECOND};

/// Rounded up, so that a client which obeys it is not too early.
fn retry_seconds(wait: Micros) -> u64 {
    wait.div_ceil(SECOND).max(1)
}

/// Most limits and remainders are small. Their digits are in a table, and need no allocation.
#[inline]
fn number(value: u64) -> HeaderValue {
    const DIGITS: usize = 4;
    const TABLED: usize = 10_usize.pow(DIGITS as u32);
    static BYTES: [u8; TABLED * DIGITS] = {
        let (mut bytes, mut at) = ([0; TABLED * DIGITS], 0);
        while at < TABLED * DIGITS {
            let place = 10_usize.pow((DIGITS - 1 - at % DIGITS) as u32);
            bytes[at] = b'0' + (at / DIGITS / place % 10) as u8;
            at += 1;
        }
        bytes
    };
    static PADDED: &str = match str::from_utf8(&BYTES) {
        Ok(padded) => padded,
        Err(_) => unreachable!(),
    };
    if value >= TABLED as u64 {
        return text(itoa::Buffer::new().format(value));
    }
    let (end, length) = ((value as usize + 1) * DIGITS, value.max(1).ilog10() as usize + 1);
    HeaderValue::from_static(&PADDED[end - length..end])
}

/// Only for the crate's own words, digits and limit names, all of which a header can hold.
fn text(value: &str) -> HeaderValue {
    HeaderValue::from_str(value).unwrap_or(const { HeaderValue::from_static("") })
}

/// Room for the headers that a refusal gets, so that the map is allocated once.
fn with_content_type(body: Bytes, content_type: HeaderValue) -> Response<Bytes> {
    let mut response = Response::new(body);
    *response.headers_mut() = HeaderMap::with_capacity(8);
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}

#[cfg(test)]
mod tests {
    #[test]
    fn numbers_are_the_same_inside_the_table_and_past_it() {
        for value in (0..10_100).chain([u64::MAX]) {
            assert_eq!(super::number(value), value.to_string());
        }
    }
}
