//! Applies a webhook's JSON Patch as the apiserver does.
//!
//! The apiserver uses `evanphx/json-patch` v4, which is looser than RFC 6902: it takes negative
//! indexes, an absent `value` as null, and `replace` or `copy` of an absent key.

use serde::{Serialize, Serializer};

use super::json;
use super::tree::{Allowance, Content, MAX_DEPTH, Node, TooComplex};

/// Each `copy` can double the object, so the total is capped. The apiserver has a similar cap.
const MAX_COPIED_BYTES: usize = 3 << 20;

/// Approximate memory used by a new member or element.
const ADDED_BYTES: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(crate) enum PatchError {
    /// The apiserver fails the request, even under `failurePolicy: Ignore`.
    #[error("the patch does not apply")]
    DoesNotApply,
    /// The patch exceeds one of the proxy's limits, so whether it would apply is unknown.
    #[error("the patch cannot be tried")]
    Undetermined,
}

use PatchError::{DoesNotApply, Undetermined};

/// Unescaped keys and indexes. Empty for the whole object.
pub(crate) type Path = Vec<String>;

#[derive(Clone, Serialize)]
#[serde(tag = "op", rename_all = "lowercase")]
pub(crate) enum Operation<'a> {
    Add {
        #[serde(serialize_with = "pointer")]
        path: Path,
        value: Node<'a>,
    },
    Remove {
        #[serde(serialize_with = "pointer")]
        path: Path,
    },
    Replace {
        #[serde(serialize_with = "pointer")]
        path: Path,
        value: Node<'a>,
    },
    Test {
        #[serde(serialize_with = "pointer")]
        path: Path,
        value: Node<'a>,
    },
    Move {
        #[serde(serialize_with = "pointer")]
        from: Path,
        #[serde(serialize_with = "pointer")]
        path: Path,
    },
    Copy {
        #[serde(serialize_with = "pointer")]
        from: Path,
        #[serde(serialize_with = "pointer")]
        path: Path,
    },
}

/// Visits a patch's operations in turn, and holds only one at a time.
pub(crate) fn operations<'a>(
    patch: &'a [u8],
    allowance: &Allowance,
    mut visit: impl FnMut(Operation<'a>) -> Result<(), PatchError>,
) -> Result<(), PatchError> {
    let mut error = Undetermined;
    let visited = json::elements(patch, |text| {
        Operation::parse(text, allowance).and_then(&mut visit).map_err(|it| error = it).ok()
    });
    allowance.check(visited)?.ok_or(error)
}

/// `object` after `patch`.
pub(crate) fn apply<'a>(patch: &'a [u8], mut object: Node<'a>) -> Result<Node<'a>, PatchError> {
    let (allowance, mut copied) = (object.allowance().clone(), 0);
    operations(patch, &allowance, |operation| {
        if let Operation::Copy { from, .. } = &operation {
            copied += get(&mut object, from).map_or(0, |value| value.size());
        }
        if copied > MAX_COPIED_BYTES { Err(Undetermined) } else { operation.apply(&mut object) }
    })?;
    Ok(object)
}

/// Whether `patch` applies to the JSON text `object`.
pub(crate) fn attempt(patch: &[u8], object: &[u8]) -> Result<(), PatchError> {
    apply(patch, Allowance::new(patch.len() + object.len()).node(object)).map(drop)
}

/// The JSON pointers at which `object` patched with `new` differs from `object` patched with `old`.
/// Either patch may be empty.
pub(crate) fn changes(object: &[u8], old: &[u8], new: &[u8]) -> Result<Vec<String>, PatchError> {
    let allowance = Allowance::new(2 * object.len() + old.len() + new.len());
    let [old, new] = [old, new].map(|patch| {
        if patch.is_empty() {
            Ok(allowance.node(object))
        } else {
            apply(patch, allowance.node(object))
        }
    });
    let operations = difference(&old?, &new?);
    let places = operations.iter().flat_map(Operation::targets).map(|path| to_pointer(path));
    allowance.check(places.collect()).map_err(|_| Undetermined)
}

/// The patch as text; empty for no operations.
pub(crate) fn encode(operations: &[Operation]) -> Option<Vec<u8>> {
    if operations.is_empty() { Some(Vec::new()) } else { serde_json::to_vec(operations).ok() }
}

/// The operations that turn `old` into `new`.
pub(crate) fn difference<'a>(old: &Node<'a>, new: &Node<'a>) -> Vec<Operation<'a>> {
    fn walk<'a>(old: &Node<'a>, new: &Node<'a>, at: &mut Path, found: &mut Vec<Operation<'a>>) {
        let mut child = |key: String, old: Option<&Node<'a>>, new: Option<&Node<'a>>| {
            at.push(key);
            let mut note = |operation: &dyn Fn(Path) -> Operation<'a>, node: &Node| {
                let memory = at.iter().map(|key| key.len() + size_of::<String>()).sum::<usize>();
                found.extend(
                    node.allowance().spend(memory + ADDED_BYTES, 0).map(|()| operation(at.clone())),
                );
            };
            match (old, new) {
                (Some(old), Some(new)) if old.has_same_text(new) => {}
                (Some(old), Some(new)) if are_alike(old, new) && at.len() < MAX_DEPTH => {
                    walk(old, new, at, found)
                }
                (Some(old), Some(new)) if old == new => {}
                (Some(_), Some(new)) => {
                    note(&|path| Operation::Replace { path, value: new.clone() }, new)
                }
                (None, Some(new)) => note(&|path| Operation::Add { path, value: new.clone() }, new),
                (Some(old), None) => note(&|path| Operation::Remove { path }, old),
                (None, None) => {}
            }
            at.pop();
        };
        for (key, value) in new.members() {
            child(key.to_string(), old.get(&key), Some(value));
        }
        for (key, value) in old.members().filter(|(key, _)| new.get(key).is_none()) {
            child(key.into(), Some(value), None);
        }
        let (old, new) = (old.elements(), new.elements());
        for index in (0..new.len()).chain((new.len()..old.len()).rev()) {
            child(index.to_string(), old.get(index), new.get(index));
        }
    }
    fn are_alike(a: &Node, b: &Node) -> bool {
        (a.is_object() && b.is_object()) || (a.is_array() && b.is_array())
    }
    let mut found = Vec::new();
    match are_alike(old, new) {
        true => walk(old, new, &mut Path::new(), &mut found),
        false => found.push(Operation::Replace { path: Path::new(), value: new.clone() }),
    }
    found
}

impl<'a> Operation<'a> {
    /// The paths at which it adds, replaces or removes something.
    pub(crate) fn targets(&self) -> impl Iterator<Item = &Path> {
        let targets = match self {
            Self::Test { .. } => [None, None],
            Self::Move { from, path } => [Some(from), Some(path)],
            Self::Add { path, .. }
            | Self::Replace { path, .. }
            | Self::Remove { path }
            | Self::Copy { path, .. } => [Some(path), None],
        };
        targets.into_iter().flatten()
    }

    pub(crate) fn apply(self, object: &mut Node<'a>) -> Result<(), PatchError> {
        let applied = match self {
            Self::Add { path, value } => add(object, &path, value),
            Self::Replace { path, value } => replace(object, &path, value),
            Self::Remove { path } => remove(object, &path).map(drop),
            Self::Test { path, value } if path.is_empty() => (*object == value).then_some(()),
            Self::Test { path, value } => get(object, &path).filter(|it| *it == value).map(drop),
            Self::Move { from, path } => {
                let value = remove(object, &from).ok_or(DoesNotApply)?;
                add(object, &path, check_depth(value, &from, &path)?)
            }
            Self::Copy { from, path } => {
                let value = get(object, &from).ok_or(DoesNotApply)?;
                add(object, &path, check_depth(value, &from, &path)?)
            }
        };
        applied.ok_or(DoesNotApply)
    }

    fn parse(text: &'a [u8], allowance: &Allowance) -> Result<Self, PatchError> {
        let [mut op, mut path, mut from, mut value] = [None; 4];
        let members = json::members(text, |key, text| {
            match &*key {
                b"op" => op = Some(text),
                b"path" => path = Some(text),
                b"from" => from = Some(text),
                b"value" => value = Some(text),
                _ => {}
            }
            Some(())
        });
        members.ok_or(DoesNotApply)?;
        let tokens =
            |text: Option<&[u8]>| match &*text.and_then(json::string).ok_or(DoesNotApply)? {
                "" => Ok(Path::new()),
                text if text.matches('/').count() > MAX_DEPTH => Err(Undetermined),
                // Whatever comes before the first slash is ignored.
                text => {
                    let tokens = text.split_once('/').ok_or(DoesNotApply)?.1.split('/');
                    Ok(tokens.map(|token| token.replace("~1", "/").replace("~0", "~")).collect())
                }
            };
        let (path, has_value) = (tokens(path)?, value.is_some());
        let value = allowance.node(value.unwrap_or(b"null"));
        Ok(match op.and_then(json::string).as_deref() {
            Some("add") => Self::Add { path, value },
            Some("remove") => Self::Remove { path },
            Some("replace") => Self::Replace { path, value },
            Some("test") if has_value => Self::Test { path, value },
            Some("move") => Self::Move { from: tokens(from)?, path },
            Some("copy") => Self::Copy { from: tokens(from)?, path },
            _ => return Err(DoesNotApply),
        })
    }
}

impl From<TooComplex> for PatchError {
    fn from(_: TooComplex) -> Self {
        Undetermined
    }
}

/// As an RFC 6901 pointer.
pub(crate) fn to_pointer(path: &[String]) -> String {
    path.iter().flat_map(|key| ["/".into(), key.replace('~', "~0").replace('/', "~1")]).collect()
}

fn pointer<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&to_pointer(path))
}

/// Fails if moving or copying `value` would nest the tree too deeply. That can only happen when
/// `to` is deeper than `from`.
fn check_depth<'a>(value: Node<'a>, from: &Path, to: &Path) -> Result<Node<'a>, PatchError> {
    let fits = to.len() <= from.len() || to.len() + value.depth() <= MAX_DEPTH;
    if fits { Ok(value) } else { Err(Undetermined) }
}

/// Parses an array index below `length`. A negative index counts from the end.
fn index(token: &str, length: usize) -> Option<usize> {
    match token.parse::<isize>().ok()? {
        negative @ ..0 => length.checked_add_signed(negative),
        index => Some(index.unsigned_abs()).filter(|index| *index < length),
    }
}

/// The container of the value at `path`, and the value's key or index in it.
fn parent<'t, 'a, 'p>(
    object: &'t mut Node<'a>,
    path: &'p [String],
) -> Option<(&'t mut Content<'a>, &'p str)> {
    let (last, parents) = path.split_last()?;
    let parent = parents.iter().try_fold(object, |node, token| match node.content_mut()? {
        Content::Array(items) => index(token, items.len()).map(|index| &mut items[index]),
        Content::Object(members) => members.get_mut(token.as_bytes()),
        Content::Scalar => None,
    })?;
    Some((parent.content_mut()?, last))
}

fn get<'a>(object: &mut Node<'a>, path: &[String]) -> Option<Node<'a>> {
    let null = object.allowance().node(b"null");
    match parent(object, path)? {
        (Content::Object(members), key) => {
            Some(members.get(key.as_bytes()).map_or(null, Node::clone))
        }
        (Content::Array(items), token) => items.get(index(token, items.len())?).cloned(),
        _ => None,
    }
}

fn add<'a>(object: &mut Node<'a>, path: &[String], value: Node<'a>) -> Option<()> {
    match parent(object, path)? {
        (Content::Object(members), key) => {
            value.allowance().spend(ADDED_BYTES + key.len(), 0)?;
            members.insert(key.as_bytes().to_vec().into(), value);
        }
        (Content::Array(items), token) => {
            let index = if token == "-" { items.len() } else { index(token, items.len() + 1)? };
            // Shifting the later elements counts as work.
            value.allowance().spend(ADDED_BYTES, items.len() - index)?;
            items.insert(index, value);
        }
        _ => return None,
    }
    Some(())
}

fn replace<'a>(object: &mut Node<'a>, path: &[String], value: Node<'a>) -> Option<()> {
    if path.is_empty() {
        return (value.is_object() || value.is_array()).then(|| *object = value);
    }
    match parent(object, path)? {
        (Content::Array(items), token) => {
            index(token, items.len()).map(|index| items[index] = value)
        }
        _ => add(object, path, value),
    }
}

fn remove<'a>(object: &mut Node<'a>, path: &[String]) -> Option<Node<'a>> {
    match parent(object, path)? {
        (Content::Object(members), key) => members.remove(key.as_bytes()),
        (Content::Array(items), token) => {
            let index = index(token, items.len())?;
            items[index].allowance().spend(0, items.len() - index)?;
            Some(items.remove(index))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures;

    fn patched(object: Value, patch: &Value) -> Result<Value, PatchError> {
        let (object, patch) = (object.to_string(), patch.to_string());
        let allowance = Allowance::new(object.len() + patch.len());
        apply(patch.as_bytes(), allowance.node(object.as_bytes())).map(|node| json!(node))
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
            assert_eq!(
                patched(json!({"a": {"l": []}}), &json!(vec![copy; 500])),
                Err(Undetermined)
            );
        }
    }

    #[test]
    fn to_move_a_large_value_costs_no_more_than_a_small_one() {
        let object = json!({"a": vec![json!({"k": 1}); 20_000], "b": {}});
        let moves = [("/a", "/b/c"), ("/b/c", "/a")]
            .map(|(from, path)| json!({"op": "move", "from": from, "path": path}));
        let patch: Value = moves.iter().cycle().take(20_000).cloned().collect();
        assert_eq!(patched(object.clone(), &patch), Ok(object), "it stays within its allowance");
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, ..fixtures::seeded() })]

        #[test]
        fn a_difference_turns_one_value_into_the_other(
            mut old in fixtures::json_value(), new in fixtures::json_value(),
        ) {
            let (texts, allowance) = ([old.to_string(), new.to_string()], Allowance::new(0));
            let [a, b] = texts.each_ref().map(|text| allowance.node(text.as_bytes()));
            let patch: json_patch::Patch = serde_json::from_value(json!(difference(&a, &b))).unwrap();
            json_patch::patch(&mut old, &patch).unwrap();
            prop_assert_eq!(old, new);
        }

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
