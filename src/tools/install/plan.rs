//! What a run is to change.

use http::Method;
use serde_json::{Value, json};

use super::change::Change;
use crate::cluster::Inventory;
use crate::text::{self, sha256};
use crate::tools::inject::live::Live;
use crate::tools::inject::tree::{self, list, prune, set_or_remove, slot};
use crate::tools::inject::{POLICY_KINDS, bridge, is_marked};
use crate::tools::pod::{self, find_proxy};

/// On the ConfigMap, until a first install is proven. A failure then takes all of it out, even what
/// an interrupted run has left.
const UNPROVEN: &str = "failopen/installing";
/// On a pod template. A policy acts only on new pods, and a change to this makes them.
pub(super) const RESTART: &str = "failopen/policy";
const TEMPLATE: [&str; 3] = ["spec", "template", "metadata"];

pub(super) struct InstallPlan {
    pub(super) live: Live,
    /// As they are to be, without the bridge's.
    pub(super) wanted: Vec<Value>,
    pub(super) changes: Vec<Change>,
    /// Those that set the bridge up, if pods are replaced and there can be one.
    pub(super) bridge: Vec<Change>,
    /// The webhook's pods are replaced.
    pub(super) rolls: bool,
    /// A failure of the bridge ends the run. An uninstall or an undo goes on without it.
    pub(super) needs_bridge: bool,
}

/// The webhook's own, behind its Service.
pub(super) fn workloads(live: &Live) -> impl Iterator<Item = &Value> {
    let service = live.objects.iter().find(|it| live.is_its_service(it));
    let is_behind = move |it: &&Value| service.is_some_and(|service| tree::selects(service, it));
    live.objects.iter().filter(|it| tree::is_workload(it) && !tree::is_added(it)).filter(is_behind)
}

/// The policy that adds the sidecar to this workload's pods.
pub(super) fn policy_for<'a>(objects: &'a [Value], workload: &Value) -> Option<&'a Value> {
    let ending = format!(".{}", tree::title(workload).to_lowercase().replace('/', "."));
    let is_it = |it: &&Value| it["kind"] == POLICY_KINDS[0] && tree::name(it).ends_with(&ending);
    objects.iter().filter(is_it).find(|it| it["spec"].to_string().contains("failopen-config"))
}

impl InstallPlan {
    pub(super) async fn to_install(
        cluster: &Inventory,
        live: Live,
        mut wanted: Vec<Value>,
    ) -> Result<Self, String> {
        let is_first = config_map(&live, &live.objects)
            .is_none_or(|it| !it["metadata"]["annotations"][UNPROVEN].is_null());
        let namespace: Option<Value> = cluster
            .get(&format!("/api/v1/namespaces/{}", live.namespace()))
            .await
            .unwrap_or_default();
        let (has_proxies, all) =
            (has_sidecars(cluster, &live).await?.iter().all(|it| *it), wanted.clone());
        for object in wanted.iter_mut().filter(|it| !it.is_null()) {
            if is_first && object["kind"] == "ConfigMap" && is_marked(object, &live.service) {
                object["metadata"]["annotations"][UNPROVEN] = json!("true");
            }
            // Otherwise they would outlive the namespace, and meet a new webhook there that has no rules.
            if let Some(namespace) = &namespace
                && tree::is_added(object)
                && tree::namespace(object).is_empty()
            {
                let owner = json!({"apiVersion": "v1", "kind": "Namespace", "name": live.namespace(), "uid": namespace["metadata"]["uid"]});
                object["metadata"]["ownerReferences"] = json!([owner]);
            }
            if tree::is_workload(object)
                && let Some(policy) = policy_for(&all, object)
            {
                let hash = &sha256(policy["spec"].to_string().as_bytes())[..10];
                let mark = slot(slot(object, &TEMPLATE), &["annotations", RESTART]);
                if !(has_proxies && tree::text(mark).starts_with(hash)) {
                    *mark = json!(format!("{hash}-{}", jiff::Timestamp::now().as_second()));
                }
            }
        }
        let bridge = Vec::from_iter(wanted.extract_if(.., |it| is_bridge(it)));
        Ok(Self { needs_bridge: true, ..Self::new(cluster, live, wanted, bridge).await })
    }

    /// `injected` has a bridge's objects, if there can be one.
    pub(super) async fn to_uninstall(
        cluster: &Inventory,
        live: Live,
        injected: Vec<Value>,
    ) -> Result<Self, String> {
        let mut wanted = live.removed().map_err(|why| why.to_string())?;
        let has_proxies = has_sidecars(cluster, &live).await?.contains(&true);
        for workload in
            wanted.iter_mut().filter(|it| workloads(&live).any(|own| tree::is_same(own, it)))
        {
            let is_by_policy = policy_for(&live.objects, workload).is_some();
            let template = slot(workload, &TEMPLATE);
            if !template["annotations"][RESTART].is_null() {
                set_or_remove(&mut template["annotations"], RESTART, &Value::Null);
                prune(template, "annotations");
            } else if has_proxies && is_by_policy {
                let now = format!("{:.0}", jiff::Timestamp::now());
                *slot(template, &["annotations", "kubectl.kubernetes.io/restartedAt"]) = json!(now);
            }
        }
        let bridge = injected.into_iter().filter(is_bridge).collect();
        Ok(Self::new(cluster, live, wanted, bridge).await)
    }

    /// From the cluster as it is now, back to what this plan found.
    pub(super) async fn to_undo(&self, cluster: &Inventory) -> Result<Self, String> {
        let live = Live::read(cluster, &self.live.service).await?;
        let bridge = Vec::from_iter(self.bridge.iter().map(|change| change.after.clone()));
        if self.is_first() {
            return Self::to_uninstall(cluster, live, bridge).await;
        }
        let made = self.changes.iter().filter(|change| change.is_made.get());
        let is_touched = |it: &Value| {
            is_bridge(it)
                || live.is_its_service(it)
                || made.clone().any(|change| tree::is_same(change.object(), it))
        };
        let mut wanted = Vec::from_iter(live.objects.iter().filter(|it| !is_touched(it)).cloned());
        wanted.extend(
            self.live.objects.iter().filter(|it| is_touched(it) && !is_bridge(it)).cloned(),
        );
        wanted.iter_mut().for_each(|it| _ = bridge::leave(it));
        Ok(Self::new(cluster, live, wanted, bridge).await)
    }

    async fn new(
        cluster: &Inventory,
        mut live: Live,
        mut wanted: Vec<Value>,
        bridge: Vec<Value>,
    ) -> Self {
        [&mut live.objects, &mut wanted]
            .into_iter()
            .for_each(|all| all.retain(|it| it["kind"] != "Secret"));
        let (standing, others): (Vec<_>, Vec<_>) =
            live.objects.iter().cloned().partition(is_bridge);
        let mut changes = Change::between(&others, &wanted);
        for change in &mut changes {
            change.settle(cluster).await;
        }
        changes.retain(|change| change.before != change.after);
        let rolls = changes.iter().any(|Change { before, after, .. }| {
            tree::is_workload(before)
                && !tree::is_added(before)
                && before["spec"]["template"] != after["spec"]["template"]
        });
        let twin = |object: &Value| standing.iter().find(|it| tree::is_same(it, object)).cloned();
        let set_up = |after: Value| Change::new(twin(&after).unwrap_or_default(), after);
        let bridge = if rolls { bridge.into_iter().map(set_up).collect() } else { Vec::new() };
        Self { live, wanted, changes, bridge, rolls, needs_bridge: false }
    }

    /// As it is to be. `None` if the proxy is coming out.
    pub(super) fn config_map(&self) -> Option<&Value> {
        config_map(&self.live, &self.wanted)
    }

    pub(super) fn is_first(&self) -> bool {
        self.config_map().is_some_and(|it| !it["metadata"]["annotations"][UNPROVEN].is_null())
    }

    pub(super) async fn finish(&self, cluster: &Inventory) -> Result<(), String> {
        if self.is_first()
            && let Some(config_map) = self.config_map()
        {
            let patch = json!({"metadata": {"annotations": {UNPROVEN: null}}});
            cluster.write(Method::PATCH, &tree::path(config_map), &patch).await?;
        }
        Ok(())
    }

    pub(super) fn describe(&self) -> String {
        if self.changes.is_empty() {
            return "No object needs a change.".into();
        }
        let row = |change: &Change| {
            let object = change.object();
            let is_rolled = change.before["spec"]["template"] != change.after["spec"]["template"];
            let note = if change.verb() == "patch" && is_rolled {
                ", which replaces its pods"
            } else {
                ""
            };
            vec![change.verb().into(), format!("{}{note}", tree::title(object))]
        };
        let bridge = self.bridge.iter().map(Change::object).find(|it| tree::is_workload(it));
        let bridge = bridge.map(|it| {
            format!("\nWhile the pods are replaced, {} takes the Service's calls.", tree::title(it))
        });
        format!(
            "\nThe changes:{}{}\n",
            text::table(&["VERB", "OBJECT"], self.changes.iter().map(row)),
            bridge.unwrap_or_default()
        )
    }
}

pub(super) fn is_bridge(object: &Value) -> bool {
    bridge::service_port(object).is_some()
}

fn config_map<'a>(live: &Live, objects: &'a [Value]) -> Option<&'a Value> {
    objects.iter().find(|it| it["kind"] == "ConfigMap" && is_marked(it, &live.service))
}

/// For each of the webhook's own pods.
async fn has_sidecars(cluster: &Inventory, live: &Live) -> Result<Vec<bool>, String> {
    let service = live.objects.iter().find(|it| live.is_its_service(it));
    let service = service.and_then(|it| serde_json::from_value(it.clone()).ok());
    let pods = pod::behind(cluster, service.as_ref()).await?;
    let proxies = pods.iter().map(|pod| find_proxy(&pod.spec));
    let own =
        proxies.filter(|it| it.is_none_or(|(proxy, _)| pod::flag(proxy, "--standby").is_none()));
    Ok(own.map(|proxy| proxy.is_some()).collect())
}

/// Whether `revision` is one that `workload` has only because of the proxy.
pub(super) fn is_leftover(revision: &Value, workload: &Value) -> bool {
    let is_owner =
        |it: &Value| it["kind"] == workload["kind"] && it["name"] == tree::name(workload);
    // A ControllerRevision has its template under `data`.
    let of = revision.get("data").unwrap_or(revision);
    let template = of["spec"]["template"].to_string();
    list(&revision["metadata"]["ownerReferences"]).iter().any(is_owner)
        && (template.contains("failopen-config")
            || (template.contains(RESTART) && tree::pod(of) == tree::pod(workload)))
}
