//! Network policies: those of other kinds, which `inject` can only name, and new NetworkPolicies
//! that let proxies call the webhook's pods. A policy isolates every pod that it selects, so these select only pods that an existing policy already isolates.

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
    let isolated = |direction: &str| {
        let mut specs = existing.iter().map(|index| &stream.objects[*index]["spec"]);
        let spec = specs.find(|spec| isolates(spec, direction))?;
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
    let ingress = isolated("Ingress").map(|pods| {
        let from = standby.as_ref().unwrap_or(&webhooks);
        policy("Ingress", pods, json!([{"from": [{"podSelector": from}], "ports": [tcp(port)]}]))
    });
    let egress = isolated("Egress").map(|pods| {
        let mut rules = vec![json!({"to": [{"podSelector": webhooks}], "ports": [tcp(port)]})];
        // No selector can match the apiserver, so its usual ports are allowed instead. That would
        // open too much for the webhook's own pods.
        rules.extend(standby.is_some().then(|| json!({"ports": [tcp(443), tcp(6443)]})));
        policy("Egress", standby.clone().unwrap_or(pods), rules.into())
    });
    ingress.into_iter().chain(egress).collect()
}

fn isolates(spec: &Value, direction: &str) -> bool {
    match list(&spec["policyTypes"]) {
        [] => direction == "Ingress" || !list(&spec["egress"]).is_empty(),
        types => types.iter().any(|it| it == direction),
    }
}

/// Whether policies isolate the pods, and none has a rule that may lead to the apiserver.
pub(super) fn keep_from_the_api(stream: &Stream, workload: &Value) -> bool {
    let policies = discover::network_policies(stream, workload);
    let specs = || policies.iter().map(|index| &stream.objects[*index]["spec"]);
    let may_lead_there = |rule: &Value| {
        let (peers, ports) = (list(&rule["to"]), list(&rule["ports"]));
        (peers.is_empty() || peers.iter().any(|it| it["ipBlock"].is_object()))
            && (ports.is_empty() || ports.iter().any(|it| it["port"] == 443 || it["port"] == 6443))
    };
    specs().any(|spec| isolates(spec, "Egress"))
        && !specs().flat_map(|spec| list(&spec["egress"])).any(may_lead_there)
}

/// The policies that may keep calls from the proxy's port, and that are not Kubernetes' own: any kind of
/// network policy that may select the pods, and a mesh's policy that names the webhook's `port`.
pub(super) fn of_other_kinds(stream: &Stream, workload: &Value, port: u16) -> Vec<String> {
    let (labels, port) = (tree::pod_labels(workload), port.to_string());
    let applies = |policy: &&Value| {
        let (kind, spec) = (tree::text(&policy["kind"]), &policy["spec"]);
        let selectors = ["endpointSelector", "podSelector", "selector"].map(|key| &spec[key]);
        // Cilium's keys may name their source, as in `k8s:app`, or a label that Cilium adds itself.
        let is_plain = |it: &&Value| {
            let ciliums = ["k8s:", "any:", "io.kubernetes.", "io.cilium."];
            it.is_object() && !ciliums.iter().any(|prefix| it.to_string().contains(prefix))
        };
        let selector = selectors.into_iter().find(is_plain).and_then(crate::config::selector);
        let names_the_port =
            || spec.to_string().split(|c: char| !c.is_ascii_digit()).any(|it| it == port);
        let is_of_a_mesh = matches!(kind, "AuthorizationPolicy" | "PeerAuthentication" | "Server");
        (kind.ends_with("NetworkPolicy") || (is_of_a_mesh && names_the_port()))
            && !discover::is_of_kubernetes(policy)
            && tree::same_namespace(tree::namespace(policy), tree::namespace(workload))
            && selector.is_none_or(|it| it.matches(Some(&labels)))
    };
    stream.objects.iter().filter(applies).map(tree::title).collect()
}
