//! Webhooks that no sidecar can serve, and why.

use serde::Deserialize;
use serde_json::Value;

use super::callers;
use super::stream::Stream;
use super::tree::{self, list, name, selects, text, title};
use crate::policy::Labels;

pub(super) const USE_THE_CHART: &str =
    "put the failopen Helm chart in front of the webhook instead (docs/more.md)";

/// Why no proxy can help, if a webhook in the stream is called through an APIService.
pub(super) fn through_the_aggregator(stream: &Stream) -> Option<String> {
    let (_, webhook) = callers::all_webhooks(stream).find(|(_, webhook)| {
        let called = &webhook["clientConfig"]["service"];
        called["name"] == "kubernetes" && called["namespace"] == "default"
    })?;
    Some(format!(
        "the webhook {} is called through an APIService, which needs the apiserver's client certificate, so no proxy can stand before it. Have it called through its own Service, or rely on its failurePolicy and selectors (docs/overview.md)",
        text(&webhook["name"])
    ))
}

/// Why the stream has no Service, if it is an operator's bundle.
pub(super) fn bundle(stream: &Stream) -> Option<String> {
    let bundle = stream.objects.iter().find(|it| it["kind"] == "ClusterServiceVersion")?;
    Some(format!(
        "{} is an operator bundle, from which OLM makes the webhook's Deployment and Service, and inject cannot change those; {USE_THE_CHART}",
        title(bundle)
    ))
}

/// Why `service` leads to no workload that can be injected. `wanted` is the name that was given.
pub(super) fn no_workload(stream: &Stream, service: &Value, wanted: Option<&str>) -> String {
    let is_workload = |it: &&Value| tree::is_workload(it);
    let selector = Labels::deserialize(&service["spec"]["selector"]).unwrap_or_default();
    let lacking = |labels: Labels| {
        let lacking = selector.iter().filter(|(key, value)| labels.get(*key) != Some(value));
        Vec::from_iter(lacking.map(|(key, value)| format!("{key}={value}"))).join(", ")
    };
    let selected = Vec::from_iter(
        stream.objects.iter().filter(is_workload).filter(|it| selects(service, it)).map(title),
    );
    let named = stream.objects.iter().filter(is_workload).find(|it| Some(name(it)) == wanted);
    let of_another_kind =
        stream.objects.iter().find(|it| !is_workload(it) && runs_pods_of(it, service));
    let service = title(service);
    if selector.is_empty() {
        format!(
            "{service} has no selector, so it does not say which pods serve it; {USE_THE_CHART}"
        )
    } else if !selected.is_empty() {
        format!("--workload: {service} selects only {}; name one of those", selected.join(", "))
    } else if let Some(other) = of_another_kind {
        format!(
            "the pods of {service} come from {}, and inject changes only a Deployment, StatefulSet or DaemonSet; {USE_THE_CHART}",
            title(other)
        )
    } else if let Some(named) = named.filter(|it| !lacking(tree::pod_labels(it)).is_empty()) {
        format!(
            "{service} selects {}, which the pod template of {} lacks. If its pods get that label as they run, {USE_THE_CHART}",
            lacking(tree::pod_labels(named)),
            title(named)
        )
    } else {
        format!(
            "no workload in the input, in the namespace of {service}, has the labels {}; add it to the input. If an operator makes its pods, or they get a label as they run, {USE_THE_CHART}",
            lacking(Labels::new())
        )
    }
}

/// Whether `object` is a pod that `service` selects, or has a template for one at any depth.
fn runs_pods_of(object: &Value, service: &Value) -> bool {
    let is_it = !object["spec"]["containers"].is_null()
        && selects(
            service,
            &serde_json::json!({"spec": {"template": {"metadata": object["metadata"]}}}),
        );
    let mut children =
        object.as_object().into_iter().flat_map(|it| it.values()).chain(list(object));
    is_it || children.any(|child| runs_pods_of(child, service))
}
