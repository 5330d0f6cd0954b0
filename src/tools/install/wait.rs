//! Waits for the cluster to follow a change, and says why if it does not.

use std::time::Duration;

use http::Method;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::installer::Installer;
use super::plan::{self, InstallPlan};
use crate::cluster::collection;
use crate::tools::fleet::Fleet;
use crate::tools::inject::tree::{self, list, text, title};
use crate::tools::inject::{POLICY_KINDS, bridge};
use crate::tools::route;
use crate::wire::{Request, Status};

const POLL: Duration = Duration::from_millis(500);
/// For every kube-proxy and every apiserver to see what one apiserver has shown.
const TO_SPREAD: Duration = Duration::from_secs(2);
/// The kubelet's reasons for a container that will not start without help.
const STUCK: [&str; 6] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CrashLoopBackOff",
    "RunContainerError",
];

impl Installer<'_> {
    /// `state` gives `None` once the wait is over, and until then what is going on. A change in that is
    /// progress. Returns the last state if the wait ends for lack of progress.
    pub(super) async fn until(
        &self,
        mut state: impl AsyncFnMut() -> Result<Option<String>, String>,
    ) -> Result<Option<String>, String> {
        let (mut seen, mut since) = (Vec::new(), Instant::now());
        while let Some(now) = state().await? {
            if !seen.contains(&now) {
                (self.say)(&format!("Waiting: {now}"));
                since = Instant::now();
                seen.push(now);
            } else if since.elapsed() > self.timeout {
                return Ok(Some(format!("{now}, after {} s", self.timeout.as_secs())));
            }
            sleep(POLL).await;
        }
        Ok(None)
    }

    /// A rollout that cannot finish could not be undone either.
    pub(super) async fn check_rollouts(&self, plan: &InstallPlan) -> Result<(), String> {
        if !plan.rolls {
            return Ok(());
        }
        for workload in plan::workloads(&plan.live) {
            let now: Value = self.cluster.get(&tree::path(workload)).await?.unwrap_or_default();
            let [wanted, _, ready] = counts(&now);
            let why = if tree::is_frozen(&now) {
                "is paused, or replaces no pod by itself".into()
            } else if ready < wanted && !plan.live.objects.iter().any(tree::is_added) {
                format!("has only {ready} of its {wanted} pods available")
            } else {
                continue;
            };
            return Err(format!(
                "nothing has changed, since {} {why}, so its rollout would not finish; mend that first",
                title(workload)
            ));
        }
        Ok(())
    }

    /// `service` is that of its proxies, if it has any.
    pub(crate) async fn until_rolled_out(
        &self,
        workload: &Value,
        service: Option<&str>,
    ) -> Result<(), String> {
        let (title, path) = (title(workload), tree::path(workload));
        let (list_path, name) = path.rsplit_once('/').unwrap_or_default();
        let stalled = self.until(async || {
            let found = self
                .cluster
                .list::<Value>(&format!("{list_path}?fieldSelector=metadata.name={name}"))
                .await?;
            let now = found.first().ok_or(format!("{title} has been deleted"))?;
            let (status, pods) = (&now["status"], self.pods_of(workload).await?);
            let [wanted, new, ready] = counts(now);
            let is_seen =
                status["observedGeneration"].as_u64() >= now["metadata"]["generation"].as_u64();
            if is_seen && new == wanted && ready == wanted && pods.len() as u64 == wanted {
                return Ok(None);
            }
            let refused =
                list(&status["conditions"]).iter().find(|it| it["type"] == "ReplicaFailure");
            let refused =
                refused.map(|it| format!("{title} cannot create a pod: {}", text(&it["message"])));
            let is_current = |pod: &&Value| {
                image(&pod["spec"]) == image(tree::pod(now)) || image(tree::pod(now)).is_none()
            };
            let stuck =
                if has_proxy(now) { pods.iter().filter(is_current).find_map(stuck) } else { None };
            if is_seen && let Some(why) = refused.or(stuck) {
                return Err(why);
            }
            let done = if is_seen { new.min(ready) } else { 0 };
            Ok(Some(format!("{title} has rolled out {done} of {wanted} pods")))
        });
        match stalled.await? {
            None => Ok(()),
            Some(state) => Err(format!("{state}{}", self.why_unready(workload, service).await?)),
        }
    }

    async fn why_unready(&self, workload: &Value, service: Option<&str>) -> Result<String, String> {
        let proxies = match service {
            Some(service) => {
                Fleet::behind(self.cluster, service)
                    .await?
                    .ask::<Status>(self.cluster, &Request::Status)
                    .await
            }
            None => Vec::new(),
        };
        let why = |pod: &Value| {
            let unmet = list(&pod["status"]["conditions"])
                .iter()
                .find(|it| it["status"] == "False" && it["message"].is_string())?;
            let own = proxies
                .iter()
                .find(|(name, _)| name == tree::name(pod))
                .and_then(|it| it.1.as_ref().ok()?.unready.as_deref());
            Some(format!(". Pod {}: {}", tree::name(pod), own.unwrap_or(text(&unmet["message"]))))
        };
        Ok(self.pods_of(workload).await?.iter().find_map(why).unwrap_or_default())
    }

    pub(super) async fn until_gone(&self, workload: &Value) -> Result<(), String> {
        let state = format!("the pods of {} are draining", title(workload));
        let stalled = self
            .until(async || Ok((!self.pods_of(workload).await?.is_empty()).then(|| state.clone())));
        stalled.await?.map_or(Ok(()), Err)
    }

    /// With those that are ending.
    pub(super) async fn pods_of(&self, workload: &Value) -> Result<Vec<Value>, String> {
        let labels = workload["spec"]["selector"]["matchLabels"].as_object().into_iter().flatten();
        let selector =
            Vec::from_iter(labels.map(|(key, value)| format!("{key}={}", text(value)))).join(",");
        let path = collection("v1", tree::namespace(workload), "pods");
        let mut pods: Vec<Value> =
            self.cluster.list(&format!("{path}?labelSelector={selector}")).await?;
        pods.retain(|pod| {
            let owner = &pod["metadata"]["ownerReferences"][0];
            let name = text(&owner["name"]);
            let name = if owner["kind"] == "ReplicaSet" {
                name.rsplit_once('-').unwrap_or_default().0
            } else {
                name
            };
            name == tree::name(workload)
                && !matches!(text(&pod["status"]["phase"]), "Failed" | "Succeeded")
        });
        Ok(pods)
    }

    /// Until the Service's endpoints are the bridge's alone, or include the webhook's own pods.
    pub(super) async fn until_routed(
        &self,
        plan: &InstallPlan,
        to_the_bridge: bool,
    ) -> Result<(), String> {
        let objects = plan.bridge.iter().map(|it| it.object()).chain(&plan.live.objects);
        if let Some(port) = objects.filter_map(bridge::service_port).next() {
            let (namespace, name) = plan.live.service.split_once('/').unwrap_or_default();
            let has_pods = plan::workloads(&plan.live).any(|it| it["spec"]["replicas"] != 0);
            let stalled = self.until(async || {
                let (service, slices) =
                    route::service_and_slices(self.cluster, namespace, name).await?;
                let endpoints = route::ready_endpoints(service.as_ref(), &slices, port as i32);
                let is_direct = endpoints.iter().any(|(_, _, is_standby)| !is_standby);
                Ok((is_direct == to_the_bridge && has_pods)
                    .then(|| format!("the endpoints of Service/{name} have yet to follow")))
            });
            stalled.await?.map_or(Ok(()), Err)?;
        }
        sleep(TO_SPREAD).await;
        Ok(())
    }

    /// Until a dry run of each workload's pod comes back as the policies should leave it.
    pub(super) async fn until_policies_apply(&self, plan: &InstallPlan) -> Result<(), String> {
        if !plan.changes.iter().any(|it| POLICY_KINDS.contains(&text(&it.object()["kind"]))) {
            return Ok(());
        }
        for workload in plan::workloads(&plan.live) {
            let policy = plan::policy_for(&plan.wanted, workload);
            let wanted = policy.and(plan.config_map()).and_then(tree::record);
            let wanted = wanted.as_ref().and_then(|it| it["image"].as_str());
            let pod = tree::pod_of(workload);
            let path = format!("{}?dryRun=All", collection("v1", plan.live.namespace(), "pods"));
            let stalled = self.until(async || {
                let made = match self.cluster.write(Method::POST, &path, &pod).await {
                    Err(why) if plan.needs_bridge => {
                        return Err(format!(
                            "a pod of {} would be refused: {why}",
                            title(workload)
                        ));
                    }
                    Err(_) => return Ok(None),
                    Ok(made) => made,
                };
                Ok((image(&made["spec"]) != wanted)
                    .then(|| format!("the policy for {} is not yet in effect", title(workload))))
            });
            stalled.await?.map_or(Ok(()), |state| {
                Err(format!("{state}; is the feature gate MutatingAdmissionPolicy on?"))
            })?;
        }
        sleep(TO_SPREAD).await;
        Ok(())
    }
}

/// How many pods a workload wants, has updated, and has available.
fn counts(workload: &Value) -> [u64; 3] {
    let count =
        |keys: [&str; 2]| keys.iter().find_map(|key| workload["status"][key].as_u64()).unwrap_or(0);
    [
        workload["spec"]["replicas"].as_u64().unwrap_or(count(["desiredNumberScheduled"; 2])),
        count(["updatedReplicas", "updatedNumberScheduled"]),
        count(["availableReplicas", "numberAvailable"]),
    ]
}

/// Of the proxy in this pod.
fn image(spec: &Value) -> Option<&str> {
    let mut containers = list(&spec["containers"]).iter().chain(list(&spec["initContainers"]));
    containers.find(|it| it["name"] == "failopen")?["image"].as_str()
}

/// Whether its new pods get one.
fn has_proxy(workload: &Value) -> bool {
    let template = &workload["spec"]["template"];
    image(&template["spec"]).is_some()
        || template["metadata"]["annotations"][plan::RESTART].is_string()
}

/// Why the proxy in this pod will not start.
fn stuck(pod: &Value) -> Option<String> {
    let statuses = ["containerStatuses", "initContainerStatuses"]
        .map(|key| list(&pod["status"][key]))
        .concat();
    let status = statuses.iter().find(|it| it["name"] == "failopen")?;
    let (reason, message) =
        (text(&status["state"]["waiting"]["reason"]), text(&status["state"]["waiting"]["message"]));
    (STUCK.contains(&reason) && pod["metadata"]["deletionTimestamp"].is_null()).then(|| {
        format!("the image {} does not run in pod {}: {reason}: {message}; check --image and --image-pull-secret", text(&status["image"]), tree::name(pod))
    })
}
