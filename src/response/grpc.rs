//! gRPC's headers, and a refusal as its status.

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, header::CONTENT_TYPE};

use super::{Cause, Refusal, number, text, with_content_type};
use crate::clock::{HOUR, MILLISECOND, MINUTE, Micros, SECOND};

pub(super) const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const DETAILS: HeaderName = HeaderName::from_static("grpc-status-details-bin");
pub(super) const PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");
const TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

const INVALID_ARGUMENT: u64 = 3;
const RESOURCE_EXHAUSTED: u64 = 8;
const INTERNAL: u64 = 13;
const UNAVAILABLE: u64 = 14;

const GRPC: &str = "application/grpc";

/// No codec that a client really names is longer.
const MAX_CODEC_BYTES: usize = 32;

/// One of the gRPC content types.
#[derive(Clone, Copy)]
pub(super) struct ContentType<'a> {
    base: &'static str,
    /// What follows a plus sign, which is still the client's text.
    codec: Option<&'a [u8]>,
}

impl<'a> ContentType<'a> {
    #[cfg(feature = "tonic")]
    pub(super) const PLAIN: Self = Self { base: GRPC, codec: None };

    pub(super) fn of(headers: &'a HeaderMap) -> Option<Self> {
        let declared = headers.get(CONTENT_TYPE)?.as_bytes().split(|&byte| byte == b';').next()?;
        let mut parts = declared.splitn(2, |&byte| byte == b'+').map(<[u8]>::trim_ascii);
        let (base, codec) = (parts.next()?, parts.next());
        let known = [GRPC, "application/grpc-web", "application/grpc-web-text"];
        let base = known.into_iter().find(|known| base.eq_ignore_ascii_case(known.as_bytes()))?;
        Some(Self { base, codec })
    }

    /// Some clients read a reply in another codec than their request's as an internal error.
    fn for_reply(self) -> HeaderValue {
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
        let is_name = |codec: &&[u8]| {
            (1..=MAX_CODEC_BYTES).contains(&codec.len()) && codec.iter().all(is_plain)
        };
        match self.codec.filter(is_name) {
            Some(codec) => {
                text(&format!("{}+{}", self.base, codec.to_ascii_lowercase().escape_ascii()))
            }
            None => HeaderValue::from_static(self.base),
        }
    }
}

pub(crate) fn is_grpc(headers: &HeaderMap) -> bool {
    ContentType::of(headers).is_some()
}

/// How long a gRPC client will wait for its answer, if it says. A time-out of 0 is read as a microsecond,
/// since a request that may not wait at all would pass the queue.
///
/// It is never 0, since a request that may not wait at all would pass those who do.
pub(crate) fn timeout(headers: &HeaderMap) -> Option<Micros> {
    ContentType::of(headers)?;
    let text = headers.get(TIMEOUT)?.to_str().ok()?.trim();
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let count: u64 = count.parse().ok()?;
    let unit = match unit {
        "H" => HOUR,
        "M" => MINUTE,
        "S" => SECOND,
        "m" => MILLISECOND,
        "u" => 1,
        "n" => return Some((count / 1_000).max(1)),
        _ => return None,
    };
    Some(count.saturating_mul(unit).max(1))
}

/// Writes it in the finest unit that fits the header's eight digits, rounded down.
pub(crate) fn set_timeout(headers: &mut HeaderMap, timeout: Micros) {
    const LARGEST: u64 = 99_999_999;
    let units = [(1, 'u'), (MILLISECOND, 'm'), (SECOND, 'S'), (MINUTE, 'M'), (HOUR, 'H')];
    let mut counts = units.into_iter().map(|(length, unit)| (timeout / length, unit));
    let (count, unit) = counts.find(|&(count, _)| count <= LARGEST).unwrap_or((LARGEST, 'H'));
    headers.insert(TIMEOUT, text(&format!("{count}{unit}")));
}

/// The body is empty, so that hyper sends one HEADERS frame that ends the stream.
pub(super) fn trailers_only(refusal: &Refusal, content_type: ContentType<'_>) -> Response<Bytes> {
    let mut response = with_content_type(Bytes::new(), content_type.for_reply());
    let headers = response.headers_mut();
    let code = match &refusal.0 {
        Cause::Denied(denial) if denial.is_unavailable() => UNAVAILABLE,
        Cause::Denied(_) => RESOURCE_EXHAUSTED,
        Cause::MissingKey(_) => INVALID_ARGUMENT,
        Cause::NoPeer => INTERNAL,
    };
    let message = refusal.to_string();
    headers.insert(STATUS, number(code));
    headers.insert(MESSAGE, text(&message));

    let Some(denial) = refusal.denial() else { return response };
    match denial.decision().worst().wait() {
        Some(wait) => {
            let millis = wait.div_ceil(MILLISECOND).clamp(1, i32::MAX as u64);
            headers.insert(PUSHBACK, number(millis));
            headers.insert(DETAILS, text(&STANDARD_NO_PAD.encode(details(code, &message, wait))));
        }
        None => drop(headers.insert(PUSHBACK, HeaderValue::from_static("-1"))),
    }
    response
}

/// A `google.rpc.Status` that holds one `google.rpc.RetryInfo`.
fn details(code: u64, message: &str, wait: Micros) -> Vec<u8> {
    let duration = [integer(1, wait / SECOND), integer(2, wait % SECOND * 1_000)].concat();
    let retry_info = bytes(1, &duration);
    let any = [bytes(1, b"type.googleapis.com/google.rpc.RetryInfo"), bytes(2, &retry_info)];
    [integer(1, code), bytes(2, message.as_bytes()), bytes(3, &any.concat())].concat()
}

/// A protobuf field's tag, and then a varint: seven bits to a byte, lowest first.
fn field(number: u8, wire_type: u8, mut varint: u64) -> Vec<u8> {
    const MORE_FOLLOWS: u8 = 0x80;
    let mut field = vec![number << 3 | wire_type];
    while varint >= MORE_FOLLOWS.into() {
        field.push(varint as u8 | MORE_FOLLOWS);
        varint >>= 7;
    }
    field.push(varint as u8);
    field
}

fn integer(number: u8, value: u64) -> Vec<u8> {
    field(number, 0, value)
}

fn bytes(number: u8, value: &[u8]) -> Vec<u8> {
    [&field(number, 2, value.len() as u64), value].concat()
}
