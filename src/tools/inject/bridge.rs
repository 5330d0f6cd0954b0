//! The bridge: a standby that takes all of the Service's calls while `install` replaces the pods.
//!
//! A pod with no proxy has no drain, so it loses calls as it ends. The bridge sends those to
//! another replica. Its pods also answer on the sidecar's port, which shows whether the apiserver
//! can reach that port before anything depends on it.

use serde_json::{Value, json};

use super::discover::Target;
use super::standby::Standby;
use super::stream::Stream;
use super::tree::{self, each_mut, prune, push, set_or_remove, slot};
use super::{callers, listen};
use crate::tools::Error;

/// On its pods. The value is the name of their Service.
pub(crate) const LABEL: &str = "failopen/bridge";
/// The port name that only its pods have.
const PORT: &str = "failopen-bridge";
/// On a Service that leads to it: the port, and what that targeted before.
const ANNOTATION: &str = "failopen/bridged";

/// Fails if calls of the apiserver for another of the webhook's ports would lead to the bridge, where
/// nothing listens on it. `running` has the Services as they are now.
pub(super) fn check(stream: &Stream, running: &[Value], target: &Target) -> Result<(), String> {
    let selects_it =
        |it: &&Value| it["kind"] == "Service" && tree::selects(it, &running[target.workload]);
    for service in running.iter().filter(selects_it) {
        // A conversion webhook is in no configuration, and has the usual port.
        let called =
            callers::callers(stream, service).map(|(_, it)| &it["clientConfig"]["service"]["port"]);
        let called = Vec::from_iter(called);
        let leads_astray = |port: &&Value| {
            (port["port"] == 443 || called.contains(&&port["port"]))
                && tree::target_port(port).as_u64().is_some_and(|it| it != u64::from(target.port))
        };
        if let Some(port) = tree::list(&service["spec"]["ports"]).iter().find(leads_astray) {
            return Err(format!(
                "port {} of {} targets a number, and would lead to a bridge too",
                port["port"],
                tree::title(service)
            ));
        }
    }
    Ok(())
}

/// `port` is the sidecar's.
pub(super) fn objects(
    standby: &Standby,
    stream: &Stream,
    namespace: Option<&str>,
    port: u16,
) -> Result<Vec<Value>, Error> {
    let mut labels = standby.labels.clone();
    labels[LABEL] = json!(tree::name(standby.service));
    let name = format!("{}-failopen-bridge", tree::name(standby.workload));
    let bridge = Standby {
        name,
        labels,
        replicas: 2,
        marks: false,
        config: standby.config.clone(),
        ..*standby
    };
    let mut objects = bridge.objects(stream, namespace)?;
    objects.retain(|object| object["kind"] != "PodDisruptionBudget");
    // A policy that admits the webhook's port by name will admit the sidecar's, but not this.
    if let Some(mut policy) = objects.iter().find(|it| it["spec"]["ingress"].is_array()).cloned() {
        policy["metadata"]["name"] = json!(format!("{}-check", bridge.name));
        policy["spec"]["podSelector"] = json!({"matchLabels": bridge.labels});
        policy["spec"]["ingress"] = json!([{"ports": [{"protocol": "TCP", "port": port}]}]);
        objects.insert(0, policy);
    }
    for deployment in objects.iter_mut().filter(|object| tree::is_workload(object)) {
        let pod = slot(deployment, &["spec", "template", "spec"]);
        let proxy = &mut pod["containers"][0];
        push(proxy, "ports", json!({"name": PORT, "containerPort": bridge.config.listen.port}));
        let check = json!({
            "name": "port-check", "image": proxy["image"], "resources": proxy["resources"], "securityContext": proxy["securityContext"],
            "args": ["demo", "webhook", "--listen", format!(":{port}"), "--control", "127.0.0.1:0"],
            "ports": [{"containerPort": port}],
        });
        push(pod, "containers", check);
        listen::permit(pod, port);
    }
    Ok(objects)
}

/// The Service's port that the bridge is for, if this is one of a bridge's objects.
pub(crate) fn service_port(object: &Value) -> Option<u64> {
    tree::record(object)?["bridge"].as_u64()
}

/// Makes this port of `service` lead to the bridge alone.
pub(crate) fn enter(service: &mut Value, number: u64) {
    leave(service);
    let mut was = Value::Null;
    for port in each_mut(service, "/spec/ports").filter(|port| port["port"] == number) {
        was = json!({"port": number, "targetPort": port["targetPort"]});
        port["targetPort"] = json!(PORT);
    }
    *slot(service, &["metadata", "annotations", ANNOTATION]) = json!(was.to_string());
}

/// Whether `service` leads to a bridge.
pub(crate) fn is_entered(service: &Value) -> bool {
    service["metadata"]["annotations"][ANNOTATION].is_string()
}

/// Undoes [`enter`]. Returns whether there was anything to undo.
pub(crate) fn leave(service: &mut Value) -> bool {
    let Some(was) = service["metadata"]["annotations"][ANNOTATION].as_str() else { return false };
    let was: Value = serde_json::from_str(was).unwrap_or_default();
    for port in each_mut(service, "/spec/ports").filter(|port| port["targetPort"] == PORT) {
        set_or_remove(port, "targetPort", &was["targetPort"]);
    }
    set_or_remove(slot(service, &["metadata", "annotations"]), ANNOTATION, &Value::Null);
    prune(slot(service, &["metadata"]), "annotations");
    true
}
