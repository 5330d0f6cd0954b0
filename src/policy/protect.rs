//! Keeps the webhook's patch from changing protected fields.
//!
//! The patch is applied, the protected values are put back, and the difference from the user's
//! object becomes the new patch. So it does not matter how an operation reached them.

use serde_json::Value;

use super::pointer::{Pointer, same};
use super::{Reason, Subject};
use crate::admission::{Patch, PatchError};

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
    const UNKNOWN: Reason = Reason::PatchUntriable;
    // The apiserver fails the request over a patch that does not apply, so that changes no field.
    let untried = |error| if error == PatchError::DoesNotApply { Ok(None) } else { Err(UNKNOWN) };
    let patch = match Patch::parse(patch) {
        Ok(patch) => patch,
        Err(error) => return untried(error),
    };
    if !patch.targets().any(|path| protected.iter().any(|pointer| may_reach(path, pointer))) {
        return Ok(None);
    }
    if subject.oversized {
        return Err(Reason::ReviewOversized);
    }
    let Some(object) = &subject.review.objects().ok_or(UNKNOWN)?.new else {
        return untried(PatchError::DoesNotApply);
    };
    let original: Value = serde_json::from_str(object.json()).map_err(|_| UNKNOWN)?;
    let mut patched = match patch.apply(original.clone()) {
        Ok(patched) => patched,
        Err(error) => return untried(error),
    };

    let changed = |document: &Value| -> Vec<String> {
        let differs = |at: &String| match (original.pointer(at), document.pointer(at)) {
            (Some(before), Some(after)) => !same(before, after),
            (before, after) => before != after,
        };
        protected.iter().map(Pointer::to_string).filter(differs).collect()
    };
    let held_back = changed(&patched);
    if held_back.is_empty() {
        return Ok(None);
    }
    // Moving one element home can shift another, so a second pass goes by position alone.
    for reorder in [true, false] {
        for pointer in protected {
            restore(Some(&original), &mut patched, &pointer.0, reorder);
        }
    }
    if !changed(&patched).is_empty() {
        return Err(UNKNOWN);
    }
    let difference = json_patch::diff(&original, &patched).0;
    let patch = if difference.is_empty() {
        Vec::new()
    } else {
        serde_json::to_vec(&difference).map_err(|_| UNKNOWN)?
    };
    Ok(Some(Trimmed { patch, held_back }))
}

/// False only if `path` leaves the pointer's at a key that is no list index.
fn may_reach(path: &[String], protected: &Pointer) -> bool {
    let fork = path.iter().zip(&protected.0).find(|(token, segment)| token != segment);
    fork.is_none_or(|(_, segment)| segment.parse::<usize>().is_ok())
}

/// Makes `path` under `current` lead to what it leads to under `original`, or to nothing.
fn restore(original: Option<&Value>, current: &mut Value, path: &[String], reorder: bool) {
    let Some((segment, rest)) = path.split_first() else { return };
    let before = original.and_then(|value| child(value, segment));
    let wanted = before
        .and_then(|value| rest.iter().try_fold(value, |value, segment| child(value, segment)));
    let index = segment.parse::<usize>().ok().filter(|index| index.to_string() == *segment);
    if let (Some(original), Some(_)) = (original, wanted)
        && std::mem::discriminant(original) != std::mem::discriminant(current)
    {
        *current =
            if original.is_object() { Value::Object(Default::default()) } else { original.clone() };
    }
    let slot = match (current, index) {
        (Value::Object(members), _) if wanted.is_some() => {
            Some(members.entry(segment).or_insert(Value::Null))
        }
        (Value::Object(members), _) if rest.is_empty() => {
            return drop(members.shift_remove(segment));
        }
        (Value::Object(members), _) => members.get_mut(segment),
        (Value::Array(items), Some(index)) if wanted.is_none() && rest.is_empty() => {
            return items.truncate(index);
        }
        (Value::Array(items), Some(index)) => {
            if let Some(Value::Array(originals)) = original.filter(|_| before.is_some()) {
                if reorder {
                    bring_home(originals, items, index);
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

fn child<'a>(value: &'a Value, segment: &str) -> Option<&'a Value> {
    value.pointer(&Pointer(vec![segment.into()]).to_string())
}

/// Puts the user's element back at `index` if the patch shifted or removed it, so that its
/// protected field is not written into a stranger. Kubernetes knows elements by `name`.
fn bring_home(originals: &[Value], items: &mut Vec<Value>, index: usize) {
    let original = &originals[index];
    let name = original.get("name").filter(|name| name.is_string());
    let is_it = |item: &Value| name.map_or(item == original, |name| item.get("name") == Some(name));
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
    use serde_json::json;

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
            Subject { review: &review, path: "/", namespace_labels: None, oversized: false };
        match trim(&pointers, &subject, &patch)? {
            None => object = Patch::parse(&patch).unwrap().apply(object).unwrap(),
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
