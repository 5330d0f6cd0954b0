//! Exempts the proxy's port from a service mesh. The apiserver is outside the mesh, so it can reach
//! only the ports that the pod's annotations exempt.

use serde_json::{Value, json};

use super::tree::{list, set_or_remove, text};

const PORT_LISTS: [&str; 5] = [
    "traffic.sidecar.istio.io/excludeInboundPorts",
    "config.linkerd.io/skip-inbound-ports",
    "config.linkerd.io/opaque-ports",
    "consul.hashicorp.com/transparent-proxy-exclude-inbound-ports",
    "traffic.kuma.io/exclude-inbound-ports",
];

/// Adds the proxy's port to each list that has the webhook's. Returns what [`undo`] needs.
pub(super) fn exempt(template: &mut Value, webhook: u16, proxy: u16) -> Vec<Value> {
    let Some(annotations) = template.pointer_mut("/metadata/annotations") else {
        return Vec::new();
    };
    let extend = |key: &str| {
        let ports = annotations[key].as_str().filter(|it| has(it, webhook) && !has(it, proxy))?;
        annotations[key] = json!(format!("{ports},{proxy}"));
        Some(json!({"key": key, "port": proxy}))
    };
    PORT_LISTS.into_iter().filter_map(extend).collect()
}

pub(super) fn undo(template: &mut Value, records: &Value) {
    let Some(annotations) = template.pointer_mut("/metadata/annotations") else { return };
    for record in list(records) {
        let (key, port) = (text(&record["key"]), record["port"].to_string());
        if let Some(ports) = annotations[key].as_str() {
            let rest: Vec<&str> = ports.split(',').filter(|it| *it != port).collect();
            set_or_remove(annotations, key, &json!(rest.join(",")));
        }
    }
}

/// Whether the mesh's proxy is already in the pod's manifest, in which case the annotations have no
/// effect.
pub(super) fn is_built_in(pod: &Value) -> bool {
    let mut containers = ["containers", "initContainers"].iter().flat_map(|key| list(&pod[key]));
    containers.any(|it| ["linkerd-proxy", "istio-proxy"].contains(&text(&it["name"])))
}

/// Whether `port` is in a list such as `443,8000-9000`.
fn has(ports: &str, port: u16) -> bool {
    ports.split(',').any(|entry| {
        let (first, last) = entry.split_once('-').unwrap_or((entry, entry));
        first
            .trim()
            .parse()
            .ok()
            .zip(last.trim().parse().ok())
            .is_some_and(|(first, last): (u16, u16)| (first..=last).contains(&port))
    })
}
