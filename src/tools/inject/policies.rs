//! NetworkPolicies that let proxies call the webhook's pods. A policy isolates every pod that it
//! selects, so these select only pods that an existing policy already isolates.

use serde_json::{Value, json};

use super::discover;
use super::rbac::metadata;
use super::stream::Stream;
use super::tree::{self, list, slot};

/// Policies whose names start with `name`, for calls to `port`. The callers are the pods that
/// `standby` selects, which also need the API, or else the webhook's own.
pub(super) fn objects(
    stream: &Stream,
    (service, workload): (&Value, &Value),
    (name, port): (&str, u16),
    standby: Option<Value>,
) -> Vec<Value> {
    let (existing, labels) =
        (discover::network_policies(stream, workload), &service["spec"]["selector"]);
    let isolated = |direction: &str, by_default: fn(&Value) -> bool| {
        let spec = existing.iter().map(|index| &stream.objects[*index]["spec"]).find(|spec| {
            let types = list(&spec["policyTypes"]);
            types.iter().any(|it| it == direction) || (types.is_empty() && by_default(spec))
        })?;
        let mut pods = spec["podSelector"].clone();
        json_patch::merge(slot(&mut pods, &["matchLabels"]), labels);
        Some(pods)
    };
    let policy = |direction: &str, pods: Value, rules: Value| {
        let key = direction.to_lowercase();
        json!({
            "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
            "metadata": metadata(&format!("{name}-{key}"), tree::namespace(workload)),
            "spec": {"podSelector": pods, "policyTypes": [direction], key: rules},
        })
    };
    let (tcp, webhooks) =
        (|number: u16| json!({"protocol": "TCP", "port": number}), json!({"matchLabels": labels}));
    let ingress = isolated("Ingress", |_| true).map(|pods| {
        let from = standby.as_ref().unwrap_or(&webhooks);
        policy("Ingress", pods, json!([{"from": [{"podSelector": from}], "ports": [tcp(port)]}]))
    });
    let egress = isolated("Egress", |spec| !list(&spec["egress"]).is_empty()).map(|pods| {
        let mut rules = vec![json!({"to": [{"podSelector": webhooks}], "ports": [tcp(port)]})];
        // No selector can match the apiserver, so its usual ports are allowed instead. That would
        // open too much for the webhook's own pods.
        rules.extend(standby.is_some().then(|| json!({"ports": [tcp(443), tcp(6443)]})));
        policy("Egress", standby.clone().unwrap_or(pods), rules.into())
    });
    ingress.into_iter().chain(egress).collect()
}
