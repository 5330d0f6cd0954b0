//! Asks the apiserver, before anything changes, whether the caller may do all that a run does.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;
use http::Method;
use serde_json::json;

use super::plan::InstallPlan;
use crate::cluster::Inventory;
use crate::tools::inject::{live, tree};

/// A namespace, an API group, a resource and a verb.
type Need = [String; 4];

/// In the webhook's namespace: to follow the pods, to check the port and to prove the result.
const TO_FOLLOW: [[&str; 3]; 10] = [
    ["", "pods", "list"],
    ["", "pods/exec", "create"],
    ["", "pods/exec", "get"],
    ["", "pods/proxy", "get"],
    ["", "services", "get"],
    ["", "services/proxy", "create"],
    ["", "secrets", "get"],
    ["discovery.k8s.io", "endpointslices", "list"],
    ["apps", "replicasets", "list"],
    ["apps", "controllerrevisions", "list"],
];

const WRITES: [&str; 3] = ["create", "patch", "delete"];
const USUALLY_WRITTEN: [&str; 12] = [
    "validatingadmissionpolicies",
    "validatingadmissionpolicybindings",
    "configmaps",
    "serviceaccounts",
    "deployments",
    "poddisruptionbudgets",
    "roles",
    "rolebindings",
    "clusterroles",
    "clusterrolebindings",
    "mutatingadmissionpolicies",
    "mutatingadmissionpolicybindings",
];

pub(super) async fn to_read(cluster: &Inventory, service: &str) -> Result<(), String> {
    let namespace = service.split('/').next().unwrap_or_default();
    let listings = live::listings(cluster, service).await?;
    let lists = listings.iter().map(|it| {
        let group = it.api_version.rsplit_once('/').unwrap_or_default().0;
        [&it.namespace, group, it.resource, "list"].map(String::from)
    });
    let others = TO_FOLLOW
        .map(|[group, resource, verb]| [namespace, group, resource, verb].map(String::from));
    let needs = BTreeSet::from_iter(lists.chain(others));
    if check(cluster, &needs).await.is_ok() {
        return Ok(());
    }
    // The objects cannot be read, so this adds what nearly every run writes.
    let writes =
        listings.iter().filter(|it| USUALLY_WRITTEN.contains(&it.resource)).flat_map(|it| {
            let group = it.api_version.rsplit_once('/').unwrap_or_default().0;
            WRITES.map(|verb| [&it.namespace, group, it.resource, verb].map(String::from))
        });
    check(cluster, &needs.into_iter().chain(writes).collect()).await
}

/// With those that an undo would take.
pub(super) async fn to_write(cluster: &Inventory, plan: &InstallPlan) -> Result<(), String> {
    let mut needs = BTreeSet::new();
    for change in plan.changes.iter().chain(&plan.bridge) {
        let object = change.object();
        let verbs: &[&str] = if tree::is_added(object) { &WRITES } else { &["patch"] };
        let [namespace, group] = [tree::namespace(object), tree::group_and_version(object).0];
        needs.extend(
            verbs
                .iter()
                .map(|verb| [namespace, group, &tree::resource(object), verb].map(String::from)),
        );
    }
    let mut also = vec![["", "pods", "patch"]];
    if plan.rolls {
        also.extend([["", "services", "patch"], ["", "pods", "create"]]);
        also.extend([["apps", "replicasets", "delete"], ["apps", "controllerrevisions", "delete"]]);
    }
    needs.extend(also.iter().map(|[group, resource, verb]| {
        [plan.live.namespace(), group, resource, verb].map(String::from)
    }));
    check(cluster, &needs).await
}

async fn check(cluster: &Inventory, needs: &BTreeSet<Need>) -> Result<(), String> {
    let lack = async |[namespace, group, name, verb]: &Need| {
        let (resource, subresource) = name.split_once('/').unwrap_or((name, ""));
        let attributes = json!({"namespace": namespace, "group": group, "resource": resource, "subresource": subresource, "verb": verb});
        let path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
        let answer = cluster
            .write(Method::POST, path, &json!({"spec": {"resourceAttributes": attributes}}))
            .await?;
        let place = if namespace.is_empty() {
            "the whole cluster".into()
        } else {
            format!("namespace {namespace}")
        };
        let line =
            format!("\n  {verb} {}, in {place}", format!("{name}.{group}").trim_end_matches('.'));
        Ok::<_, String>((answer["status"]["allowed"] != true).then_some(line))
    };
    let lacking =
        String::from_iter(try_join_all(needs.iter().map(lack)).await?.into_iter().flatten());
    if lacking.is_empty() {
        return Ok(());
    }
    Err(format!("nothing has changed, since you lack these permissions:{lacking}"))
}
