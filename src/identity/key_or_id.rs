//! A key as an operator names it.

use std::str::FromStr;

use super::{Key, KeyId};
use crate::error::Error;

/// A [`Key`], or the [`KeyId`] that stands for it where the key is a secret.
///
/// `FromStr` and serde read a key's [text form](Key::reveal), or `id:` and the id's 32 digits.
/// Serializing a key reveals it.
///
/// ```
/// use tower_quota::{Key, KeyOrId};
///
/// let key = Key::bearer_token("sk-1");
/// assert_eq!("bearer:sk-1".parse::<KeyOrId>()?, KeyOrId::Key(key.clone()));
/// assert_eq!(format!("id:{}", key.id()).parse::<KeyOrId>()?, KeyOrId::Id(key.id()));
/// # Ok::<(), tower_quota::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeyOrId {
    /// The key itself.
    Key(Key),
    /// Its id.
    Id(KeyId),
}

impl KeyOrId {
    pub(crate) fn id(&self) -> KeyId {
        match self {
            Self::Key(key) => key.id(),
            Self::Id(id) => *id,
        }
    }
}

impl<K: Into<Key>> From<K> for KeyOrId {
    fn from(key: K) -> Self {
        Self::Key(key.into())
    }
}

impl From<KeyId> for KeyOrId {
    fn from(id: KeyId) -> Self {
        Self::Id(id)
    }
}

impl FromStr for KeyOrId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let why = match text.split_once(':') {
            Some((kind, digits)) if kind.trim().eq_ignore_ascii_case("id") => {
                // A backend's key has braces around the id.
                match KeyId::from_digits(digits.trim().trim_matches(['{', '}'])) {
                    Some(id) => return Ok(Self::Id(id)),
                    None => "an id is 32 hex digits, as in id:217a3c67ab41c1bff161e2fe1c9d93b8",
                }
            }
            // Many API keys look the same.
            None if KeyId::from_digits(text.trim()).is_some() => {
                "begin it with id: if it is a key's id, or else with its kind, such as bearer:"
            }
            _ => return text.parse().map(Self::Key),
        };
        Err(Error::invalid(format!("invalid key: {why}")))
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for KeyOrId {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Key(key) => serializer.serialize_str(&key.reveal()),
            Self::Id(id) => serializer.collect_str(&format_args!("id:{id}")),
        }
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for KeyOrId {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
