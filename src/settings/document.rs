//! Settings through serde.
//!
//! The readers are written out, so that each error names its place, as in `"api".overrides[2].until`, and
//! so that a document which is too large is refused before the rest of it is read.

use std::collections::BTreeMap;
use std::{fmt, str::FromStr};

use jiff::Timestamp;
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::ser::{SerializeMap, Serializer};
use serde::{Deserialize, Serialize};

use super::{LimitSettings, MAX_KEY_BYTES, MAX_NAMES, MAX_OVERRIDES, Override, Settings};
use super::{is_too_long, too_long_a_key, too_many_names, too_many_overrides};
use crate::clock::{self, Micros};
use crate::error::{Error, quoted};
use crate::identity::KeyOrId;
use crate::limit::Allowance;
use crate::quota;

impl<'de> Deserialize<'de> for Settings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(ReadSettings)
    }
}

struct ReadSettings;

/// `room` is how many more overrides the document may have.
struct ReadLimit<'a> {
    name: &'a str,
    room: usize,
}

struct ReadOverrides<'a>(&'a ReadLimit<'a>);

struct ReadOverride<'a> {
    name: &'a str,
    index: usize,
}

impl<'de> Visitor<'de> for ReadSettings {
    type Value = Settings;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            r#"limits by name, as in {"api": {"quota": "200/hour"}}, or {} for no settings"#,
        )
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Settings, A::Error> {
        let (mut limits, mut room) = (BTreeMap::new(), MAX_OVERRIDES);
        while let Some(name) = map.next_key::<String>()? {
            let (name, place) = (name.trim(), &quoted(&name));
            if limits.contains_key(name) {
                return Err(at(place, "it is given twice; keep one"));
            }
            if limits.len() == MAX_NAMES {
                return Err(at(place, too_many_names()));
            }
            let limit = map.next_value_seed(ReadLimit { name: place, room })?;
            room -= limit.overrides.len();
            limits.insert(name.to_owned(), limit);
        }
        Ok(Settings { limits })
    }
}

impl<'de> Visitor<'de> for ReadLimit<'_> {
    type Value = LimitSettings;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, r#"{} to have fields, as in {{"quota": "200/hour"}}"#, self.name)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<LimitSettings, A::Error> {
        let (mut limit, mut unread) = (LimitSettings::default(), Fields::new(LIMIT_FIELDS));
        while let Some(field) = unread.next(&mut map, self.name)? {
            let place = || format!("{}.{field}", self.name);
            match field {
                "quota" => limit.quota = text(&mut map, place, Allowance::from_str)?.into(),
                "mode" => limit.mode = text(&mut map, place, str::parse)?,
                _ => limit.overrides = map.next_value_seed(ReadOverrides(&self))?,
            }
        }
        Ok(limit)
    }
}

impl<'de> Visitor<'de> for ReadOverrides<'_> {
    type Value = BTreeMap<u128, Override>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.overrides to be a list", self.0.name)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let (mut overrides, &ReadLimit { name, room }) = (BTreeMap::new(), self.0);
        loop {
            let index = overrides.len();
            let Some(next) = list.next_element_seed(ReadOverride { name, index })? else {
                return Ok(overrides);
            };
            let place = ReadOverride { name, index };
            if index == room {
                return Err(at(place, too_many_overrides()));
            }
            if overrides.insert(next.key.id().number(), next).is_some() {
                return Err(at(place, "an earlier override has the same key; keep one"));
            }
        }
    }

    fn visit_none<E: de::Error>(self) -> Result<Self::Value, E> {
        Ok(BTreeMap::new())
    }

    fn visit_some<D: Deserializer<'de>>(self, list: D) -> Result<Self::Value, D::Error> {
        list.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for ReadOverride<'_> {
    type Value = Override;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, r#"{self} to have fields, as in {{"key": "number:7", "quota": "500/hour"}}"#)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Override, A::Error> {
        let (mut key, mut quota, mut until) = (None, None::<Allowance>, None);
        let mut unread = Fields::new(OVERRIDE_FIELDS);
        while let Some(field) = unread.next(&mut map, &self)? {
            let place = || format!("{self}.{field}");
            match field {
                "key" => key = text(&mut map, place, short_key)?,
                "quota" => quota = text(&mut map, place, str::parse)?,
                _ => until = text(&mut map, place, instant)?,
            }
        }
        let key = key.ok_or_else(|| at(&self, r#"it needs a "key", such as "number:7""#))?;
        Ok(Override { key, quota: quota.into(), until })
    }
}

impl<'de> DeserializeSeed<'de> for ReadLimit<'_> {
    type Value = LimitSettings;

    fn deserialize<D: Deserializer<'de>>(self, fields: D) -> Result<Self::Value, D::Error> {
        fields.deserialize_map(self)
    }
}

impl<'de> DeserializeSeed<'de> for ReadOverrides<'_> {
    type Value = BTreeMap<u128, Override>;

    fn deserialize<D: Deserializer<'de>>(self, list: D) -> Result<Self::Value, D::Error> {
        list.deserialize_option(self)
    }
}

impl<'de> DeserializeSeed<'de> for ReadOverride<'_> {
    type Value = Override;

    fn deserialize<D: Deserializer<'de>>(self, fields: D) -> Result<Self::Value, D::Error> {
        fields.deserialize_map(self)
    }
}

/// Its place in the document.
impl fmt::Display for ReadOverride<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.overrides[{}]", self.name, self.index)
    }
}

const LIMIT_FIELDS: [&str; 3] = ["quota", "mode", "overrides"];
const OVERRIDE_FIELDS: [&str; 3] = ["key", "quota", "until"];

/// The fields that an object may have, each once.
struct Fields {
    names: [&'static str; 3],
    is_read: [bool; 3],
}

impl Fields {
    fn new(names: [&'static str; 3]) -> Self {
        Self { names, is_read: [false; 3] }
    }

    fn next<'de, A: MapAccess<'de>>(
        &mut self,
        map: &mut A,
        place: impl fmt::Display,
    ) -> Result<Option<&'static str>, A::Error> {
        let Some(name) = map.next_key::<String>()? else { return Ok(None) };
        match self.names.iter().position(|known| *known == name) {
            Some(index) if !std::mem::replace(&mut self.is_read[index], true) => {
                Ok(Some(self.names[index]))
            }
            Some(_) => Err(at(place, format!("{name:?} is given twice; keep one"))),
            None => {
                let (name, known) = (quoted(&name), self.names.join(", "));
                Err(at(place, format!("unknown field {name}; the fields are {known}")))
            }
        }
    }
}

/// Reads a field whose value is text. A null is as if the field were left out.
fn text<'de, A: MapAccess<'de>, T>(
    map: &mut A,
    place: impl Fn() -> String,
    parse: impl Fn(&str) -> Result<T, Error>,
) -> Result<Option<T>, A::Error> {
    let text = map.next_value::<Option<String>>().map_err(|why| at(place(), why))?;
    text.map(|text| parse(&text).map_err(|why| at(place(), why))).transpose()
}

/// A key is measured as it was typed, and again in its text form, which escapes what is not ASCII.
fn short_key(text: &str) -> Result<KeyOrId, Error> {
    let key = (text.len() <= MAX_KEY_BYTES).then(|| text.parse()).transpose()?;
    key.filter(|key| !is_too_long(key)).ok_or_else(|| Error::invalid(too_long_a_key()))
}

fn instant(text: &str) -> Result<Micros, Error> {
    let instant = quota::parse_instant(text).map_err(Error::invalid)?;
    Ok(clock::since_epoch(instant.try_into().unwrap_or(std::time::UNIX_EPOCH)))
}

fn at<E: de::Error>(place: impl fmt::Display, why: impl fmt::Display) -> E {
    E::custom(format_args!("in {place}: {why}"))
}

/// It reveals the keys.
impl Serialize for Settings {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.limits.serialize(serializer)
    }
}

impl Serialize for LimitSettings {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        if self.quota != Allowance::Default {
            map.serialize_entry("quota", &self.quota)?;
        }
        self.mode.iter().try_for_each(|mode| map.serialize_entry("mode", mode))?;
        if !self.overrides.is_empty() {
            map.serialize_entry("overrides", &Vec::from_iter(self.overrides.values()))?;
        }
        map.end()
    }
}

impl Serialize for Override {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("key", &self.key)?;
        map.serialize_entry("quota", &self.quota)?;
        if let Some(until) = self.until {
            let until =
                Timestamp::from_microsecond(until as i64).map_err(serde::ser::Error::custom)?;
            map.serialize_entry("until", &until.to_string())?;
        }
        map.end()
    }
}
