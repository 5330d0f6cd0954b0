//! JSON pointers, and whether the values under one differ between two objects.

use std::fmt;
use std::str::FromStr;

use crate::admission::patch;
use crate::admission::tree::Node;

/// An RFC 6901 pointer, unescaped. In `changed`, a `*` segment stands for every key or index.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Pointer(pub(super) Vec<String>);

impl Pointer {
    pub(crate) fn has_wildcard(&self) -> bool {
        self.0.iter().any(|segment| segment == "*")
    }

    /// The first field under this pointer that differs between two values.
    pub(super) fn difference<'a>(
        &self,
        old: Option<&Node<'a>>,
        new: Option<&Node<'a>>,
    ) -> Option<Self> {
        let mut path = difference(&self.0, old, new)?;
        path.reverse();
        Some(Self(path))
    }
}

/// The path of the first field that differs, in reverse order.
fn difference<'a>(
    path: &[String],
    old: Option<&Node<'a>>,
    new: Option<&Node<'a>>,
) -> Option<Vec<String>> {
    if old.zip(new).is_some_and(|(old, new)| old.has_same_text(new)) || old.or(new).is_none() {
        return None;
    }
    let Some((segment, rest)) = path.split_first() else {
        return old.zip(new).is_none_or(|(old, new)| !old.is_same(new)).then(Vec::new);
    };
    let under = |key: &dyn ToString, old, new| {
        let mut found = difference(rest, old, new)?;
        found.push(key.to_string());
        Some(found)
    };
    let by_key =
        |key: &str| under(&key, old.and_then(|it| it.get(key)), new.and_then(|it| it.get(key)));
    if segment != "*" {
        return by_key(segment);
    }
    let [old_members, new_members] = [old, new].map(|it| it.into_iter().flat_map(Node::members));
    let is_added = |key: &str| old.is_none_or(|old| old.get(key).is_none());
    let mut keys = old_members.chain(new_members.filter(|(key, _)| is_added(key)));
    keys.find_map(|(key, _)| by_key(&key)).or_else(|| {
        let [old, new] = [old, new].map(|node| node.map_or(&[][..], Node::elements));
        (0..old.len().max(new.len()))
            .find_map(|index| under(&index, old.get(index), new.get(index)))
    })
}

impl FromStr for Pointer {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pointer = if text.is_empty() || text.ends_with('/') {
            None
        } else {
            json_patch::jsonptr::Pointer::parse(text).ok()
        };
        let pointer = pointer.ok_or_else(|| {
            format!("`{text}` is not a JSON pointer; write it like /spec/nodeSelector, with ~1 for a `/` inside a key")
        })?;
        Ok(Self(pointer.tokens().map(|token| token.decoded().into_owned()).collect()))
    }
}

impl fmt::Display for Pointer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&patch::to_pointer(&self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::tree::Allowance;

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
            let [a, b] = [old, new].map(|text| Allowance::new(0).node(text.as_bytes()));
            let found = pointer.parse::<Pointer>().unwrap().difference(Some(&a), Some(&b));
            assert_eq!(found.map(|p| p.to_string()).as_deref(), expected, "{old} {new}");
        }
    }
}
