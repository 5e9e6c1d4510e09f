//! What names a counter: a limit's name, its algorithm and period, and a key.

mod fingerprint;
mod framed;
mod key;
mod key_or_id;
mod name;
mod shape;
mod text;

pub(crate) use fingerprint::{Fingerprint, secret_seed};
pub use framed::KeyId;
pub(crate) use framed::{Framed, Source};
pub(crate) use key::DEFAULT_IPV6_PREFIX;
pub use key::Key;
pub use key_or_id::KeyOrId;
pub(crate) use name::Name;
pub(crate) use shape::Shape;
