//! What names a counter: a limit's name, its algorithm and period, and a key.

mod fingerprint;
mod key;
mod name;

pub(crate) use fingerprint::Fingerprint;
pub(crate) use key::{DEFAULT_IPV6_PREFIX, Source};
pub use key::{Key, KeyId};
pub(crate) use name::Name;
