//! The narrowest RBAC for the watches and the Events that a configuration asks for.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::discover::account_name;
use crate::config::Config;

pub(super) enum Scope {
    /// `None` means the pod's own namespace.
    Namespace(Option<String>),
    Cluster,
}

fn watch(group: &str, resource: &str, name: Option<&str>) -> Value {
    let mut rule =
        json!({"apiGroups": [group], "resources": [resource], "verbs": ["list", "watch"]});
    if let Some(name) = name {
        rule["resourceNames"] = json!([name]);
    }
    rule
}

/// What it takes to find the other replicas, and to verify them.
pub(super) fn for_replicas(config: &Config) -> Vec<(Scope, Value)> {
    // The proxy watches all webhook configurations and picks those that call its Service. Their
    // names may not be known now, since some webhooks register themselves.
    let kinds: &[&str] =
        if config.upstream.trusts_bundles() { &["mutating", "validating"] } else { &[] };
    let bundles = kinds.iter().map(|kind| {
        (
            Scope::Cluster,
            watch("admissionregistration.k8s.io", &format!("{kind}webhookconfigurations"), None),
        )
    });
    // EndpointSlices have generated names, so this cannot be narrowed.
    let replicas = config.upstream.replicas.iter().filter(|replicas| replicas.service.is_some());
    let slices = replicas.map(|it| {
        (Scope::Namespace(it.namespace.clone()), watch("discovery.k8s.io", "endpointslices", None))
    });
    bundles.chain(slices).collect()
}

pub(super) fn grants(config: &Config) -> Vec<(Scope, Value)> {
    let secret = config.tls.secret.iter().map(|secret| {
        (Scope::Namespace(secret.namespace.clone()), watch("", "secrets", Some(&secret.name)))
    });
    let bundles = config.tls.trusted_by.iter().map(|named| {
        (
            Scope::Cluster,
            watch("admissionregistration.k8s.io", &named.resource(), Some(&named.name)),
        )
    });
    let namespaces =
        config.needs_namespaces().then(|| (Scope::Cluster, watch("", "namespaces", None)));
    let events = json!({"apiGroups": [""], "resources": ["events"], "verbs": ["create"]});
    let events = config.record.events.0.then_some((Scope::Cluster, events));
    secret.chain(bundles).chain(for_replicas(config)).chain(namespaces).chain(events).collect()
}

/// A role and a binding for each scope, for the pod's service account.
pub(super) fn objects(
    grants: &[(Scope, Value)],
    name: &str,
    namespace: Option<&str>,
    pod: &Value,
) -> Result<Vec<Value>, &'static str> {
    const GROUP: &str = "rbac.authorization.k8s.io";
    let own = namespace.ok_or("RBAC must name the pod's namespace; give it with --namespace")?;
    let account = account_name(pod);
    let mut by_namespace: BTreeMap<&str, Vec<&Value>> = BTreeMap::new();
    for (scope, rule) in grants {
        let namespace =
            if let Scope::Namespace(named) = scope { named.as_deref().unwrap_or(own) } else { "" };
        by_namespace.entry(namespace).or_default().push(rule);
    }
    let pair = |(namespace, rules): (&str, Vec<&Value>)| {
        let kind = if namespace.is_empty() { "ClusterRole" } else { "Role" };
        let name = if namespace == own { name.into() } else { format!("{own}-{name}") };
        let (api_version, metadata) = (format!("{GROUP}/v1"), metadata(&name, namespace));
        [
            json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "rules": rules}),
            json!({
                "apiVersion": api_version, "kind": format!("{kind}Binding"), "metadata": metadata,
                "roleRef": {"apiGroup": GROUP, "kind": kind, "name": name},
                "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": own}],
            }),
        ]
    };
    Ok(by_namespace.into_iter().flat_map(pair).collect())
}

pub(super) fn metadata(name: &str, namespace: &str) -> Value {
    if namespace.is_empty() {
        json!({"name": name})
    } else {
        json!({"name": name, "namespace": namespace})
    }
}
