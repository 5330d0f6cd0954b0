//! Builds the patch that marks a fallback's allow, trying each step against the object.
//!
//! A patch that does not apply fails the request even under `Ignore`, and one that is applied
//! twice (`reinvocationPolicy: IfNeeded`) must change nothing the second time.

use json_patch::jsonptr::{Pointer, PointerBuf};
use json_patch::{AddOperation, PatchOperation, ReplaceOperation};
use serde::Deserialize;
use serde_json::{Value, json};

use super::pointer::same;
use super::selector::Labels;
use crate::admission::{Request, Review};

/// The apiserver refuses an object whose annotations, keys and values together, are larger.
const MOST_ANNOTATION_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Mutate {
    pub(crate) labels: Labels,
    pub(crate) annotations: Labels,
    pub(crate) patch: Vec<PatchOperation>,
}

impl Mutate {
    /// The patch as text, empty if there is nothing to do, or `None` if it cannot apply.
    pub(super) fn patch_for(&self, review: &Review) -> Option<Vec<u8>> {
        if !is_stored(&review.request) {
            return Some(Vec::new());
        }
        let object = review.objects()?.new.as_ref()?.json();
        let document = if self.patch.is_empty() {
            marks_of(object)
        } else {
            serde_json::from_str(object).ok()
        };
        let mut draft = Draft { document: document?, operations: Vec::new() };
        for operation in &self.patch {
            draft.ensure(operation)?;
        }
        for (map, entries) in [("labels", &self.labels), ("annotations", &self.annotations)] {
            for (key, value) in entries {
                draft.add(
                    &PointerBuf::from_tokens(["metadata", map, key]),
                    &json!(value),
                    false,
                )?;
            }
        }
        let annotations =
            draft.document["metadata"]["annotations"].as_object().into_iter().flatten();
        let size = |(key, value): (&String, &Value)| key.len() + value.as_str().map_or(0, str::len);
        if draft.operations.is_empty() {
            Some(Vec::new())
        } else if annotations.map(size).sum::<usize>() > MOST_ANNOTATION_BYTES {
            None
        } else {
            serde_json::to_vec(&draft.operations).ok()
        }
    }
}

/// Whether the review's `object` is what the apiserver will store. Any other, such as a Scale, an
/// Eviction or an access review, either loses a mark or is refused for having one.
fn is_stored(request: &Request) -> bool {
    let writes_the_object = matches!(
        request.sub_resource.as_str(),
        "" | "status" | "ephemeralcontainers" | "resize" | "finalize" | "approval"
    );
    let is_question =
        matches!(request.resource.group.as_str(), "authorization.k8s.io" | "authentication.k8s.io");
    matches!(request.operation.as_str(), "CREATE" | "UPDATE")
        && writes_the_object
        && !is_question
        && !request.is_for_core("bindings")
}

/// As much of an object as labels and annotations need, whatever the depth of the rest.
fn marks_of(object: &str) -> Option<Value> {
    #[derive(Deserialize, serde::Serialize)]
    struct Object {
        metadata: Option<Marks>,
    }
    #[derive(Deserialize, serde::Serialize)]
    struct Marks {
        labels: Option<Labels>,
        annotations: Option<Labels>,
    }
    serde_json::to_value(serde_json::from_str::<Object>(object).ok()?).ok()
}

/// A patch, and the object with that patch applied so far.
struct Draft {
    document: Value,
    operations: Vec<PatchOperation>,
}

impl Draft {
    fn get(&self, pointer: &Pointer) -> Option<&Value> {
        self.document.pointer(pointer.as_str())
    }

    fn push(&mut self, operation: PatchOperation) -> Option<()> {
        json_patch::patch(&mut self.document, std::slice::from_ref(&operation)).ok()?;
        self.operations.push(operation);
        Some(())
    }

    /// Brings about what `operation` is for, unless that is so already.
    fn ensure(&mut self, operation: &PatchOperation) -> Option<()> {
        match operation {
            PatchOperation::Add(op) => self.add(&op.path, &op.value, true),
            PatchOperation::Copy(op) => self.add(&op.path, &self.get(&op.from)?.clone(), true),
            PatchOperation::Test(op) => same(self.get(&op.path)?, &op.value).then_some(()),
            PatchOperation::Remove(op) if self.get(&op.path).is_none() => Some(()),
            PatchOperation::Move(op) if self.get(&op.from).is_none() => {
                (op.path.as_str().ends_with("/-") || self.get(&op.path).is_some()).then_some(())
            }
            PatchOperation::Replace(ReplaceOperation { path, value }) => match self.get(path) {
                Some(current) if current == value => Some(()),
                // The apiserver takes this for an `add`.
                None if self.get(path.parent()?)?.is_object() => self.add(path, value, false),
                _ => self.push(operation.clone()),
            },
            PatchOperation::Remove(_) | PatchOperation::Move(_) => self.push(operation.clone()),
        }
    }

    /// With `lists`, a missing parent of `-` or `0` becomes a list.
    fn add(&mut self, path: &Pointer, value: &Value, lists: bool) -> Option<()> {
        let (parent, last) = path.split_back()?;
        match self.get(parent) {
            None | Some(Value::Null) => {
                let is_list = lists && matches!(last.encoded(), "-" | "0");
                let holder =
                    if is_list { json!([value]) } else { json!({ last.decoded(): value }) };
                self.add(parent, &holder, lists)
            }
            Some(Value::Array(items)) if items.iter().any(|item| contains(item, value)) => Some(()),
            Some(Value::Object(_)) if self.get(path) == Some(value) => Some(()),
            _ => self.push(PatchOperation::Add(AddOperation {
                path: path.to_buf(),
                value: value.clone(),
            })),
        }
    }
}

/// Whether `whole` is `part`, perhaps with the defaults that the apiserver fills in between calls.
fn contains(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (Value::Object(whole), Value::Object(part)) => part
            .iter()
            .all(|(key, part)| whole.get(key).map_or(is_zero(part), |whole| contains(whole, part))),
        (Value::Array(whole), Value::Array(part)) => {
            part.len() <= whole.len()
                && whole.iter().zip(part).all(|(whole, part)| contains(whole, part))
        }
        _ => same(whole, part),
    }
}

/// What Go's `omitempty` leaves out.
fn is_zero(value: &Value) -> bool {
    [json!(null), json!(false), json!(0), json!(""), json!([]), json!({})].contains(value)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures;

    fn compiled(mutate: &Value) -> Mutate {
        let labels = |key| Labels::deserialize(&mutate[key]).unwrap_or_default();
        let patch = Option::deserialize(&mutate["patch"]).unwrap().unwrap_or_default();
        Mutate { labels: labels("labels"), annotations: labels("annotations"), patch }
    }

    /// The object after the patch, or `None` if there is no patch that applies.
    fn mutated(mutate: &Value, object: &Value) -> Option<Value> {
        let review = fixtures::edited("pod-create", |request| request["object"] = object.clone());
        let patch = compiled(mutate).patch_for(&review)?;
        let mut object = object.clone();
        if !patch.is_empty() {
            let patch: Vec<PatchOperation> = serde_json::from_slice(&patch).unwrap();
            json_patch::patch(&mut object, &patch).unwrap();
        }
        Some(object)
    }

    #[test]
    fn it_creates_parents_and_escapes_keys() {
        let mutate = json!({
            "labels": {"example.com/a": "1", "0": "2"},
            "patch": [{"op": "add", "path": "/spec/gates/-", "value": {"type": "x"}}],
        });
        let expected = json!({
            "metadata": {"labels": {"example.com/a": "1", "0": "2"}},
            "spec": {"gates": [{"type": "x"}]},
        });
        assert_eq!(mutated(&mutate, &json!({"metadata": {"labels": null}})), Some(expected));
    }

    #[test]
    fn an_element_that_has_since_been_defaulted_is_not_added_again() {
        let mutate =
            json!({"patch": [{"op": "add", "path": "/c/-", "value": {"name": "a", "tty": false}}]});
        let object = json!({"c": [{"name": "a", "imagePullPolicy": "Always"}]});
        assert_eq!(mutated(&mutate, &object), Some(object));
    }

    #[test]
    fn it_is_left_out_where_there_is_nothing_to_patch() {
        let mutate = compiled(&json!({"labels": {"a": "b"}}));
        for name in
            ["pod-delete", "pod-exec-connect", "pod-eviction-create", "deployment-scale-update"]
        {
            assert_eq!(mutate.patch_for(&fixtures::review(name)), Some(Vec::new()), "{name}");
        }
        for (group, resource) in [
            ("authorization.k8s.io", "selfsubjectaccessreviews"),
            ("authentication.k8s.io", "tokenreviews"),
            ("", "bindings"),
        ] {
            let review = fixtures::edited("secret-create", |request| {
                request["resource"] =
                    json!({"group": group, "version": "v1", "resource": resource});
            });
            assert_eq!(mutate.patch_for(&review), Some(Vec::new()), "{resource}");
        }
    }

    #[test]
    fn it_does_not_push_annotations_past_the_apiservers_limit() {
        let mutate = json!({"annotations": {"b": "c"}});
        let with = |size| json!({"metadata": {"annotations": {"a": "x".repeat(size)}}});
        assert!(mutated(&mutate, &with(MOST_ANNOTATION_BYTES - 3)).is_some());
        assert!(mutated(&mutate, &with(MOST_ANNOTATION_BYTES - 2)).is_none());
    }

    proptest! {
        #![proptest_config(fixtures::seeded())]

        /// `mutated` unwraps the application of whatever was emitted.
        #[test]
        fn every_emitted_patch_applies(
            spec in fixtures::json_value(),
            patch in prop::collection::vec(fixtures::json_operation(), 0..4),
        ) {
            let mutate = json!({"labels": {"a/b": "c"}, "patch": patch});
            if let Some(object) = mutated(&mutate, &json!({"spec": spec})) {
                prop_assert_eq!(&object["metadata"]["labels"]["a/b"], "c");
            }
        }

        #[test]
        fn an_add_changes_nothing_the_second_time(
            spec in fixtures::json_value(), path in fixtures::json_pointer(), end in "(/-)?",
            value in fixtures::json_value(),
        ) {
            let mutate = json!({"patch": [{"op": "add", "path": path + &end, "value": value}]});
            if let Some(once) = mutated(&mutate, &json!({"spec": spec})) {
                prop_assert_eq!(mutated(&mutate, &once), Some(once));
            }
        }
    }
}
