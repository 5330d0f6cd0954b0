//! Keeps the webhook's patch from changing protected fields.
//!
//! The patch is applied, the protected values are put back, and the difference from the user's
//! object becomes the new patch. So it does not matter how an operation reached them.

use super::outcome::Reason;
use super::pointer::Pointer;
use super::subject::Subject;
use crate::admission::patch::{self, PatchError};
use crate::admission::tree::{self, Allowance, Content, Node};

const UNKNOWN: Reason = Reason::PatchUndetermined;

/// A patch without its changes to protected fields.
pub(super) struct Trimmed {
    /// Empty if nothing is left of it.
    pub(super) patch: Vec<u8>,
    pub(super) held_back: Vec<String>,
}

/// `None` if the patch changes no protected field, and an error if that cannot be told.
pub(super) fn trim(
    protected: &[Pointer],
    subject: &Subject,
    patch: &[u8],
) -> Result<Option<Trimmed>, Reason> {
    // The apiserver fails the request over a patch that does not apply, so that changes no field.
    let untried = |error| if error == PatchError::DoesNotApply { Ok(None) } else { Err(UNKNOWN) };
    let allowance = Allowance::new(subject.review.body().len() + patch.len());
    let mut reaches = false;
    let read = patch::operations(patch, &allowance, |operation| {
        reaches |= operation.targets().any(|path| protected.iter().any(|it| may_reach(path, it)));
        Ok(())
    });
    if read.is_err() || !reaches {
        return read.map_or_else(untried, |()| Ok(None));
    }
    let Some(object) = &subject.objects_to_parse()?.new else {
        return untried(PatchError::DoesNotApply);
    };
    let original = allowance.node(&object.json);
    match patch::apply(patch, original.clone()) {
        Ok(patched) => {
            allowance.check(put_back(protected, &original, patched)).map_err(|_| UNKNOWN)?
        }
        Err(error) => untried(error),
    }
}

fn put_back<'a>(
    protected: &[Pointer],
    original: &Node<'a>,
    mut patched: Node<'a>,
) -> Result<Option<Trimmed>, Reason> {
    let changed = |document: &Node<'a>| -> Vec<String> {
        let differs = |at: &&Pointer| at.difference(Some(original), Some(document)).is_some();
        protected.iter().filter(differs).map(Pointer::to_string).collect()
    };
    let held_back = changed(&patched);
    if held_back.is_empty() {
        return Ok(None);
    }
    // Moving one element back to its index can shift another, so a second pass restores values by
    // position without reordering.
    for reorder in [true, false] {
        for pointer in protected {
            restore(Some(original), &mut patched, &pointer.0, reorder);
        }
    }
    if !changed(&patched).is_empty() {
        return Err(UNKNOWN);
    }
    let patch = patch::encode(&patch::difference(original, &patched)).ok_or(UNKNOWN)?;
    Ok(Some(Trimmed { patch, held_back }))
}

/// Whether an operation at `path` may affect `protected`. False only if the two diverge at a
/// segment that is not a list index, since editing a list can shift its other elements.
fn may_reach(path: &[String], protected: &Pointer) -> bool {
    let fork = path.iter().zip(&protected.0).find(|(token, segment)| token != segment);
    fork.is_none_or(|(_, segment)| segment.parse::<usize>().is_ok())
}

/// Sets `path` in `current` to its value in `original`, or removes it if `original` has none.
fn restore<'a>(
    original: Option<&Node<'a>>,
    current: &mut Node<'a>,
    path: &[String],
    reorder: bool,
) {
    let Some((segment, rest)) = path.split_first() else { return };
    if original.is_some_and(|original| original.has_same_text(current)) {
        return;
    }
    let before = original.and_then(|node| node.get(segment));
    let wanted = before.and_then(|node| node.at(rest));
    match wanted.and(original) {
        Some(original) if original.is_object() && !current.is_object() => {
            *current = original.allowance().node(b"{}");
        }
        Some(original) if original.is_array() && !current.is_array() => *current = original.clone(),
        _ => {}
    }
    let (key, null) = (segment.as_bytes(), current.allowance().node(b"null"));
    let Some(content) = current.content_mut() else { return };
    let slot = match (content, tree::index(segment)) {
        (Content::Object(members), _) if wanted.is_some() => {
            Some(members.entry(key.to_vec().into()).or_insert(null))
        }
        (Content::Object(members), _) if rest.is_empty() => {
            return drop(members.remove(key));
        }
        (Content::Object(members), _) => members.get_mut(key),
        (Content::Array(items), Some(index)) if wanted.is_none() && rest.is_empty() => {
            return items.truncate(index);
        }
        (Content::Array(items), Some(index)) => {
            if let Some(Content::Array(originals)) = before.and(original).map(Node::content) {
                if reorder {
                    restore_position(originals, items, index);
                }
                if wanted.is_some() {
                    items.extend(
                        originals.get(items.len()..=index).unwrap_or_default().iter().cloned(),
                    );
                }
            }
            items.get_mut(index)
        }
        _ => None,
    };
    match (slot, wanted) {
        (Some(slot), Some(wanted)) if rest.is_empty() => *slot = wanted.clone(),
        (Some(slot), _) => restore(before, slot, rest, reorder),
        (None, _) => {}
    }
}

/// Puts the user's element back at `index` if the patch shifted or removed it, so that its
/// protected field is not written into a different element. Elements are matched by `name`, as in
/// Kubernetes.
fn restore_position<'a>(originals: &[Node<'a>], items: &mut Vec<Node<'a>>, index: usize) {
    let original = &originals[index];
    let name = original.get("name").filter(|name| name.as_str().is_some());
    let is_it = |item: &Node<'a>| {
        name.map_or_else(|| item == original, |name| item.get("name") == Some(name))
    };
    if items.get(index).is_some_and(is_it) {
        return;
    }
    let element = match items.iter().position(is_it) {
        Some(found) => items.remove(found),
        None if items.len() < originals.len() => original.clone(),
        None => return,
    };
    items.insert(index.min(items.len()), element);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures;

    /// The object after the patch that we let through.
    fn outcome(protected: &[String], object: &Value, patch: &Value) -> Result<Value, Reason> {
        let review = fixtures::edited("pod-create", |request| request["object"] = object.clone());
        let pointers: Vec<Pointer> =
            protected.iter().map(|pointer| pointer.parse().unwrap()).collect();
        let patch = patch.to_string().into_bytes();
        let mut object = object.clone();
        let subject =
            Subject { review: &review, path: "/", namespace_labels: None, not_parsed: None };
        match trim(&pointers, &subject, &patch)? {
            None => {
                let text = object.to_string();
                object =
                    json!(patch::apply(&patch, Allowance::new(0).node(text.as_bytes())).unwrap());
            }
            Some(trimmed) if trimmed.patch.is_empty() => {}
            Some(trimmed) => {
                let patch: Vec<json_patch::PatchOperation> =
                    serde_json::from_slice(&trimmed.patch).unwrap();
                json_patch::patch(&mut object, &patch).unwrap();
            }
        }
        Ok(object)
    }

    #[test]
    fn protected_values_stay_and_the_rest_applies() {
        let app = json!({"name": "app", "image": "mine"});
        let sidecar = json!({"name": "sidecar", "image": "theirs"});
        let object = json!({"s": {"a": 1, "b": 2}, "c": [app]});
        for (pointer, patch, key, expected) in [
            (
                "/s/p",
                json!([{"op": "replace", "path": "/s/p", "value": true}, {"op": "remove", "path": "/s/b"}]),
                "s",
                json!({"a": 1}),
            ),
            (
                "/s/a",
                json!([{"op": "replace", "path": "/s", "value": {"z": 0}}]),
                "s",
                json!({"a": 1, "z": 0}),
            ),
            (
                "/s/a",
                json!([{"op": "move", "from": "/s/a", "path": "/s/m"}]),
                "s",
                json!({"a": 1, "b": 2, "m": 1}),
            ),
            (
                "/s/a",
                json!([{"op": "copy", "from": "/s/b", "path": "/s/a"}]),
                "s",
                json!({"a": 1, "b": 2}),
            ),
            (
                "/c/0/image",
                json!([{"op": "add", "path": "/c/0", "value": sidecar}]),
                "c",
                json!([app, sidecar]),
            ),
            ("/c/0/image", json!([{"op": "remove", "path": "/c/0"}]), "c", json!([app])),
            (
                "/c/0/image",
                json!([{"op": "replace", "path": "/c/-1/image", "value": "x"}]),
                "c",
                json!([app]),
            ),
            (
                "/c/0/image",
                json!([{"op": "add", "path": "/c/-1", "value": sidecar}]),
                "c",
                json!([app, sidecar]),
            ),
            (
                "/s/a",
                json!([{"op": "add", "path": "/s/a"}, {"op": "add", "path": "/s/b"}]),
                "s",
                json!({"a": 1, "b": null}),
            ),
        ] {
            assert_eq!(
                outcome(&[pointer.into()], &object, &patch).unwrap()[key],
                expected,
                "{patch}"
            );
        }
    }

    #[test]
    fn a_large_object_is_parsed_only_where_the_patch_goes() {
        let object = json!({"spec": {"a": 1, "items": vec![json!({"k": 1}); 175_000]}});
        let patch: Value = ["/spec/a", "/spec/items/9/k"]
            .map(|path| json!({"op": "replace", "path": path, "value": 2}))
            .into();
        let after = outcome(&["/spec/a".into()], &object, &patch).unwrap();
        assert_eq!([&after["spec"]["a"], &after["spec"]["items"][9]["k"]], [1, 2]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1500, ..fixtures::seeded() })]

        #[test]
        fn no_protected_value_changes(
            spec in fixtures::json_value(),
            candidates in prop::collection::vec(fixtures::json_operation(), 1..12),
            protected in prop::collection::vec(fixtures::json_pointer(), 1..4),
        ) {
            let object = json!({"spec": spec});
            let mut scratch = object.clone();
            let applies = |op: &Value| json_patch::patch(&mut scratch, &[serde_json::from_value(op.clone()).unwrap()]).is_ok();
            let patch: Value = candidates.into_iter().filter(applies).collect();
            let after = outcome(&protected, &object, &patch).unwrap();
            for pointer in &protected {
                prop_assert_eq!(after.pointer(pointer), object.pointer(pointer), "{} under {}", pointer, patch);
            }
        }
    }
}
