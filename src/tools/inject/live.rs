//! Reads an injection's input from a cluster.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroupList;
use serde_json::{Value, json};

use super::args::Args;
use super::remove::{self, is_marked};
use super::stream::Stream;
use super::tree::{self, text, title};
use super::{by_policy, certificate, discover, job, starter};
use crate::cluster::{Inventory, collection};
use crate::tools::Error;
use crate::tools::webhook::{Configuration, resolve};

/// A webhook's objects, without the fields that the apiserver sets.
pub(crate) struct Live {
    pub(crate) objects: Vec<Value>,
    /// `NAMESPACE/NAME`.
    pub(crate) service: String,
    /// It has a sidecar that `kubectl apply` did not put there.
    is_applied_otherwise: Option<String>,
    has_validating_policies: bool,
}

/// What puts an object back as it was.
pub(crate) enum Owner {
    /// With the release's name.
    Helm(String),
    Git,
    /// With its kind and name.
    Controller(String),
}

/// An API path, a kind and its resource.
type Kind = (&'static str, &'static str, &'static str);

const CONFIGURATIONS: &str = "apis/admissionregistration.k8s.io/v1";
const RBAC: &str = "apis/rbac.authorization.k8s.io/v1";

/// The kinds that an injection reads or changes in the webhook's namespace. The certificate's
/// Secret is fetched separately.
const NEARBY: [Kind; 14] = [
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
const CLUSTER_WIDE: [Kind; 6] = [
    (CONFIGURATIONS, "ValidatingWebhookConfiguration", "validatingwebhookconfigurations"),
    (CONFIGURATIONS, "MutatingWebhookConfiguration", "mutatingwebhookconfigurations"),
    ("apis/apiregistration.k8s.io/v1", "APIService", "apiservices"),
    ("apis/cilium.io/v2", "CiliumClusterwideNetworkPolicy", "ciliumclusterwidenetworkpolicies"),
    ("apis/crd.projectcalico.org/v1", "GlobalNetworkPolicy", "globalnetworkpolicies"),
    ("apis/policy.networking.k8s.io/v1alpha1", "AdminNetworkPolicy", "adminnetworkpolicies"),
];

/// Those of which it reads only what an earlier injection added.
const ADDED_NEARBY: [Kind; 2] = [(RBAC, "Role", "roles"), (RBAC, "RoleBinding", "rolebindings")];
const ADDED_CLUSTER_WIDE: [Kind; 6] = [
    (RBAC, "ClusterRole", "clusterroles"),
    (RBAC, "ClusterRoleBinding", "clusterrolebindings"),
    (CONFIGURATIONS, "ValidatingAdmissionPolicy", "validatingadmissionpolicies"),
    (CONFIGURATIONS, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings"),
    (CONFIGURATIONS, "MutatingAdmissionPolicy", "mutatingadmissionpolicies"),
    (CONFIGURATIONS, "MutatingAdmissionPolicyBinding", "mutatingadmissionpolicybindings"),
];

/// A list that is read.
pub(crate) struct Listing {
    pub(crate) api_version: String,
    kind: &'static str,
    pub(crate) resource: &'static str,
    pub(crate) namespace: String,
    is_added_only: bool,
}

/// The `NAMESPACE/NAME` of the Service that `webhook` stands for.
pub(crate) async fn service(
    cluster: &Inventory,
    webhook: &str,
    args: &Args,
) -> Result<String, String> {
    let is_wanted =
        |it: &str| args.service.as_ref().is_none_or(|wanted| discover::is_named(it, wanted));
    resolve(&Configuration::all(cluster).await?, webhook, is_wanted)
}

/// The version in which the cluster serves MutatingAdmissionPolicies, if it does.
pub(crate) async fn policy_version(cluster: &Inventory) -> Result<Option<&'static str>, String> {
    for version in ["v1", "v1beta1"] {
        if serves(cluster, version, by_policy::KINDS[0]).await? {
            return Ok(Some(version));
        }
    }
    Ok(None)
}

async fn serves(cluster: &Inventory, version: &str, kind: &str) -> Result<bool, String> {
    let path = format!("/apis/admissionregistration.k8s.io/{version}");
    let served: Value = cluster.get(&path).await?.unwrap_or_default();
    Ok(tree::list(&served["resources"]).iter().any(|it| it["kind"] == kind))
}

/// Of the kinds that the cluster has.
pub(crate) async fn listings(cluster: &Inventory, service: &str) -> Result<Vec<Listing>, String> {
    let groups = cluster.get::<APIGroupList>("/apis").await?.unwrap_or_default().groups;
    let served =
        Vec::from_iter(groups.iter().flat_map(|it| &it.versions).map(|it| &it.group_version));
    let (namespace, policies) =
        (service.split('/').next().unwrap_or_default(), policy_version(cluster).await?);
    let mut listings = Vec::new();
    for (kinds, namespace, is_added_only) in [
        (&CLUSTER_WIDE[..], "", false),
        (&NEARBY, namespace, false),
        (&ADDED_NEARBY, namespace, true),
        (&ADDED_CLUSTER_WIDE, "", true),
    ] {
        for (path, kind, resource) in kinds {
            let api_version = match (by_policy::KINDS.contains(kind), policies) {
                (true, Some(version)) => format!("admissionregistration.k8s.io/{version}"),
                (true, None) => continue,
                (false, _) => path.split_once('/').unwrap_or_default().1.to_owned(),
            };
            if api_version == "v1" || served.contains(&&api_version) {
                listings.push(Listing {
                    api_version,
                    kind,
                    resource,
                    namespace: namespace.into(),
                    is_added_only,
                });
            }
        }
    }
    Ok(listings)
}

impl Live {
    /// Without the certificate's Secret.
    pub(crate) async fn read(cluster: &Inventory, service: &str) -> Result<Self, String> {
        let mut objects = Vec::new();
        for listing in listings(cluster, service).await? {
            let is_wanted = |it: &Value| !listing.is_added_only || is_marked(it, service);
            if !listing.is_added_only || objects.iter().any(|it| is_marked(it, service)) {
                objects.extend(listing.read(cluster).await?.into_iter().filter(is_wanted));
            }
        }
        let has_sidecar = |it: &&Value| is_marked(it, service) && tree::is_workload(it);
        let is_applied_otherwise = objects
            .iter()
            .filter(has_sidecar)
            .find(|it| tree::mark(&last_applied(it)).is_none())
            .map(title);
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
        let has_validating_policies = serves(cluster, "v1", "ValidatingAdmissionPolicy").await?;
        Ok(Self { objects, service: service.into(), is_applied_otherwise, has_validating_policies })
    }

    /// Adds the certificate's Secret, and no other.
    pub(crate) async fn read_secret(
        &mut self,
        cluster: &Inventory,
        args: &Args,
    ) -> Result<(), String> {
        if let Some(name) = secret_name(&self.objects, &self.args(args), &self.service) {
            let path = format!("/api/v1/namespaces/{}/secrets/{name}", self.namespace());
            self.objects.extend(cluster.get::<Value>(&path).await?);
        }
        Ok(())
    }

    pub(crate) fn namespace(&self) -> &str {
        self.service.split('/').next().unwrap_or_default()
    }

    /// The objects as they are with the proxy, and the lines of the summary.
    pub(crate) fn injected(&self, args: &Args) -> Result<(Vec<Value>, Vec<String>), Error> {
        let mut stream = Stream::of_changes(self.objects.clone());
        let summary = job::change(&mut stream, &self.args(args), false, &self.service)?;
        Ok((stream.objects, summary))
    }

    pub(crate) fn removed(&self) -> Result<Vec<Value>, Error> {
        let mut stream = Stream::of_changes(self.objects.clone());
        remove::all(&mut stream, Some(&self.service))?;
        Ok(stream.objects)
    }

    pub(crate) fn is_its_service(&self, object: &Value) -> bool {
        object["kind"] == "Service" && discover::reference(object) == self.service
    }

    pub(crate) fn starter_rules(&self) -> String {
        let service = self.objects.iter().find(|it| self.is_its_service(it));
        starter::rules(&Stream::of_changes(self.objects.clone()), service.unwrap_or(&Value::Null))
    }

    pub(super) fn args(&self, args: &Args) -> Args {
        let has_validating_policies = Some(self.has_validating_policies);
        Args {
            service: Some(self.service.clone()),
            is_live: true,
            has_validating_policies,
            ..args.clone()
        }
    }

    pub(super) fn check_removable(&self) -> Result<(), String> {
        match &self.is_applied_otherwise {
            None => Ok(()),
            Some(workload) => Err(format!(
                "{workload} was not injected by a plain `kubectl apply`, so `kubectl apply` cannot take the proxy out; use `failopen uninstall`, or remove it where it was added, such as from Helm's post-renderer"
            )),
        }
    }
}

impl Owner {
    pub(crate) fn of(object: &Value) -> Option<Self> {
        let (labels, annotations) =
            (&object["metadata"]["labels"], &object["metadata"]["annotations"]);
        let owner = &object["metadata"]["ownerReferences"][0];
        let marks = [
            &annotations["argocd.argoproj.io/tracking-id"],
            &labels["argocd.argoproj.io/instance"],
            &labels["kustomize.toolkit.fluxcd.io/name"],
            &labels["helm.toolkit.fluxcd.io/name"],
        ];
        if marks.iter().any(|mark| mark.is_string()) {
            Some(Self::Git)
        } else if let Some(release) = annotations["meta.helm.sh/release-name"].as_str() {
            Some(Self::Helm(release.into()))
        } else {
            Some(Self::Controller(format!("{}/{}", owner["kind"].as_str()?, text(&owner["name"]))))
        }
    }

    pub(super) fn warning(&self, of: &Value) -> String {
        let instead = match self {
            Self::Helm(_) => "use inject as Helm's post-renderer",
            Self::Git => "commit the output of --kustomize",
            Self::Controller(_) => super::unfit::USE_THE_CHART,
        };
        format!(
            "warning: {} {self}, which will undo this or fail on it; use `failopen install`, or {instead}",
            title(of)
        )
    }
}

impl std::fmt::Display for Owner {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Helm(release) => write!(f, "belongs to the Helm release {release}"),
            Self::Git => write!(f, "is synced from Git"),
            Self::Controller(owner) => write!(f, "is owned by {owner}"),
        }
    }
}

/// The last-applied-configuration annotation. `kubectl apply` removes a field only if it is listed
/// there.
fn last_applied(object: &Value) -> Value {
    serde_json::from_str(text(&object["metadata"]["annotations"][tree::LAST_APPLIED]))
        .unwrap_or_default()
}

impl Listing {
    /// With the `apiVersion` and `kind` that the API omits from a list's items.
    async fn read(&self, cluster: &Inventory) -> Result<Vec<Value>, String> {
        let path = collection(&self.api_version, &self.namespace, self.resource);
        let typed = |item: Value| {
            let mut object = json!({"apiVersion": self.api_version, "kind": self.kind});
            object.as_object_mut()?.extend(item.as_object()?.clone());
            Some(object)
        };
        Ok(cluster.list(&path).await?.into_iter().filter_map(typed).collect())
    }
}

/// The name of the certificate's Secret, so that no other Secret has to be read. `None` if it
/// cannot be determined; the injection then reports why.
fn secret_name(objects: &[Value], args: &Args, reference: &str) -> Option<String> {
    let mut stream = Stream::of_changes(objects.to_vec());
    let earlier = objects.iter().filter(|it| is_marked(it, reference)).filter_map(tree::record);
    let args = earlier
        .filter(|it| it["flags"].is_object())
        .fold(args.clone(), |args, it| args.merged_over(&it["flags"]));
    remove::all(&mut stream, Some(reference)).ok()?;
    let service = &stream.objects[discover::service(&stream, &args).ok()?];
    let target = discover::target(&stream, service, &args).ok()?;
    Some(certificate::find(&stream, &target, service, &args).ok()?.secret)
}
