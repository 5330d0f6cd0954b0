//! Warnings and notes about problems that `inject` cannot fix itself.

use serde_json::{Value, json};

use super::args::Args;
use super::discover::{self, Target};
use super::stream::Stream;
use super::tree::{self, pod, text};
use super::{callers, listen, mesh, policies, probe, rbac};
use crate::config::Config;

/// `workload` is the webhook's workload as it was before the injection.
pub(super) fn lines(
    stream: &Stream,
    (service, workload, target): (&Value, &Value, &Target),
    config: &Config,
    args: &Args,
) -> impl Iterator<Item = String> {
    let (pod, (listen, admin)) = (pod(workload), (config.listen.port, config.admin.port));
    let ignoring =
        callers::callers(stream, service).filter(|(_, it)| it["failurePolicy"] == "Ignore");
    let ignoring = Vec::from_iter(ignoring.map(|(of, webhook)| {
        let (name, patch) = (text(&webhook["name"]), json!({"webhooks": [{"name": webhook["name"], "failurePolicy": "Fail"}]}));
        format!("warning: failurePolicy is Ignore for {name}, which admits whatever the proxy defers or no rule matches. Set Fail where that configuration comes from, or run: kubectl patch {} -p '{patch}'", tree::title(of))
    }));
    let granted = if args.no_replicas { 0 } else { rbac::for_replicas(config).len() };
    let (others, needs_api) = (target.others.join(", "), rbac::grants(config).len() > granted);
    let (webhook, has_standby) = (&pod["containers"][target.container], args.standby > Some(0));
    let uncopied = match config.upstream.readiness {
        None => probe::readiness(webhook, target.port).err(),
        Some(_) => None,
    };
    let is_scaled = stream.objects.iter().any(|object| {
        object["kind"] == "HorizontalPodAutoscaler"
            && object["spec"]["scaleTargetRef"]["name"] == tree::name(workload)
    });
    let unprotected = discover::other_services(stream, service, workload).join(", ");
    let (port, closed) = (target.port, listen::closed_on(listen));
    let foreign = policies::of_other_kinds(stream, workload, port).join(", ");
    let needs_scc = stream.objects.iter().any(|it| {
        it["kind"] == "SecurityContextConstraints"
            || text(&it["roleRef"]["name"]).starts_with("system:openshift:scc:")
            || tree::list(&it["rules"]).iter().any(|it| {
                tree::list(&it["resources"]).iter().any(|it| it == "securitycontextconstraints")
            })
    });
    let advice = [
        (!unprotected.is_empty(), format!("warning: the pod also serves the webhook behind {unprotected}, which stays without a proxy; put the failopen Helm chart in front of that Service (docs/more.md)")),
        (can_empty(workload), format!("warning: a rollout of {} can take down its last ready pod before a new one is ready, so a wrong injection would be an outage; try it elsewhere first", tree::title(workload))),
        (mesh::is_built_in(pod), format!("warning: a mesh's proxy is written into the pod; the mesh's policy must let the apiserver reach port {listen}")),
        (closed.is_some(), format!("warning: the apiserver will call port {listen} in place of {port}. On {}, every call fails until a firewall rule admits the control plane to it", closed.unwrap_or_default())),
        (!foreign.is_empty(), format!("warning: inject does not change {foreign}. Where it admits port {port}, admit the proxy's {listen} too, or the pods turn ready and calls are dropped. Also let the proxies reach the API, and port {port} of the webhook's pods")),
        (service["spec"]["publishNotReadyAddresses"] == true, format!("warning: {} has publishNotReadyAddresses, so pods get calls before they are ready and while they end. A rollout can lose calls despite the drain, and a wrong injection is an outage; remove that field if the webhook can do without", tree::title(service))),
        (has_standby && callers::webhooks(stream, service).next().is_none(), "warning: no webhook configuration in the input calls this Service, so the webhook may register its own. If it deletes them when it is scaled to zero, as Kyverno does, writes then get in unchecked, and the standby is never called".into()),
        (has_standby && needs_scc, format!("warning: the input grants an OpenShift SCC, and the standby has a ServiceAccount of its own; grant it too, with `oc adm policy add-scc-to-user SCC -z {}-standby`", tree::name(workload))),
        (!others.is_empty(), format!("warning: the Service also selects {others}, whose pods get no proxy")),
        (needs_api && !args.rbac, "warning: the configuration needs the API; add --rbac unless the pod's ServiceAccount already has the permissions".into()),
        (pod["hostNetwork"] == true, format!("warning: with hostNetwork, ports {listen} and {admin} must be free on each node, and any process there can start a drain")),
        (!has_standby && config.can_allow() && !webhook["readinessProbe"].is_null(), "warning: the webhook has a readiness probe, so in an outage its pods leave the Service and no proxy is left to apply the rules; give it a standby, or use the failopen Helm chart".into()),
        (uncopied.is_some(), format!("warning: the webhook's readiness probe {}, so the proxy cannot tell when a restarted webhook is ready; set upstream.readiness", uncopied.unwrap_or_default())),
        (has_standby && is_scaled, "warning: the HorizontalPodAutoscaler counts the standby's pods among the webhook's, so a Utilization target can add too many replicas, and a ContainerResource metric can fail; use a Resource metric with an AverageValue target".into()),
        (has_standby && pod["imagePullSecrets"].is_null() && discover::account(stream, workload).is_none(), format!("note: the standby has its own ServiceAccount; if ServiceAccount/{} has pull secrets, add it to the input", discover::account_name(pod))),
    ];
    advice.into_iter().filter(|(applies, _)| *applies).map(|(_, line)| line).chain(ignoring)
}

/// For an injection without `--config`.
pub(super) fn keep_the_rules(config_map: &str, has_rules: bool) -> String {
    let risk = match has_rules {
        true => format!(
            "edits to ConfigMap/{config_map} are lost at the next helm upgrade or apply of the original manifests"
        ),
        false => format!(
            "ConfigMap/{config_map} has no rules, so in an outage failurePolicy decides. Applying it removes any rules that the proxy has now"
        ),
    };
    format!("warning: {risk}. Keep the rules in a file, and pass it with --config every time")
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
