//! JSON pointers, and whether the values under one differ between two objects.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde_json::Value;

use crate::admission::json;

/// An RFC 6901 pointer, unescaped. In `changed`, a `*` segment stands for every key or index.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Pointer(pub(super) Vec<String>);

/// Values too deep to compare.
pub(super) struct TooDeep;

impl Pointer {
    pub(crate) fn has_wildcard(&self) -> bool {
        self.0.iter().any(|segment| segment == "*")
    }

    /// The first field under this pointer that differs between two JSON texts.
    pub(super) fn difference(
        &self,
        old: Option<&str>,
        new: Option<&str>,
    ) -> Result<Option<Self>, TooDeep> {
        Ok(difference(&self.0, old, new)?.map(|mut reversed| {
            reversed.reverse();
            Self(reversed)
        }))
    }
}

fn difference(
    path: &[String],
    old: Option<&str>,
    new: Option<&str>,
) -> Result<Option<Vec<String>>, TooDeep> {
    if old == new {
        return Ok(None);
    }
    let Some((segment, rest)) = path.split_first() else {
        let (Some(old), Some(new)) = (old, new) else { return Ok(Some(Vec::new())) };
        let parse = |text| serde_json::from_str::<Value>(text).map_err(|_| TooDeep);
        return Ok((!same(&parse(old)?, &parse(new)?)).then(Vec::new));
    };
    let (old, new) = (children(old), children(new));
    let added = new.keys().filter(|key| !old.contains_key(*key));
    for key in old.keys().chain(added).filter(|key| segment == "*" || *key == segment) {
        if let Some(mut found) = difference(rest, old.get(key).copied(), new.get(key).copied())? {
            found.push(key.clone());
            return Ok(Some(found));
        }
    }
    Ok(None)
}

fn children(text: Option<&str>) -> BTreeMap<String, &str> {
    let text = text.unwrap_or_default();
    match json::members(text) {
        Some(members) => members.into_iter().map(|(key, value)| (key.into(), value)).collect(),
        None => (0..)
            .map(|index: usize| index.to_string())
            .zip(json::elements(text).unwrap_or_default())
            .collect(),
    }
}

/// Equality by value: the order of keys and the spelling of numbers do not count.
pub(super) fn same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) => {
            let whole = |n: &serde_json::Number| {
                n.as_i128().or(n
                    .as_f64()
                    .filter(|f| f.fract() == 0.0 && f.abs() < 1e30)
                    .map(|f| f as i128))
            };
            whole(a).zip(whole(b)).map_or(a == b, |(a, b)| a == b)
        }
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| same(a, b)))
        }
        _ => a == b,
    }
}

impl FromStr for Pointer {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pointer = json_patch::jsonptr::Pointer::parse(text)
            .ok()
            .filter(|_| !text.is_empty() && !text.ends_with('/'));
        let pointer = pointer.ok_or_else(|| {
            format!("`{text}` is not a JSON pointer; write it like /spec/nodeSelector, with ~1 for a `/` inside a key")
        })?;
        Ok(Self(pointer.tokens().map(|token| token.decoded().into_owned()).collect()))
    }
}

impl fmt::Display for Pointer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0
            .iter()
            .try_for_each(|segment| write!(f, "/{}", segment.replace('~', "~0").replace('/', "~1")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_compared_by_value() {
        for (pointer, old, new, expected) in [
            ("/a", r#"{"a":{"x":1,"y":100}}"#, r#"{"a":{"y":1e2,"x":1.0},"b":1}"#, None),
            ("/a", r#"{"a":"\u003c"}"#, r#"{"a":"<"}"#, None),
            ("/a", r#"{"a":9007199254740993}"#, r#"{"a":9007199254740992}"#, Some("/a")),
            ("/a", r#"{"a":[1,2]}"#, r#"{"a":[2,1]}"#, Some("/a")),
            ("/a", "{}", r#"{"a":null}"#, Some("/a")),
            ("/a/b", r#"{"a":{}}"#, "{}", None),
            (
                "/a/*/i",
                r#"{"a":[{"i":1},{"i":2}]}"#,
                r#"{"a":[{"i":1,"j":1},{"i":3}]}"#,
                Some("/a/1/i"),
            ),
            ("/a/*", r#"{"a":{}}"#, r#"{"a":{"x/y":1}}"#, Some("/a/x~1y")),
        ] {
            let found = pointer.parse::<Pointer>().unwrap().difference(Some(old), Some(new));
            assert_eq!(
                found.ok().unwrap().map(|p| p.to_string()).as_deref(),
                expected,
                "{old} {new}"
            );
        }
    }
}
