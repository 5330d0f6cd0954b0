//! Reads and edits manifests of any shape without panicking.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::names::MARK;
use crate::cluster::collection;
use crate::config::KEY;
use crate::policy::Labels;

pub(crate) const WORKLOADS: [&str; 3] = ["Deployment", "StatefulSet", "DaemonSet"];

pub(crate) const CONFIGURATIONS: [&str; 2] =
    ["ValidatingWebhookConfiguration", "MutatingWebhookConfiguration"];

pub(crate) const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

pub(crate) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub(crate) fn namespace(object: &Value) -> &str {
    text(&object["metadata"]["namespace"])
}

/// `Deployment/name`.
pub(crate) fn title(object: &Value) -> String {
    format!("{}/{}", text(&object["kind"]), name(object))
}

/// An empty namespace matches any, since Helm's output often omits it.
pub(crate) fn same_namespace(a: &str, b: &str) -> bool {
    a == b || a.is_empty() || b.is_empty()
}

pub(crate) fn pod(workload: &Value) -> &Value {
    &workload["spec"]["template"]["spec"]
}

pub(crate) fn pod_labels(workload: &Value) -> Labels {
    Labels::deserialize(&workload["spec"]["template"]["metadata"]["labels"]).unwrap_or_default()
}

/// Whether `service` selects this workload's pods.
pub(crate) fn selects(service: &Value, workload: &Value) -> bool {
    let selector = Labels::deserialize(&service["spec"]["selector"]).unwrap_or_default();
    let labels = pod_labels(workload);
    !selector.is_empty()
        && same_namespace(namespace(workload), namespace(service))
        && selector.iter().all(|(key, value)| labels.get(key) == Some(value))
}

/// A Service port's `targetPort`, which defaults to its `port`.
pub(crate) fn target_port(port: &Value) -> &Value {
    Some(&port["targetPort"]).filter(|target| !target.is_null()).unwrap_or(&port["port"])
}

/// The value at `path`, making maps on the way.
pub(crate) fn slot<'a>(value: &'a mut Value, path: &[&str]) -> &'a mut Value {
    path.iter().fold(value, |value, key| {
        if !value.is_object() {
            *value = Value::Object(Map::new());
        }
        &mut value[key]
    })
}

pub(crate) fn push(parent: &mut Value, key: &str, item: Value) {
    match slot(parent, &[key]) {
        Value::Array(items) => items.push(item),
        other => *other = json!([item]),
    }
}

pub(crate) fn each_mut<'a>(
    parent: &'a mut Value,
    pointer: &str,
) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    parent.pointer_mut(pointer).and_then(Value::as_array_mut).into_iter().flatten()
}

/// Sets a key, or with null removes it.
pub(crate) fn set_or_remove(parent: &mut Value, key: &str, value: &Value) {
    match parent.as_object_mut() {
        Some(map) if value.is_null() => drop(map.shift_remove(key)),
        Some(map) => drop(map.insert(key.into(), value.clone())),
        None => {}
    }
}

/// Removes a key whose list or map has become empty.
pub(crate) fn prune(parent: &mut Value, key: &str) {
    if parent[key] == json!([]) || parent[key] == json!({}) {
        set_or_remove(parent, key, &Value::Null);
    }
}

pub(crate) fn remove_items(parent: &mut Value, key: &str, unwanted: impl Fn(&Value) -> bool) {
    if let Some(items) = parent
        .get_mut(key)
        .and_then(Value::as_array_mut)
        .filter(|items| items.iter().any(&unwanted))
    {
        items.retain(|item| !unwanted(item));
        prune(parent, key);
    }
}

/// Removes the fields that the apiserver sets. Once `resourceVersion` has been applied, every later
/// apply fails with a conflict.
pub(crate) fn drop_server_fields(object: &mut Value) {
    if object["metadata"]["resourceVersion"].is_null() {
        return;
    }
    set_or_remove(object, "status", &Value::Null);
    let metadata = slot(object, &["metadata"]);
    for key in
        ["resourceVersion", "uid", "creationTimestamp", "generation", "managedFields", "selfLink"]
    {
        set_or_remove(metadata, key, &Value::Null);
    }
    if let Some(annotations) = metadata.get_mut("annotations") {
        for key in [LAST_APPLIED, "deployment.kubernetes.io/revision"] {
            set_or_remove(annotations, key, &Value::Null);
        }
    }
    prune(metadata, "annotations");
    if object["kind"] == "Service" && object["spec"]["clusterIP"] != "None" {
        for key in ["clusterIP", "clusterIPs"] {
            set_or_remove(slot(object, &["spec"]), key, &Value::Null);
        }
    }
}

/// Whether the two are versions of one object.
pub(crate) fn is_same(a: &Value, b: &Value) -> bool {
    (&a["kind"], name(a), namespace(a)) == (&b["kind"], name(b), namespace(b))
}

/// Writes the [`MARK`] annotation, with the `record` that `--remove` needs. `service` identifies
/// the injection that the object belongs to.
pub(crate) fn set_mark(object: &mut Value, service: &str, mut record: Value) {
    *slot(&mut record, &["service"]) = json!(service);
    *slot(object, &["metadata", "annotations", MARK]) = json!(record.to_string());
}

/// Appends to the list `key` in the [`MARK`] annotation, creating either if needed.
pub(crate) fn extend_mark(object: &mut Value, service: &str, key: &str, items: Vec<Value>) {
    let mut record = record(object).unwrap_or_default();
    items.into_iter().for_each(|item| push(&mut record, key, item));
    set_mark(object, service, record);
}

pub(crate) fn mark(object: &Value) -> Option<&str> {
    object["metadata"]["annotations"][MARK].as_str()
}

pub(crate) fn record(object: &Value) -> Option<Value> {
    serde_json::from_str(mark(object)?).ok()
}

/// Points a container's probes and hooks that name the port `from` at `to`, and renames the port.
pub(crate) fn rename_port(container: &mut Value, from: &str, to: &str) {
    each_mut(container, "/ports")
        .filter(|port| port["name"] == from)
        .for_each(|port| port["name"] = json!(to));
    for user in [
        "livenessProbe",
        "readinessProbe",
        "startupProbe",
        "lifecycle/postStart",
        "lifecycle/preStop",
    ] {
        for kind in ["httpGet", "tcpSocket"] {
            if let Some(port) =
                container.pointer_mut(&format!("/{user}/{kind}/port")).filter(|port| **port == from)
            {
                *port = json!(to);
            }
        }
    }
}

pub(crate) fn is_workload(object: &Value) -> bool {
    WORKLOADS.contains(&text(&object["kind"]))
}

/// Whether a change to this workload's template replaces no pod.
pub(crate) fn is_frozen(workload: &Value) -> bool {
    workload["spec"]["paused"] == true || workload["spec"]["updateStrategy"]["type"] == "OnDelete"
}

/// Whether an injection added it.
pub(crate) fn is_added(object: &Value) -> bool {
    record(object).is_some_and(|record| record["added"] == true)
}

pub(crate) fn group_and_version(object: &Value) -> (&str, &str) {
    let api_version = text(&object["apiVersion"]);
    api_version.split_once('/').unwrap_or(("", api_version))
}

/// The plural of its kind, as in an API path.
pub(crate) fn resource(object: &Value) -> String {
    let kind = kube::core::GroupVersionKind::gvk("", "", text(&object["kind"]));
    kube::core::ApiResource::from_gvk(&kind).plural
}

/// A pod as the workload's controller would create it.
pub(crate) fn pod_of(workload: &Value) -> Value {
    let mut pod = workload["spec"]["template"].clone();
    *slot(&mut pod, &["metadata", "generateName"]) = json!(format!("{}-", name(workload)));
    for claim in list(&workload["spec"]["volumeClaimTemplates"]) {
        push(&mut pod["spec"], "volumes", json!({"name": name(claim), "emptyDir": {}}));
    }
    pod
}

/// In the API.
pub(crate) fn path(object: &Value) -> String {
    format!("{}/{}", list_path(object), name(object))
}

pub(crate) fn list_path(object: &Value) -> String {
    collection(text(&object["apiVersion"]), namespace(object), &resource(object))
}

/// Whether this ConfigMap was added by `inject` and its configuration has been edited since.
pub(crate) fn is_edited(config_map: &Value) -> bool {
    record(config_map)
        .is_some_and(|mark| mark.get("sha256").is_some_and(|it| *it != fingerprint(config_map)))
}

pub(super) fn fingerprint(config_map: &Value) -> String {
    crate::text::sha256(text(&config_map["data"][KEY]).as_bytes())[..16].into()
}
