//! Builds the `fallback.mutate` patch for an allow, checking each step against the object.
//!
//! A patch that does not apply fails the request even under `Ignore`, and one that is applied
//! twice (`reinvocationPolicy: IfNeeded`) must change nothing the second time.

use json_patch::PatchOperation;
use serde_json::json;

use super::outcome::Reason;
use super::selector::Labels;
use crate::admission::patch::{self, Operation, PatchError};
use crate::admission::tree::{Allowance, Content, Node};
use crate::admission::{Request, Review};

/// The apiserver refuses an object whose annotations, keys and values together, are larger.
const MAX_ANNOTATION_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Mutate {
    pub(crate) labels: Labels,
    pub(crate) annotations: Labels,
    pub(crate) patch: Vec<PatchOperation>,
}

impl Mutate {
    /// The patch as text, empty if there is nothing to do.
    pub(super) fn patch_for(&self, review: &Review) -> Result<Vec<u8>, Reason> {
        if !is_stored(&review.request) {
            return Ok(Vec::new());
        }
        let object = review.objects().and_then(|objects| objects.new.as_ref());
        let object = &object.ok_or(Reason::MutateDoesNotApply)?.json;
        let own = json!(self.patch).to_string();
        let marks = json!({"labels": self.labels, "annotations": self.annotations}).to_string();
        let allowance = Allowance::new(object.len() + own.len());
        let draft = Draft { document: allowance.node(object), operations: Vec::new() };
        let patch = draft.finish(own.as_bytes(), &allowance.node(marks.as_bytes()));
        allowance.check(patch)?.ok_or(Reason::MutateDoesNotApply)
    }
}

/// Whether the review's `object` is what the apiserver will store. On other objects, such as a
/// Scale, an Eviction or an access review, an added label or annotation is either lost or refused.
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

/// A patch, and the object with that patch applied so far.
struct Draft<'a> {
    document: Node<'a>,
    operations: Vec<Operation<'a>>,
}

impl<'a> Draft<'a> {
    /// Adds the rule's `own` operations, and then its labels and annotations.
    fn finish(mut self, own: &'a [u8], marks: &Node<'a>) -> Option<Vec<u8>> {
        let ensure = |operation| self.ensure(operation).ok_or(PatchError::DoesNotApply);
        patch::operations(own, marks.allowance(), ensure).ok()?;
        for map in ["labels", "annotations"] {
            for (key, value) in marks.get(map)?.members() {
                self.add(&["metadata", map, &key].map(String::from), value.clone(), false)?;
            }
        }
        let annotations = self.document.at(&["metadata", "annotations"]).into_iter();
        let sizes = annotations
            .flat_map(Node::members)
            .map(|(key, value)| key.len() + value.as_str().map_or(0, |text| text.len()));
        let fits = self.operations.is_empty() || sizes.sum::<usize>() <= MAX_ANNOTATION_BYTES;
        if fits { patch::encode(&self.operations) } else { None }
    }

    fn push(&mut self, operation: Operation<'a>) -> Option<()> {
        self.operations.push(operation.clone());
        operation.apply(&mut self.document).ok()
    }

    /// Applies `operation` idempotently: nothing is added to the patch if its effect is already
    /// there.
    fn ensure(&mut self, operation: Operation<'a>) -> Option<()> {
        let get = |path: &[String]| self.document.at(path);
        match &operation {
            Operation::Add { path, value } => self.add(path, value.clone(), true),
            Operation::Copy { from, path } => self.add(path, get(from)?.clone(), true),
            Operation::Test { path, value } => get(path)?.is_same(value).then_some(()),
            Operation::Remove { path } if get(path).is_none() => Some(()),
            Operation::Move { from, path } if get(from).is_none() => {
                (path.last()? == "-" || get(path).is_some()).then_some(())
            }
            Operation::Replace { path, value } => match get(path) {
                Some(current) if current == value => Some(()),
                // The apiserver takes this for an `add`.
                None if get(path.split_last()?.1)?.is_object() => {
                    self.add(path, value.clone(), false)
                }
                _ => self.push(operation),
            },
            Operation::Remove { .. } | Operation::Move { .. } => self.push(operation),
        }
    }

    /// Adds `value`, creating missing parents. With `lists`, the parent of `-` or `0` is a list.
    fn add(&mut self, path: &[String], value: Node<'a>, lists: bool) -> Option<()> {
        let (last, parent) = path.split_last()?;
        let Some(holder) = self.document.at(parent).filter(|holder| !holder.is_null()) else {
            let content = match lists && matches!(last.as_str(), "-" | "0") {
                true => Content::Array(vec![value]),
                false => Content::Object([(last.clone().into_bytes().into(), value)].into()),
            };
            return self.add(parent, self.document.sibling(content), lists);
        };
        let is_there = holder.elements().iter().any(|item| contains(item, &value))
            || (holder.is_object() && holder.get(last) == Some(&value));
        if is_there { Some(()) } else { self.push(Operation::Add { path: path.into(), value }) }
    }
}

/// Whether `whole` is `part`, perhaps with the defaults that the apiserver fills in between calls.
fn contains<'a>(whole: &Node<'a>, part: &Node<'a>) -> bool {
    if whole.is_object() && part.is_object() {
        part.members().all(|(key, part)| {
            whole.get(&key).map_or_else(|| is_zero(part), |it| contains(it, part))
        })
    } else if whole.is_array() && part.is_array() {
        let (whole, part) = (whole.elements(), part.elements());
        part.len() <= whole.len()
            && whole.iter().zip(part).all(|(whole, part)| contains(whole, part))
    } else {
        whole.is_same(part)
    }
}

/// What Go's `omitempty` leaves out.
fn is_zero(value: &Node) -> bool {
    matches!(value.text(), b"null" | b"false" | b"0" | b"\"\"" | b"[]" | b"{}")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde::Deserialize;
    use serde_json::Value;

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
        let patch = compiled(mutate).patch_for(&review).ok()?;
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
            assert_eq!(mutate.patch_for(&fixtures::review(name)), Ok(Vec::new()), "{name}");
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
            assert_eq!(mutate.patch_for(&review), Ok(Vec::new()), "{resource}");
        }
    }

    #[test]
    fn it_does_not_push_annotations_past_the_apiservers_limit() {
        let mutate = json!({"annotations": {"b": "c"}});
        let with = |size| json!({"metadata": {"annotations": {"a": "x".repeat(size)}}});
        assert!(mutated(&mutate, &with(MAX_ANNOTATION_BYTES - 3)).is_some());
        assert!(mutated(&mutate, &with(MAX_ANNOTATION_BYTES - 2)).is_none());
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
