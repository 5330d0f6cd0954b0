//! Warnings and notes about problems that `inject` cannot fix itself.

use serde_json::Value;

use super::discover::{self, Target};
use super::stream::Stream;
use super::tree::{self, pod, text};
use super::{Args, mesh, probe, rbac};
use crate::config::Config;

/// `workload` is the webhook's workload as it was before the injection.
pub(super) fn lines(
    stream: &Stream,
    (service, workload, target): (&Value, &Value, &Target),
    config: &Config,
    args: &Args,
) -> impl Iterator<Item = String> {
    let (pod, (listen, admin)) = (pod(workload), (config.listen.port, config.admin.port));
    let ignoring = discover::webhooks(stream, service).filter(|it| it["failurePolicy"] == "Ignore");
    let ignoring = ignoring.map(|webhook| text(&webhook["name"])).collect::<Vec<_>>().join(", ");
    let granted = if args.no_replicas { 0 } else { rbac::for_replicas(config).len() };
    let (others, needs_api) = (target.others.join(", "), rbac::grants(config).len() > granted);
    let (webhook, has_standby) = (&pod["containers"][target.container], args.standby > Some(0));
    let uncopied = probe::readiness(webhook, target.port)
        .err()
        .filter(|_| config.upstream.readiness.is_none());
    let is_scaled = stream.objects.iter().any(|object| {
        object["kind"] == "HorizontalPodAutoscaler"
            && object["spec"]["scaleTargetRef"]["name"] == tree::name(workload)
    });
    let unprotected = discover::other_services(stream, service, workload).join(", ");
    let advice = [
        (!unprotected.is_empty(), format!("warning: the pod also serves the webhook behind {unprotected}, which stays without a proxy; put the failopen Helm chart in front of that Service (docs/survival.md)")),
        (can_empty(workload), format!("warning: a rollout of {} can take down its last ready pod before a new one is ready, so a wrong injection would be an outage; try it elsewhere first", tree::title(workload))),
        (mesh::is_built_in(pod), format!("warning: a mesh's proxy is written into the pod; the mesh's policy must let the apiserver reach port {listen}")),
        (target.port == 10250, format!("warning: the apiserver will call port {listen} in place of 10250. A private GKE cluster admits only 443 and 10250 from the control plane, so every call will fail until a firewall rule admits {listen}")),
        (!ignoring.is_empty(), format!("warning: failurePolicy is Ignore for {ignoring}, which admits whatever the proxy defers; set Fail and write rules")),
        (!others.is_empty(), format!("warning: the Service also selects {others}, whose pods get no proxy")),
        (needs_api && !args.rbac, "warning: the configuration needs the API; add --rbac unless the pod's ServiceAccount already has the permissions".into()),
        (pod["hostNetwork"] == true, format!("warning: with hostNetwork, ports {listen} and {admin} must be free on each node, and any process there can start a drain")),
        (!has_standby && config.can_allow() && !webhook["readinessProbe"].is_null(), "warning: the webhook has a readiness probe, so in an outage its pods leave the Service and no proxy is left to apply the rules; add --standby".into()),
        (uncopied.is_some(), format!("warning: the webhook's readiness probe {}, so the proxy cannot tell when a restarted webhook is ready; set upstream.readiness", uncopied.unwrap_or_default())),
        (has_standby && is_scaled, "warning: the HorizontalPodAutoscaler counts the standby's pods among the webhook's, which lowers its averages; lower its targets".into()),
        (has_standby && pod["imagePullSecrets"].is_null() && discover::account(stream, workload).is_none(), format!("note: the standby has its own ServiceAccount; if ServiceAccount/{} has pull secrets, add it to the input", discover::account_name(pod))),
        (target.port != 10250, format!("note: a firewall between the control plane and the nodes must admit port {listen}")),
    ];
    advice.into_iter().filter(|(applies, _)| *applies).map(|(_, line)| line)
}

/// Whether a rollout whose new pods never become ready can leave the workload with no ready pod.
fn can_empty(workload: &Value) -> bool {
    let (spec, strategy) = (&workload["spec"], &workload["spec"]["strategy"]);
    let replicas = spec["replicas"].as_u64().unwrap_or(1);
    let unavailable = &strategy["rollingUpdate"]["maxUnavailable"];
    match text(&workload["kind"]) {
        "Deployment" => {
            strategy["type"] == "Recreate"
                || unavailable == "100%"
                || unavailable.as_u64() >= Some(replicas.max(1))
        }
        "StatefulSet" => replicas == 1,
        _ => spec["updateStrategy"]["rollingUpdate"]["maxSurge"].as_u64().is_none_or(|it| it == 0),
    }
}
