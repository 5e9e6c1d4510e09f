//! What names a counter: a limit's name, its algorithm and period, and a key.

mod fingerprint;
mod framed;
mod key;
mod name;

pub(crate) use fingerprint::Fingerprint;
pub use framed::KeyId;
pub(crate) use framed::{Framed, Source};
pub(crate) use key::DEFAULT_IPV6_PREFIX;
pub use key::Key;
pub(crate) use name::Name;
