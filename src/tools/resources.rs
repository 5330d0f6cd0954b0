//! Finds the resources that webhooks' rules cover, and goes through their objects a page at a time.

use std::time::Duration;

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhook;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroupList, APIResourceList};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::admission::{Request, Resource as Reference};
use crate::cluster::{Inventory, collection, status_message};
use crate::tools::webhook::has_rule_for;

const PAGE: usize = 100;
const LARGEST_PAGE: usize = 256 << 20;
const TIMEOUT: Duration = Duration::from_secs(60);

/// One version of a resource that can be listed.
#[derive(Clone)]
pub(super) struct Resource {
    pub(super) group: String,
    pub(super) version: String,
    pub(super) name: String,
    pub(super) kind: String,
    pub(super) is_namespaced: bool,
}

#[derive(Deserialize)]
pub(super) struct Page {
    #[serde(default)]
    pub(super) items: Option<Vec<Box<RawValue>>>,
    metadata: Position,
}

#[derive(Deserialize)]
struct Position {
    #[serde(default, rename = "continue")]
    next: String,
}

/// Each in the most preferred version that a rule names, as under `matchPolicy: Equivalent`. A group
/// that cannot be read is added to `failures`.
pub(super) async fn covered(
    cluster: &Inventory,
    webhook: &ValidatingWebhook,
    failures: &mut Vec<String>,
) -> Result<Vec<Resource>, String> {
    let groups = cluster.get::<APIGroupList>("/apis").await?.unwrap_or_default().groups;
    let others =
        groups.iter().flat_map(|group| group.versions.iter().map(|it| it.group_version.as_str()));
    let named = || webhook.rules.iter().flatten().flat_map(|rule| rule.api_groups.iter().flatten());
    let mut covered = Vec::<Resource>::new();
    for api_version in ["v1"].into_iter().chain(others) {
        let group = api_version.rsplit_once('/').unwrap_or_default().0;
        // The apiserver never sends the first to a webhook. The second is the core group's Events again.
        let is_exempt = matches!(group, "admissionregistration.k8s.io" | "events.k8s.io");
        if is_exempt || !named().any(|name| name == "*" || name == group) {
            continue;
        }
        for resource in
            served(cluster, api_version).await.map_err(|why| failures.push(why)).unwrap_or_default()
        {
            let is_new = !covered
                .iter()
                .any(|it| (&it.group, &it.name) == (&resource.group, &resource.name));
            let namespace = if resource.is_namespaced { "any" } else { "" };
            if is_new
                && ["CREATE", "UPDATE"]
                    .iter()
                    .any(|it| has_rule_for(webhook, &resource.request(it, namespace)))
            {
                covered.push(resource);
            }
        }
    }
    Ok(covered)
}

/// Those that can be both listed and written.
pub(super) async fn served(
    cluster: &Inventory,
    api_version: &str,
) -> Result<Vec<Resource>, String> {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let list = cluster
        .get::<APIResourceList>(collection(api_version, "", "").trim_end_matches('/'))
        .await
        .map_err(|why| format!("{api_version}: {why}"))?;
    let stored = list.unwrap_or_default().resources.into_iter().filter(|it| {
        !it.name.contains('/')
            && ["list", "create"].iter().all(|verb| it.verbs.iter().any(|has| has == verb))
    });
    let resource = |it: k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResource| Resource {
        group: group.into(),
        version: version.into(),
        name: it.name,
        kind: it.kind,
        is_namespaced: it.namespaced,
    };
    Ok(stored.map(resource).collect())
}

impl Resource {
    pub(super) fn api_version(&self) -> String {
        format!("{}/{}", self.group, self.version).trim_start_matches('/').into()
    }

    /// As kubectl writes it: `deployments.apps`.
    pub(super) fn title(&self) -> String {
        format!("{}.{}", self.name, self.group).trim_end_matches('.').into()
    }

    /// Of its list, in one namespace or in all.
    pub(super) fn path(&self, namespace: Option<&str>) -> String {
        let namespace = if self.is_namespaced { namespace.unwrap_or_default() } else { "" };
        collection(&self.api_version(), namespace, &self.name)
    }

    pub(super) fn request(&self, operation: &str, namespace: &str) -> Request {
        let resource = Reference {
            group: (&self.group).into(),
            version: (&self.version).into(),
            resource: (&self.name).into(),
        };
        Request {
            resource,
            operation: operation.into(),
            namespace: namespace.into(),
            ..Request::default()
        }
    }

    /// The page at `from`, which starts empty and becomes `None` at the end.
    pub(super) async fn page(
        &self,
        cluster: &Inventory,
        namespace: Option<&str>,
        from: &mut Option<String>,
    ) -> Result<Page, String> {
        let token: String =
            from.take().unwrap_or_default().bytes().map(|byte| format!("%{byte:02X}")).collect();
        let path = format!("{}?limit={PAGE}&continue={token}", self.path(namespace));
        let answer = tokio::time::timeout(TIMEOUT, cluster.send(&path, None, LARGEST_PAGE)).await;
        let answer = answer.map_err(|_| format!("no answer in {} s", TIMEOUT.as_secs()))??;
        // A paced run outlasts its token. The refusal has another, which goes on from the same place.
        let goes_on = |page: &Page| answer.status() == 410 && !page.metadata.next.is_empty();
        let page = serde_json::from_slice::<Page>(answer.body())
            .ok()
            .filter(|it| answer.status().is_success() || goes_on(it));
        let page = page.ok_or_else(|| {
            status_message(answer.body()).unwrap_or(format!("HTTP {}", answer.status()))
        })?;
        *from = Some(page.metadata.next.clone()).filter(|next| !next.is_empty());
        Ok(page)
    }
}
