//! Undoes an injection. It finds what to remove by name and not by position, so it also works on
//! manifests read back from a cluster.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::discover::{is_named, reference};
use super::names::{DIRECT_PORT, MARK, NAME};
use super::sidecar::{CLIENT_VOLUME, CONFIG_VOLUME, TLS_VOLUME, TOKEN_VOLUME};
use super::stream::Stream;
use super::tree::{
    self, WORKLOADS, each_mut, list, pod, prune, remove_items, set_or_remove, slot, text, title,
};
use super::{bridge, mesh, neighbours, ports};
use crate::tools::Error;

const POD: &[&str] = &["spec", "template", "spec"];

pub(crate) fn is_marked(object: &Value, service: &str) -> bool {
    tree::record(object).is_some_and(|record| is_named(text(&record["service"]), service))
}

/// The parsed [`MARK`] annotation of `object`, if it belongs to the injection for `service`. With
/// no `service`, any injection counts.
fn record(object: &Value, service: Option<&str>) -> Result<Option<Value>, String> {
    if service.is_some_and(|it| !is_marked(object, it)) {
        return Ok(None);
    }
    tree::mark(object).map(serde_json::from_str).transpose().map_err(|_| {
        format!(
            "{}: the annotation {MARK} is damaged; use the manifests from before the injection",
            title(object)
        )
    })
}

fn restore_selectors(object: &mut Value, service: Option<&str>) -> bool {
    neighbours::restore(object, |name| service.is_none_or(|service| is_named(name, service)))
}

/// Undoes the injection for `service`, or all of them.
pub(super) fn all(stream: &mut Stream, service: Option<&str>) -> Result<Vec<String>, Error> {
    let (mut summary, mut to_delete) = (Vec::new(), BTreeMap::<String, Vec<String>>::new());
    let (mut has_proxies, mut has_routes) = (false, false);
    for object in &mut stream.objects {
        let (title, mut changed) = (title(object), restore_selectors(object, service));
        if service.is_none_or(|it| is_named(&reference(object), it)) {
            changed |= bridge::leave(object);
        }
        if let Some(record) = record(object, service)? {
            let is_workload = tree::is_workload(object);
            has_proxies |= record["container"].is_string();
            if record["added"] == true {
                has_routes |= is_workload;
                to_delete.entry(tree::namespace(object).into()).or_default().push(title);
                *object = Value::Null;
                continue;
            }
            has_routes |= !is_workload;
            restore_object(object, &record);
            changed = true;
        }
        if changed {
            summary.push(format!("{title}: restored"));
        }
    }
    if has_proxies && has_routes {
        summary.push("warning: this changes how calls reach pods that still have the proxy. To lose no call, first apply the output of this command with --prepare, if you have not done so already".into());
    }
    for (namespace, titles) in to_delete.into_iter().rev() {
        let flag = if namespace.is_empty() { namespace } else { format!(" -n {namespace}") };
        summary.push(format!(
            "to delete what inject added, once the rollout has finished, run: kubectl{flag} delete {}",
            titles.join(" ")
        ));
    }
    if summary.is_empty() {
        summary.push("nothing here was injected".into());
    }
    Ok(summary)
}

/// `--remove --prepare`, the first of two applies. It removes the proxies, which then drain, but
/// keeps the Service ports and NetworkPolicies that route to them.
pub(super) fn prepare(stream: &mut Stream, service: Option<&str>) -> Result<Vec<String>, Error> {
    let mut summary = Vec::new();
    for index in stream.of_kind(&WORKLOADS) {
        let Some(mut record) = record(&stream.objects[index], service)? else { continue };
        let reference = text(&record["service"]).to_owned();
        // The number by which the Service used to target the webhook, if it did.
        let number = (stream
            .objects
            .iter()
            .filter(|it| it["kind"] == "Service" && is_marked(it, &reference)))
        .find_map(|it| tree::target_port(&tree::record(it)?).as_u64());
        let workload = &mut stream.objects[index];
        if record["added"] == true {
            *slot(workload, &["spec", "replicas"]) = json!(0);
            summary.push(format!("{}: scaled to zero", title(workload)));
        } else if record["container"].is_string() {
            let mut named = list(&slot(&mut record, &["namedPorts"]).take()).to_vec();
            restore_selectors(workload, service);
            restore_object(workload, &record);
            if let Some(number) =
                number.filter(|it| ports::name_of(pod(workload), *it, "TCP").is_none())
            {
                named.push(ports::name(
                    slot(workload, POD),
                    number,
                    "TCP",
                    text(&record["portName"]),
                ));
            }
            if !named.is_empty() {
                tree::extend_mark(workload, &reference, "namedPorts", named);
            }
            summary.push(format!("{}: took the sidecar out", title(workload)));
        }
    }
    summary.push(match summary.len() {
        0 => "nothing here has the sidecar".into(),
        _ => "note: once this has rolled out, run the same command without --prepare".into(),
    });
    Ok(summary)
}

fn restore_object(object: &mut Value, record: &Value) {
    match text(&object["kind"]) {
        kind if WORKLOADS.contains(&kind) => {
            mesh::undo(slot(object, &POD[..2]), &record["meshPorts"]);
            restore_pod(slot(object, POD), record);
        }
        "Service" => {
            for port in each_mut(object, "/spec/ports") {
                let mut changed = std::iter::once(record).chain(list(&record["otherPorts"]));
                // A target that is not the name which was written is a later one of the owner's.
                if let Some(was) = changed.find(|it| {
                    it["port"] == port["port"]
                        && ports::protocol(it) == ports::protocol(port)
                        && it
                            .get("to")
                            .map_or(port["targetPort"].is_string(), |to| *to == port["targetPort"])
                }) {
                    set_or_remove(port, "targetPort", &was["targetPort"]);
                }
            }
        }
        _ => each_mut(object, "/spec/ingress").for_each(|rule| {
            // Never remove the last entry: a rule without ports admits every port.
            if list(&rule["ports"]).iter().any(|entry| entry["port"] != record["port"]) {
                remove_items(rule, "ports", |entry| {
                    entry["port"] == record["port"] && entry["endPort"].is_null()
                });
            }
        }),
    }
    set_or_remove(slot(object, &["metadata", "annotations"]), MARK, &Value::Null);
    prune(slot(object, &["metadata"]), "annotations");
}

fn restore_pod(pod: &mut Value, record: &Value) {
    list(&record["namedPorts"]).iter().for_each(|named| ports::unname(pod, named));
    for key in ["containers", "initContainers"] {
        remove_items(pod, key, |container| container["name"] == NAME);
    }
    remove_items(pod, "volumes", |volume| {
        [CONFIG_VOLUME, TLS_VOLUME, CLIENT_VOLUME, TOKEN_VOLUME].contains(&text(&volume["name"]))
    });
    remove_items(pod, "imagePullSecrets", |secret| list(&record["pullSecrets"]).contains(secret));
    if let Some(sysctl) = record.get("sysctl") {
        remove_items(slot(pod, &["securityContext"]), "sysctls", |it| *it == sysctl["added"]);
        if sysctl["hadContext"] != true {
            prune(pod, "securityContext");
        }
    }
    if let Some(grace) = record.get("grace") {
        set_or_remove(pod, "terminationGracePeriodSeconds", grace);
    }
    for webhook in
        each_mut(pod, "/containers").filter(|container| container["name"] == record["container"])
    {
        remove_items(webhook, "ports", |port| port["name"] == record["portName"]);
        if let Some((hook, lifecycle)) = record.get("preStop").zip(webhook.get_mut("lifecycle")) {
            set_or_remove(lifecycle, "preStop", hook);
            prune(webhook, "lifecycle");
        }
        tree::rename_port(webhook, DIRECT_PORT, text(&record["portName"]));
    }
}
