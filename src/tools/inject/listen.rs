//! Chooses the port on which the apiserver will call the sidecar.
//!
//! A cloud's firewall admits the control plane to a few ports only. On any other, the pods turn ready
//! and every call is dropped.

use serde_json::{Value, json};

use super::tree::{list, push, slot};

/// What a private GKE cluster admits, and the usual EKS set-up too.
const OPEN_ON_BOTH: [u16; 2] = [10250, 443];
/// The rest of what that EKS set-up admits, but for those of the control plane's own components.
const OPEN_ON_EKS: [u16; 3] = [4443, 8443, 9443];
/// The default of `listen`.
pub(super) const USUAL: u16 = 9543;

/// A port may appear only in an argument or a probe, so any number in the pod's spec counts as taken.
pub(super) fn taken(pod: &Value, webhook_port: u16) -> Vec<u16> {
    let text = pod.to_string();
    let numbers = text.split(|c: char| !c.is_ascii_digit()).filter_map(|it| it.parse().ok());
    numbers.chain([webhook_port]).collect()
}

/// The ports to try, best first. On the node's own network, the kubelet has 10250 and 443 takes root.
pub(super) fn candidates(pod: &Value) -> impl Iterator<Item = u16> {
    let best: &[u16] = if pod["hostNetwork"] == true { &[] } else { &OPEN_ON_BOTH };
    best.iter().copied().chain(OPEN_ON_EKS).chain(USUAL..u16::MAX)
}

/// Where the apiserver's calls to `port` are dropped by default, if anywhere.
pub(super) fn closed_on(port: u16) -> Option<&'static str> {
    match port {
        _ if OPEN_ON_BOTH.contains(&port) => None,
        _ if OPEN_ON_EKS.contains(&port) => Some("a private GKE cluster"),
        _ => Some("a private GKE cluster and on many EKS clusters"),
    }
}

/// Lets a pod that is not root listen on `port`. Returns the sysctl, if one had to be added.
pub(super) fn permit(pod: &mut Value, port: u16) -> Option<Value> {
    let low_ports = json!({"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"});
    let has_it =
        list(&pod["securityContext"]["sysctls"]).iter().any(|it| it["name"] == low_ports["name"]);
    if port >= 1024 || has_it || pod["hostNetwork"] == true {
        return None;
    }
    push(slot(pod, &["securityContext"]), "sysctls", low_ports.clone());
    Some(low_ports)
}
