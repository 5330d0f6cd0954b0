//! Applies a webhook's JSON Patch as the apiserver does.
//!
//! The apiserver uses `evanphx/json-patch` v4, which is looser than RFC 6902: it takes negative
//! indexes, an absent `value` as null, and `replace` or `copy` of an absent key.

use serde_json::Value;

use crate::text;

/// Each `copy` can double the object. The apiserver bounds them at about this too.
const MOST_COPIED_BYTES: usize = 3 << 20;
/// Values are walked recursively, so a patch must not build one deeper than a parse would.
const DEEPEST: usize = 128;

pub(crate) struct Patch(Vec<Operation>);

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(crate) enum PatchError {
    /// The apiserver fails the request, even under `failurePolicy: Ignore`.
    #[error("the patch does not apply")]
    DoesNotApply,
    /// It is past a limit of ours, so what the apiserver will make of it is not known.
    #[error("the patch cannot be tried")]
    Untriable,
}

use PatchError::{DoesNotApply, Untriable};

/// Unescaped keys and indexes. Empty for the whole object.
type Path = Vec<String>;

enum Operation {
    Add(Path, Value),
    Remove(Path),
    Replace(Path, Value),
    Test(Path, Value),
    Move { from: Path, to: Path },
    Copy { from: Path, to: Path },
}

impl Patch {
    pub(crate) fn parse(patch: &[u8]) -> Result<Self, PatchError> {
        let operations: Vec<Value> =
            serde_json::from_str(&text::decode(patch).0).map_err(|_| Untriable)?;
        operations
            .into_iter()
            .map(Operation::parse)
            .collect::<Option<_>>()
            .map(Self)
            .ok_or(DoesNotApply)
    }

    /// The paths at which it adds, replaces or removes something.
    pub(crate) fn targets(&self) -> impl Iterator<Item = &[String]> {
        let targets = self.0.iter().flat_map(|operation| match operation {
            Operation::Test(..) => [None, None],
            Operation::Move { from, to } => [Some(from), Some(to)],
            Operation::Add(to, _)
            | Operation::Replace(to, _)
            | Operation::Remove(to)
            | Operation::Copy { to, .. } => [Some(to), None],
        });
        targets.flatten().map(Vec::as_slice)
    }

    pub(crate) fn apply(self, mut object: Value) -> Result<Value, PatchError> {
        let mut copied = 0;
        for operation in self.0 {
            let applied = match operation {
                Operation::Add(to, value) => add(&mut object, &to, shallow(&to, value)?),
                Operation::Replace(to, value) => replace(&mut object, &to, shallow(&to, value)?),
                Operation::Remove(path) => remove(&mut object, &path).map(drop),
                Operation::Test(path, value) if path.is_empty() => (object == value).then_some(()),
                Operation::Test(path, value) => {
                    (get(&mut object, &path) == Some(&value)).then_some(())
                }
                Operation::Move { from, to } => {
                    let value = remove(&mut object, &from).ok_or(DoesNotApply)?;
                    add(&mut object, &to, shallow(&to, value)?)
                }
                Operation::Copy { from, to } => {
                    let value = get(&mut object, &from).ok_or(DoesNotApply)?.clone();
                    copied += value.to_string().len();
                    if copied > MOST_COPIED_BYTES {
                        return Err(Untriable);
                    }
                    add(&mut object, &to, shallow(&to, value)?)
                }
            };
            applied.ok_or(DoesNotApply)?;
        }
        Ok(object)
    }
}

impl Operation {
    fn parse(mut fields: Value) -> Option<Self> {
        let value = fields.get_mut("value").map(Value::take);
        let path = |key: &str| match fields[key].as_str()? {
            "" => Some(Path::new()),
            // Whatever comes before the first slash is ignored.
            text => {
                let tokens = text.split_once('/')?.1.split('/');
                Some(tokens.map(|token| token.replace("~1", "/").replace("~0", "~")).collect())
            }
        };
        let to = path("path")?;
        Some(match fields["op"].as_str()? {
            "add" => Self::Add(to, value.unwrap_or_default()),
            "remove" => Self::Remove(to),
            "replace" => Self::Replace(to, value.unwrap_or_default()),
            "test" => Self::Test(to, value?),
            "move" => Self::Move { from: path("from")?, to },
            "copy" => Self::Copy { from: path("from")?, to },
            _ => return None,
        })
    }
}

fn shallow(path: &[String], value: Value) -> Result<Value, PatchError> {
    fn depth(value: &Value) -> usize {
        match value {
            Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
            Value::Object(members) => 1 + members.values().map(depth).max().unwrap_or(0),
            _ => 0,
        }
    }
    if path.len() + depth(&value) <= DEEPEST { Ok(value) } else { Err(Untriable) }
}

/// One of `length` places. A negative index counts from the end.
fn index(token: &str, length: usize) -> Option<usize> {
    match token.parse::<isize>().ok()? {
        negative @ ..0 => length.checked_add_signed(negative),
        index => Some(index.unsigned_abs()).filter(|index| *index < length),
    }
}

/// The value that holds the end of `path`, and its key or index there.
fn parent<'a, 'p>(object: &'a mut Value, path: &'p [String]) -> Option<(&'a mut Value, &'p str)> {
    let (last, parents) = path.split_last()?;
    let parent = parents.iter().try_fold(object, |value, token| match value {
        Value::Array(items) => index(token, items.len()).map(|index| &mut items[index]),
        other => other.get_mut(token),
    })?;
    Some((parent, last))
}

fn get<'a>(object: &'a mut Value, path: &[String]) -> Option<&'a Value> {
    match parent(object, path)? {
        (Value::Object(members), key) => Some(members.get(key).unwrap_or(&Value::Null)),
        (Value::Array(items), token) => items.get(index(token, items.len())?),
        _ => None,
    }
}

fn add(object: &mut Value, path: &[String], value: Value) -> Option<()> {
    match parent(object, path)? {
        (Value::Object(members), key) => drop(members.insert(key.into(), value)),
        (Value::Array(items), "-") => items.push(value),
        (Value::Array(items), token) => items.insert(index(token, items.len() + 1)?, value),
        _ => return None,
    }
    Some(())
}

fn replace(object: &mut Value, path: &[String], value: Value) -> Option<()> {
    if path.is_empty() {
        return (value.is_object() || value.is_array()).then(|| *object = value);
    }
    match parent(object, path)? {
        (Value::Object(_), _) => add(object, path, value),
        (Value::Array(items), token) => index(token, items.len()).map(|index| items[index] = value),
        _ => None,
    }
}

fn remove(object: &mut Value, path: &[String]) -> Option<Value> {
    match parent(object, path)? {
        (Value::Object(members), key) => members.swap_remove(key),
        (Value::Array(items), token) => Some(items.remove(index(token, items.len())?)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::fixtures;

    fn patched(object: Value, patch: &Value) -> Result<Value, PatchError> {
        Patch::parse(patch.to_string().as_bytes())?.apply(object)
    }

    /// `tests/cluster/patches.rs` puts the same kinds of patch to a real apiserver.
    #[test]
    fn it_is_as_loose_and_as_strict_as_the_apiserver() {
        for (operation, expected) in [
            (json!({"op": "add", "path": "/l/-1", "value": 3}), Some(json!({"l": [1, 2, 3]}))),
            (json!({"op": "add", "path": "/l/-3", "value": 0}), Some(json!({"l": [0, 1, 2]}))),
            (json!({"op": "add", "path": "/l/-4", "value": 0}), None),
            (json!({"op": "add", "path": "/l/3", "value": 0}), None),
            (json!({"op": "remove", "path": "/l/-2"}), Some(json!({"l": [2]}))),
            (json!({"op": "replace", "path": "x/l/01", "value": 0}), Some(json!({"l": [1, 0]}))),
            (json!({"op": "replace", "path": "/l/-", "value": 0}), None),
            (json!({"op": "add", "path": "/a"}), Some(json!({"l": [1, 2], "a": null}))),
            (
                json!({"op": "replace", "path": "/a~", "value": 0}),
                Some(json!({"l": [1, 2], "a~": 0})),
            ),
            (json!({"op": "copy", "from": "/a", "path": "/l"}), Some(json!({"l": null}))),
            (json!({"op": "move", "from": "/a", "path": "/l"}), None),
            (json!({"op": "test", "path": "/a", "value": null}), Some(json!({"l": [1, 2]}))),
            (json!({"op": "test", "path": "/a"}), None),
            (json!({"op": "replace", "path": "", "value": {}}), Some(json!({}))),
            (json!({"op": "add", "path": "", "value": {}}), None),
            (json!({"op": "add", "path": "/a/b", "value": 0}), None),
            (json!({"op": "Add", "path": "/a", "value": 0}), None),
            (json!(null), None),
        ] {
            let result = patched(json!({"l": [1, 2]}), &json!([operation]));
            assert_eq!(result, expected.ok_or(DoesNotApply), "{operation}");
        }
    }

    #[test]
    fn a_patch_cannot_build_an_endless_object() {
        for to in ["/a/b", "/a/l/-"] {
            let copy = json!({"op": "copy", "from": "/a", "path": to});
            assert_eq!(patched(json!({"a": {"l": []}}), &json!(vec![copy; 500])), Err(Untriable));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, ..fixtures::seeded() })]

        #[test]
        fn what_rfc_6902_applies_gives_the_same_object(
            spec in fixtures::json_value(), operation in fixtures::json_operation(),
        ) {
            let object = json!({"spec": spec});
            let mut expected = object.clone();
            let strict = serde_json::from_value(operation.clone()).unwrap();
            if json_patch::patch(&mut expected, &[strict]).is_ok() {
                prop_assert_eq!(patched(object, &json!([operation])), Ok(expected));
            }
        }
    }
}
