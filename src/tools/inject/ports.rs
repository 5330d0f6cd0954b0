//! Gives container ports names. A named `targetPort` is resolved for each pod, so the Service sends
//! no traffic to pods that lack the name.

use serde_json::{Value, json};

use super::tree::{each_mut, list, push, remove_items, set_or_remove, text};

pub(super) fn protocol(port: &Value) -> &str {
    port["protocol"].as_str().unwrap_or("TCP")
}

fn is_port(port: &Value, number: u64, wanted: &str) -> bool {
    port["containerPort"] == number && protocol(port) == wanted
}

fn declared(pod: &Value) -> impl Iterator<Item = &Value> {
    list(&pod["containers"]).iter().flat_map(|container| list(&container["ports"]))
}

pub(super) fn has_name(pod: &Value, name: &Value) -> bool {
    declared(pod).any(|port| port["name"] == *name)
}

pub(super) fn number_of(pod: &Value, name: &Value) -> Option<u64> {
    declared(pod).find(|port| port["name"] == *name)?["containerPort"].as_u64()
}

/// The name that `pod` gives this port.
pub(super) fn name_of<'a>(pod: &'a Value, number: u64, protocol: &str) -> Option<&'a str> {
    declared(pod)
        .filter(|port| is_port(port, number, protocol))
        .find_map(|port| port["name"].as_str())
}

/// Names a port where it is declared, or else declares it. Returns what [`unname`] needs.
pub(super) fn name(pod: &mut Value, number: u64, protocol: &str, name: &str) -> Value {
    for container in each_mut(pod, "/containers") {
        if let Some(port) = each_mut(container, "/ports").find(|it| is_port(it, number, protocol)) {
            set_or_remove(port, "name", &json!(name));
            return json!({"name": name});
        }
    }
    if let Some(first) = each_mut(pod, "/containers").next() {
        push(first, "ports", json!({"name": name, "containerPort": number, "protocol": protocol}));
    }
    json!({"name": name, "added": true})
}

pub(super) fn unname(pod: &mut Value, record: &Value) {
    let is_it = |port: &Value| port["name"] == text(&record["name"]);
    for container in each_mut(pod, "/containers") {
        if record["added"] == true {
            remove_items(container, "ports", is_it);
        }
        for port in each_mut(container, "/ports").filter(|port| is_it(port)) {
            set_or_remove(port, "name", &Value::Null);
        }
    }
}
