//! Follows a stream's webhook configurations to the Service, workload, container and Secret.
//! Where that is ambiguous, the error names the flag that settles it.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::args::Args;
use super::callers::{all_webhooks, webhooks};
use super::stream::Stream;
use super::tree::{
    WORKLOADS, is_added, list, name, namespace, pod, pod_labels, same_namespace, selects,
    target_port, text, title,
};
use super::unfit;
use crate::config;

/// The route from the Service to the webhook's container. `service_port`, `workload` and
/// `container` are indexes; `port` is the port number on which the webhook listens.
pub(super) struct Target {
    pub(super) service_port: usize,
    pub(super) workload: usize,
    pub(super) container: usize,
    pub(super) port: u16,
    /// The name that the running pods give `port`.
    pub(super) port_name: Option<String>,
    /// Other workloads that the Service also selects.
    pub(super) others: Vec<String>,
}

/// The only candidate. With none or several, the error says to choose with `flag`.
fn only_candidate<T>(
    mut candidates: Vec<(String, T)>,
    what: &str,
    flag: &str,
) -> Result<T, String> {
    let names: Vec<_> = candidates.iter().map(|(name, _)| name.clone()).collect();
    match candidates.pop() {
        Some((_, only)) if candidates.is_empty() => Ok(only),
        Some(_) => Err(format!("{what} could be any of {}; choose with {flag}", names.join(", "))),
        None => Err(format!("cannot find {what}; check the input, and the value of {flag}")),
    }
}

/// The other Services that webhooks call and that lead to `workload`.
pub(super) fn other_services(stream: &Stream, service: &Value, workload: &Value) -> Vec<String> {
    let services =
        stream.objects.iter().filter(|it| it["kind"] == "Service" && name(it) != name(service));
    services
        .filter(|it| selects(it, workload) && webhooks(stream, it).next().is_some())
        .map(title)
        .collect()
}

/// `namespace/name`, or the name alone.
pub(super) fn reference(service: &Value) -> String {
    [namespace(service), name(service)].join("/").trim_start_matches('/').into()
}

pub(super) fn is_named(reference: &str, wanted: &str) -> bool {
    let [found, wanted] =
        [reference, wanted].map(|text| text.split_once('/').unwrap_or(("", text)));
    found.1 == wanted.1 && same_namespace(found.0, wanted.0)
}

pub(super) fn service(stream: &Stream, args: &Args) -> Result<usize, String> {
    let services = stream
        .of_kind(&["Service"])
        .into_iter()
        .map(|index| (reference(&stream.objects[index]), index));
    let mut called = BTreeMap::<&str, BTreeSet<&str>>::new();
    for service in all_webhooks(stream).map(|(_, webhook)| &webhook["clientConfig"]["service"]) {
        called.entry(text(&service["name"])).or_default().insert(text(&service["namespace"]));
    }
    let has_caller = |service: &Value| {
        let here = namespace(service);
        called
            .get(name(service))
            .is_some_and(|all| here.is_empty() || all.contains(here) || all.contains(""))
    };
    let candidates = services.filter(|(found, index)| match &args.service {
        Some(wanted) => is_named(found, wanted),
        None => has_caller(&stream.objects[*index]),
    });
    let candidates: Vec<_> = candidates.collect();
    if candidates.is_empty() {
        if let Some(why) = unfit::bundle(stream).or_else(|| unfit::through_the_aggregator(stream)) {
            return Err(why);
        }
        let all: Vec<_> = stream
            .of_kind(&["Service"])
            .iter()
            .take(12)
            .map(|it| name(&stream.objects[*it]))
            .collect();
        if let Some(wanted) = &args.service {
            return Err(format!(
                "--service: the input has no Service {wanted} (it has: {}); add it, or correct the name",
                all.join(", ")
            ));
        }
        return Err(format!(
            "no webhook configuration in the input calls a Service that is also in the input. If the webhook registers itself, name its Service with --service (the input has: {})",
            all.join(", ")
        ));
    }
    only_candidate(candidates, "the webhook's Service", "--service")
}

pub(super) fn target(stream: &Stream, service: &Value, args: &Args) -> Result<Target, String> {
    let called: Vec<u64> = match args.service_port {
        Some(port) => vec![port.into()],
        None => webhooks(stream, service)
            .map(|webhook| webhook["clientConfig"]["service"]["port"].as_u64().unwrap_or(443))
            .collect(),
    };
    let ports = list(&service["spec"]["ports"]);
    let candidates =
        ports.iter().enumerate().filter_map(|(index, port)| Some((port["port"].as_u64()?, index)));
    let candidates = candidates
        .filter(|(port, _)| called.is_empty() || called.contains(port))
        .map(|(port, index)| (port.to_string(), index));
    let service_port = only_candidate(
        candidates.collect(),
        &format!("the webhook's port in {}", title(service)),
        "--service-port",
    )?;

    let mut selected = stream.of_kind(&WORKLOADS);
    selected.retain(|index| {
        selects(service, &stream.objects[*index]) && !is_added(&stream.objects[*index])
    });
    let named = |index: &usize| (name(&stream.objects[*index]).to_owned(), *index);
    let wanted = args.workload.as_deref().map(|given| given.rsplit('/').next().unwrap_or(given));
    let candidates =
        selected.iter().map(named).filter(|(name, _)| wanted.is_none_or(|wanted| wanted == name));
    let candidates = Vec::from_iter(candidates);
    if candidates.is_empty() {
        return Err(unfit::no_workload(stream, service, wanted));
    }
    let workload = only_candidate(
        candidates,
        &format!("the workload that {} selects", title(service)),
        "--workload",
    )?;

    let pod_port = target_port(&ports[service_port]);
    let containers = list(&pod(&stream.objects[workload])["containers"]);
    let declared = |container: &Value| {
        list(&container["ports"])
            .iter()
            .find(|port| port["name"] == *pod_port || port["containerPort"] == *pod_port)
            .cloned()
    };
    let someone_declares = containers.iter().any(|container| declared(container).is_some());
    let candidates = containers.iter().enumerate().filter(|(_, container)| match &args.container {
        Some(wanted) => container["name"] == **wanted,
        None => container.is_object() && (!someone_declares || declared(container).is_some()),
    });
    let candidates =
        candidates.map(|(index, container)| (text(&container["name"]).to_owned(), index));
    let container = only_candidate(candidates.collect(), "the webhook's container", "--container")?;
    let declared = declared(&containers[container]).unwrap_or_default();
    let port = declared["containerPort"]
        .as_u64()
        .or(pod_port.as_u64())
        .and_then(|port| port.try_into().ok());
    Ok(Target {
        service_port,
        workload,
        container,
        port: port.ok_or(format!("{} targets the port {pod_port}, which the container does not declare; add it to its `ports`", title(service)))?,
        port_name: declared["name"].as_str().map(Into::into),
        others: selected.iter().filter(|index| **index != workload).map(|index| title(&stream.objects[*index])).collect(),
    })
}

/// The namespace that `workload` will be in: from its manifest, --namespace, or the webhook
/// configuration, in that order.
pub(super) fn namespace_of(
    stream: &Stream,
    service: &Value,
    workload: &Value,
    args: &Args,
) -> Option<String> {
    let called_in = || {
        webhooks(stream, service).find_map(|it| it["clientConfig"]["service"]["namespace"].as_str())
    };
    let own = Some(namespace(workload)).filter(|name| !name.is_empty());
    own.or(args.namespace.as_deref()).or_else(called_in).map(Into::into)
}

/// The ServiceAccount of a workload's pods, if it is in the stream.
pub(super) fn account<'a>(stream: &'a Stream, workload: &Value) -> Option<&'a Value> {
    let mut accounts =
        stream.of_kind(&["ServiceAccount"]).into_iter().map(|it| &stream.objects[it]);
    accounts.find(|it| {
        name(it) == account_name(pod(workload))
            && same_namespace(namespace(it), namespace(workload))
    })
}

pub(super) fn account_name(pod: &Value) -> &str {
    pod["serviceAccountName"].as_str().or(pod["serviceAccount"].as_str()).unwrap_or("default")
}

pub(super) fn network_policies(stream: &Stream, workload: &Value) -> Vec<usize> {
    let mut policies = stream.of_kind(&["NetworkPolicy"]);
    policies.retain(|index| {
        let policy = &stream.objects[*index];
        let selector = config::selector(&policy["spec"]["podSelector"]);
        is_of_kubernetes(policy)
            && same_namespace(namespace(policy), namespace(workload))
            && selector.is_none_or(|selector| selector.matches(Some(&pod_labels(workload))))
    });
    policies
}

/// Calico has a NetworkPolicy too, with other fields.
pub(super) fn is_of_kubernetes(policy: &Value) -> bool {
    policy["kind"] == "NetworkPolicy"
        && policy["apiVersion"].as_str().is_none_or(|it| it.starts_with("networking.k8s.io/"))
}
