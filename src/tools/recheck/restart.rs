//! Gives pods the mutation that they missed, by restarting their workloads.

use std::collections::BTreeMap;

use futures_util::{StreamExt, stream};
use http::Method;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Findings, Flagged};
use crate::cluster::{Inventory, collection};
use crate::tools::inject::tree;
use crate::tools::install::Installer;

const AT_ONCE: usize = 3;

#[derive(Serialize)]
pub(crate) struct Restart {
    pub(crate) namespace: String,
    /// `Kind/name`: the workload, or else the owner or the pod that cannot be restarted.
    pub(crate) target: String,
    pub(crate) pods: usize,
    /// Why it is not restarted.
    pub(crate) skipped: Option<String>,
    /// Why its rollout has not finished.
    pub(crate) failed: Option<String>,
    #[serde(skip)]
    workload: Value,
}

pub(crate) async fn plan(cluster: &Inventory, findings: &Findings) -> Vec<Restart> {
    let target = |it: &Flagged| {
        it.workload.clone().or(it.owner.clone()).unwrap_or(format!("Pod/{}", it.name))
    };
    let mut groups = BTreeMap::<_, Vec<&Flagged>>::new();
    for pod in findings.mutated.iter().filter(|it| it.resource == "pods") {
        groups.entry((pod.namespace.clone(), target(pod))).or_default().push(pod);
    }
    let mut restarts = Vec::new();
    for ((namespace, name), mut pods) in groups {
        let denial = findings
            .denied
            .iter()
            .find(|it| it.resource == "pods" && it.namespace == namespace && target(it) == name);
        let workload = match (&pods[0].workload, &pods[0].owner, denial) {
            (None, None, _) => Err("it has no owner, so nothing would replace it".into()),
            (None, ..) => {
                Err("only a Deployment, StatefulSet or DaemonSet can be restarted".into())
            }
            _ if pods[0].is_out_of_reach => {
                Err("a label keeps its pods from the webhook; change that first".into())
            }
            (.., Some(denial)) => Err(format!("the webhook denies its pods: {}", denial.message)),
            _ => restartable(cluster, &namespace, &name).await,
        };
        pods.sort_by_key(|it| &it.name);
        pods.dedup_by_key(|it| &it.name);
        let (skipped, workload) = (workload.clone().err(), workload.unwrap_or_default());
        restarts.push(Restart {
            namespace,
            target: name,
            pods: pods.len(),
            skipped,
            failed: None,
            workload,
        });
    }
    restarts
}

async fn restartable(cluster: &Inventory, namespace: &str, title: &str) -> Result<Value, String> {
    let (kind, name) = title.split_once('/').unwrap_or_default();
    let path = format!(
        "{}/{name}",
        collection("apps/v1", namespace, &format!("{}s", kind.to_lowercase()))
    );
    let workload: Value = cluster.get(&path).await?.ok_or("it is gone")?;
    if tree::is_frozen(&workload) {
        return Err("it is paused, or replaces no pod by itself".into());
    }
    // A policy may exempt the caller, so the pod is tried as its controller if the caller may do that.
    let controller = cluster.as_controller(if kind == "Deployment" { "ReplicaSet" } else { kind });
    let (pod, path) =
        (tree::pod_of(&workload), format!("{}?dryRun=All", collection("v1", namespace, "pods")));
    let tried = match controller.write(Method::POST, &path, &pod).await {
        Err(why) if why.lacks_right_to("impersonate") => {
            cluster.write(Method::POST, &path, &pod).await
        }
        tried => tried,
    };
    tried.map(|_| workload).map_err(|why| format!("a new pod would be refused: {why}"))
}

/// A failure is noted in its restart, and the others go on.
pub(crate) async fn carry_out(run: &Installer<'_>, restarts: &mut [Restart]) {
    let wanted = stream::iter(restarts.iter_mut().filter(|it| it.skipped.is_none()));
    let restart = async |workload: &Value| {
        let now =
            json!({"kubectl.kubernetes.io/restartedAt": format!("{:.0}", jiff::Timestamp::now())});
        let patch = json!({"spec": {"template": {"metadata": {"annotations": now}}}});
        run.cluster.write(Method::PATCH, &tree::path(workload), &patch).await?;
        run.until_rolled_out(workload, None).await
    };
    wanted
        .for_each_concurrent(AT_ONCE, async |it| it.failed = restart(&it.workload).await.err())
        .await;
}
