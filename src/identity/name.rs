//! A limit's name.

use smol_str::SmolStr;

use crate::error::{Error, quoted};

const MAX_NAME_BYTES: usize = 64;

/// Holds only characters that need no escaping in a header, JSON, a log line or a Redis key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Name(SmolStr);

impl Name {
    pub(crate) fn new(name: &str) -> Result<Self, Error> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        if (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_allowed) {
            return Ok(Self(name.into()));
        }
        Err(Error::invalid(format!(
            "invalid name {}: use 1 to {MAX_NAME_BYTES} ASCII letters, digits, '-', '_' or '.', \
             as in \"login-by-address\"",
            quoted(name)
        )))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}
