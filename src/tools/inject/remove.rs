//! Undoes an injection. It goes by names, so it also works on manifests read back from a cluster.

use serde_json::Value;

use super::discover::is_named;
use super::sidecar::{CONFIG_VOLUME, TLS_VOLUME};
use super::stream::Stream;
use super::tree::{self, WORKLOADS, each_mut, prune, remove_items, restore, slot, text, title};
use super::{DIRECT_PORT, MARK, NAME};
use crate::tools::Error;

pub(super) fn is_marked(object: &Value, service: &str) -> bool {
    tree::record(object).is_some_and(|record| is_named(text(&record["service"]), service))
}

/// Undoes the injection for `service`, or all of them.
pub(super) fn all(stream: &mut Stream, service: Option<&str>) -> Result<Vec<String>, Error> {
    let mut summary = Vec::new();
    for object in stream
        .objects
        .iter_mut()
        .filter(|object| service.is_none_or(|service| is_marked(object, service)))
    {
        let (title, Some(mark)) = (title(object), tree::mark(object)) else { continue };
        let record: Value = serde_json::from_str(mark).map_err(|_| format!("{title}: the annotation {MARK} is damaged; use the manifests from before the injection"))?;
        if record["added"] == true {
            *object = Value::Null;
            summary.push(format!(
                "{title}: left out; delete it from the cluster once the rollout has finished"
            ));
            continue;
        }
        match text(&object["kind"]) {
            kind if WORKLOADS.contains(&kind) => {
                restore_pod(slot(object, &["spec", "template", "spec"]), &record)
            }
            "Service" => {
                let ports =
                    each_mut(object, "/spec/ports").filter(|port| port["port"] == record["port"]);
                ports.for_each(|port| restore(port, "targetPort", &record["targetPort"]));
            }
            _ => each_mut(object, "/spec/ingress").for_each(|rule| {
                // Never the last entry: a rule without ports admits every port.
                if tree::list(&rule["ports"]).iter().any(|entry| entry["port"] != record["port"]) {
                    remove_items(rule, "ports", |entry| {
                        entry["port"] == record["port"] && entry["endPort"].is_null()
                    });
                }
            }),
        }
        restore(slot(object, &["metadata", "annotations"]), MARK, &Value::Null);
        prune(slot(object, &["metadata"]), "annotations");
        summary.push(format!("{title}: restored"));
    }
    if summary.is_empty() {
        summary.push("nothing here was injected".into());
    }
    Ok(summary)
}

fn restore_pod(pod: &mut Value, record: &Value) {
    for key in ["containers", "initContainers"] {
        remove_items(pod, key, |container| container["name"] == NAME);
    }
    remove_items(pod, "volumes", |volume| {
        [CONFIG_VOLUME, TLS_VOLUME].contains(&text(&volume["name"]))
    });
    if let Some(grace) = record.get("grace") {
        restore(pod, "terminationGracePeriodSeconds", grace);
    }
    for webhook in
        each_mut(pod, "/containers").filter(|container| container["name"] == record["container"])
    {
        remove_items(webhook, "ports", |port| port["name"] == record["portName"]);
        if let Some((hook, lifecycle)) = record.get("preStop").zip(webhook.get_mut("lifecycle")) {
            restore(lifecycle, "preStop", hook);
            prune(webhook, "lifecycle");
        }
        tree::rename_port(webhook, DIRECT_PORT, text(&record["portName"]));
    }
}
