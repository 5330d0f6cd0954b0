//! Walks JSON one level at a time, so that nesting depth never matters.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// The members of a JSON object in document order, duplicates included.
pub(crate) type Members<'a> = Vec<(Cow<'a, str>, &'a str)>;

/// The members of `text`, each value still as text; `None` unless it is exactly one object.
pub(crate) fn members(text: &str) -> Option<Members<'_>> {
    let mut reader = serde_json::Deserializer::from_str(text);
    let members = reader.deserialize_map(MembersVisitor).ok()?;
    reader.end().ok()?;
    Some(members)
}

/// The elements of `text`, each still as text; `None` unless it is exactly one array.
pub(crate) fn elements(text: &str) -> Option<Vec<&str>> {
    let elements: Vec<&RawValue> = serde_json::from_str(text).ok()?;
    Some(elements.into_iter().map(RawValue::get).collect())
}

/// The string that `text` spells. As in Go, a lone surrogate is replaced and not refused.
pub(crate) fn string(text: &str) -> Option<Cow<'_, str>> {
    // Asked for bytes, serde_json would take an array of numbers as well.
    text.starts_with('"').then(|| serde_json::from_str::<Lossy>(text).ok()).flatten().map(|s| s.0)
}

/// The object `text` with the given members set, and all others as they were.
pub(crate) fn with_members(text: &str, changes: &[(&str, &str)]) -> Option<String> {
    let members = members(text)?;
    let kept = members.iter().map(|(key, value)| (key.as_ref(), *value));
    let kept = kept.filter(|(key, _)| changes.iter().all(|(changed, _)| changed != key));
    let pairs: Vec<String> = kept
        .chain(changes.iter().copied())
        .map(|(key, value)| format!("{}:{value}", serde_json::Value::from(key)))
        .collect();
    Some(format!("{{{}}}", pairs.join(",")))
}

struct MembersVisitor;

impl<'de> Visitor<'de> for MembersVisitor {
    type Value = Members<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        while let Some((key, value)) = map.next_entry::<Lossy, &RawValue>()? {
            members.push((key.0, value.get()));
        }
        Ok(members)
    }
}

struct Lossy<'a>(Cow<'a, str>);

impl<'de> Deserialize<'de> for Lossy<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(LossyVisitor)
    }
}

struct LossyVisitor;

impl<'de> Visitor<'de> for LossyVisitor {
    type Value = Lossy<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_borrowed_bytes<E>(self, bytes: &'de [u8]) -> Result<Self::Value, E> {
        Ok(Lossy(String::from_utf8_lossy(bytes)))
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Self::Value, E> {
        Ok(Lossy(String::from_utf8_lossy(bytes).into_owned().into()))
    }
}
