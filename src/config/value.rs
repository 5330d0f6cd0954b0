//! The small values of a configuration, each read the ways that people write it.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::str::FromStr;
use std::sync::LazyLock;
use std::time::Duration;

use regex::Regex;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, Deserialize, Deserializer, IntoDeserializer, Visitor};

/// Reads a type from a scalar through its `FromStr`, and gives it a JSON Schema.
///
/// `text` types refuse bare numbers and booleans, whose spelling YAML has already lost. An enum
/// made by `words!` needs only its name.
macro_rules! scalar {
    ($name:ty) => {
        scalar!($name, any, {"anyOf": $crate::config::value::any_case(<$name>::ALL.iter().map(|word| word.as_str()))});
    };
    ($name:ty, $mode:ident, $schema:tt) => {
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(d: D) -> Result<Self, D::Error> {
                $crate::config::value::$mode(d)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl schemars::JsonSchema for $name {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    };
}

pub(crate) use scalar;

/// Two schemas for these words: an enum, for an editor's completions, and a case-insensitive
/// pattern.
pub(crate) fn any_case<'a>(words: impl Iterator<Item = &'a str> + Clone) -> serde_json::Value {
    let letter = |c: char| format!("[{}{}]", c.to_ascii_lowercase(), c.to_ascii_uppercase());
    let patterns: Vec<String> =
        words.clone().map(|word| word.chars().map(letter).collect()).collect();
    let pattern = format!("^({})$", patterns.join("|"));
    serde_json::json!([{"enum": words.collect::<Vec<_>>()}, {"type": "string", "pattern": pattern}])
}

/// Any scalar, as text.
pub(crate) fn any<'de, D: Deserializer<'de>>(d: D) -> Result<String, D::Error> {
    match serde_json::Value::deserialize(d)? {
        serde_json::Value::String(text) => Ok(text),
        value if value.is_number() || value.is_boolean() => Ok(value.to_string()),
        _ => Err(de::Error::custom("write a single value here")),
    }
}

/// A string scalar.
pub(crate) fn text<'de, D: Deserializer<'de>>(d: D) -> Result<String, D::Error> {
    String::deserialize(d)
}

/// A duration as Go writes it: `500ms`, `1.5s`, `1m30s`.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub(crate) struct Span(pub(crate) Duration);

scalar!(Span, any, {"type": ["string", "integer"], "pattern": "^ *[+]?(0|([0-9.]+ *(ns|us|µs|μs|ms|s|m|h) *)+) *$", "minimum": 0, "maximum": 0});

impl Span {
    /// Keeps all arithmetic on instants clear of overflow.
    const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

    pub(crate) const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Go allows no space around a unit.
        static UNIT: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"\s*([a-zµ]+)\s*").expect("a constant pattern"));
        match UNIT.replace_all(text.trim(), "$1").parse::<kube::core::Duration>() {
            Ok(span) if Duration::from(span) > Self::LONGEST => {
                Err(format!("`{text}` is more than a year; write a shorter duration"))
            }
            Ok(span) if text.contains(char::is_numeric) && !span.is_negative() => {
                Ok(Self(span.into()))
            }
            _ if text.trim().parse::<f64>().is_ok_and(|n| n.is_finite() && n >= 0.0) => {
                Err(format!("`{text}` has no unit; write `{text}ms`, `{text}s` or `{text}m`"))
            }
            _ => Err(format!("`{text}` is not a duration; write it like 500ms, 2s, 1m30s or 24h")),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0.as_millis() {
            ms @ ..1000 => write!(f, "{ms}ms"),
            ms if ms % 3_600_000 == 0 => write!(f, "{}h", ms / 3_600_000),
            ms if ms % 60_000 == 0 => write!(f, "{}m", ms / 60_000),
            ms => write!(f, "{}s", ms as f64 / 1000.0),
        }
    }
}

/// A number of bytes as Kubernetes writes it: `32Mi`, `500k`, `1048576`.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) struct Size(pub(crate) usize);

scalar!(Size, any, {"type": ["string", "number"], "pattern": "^ *[0-9.]+ *([kKMG]i?)?B? *$", "minimum": 1});

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid =
            || format!("`{text}` is not a size from 1 to 64Gi; write it like 512Ki or 32Mi");
        let (number, unit) = split_number(text.trim()).ok_or_else(invalid)?;
        let factor: u32 = match unit.strip_suffix('B').unwrap_or(unit) {
            "" => 1,
            "k" | "K" => 1_000,
            "M" => 1_000_000,
            "G" => 1_000_000_000,
            "Ki" | "ki" => 1 << 10,
            "Mi" => 1 << 20,
            "Gi" => 1 << 30,
            _ => return Err(invalid()),
        };
        let bytes = number * f64::from(factor);
        (1.0..=(64u64 << 30) as f64)
            .contains(&bytes)
            .then_some(Self(bytes as usize))
            .ok_or_else(invalid)
    }
}

fn split_number(text: &str) -> Option<(f64, &str)> {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    Some((text[..end].parse().ok()?, text[end..].trim_start()))
}

/// A whole number from 1 to a million.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Count(pub(crate) usize);

scalar!(Count, any, {"type": ["integer", "string"], "pattern": "^ *[+]?[0-9]+ *$", "minimum": 1, "maximum": 1_000_000});

impl FromStr for Count {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let count = text.trim().parse().ok().filter(|count| (1..=1_000_000).contains(count));
        count.map(Self).ok_or_else(|| {
            format!("`{text}` is not valid here; write a whole number from 1 to 1000000")
        })
    }
}

/// `true` or `false`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Flag(pub(crate) bool);

scalar!(Flag, any, {"anyOf": [{"type": "boolean"}, any_case(["true", "false", "yes", "no", "on", "off"].into_iter())[1]]});

impl FromStr for Flag {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" => Ok(Self(true)),
            "false" | "no" | "off" => Ok(Self(false)),
            _ => Err(format!("`{text}` is not a boolean; write true or false")),
        }
    }
}

/// A list, which may be written as its only entry.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct List<T>(pub(crate) Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(d: D) -> Result<Self, D::Error> {
        d.deserialize_any(ListVisitor(PhantomData)).map(Self)
    }
}

struct ListVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for ListVisitor<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, seq: A) -> Result<Vec<T>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(seq))
    }

    fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Vec<T>, A::Error> {
        T::deserialize(MapAccessDeserializer::new(map)).map(|one| vec![one])
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
        T::deserialize(text.into_deserializer()).map(|one| vec![one])
    }
}

impl<T: JsonSchema> JsonSchema for List<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        format!("List_of_{}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let one = generator.subschema_for::<T>();
        json_schema!({"anyOf": [{"type": "array", "items": one}, one]})
    }
}
