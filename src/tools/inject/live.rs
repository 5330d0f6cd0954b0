//! Reads an injection's input from a cluster.

use serde_json::{Value, json};

use super::stream::Stream;
use super::tree::{self, WORKLOADS, text, title};
use super::{Args, certificate, discover, remove};
use crate::cluster::Inventory;
use crate::tools::webhook::{Configuration, resolve};

const CONFIGURATIONS: &str = "apis/admissionregistration.k8s.io/v1";
const RBAC: &str = "apis/rbac.authorization.k8s.io/v1";

/// The kinds that an injection reads or changes in the webhook's namespace. The certificate's
/// Secret is fetched separately.
const NEARBY: [(&str, &str, &str); 14] = [
    ("api/v1", "Service", "services"),
    ("api/v1", "ServiceAccount", "serviceaccounts"),
    ("api/v1", "ConfigMap", "configmaps"),
    ("apis/apps/v1", "Deployment", "deployments"),
    ("apis/apps/v1", "StatefulSet", "statefulsets"),
    ("apis/apps/v1", "DaemonSet", "daemonsets"),
    ("apis/autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers"),
    ("apis/networking.k8s.io/v1", "NetworkPolicy", "networkpolicies"),
    ("apis/policy/v1", "PodDisruptionBudget", "poddisruptionbudgets"),
    ("apis/monitoring.coreos.com/v1", "PodMonitor", "podmonitors"),
    ("apis/cert-manager.io/v1", "Certificate", "certificates"),
    ("api/v1", "ResourceQuota", "resourcequotas"),
    ("apis/cilium.io/v2", "CiliumNetworkPolicy", "ciliumnetworkpolicies"),
    ("apis/crd.projectcalico.org/v1", "NetworkPolicy", "networkpolicies"),
];

/// Those that it reads of the whole cluster.
const CLUSTER_WIDE: [(&str, &str, &str); 6] = [
    (CONFIGURATIONS, "ValidatingWebhookConfiguration", "validatingwebhookconfigurations"),
    (CONFIGURATIONS, "MutatingWebhookConfiguration", "mutatingwebhookconfigurations"),
    ("apis/apiregistration.k8s.io/v1", "APIService", "apiservices"),
    ("apis/cilium.io/v2", "CiliumClusterwideNetworkPolicy", "ciliumclusterwidenetworkpolicies"),
    ("apis/crd.projectcalico.org/v1", "GlobalNetworkPolicy", "globalnetworkpolicies"),
    ("apis/policy.networking.k8s.io/v1alpha1", "AdminNetworkPolicy", "adminnetworkpolicies"),
];

/// Returns the objects, and the `namespace/name` of the Service that `webhook` resolves to.
pub(super) async fn read(webhook: &str, args: &Args) -> Result<(Stream, String), String> {
    let cluster = &Inventory::connect(&args.access).await?;
    let mut objects = Vec::new();
    for kind in CLUSTER_WIDE {
        objects.extend(all(cluster, kind, "").await?);
    }
    let is_wanted =
        |it: &str| args.service.as_ref().is_none_or(|wanted| discover::is_named(it, wanted));
    let reference = resolve(&Configuration::all(cluster).await?, webhook, is_wanted)?;
    let namespace = reference.split('/').next().unwrap_or_default();
    for kind in NEARBY {
        objects.extend(all(cluster, kind, namespace).await?);
    }
    // RBAC objects are included only if an earlier injection added them.
    if objects.iter().any(|it| remove::is_marked(it, &reference)) {
        for (kind, namespace) in [
            ("Role", namespace),
            ("RoleBinding", namespace),
            ("ClusterRole", ""),
            ("ClusterRoleBinding", ""),
        ] {
            let found =
                all(cluster, (RBAC, kind, &format!("{}s", kind.to_lowercase())), namespace).await?;
            objects.extend(found.into_iter().filter(|it| remove::is_marked(it, &reference)));
        }
    }
    let args = Args { service: Some(reference.clone()), ..args.clone() };
    if let Some(name) = secret_name(&objects, &args, &reference).filter(|_| !args.remove) {
        let secret: Option<Value> =
            cluster.get(&format!("/api/v1/namespaces/{namespace}/secrets/{name}")).await?;
        objects.extend(secret);
    }
    let has_sidecar =
        |it: &&Value| remove::is_marked(it, &reference) && WORKLOADS.contains(&text(&it["kind"]));
    if let Some(workload) = objects
        .iter()
        .filter(has_sidecar)
        .find(|it| args.remove && tree::mark(&last_applied(it)).is_none())
    {
        return Err(format!(
            "{} was not injected by a plain `kubectl apply`, so `kubectl apply` cannot take the proxy out; remove it where it was added, such as from Helm's post-renderer",
            title(workload)
        ));
    }
    let scalers = objects.iter().filter(|it| it["kind"] == "HorizontalPodAutoscaler");
    let scaled: Vec<Value> = scalers.map(|it| it["spec"]["scaleTargetRef"].clone()).collect();
    for object in &mut objects {
        // Leave out an autoscaled `replicas` that the original manifest omits. If it were applied
        // now, the next apply of that manifest would reset it.
        let is_scaled = scaled
            .iter()
            .any(|it| it["kind"] == object["kind"] && it["name"] == tree::name(object));
        if is_scaled && last_applied(object)["spec"]["replicas"].is_null() {
            tree::set_or_remove(tree::slot(object, &["spec"]), "replicas", &Value::Null);
        }
        tree::drop_server_fields(object);
    }
    Ok((Stream::of_changes(objects), reference))
}

/// A warning for each changed workload that Helm, GitOps or a controller manages, and may revert.
pub(super) fn owners(before: &[Value], after: &[Value]) -> Vec<String> {
    let warning = |object: &Value| {
        let (labels, annotations) =
            (&object["metadata"]["labels"], &object["metadata"]["annotations"]);
        let owner = &object["metadata"]["ownerReferences"][0];
        let why = if let Some(release) = annotations["meta.helm.sh/release-name"].as_str() {
            format!(
                "belongs to the Helm release {release}, whose next `helm upgrade` will fail or undo this; use inject as Helm's post-renderer"
            )
        } else if !annotations["argocd.argoproj.io/tracking-id"].is_null()
            || !labels["kustomize.toolkit.fluxcd.io/name"].is_null()
        {
            "is synced from Git, which will undo this; commit the output of --kustomize".into()
        } else {
            format!(
                "is owned by {}/{}, which may undo this; put the failopen Helm chart in front of the webhook instead (docs/survival.md)",
                owner["kind"].as_str()?,
                text(&owner["name"])
            )
        };
        Some(format!("warning: {} {why}", title(object)))
    };
    let changed = before.iter().zip(after).filter(|(old, new)| old != new).map(|(old, _)| old);
    changed.filter(|it| WORKLOADS.contains(&text(&it["kind"]))).filter_map(warning).collect()
}

/// The last-applied-configuration annotation. `kubectl apply` removes a field only if it is listed
/// there.
fn last_applied(object: &Value) -> Value {
    serde_json::from_str(text(&object["metadata"]["annotations"][tree::LAST_APPLIED]))
        .unwrap_or_default()
}

/// Lists one kind of object, and adds the `apiVersion` and `kind` that the API omits from a list's
/// items.
async fn all(
    cluster: &Inventory,
    (group, kind, resource): (&str, &str, &str),
    namespace: &str,
) -> Result<Vec<Value>, String> {
    let scope =
        if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
    let items: Vec<Value> = cluster.list(&format!("/{group}{scope}/{resource}")).await?;
    let typed = |item: Value| {
        let mut object = json!({"apiVersion": group.split_once('/').map(|it| it.1), "kind": kind});
        object.as_object_mut()?.extend(item.as_object()?.clone());
        Some(object)
    };
    Ok(items.into_iter().filter_map(typed).collect())
}

/// The name of the certificate's Secret, so that no other Secret has to be read. `None` if it
/// cannot be determined; the injection then reports why.
fn secret_name(objects: &[Value], args: &Args, reference: &str) -> Option<String> {
    let mut stream = Stream::of_changes(objects.to_vec());
    let earlier =
        objects.iter().filter(|it| remove::is_marked(it, reference)).filter_map(tree::record);
    let args = earlier
        .filter(|it| it["flags"].is_object())
        .fold(args.clone(), |args, it| args.merged_over(&it["flags"]));
    remove::all(&mut stream, Some(reference)).ok()?;
    let service = &stream.objects[discover::service(&stream, &args).ok()?];
    let target = discover::target(&stream, service, &args).ok()?;
    Some(certificate::find(&stream, &target, service, &args).ok()?.secret)
}
