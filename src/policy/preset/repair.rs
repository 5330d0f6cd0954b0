//! `preset: repair`: what an operator does to fix a cluster. None of it changes what a pod runs.
//!
//! `tests/cluster/rehearsal.rs` runs each of kubectl's commands for these against a hung webhook.

use serde_json::Value;

use crate::admission::Review;

/// A larger review must not be parsed here.
const LARGEST: usize = 512 << 10;
const RESTARTED_AT: &str = "/spec/template/metadata/annotations/kubectl.kubernetes.io~1restartedAt";
/// The apiserver counts a DaemonSet's templates there.
const TEMPLATE_GENERATION: &str = "/metadata/annotations/deprecated.daemonset.template.generation";

pub(super) fn holds(review: &Review) -> bool {
    let request = &review.request;
    let (group, resource) = (&*request.resource.group, &*request.resource.resource);
    match (&*request.operation, group, resource, &*request.sub_resource) {
        ("CREATE", "", "pods", "eviction")
        | ("DELETE", "", "pods", "")
        | ("CONNECT", "", "pods", "exec") => true,
        ("UPDATE", "apps", _, "scale") => true,
        ("UPDATE", "", "nodes", "") => changes_only(review, "/spec/unschedulable") == Some(true),
        ("UPDATE", "apps", "deployments" | "statefulsets" | "daemonsets", "") => {
            changes_only(review, RESTARTED_AT) == Some(true)
        }
        _ => false,
    }
}

fn changes_only(review: &Review, pointer: &str) -> Option<bool> {
    if review.body().len() > LARGEST {
        return None;
    }
    let objects = review.objects()?;
    let [old, new] = [&objects.old, &objects.new].map(|side| {
        let mut object: Value = serde_json::from_slice(&side.as_ref()?.json).ok()?;
        for ignored in
            [pointer, "/metadata/managedFields", "/metadata/generation", TEMPLATE_GENERATION]
        {
            let (parent, key) = ignored.rsplit_once('/')?;
            let key = key.replace("~1", "/");
            if let Some(Value::Object(map)) = object.pointer_mut(parent) {
                map.remove(&key);
            }
        }
        // The first restart adds the map too.
        if let Some(Value::Object(metadata)) = object.pointer_mut("/spec/template/metadata") {
            metadata.retain(|_, value| value.as_object().is_none_or(|map| !map.is_empty()));
        }
        Some(object)
    });
    Some(old? == new?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_update_counts_only_if_it_is_a_restart_and_nothing_else() {
        let restart = json!({"annotations": {"kubectl.kubernetes.io/restartedAt": "now"}});
        for (change, expected) in [
            (json!({"metadata": restart}), true),
            (json!({"metadata": restart, "spec": {"hostNetwork": true}}), false),
            (json!({"metadata": {"annotations": {"other": "now"}}}), false),
        ] {
            let review = crate::fixtures::edited("deployment-update", |request| {
                request["object"] = request["oldObject"].clone();
                json_patch::merge(&mut request["object"]["spec"]["template"], &change);
            });
            assert_eq!(holds(&review), expected, "{change}");
        }
        assert!(!holds(&crate::fixtures::review("pod-create")));
    }
}
