//! The order in which a plan is carried out, so that the Service always leads to pods that answer.

use std::time::Duration;

use http::Method;
use serde_json::Value;

use super::change::Change;
use super::installer::Installer;
use super::plan::{self, InstallPlan};
use crate::cluster::collection;
use crate::tools::inject::tree::{self, list, text, title};
use crate::tools::inject::{POLICY_KINDS, bridge};
use crate::tools::route::{self, Reach};

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// What the new pods need, and what must admit calls to them.
    Support,
    /// What is added to new pods, and any policy that is to go.
    PodPolicies,
    Pods,
    /// What depends on the new pods: the standby, and the other Services.
    Neighbours,
    Service,
    /// What the old pods needed.
    Leftovers,
}

impl Installer<'_> {
    pub(super) async fn carry_out(&self, plan: &InstallPlan) -> Result<(), String> {
        let find = |all: &[Value]| all.iter().find(|it| plan.live.is_its_service(it)).cloned();
        let mut service = Change::new(
            find(&plan.live.objects).unwrap_or_default(),
            find(&plan.wanted).unwrap_or_default(),
        );
        self.make(plan, Phase::Support).await?;
        match self.enter_bridge(plan, &mut service.before).await {
            Err(why) if plan.needs_bridge => return Err(why),
            Err(why) => (self.say)(&format!(
                "warning: the rollout can lose calls, since the bridge has failed: {why}"
            )),
            Ok(()) => {}
        }
        self.make(plan, Phase::PodPolicies).await?;
        self.until_policies_apply(plan).await?;
        // With no bridge, the Service must not wait for a port name that the new pods lack.
        if plan.config_map().is_none() && !bridge::is_entered(&service.before) {
            service.make(self.cluster).await?;
        }
        self.make(plan, Phase::Pods).await?;
        // New rules must not wait for pods: the webhook may be down.
        let has_new_pods = plan.rolls || plan.is_first() || service.before != service.after;
        if has_new_pods {
            for workload in plan::workloads(&plan.live) {
                self.until_rolled_out(workload, Some(&plan.live.service)).await?;
            }
        }
        self.make(plan, Phase::Neighbours).await?;
        let is_standby = |it: &&Value| tree::is_workload(it) && tree::is_added(it);
        let is_new = |it: &&Value| {
            has_new_pods || plan.changes.iter().any(|change| tree::is_same(&change.after, it))
        };
        for standby in plan.wanted.iter().filter(is_standby).filter(is_new) {
            self.until_rolled_out(standby, Some(&plan.live.service)).await?;
        }
        if service.before != service.after {
            (self.say)(&format!("Pointing {} at the new pods", title(&service.after)));
            service.make(self.cluster).await?;
            self.until_routed(plan, false).await?;
        }
        self.remove_bridge(plan).await?;
        if plan.config_map().is_none() {
            self.remove_revisions(plan).await?;
        }
        self.make(plan, Phase::Leftovers).await
    }

    async fn make(&self, plan: &InstallPlan, wanted: Phase) -> Result<(), String> {
        let mut changes =
            Vec::from_iter(plan.changes.iter().filter(|it| phase(plan, it) == wanted));
        // The ConfigMap shows that there is something to carry on from, so it comes first and goes last.
        changes
            .sort_by_key(|it| (it.object()["kind"] == "ConfigMap") == (wanted == Phase::Leftovers));
        for change in &changes {
            change.make(self.cluster).await?;
        }
        for change in
            changes.iter().filter(|it| it.after.is_null() && tree::is_workload(&it.before))
        {
            self.until_gone(&change.before).await?;
        }
        Ok(())
    }

    /// `service` becomes what it may be afterwards, even if this fails.
    async fn enter_bridge(&self, plan: &InstallPlan, service: &mut Value) -> Result<(), String> {
        let Some(bridge) = plan.bridge.iter().map(Change::object).find(|it| tree::is_workload(it))
        else {
            return Ok(());
        };
        for change in &plan.bridge {
            change.make(self.cluster).await?;
        }
        self.until_rolled_out(bridge, Some(&plan.live.service)).await?;
        // The first container has the bridge's own port, and the second the sidecar's.
        let containers = list(&tree::pod(bridge)["containers"]).iter().take(if plan.needs_bridge {
            2
        } else {
            1
        });
        for port in containers.filter_map(|it| list(&it["ports"]).last()?["containerPort"].as_u64())
        {
            (self.say)(&format!("Checking that the apiserver reaches port {port}"));
            for pod in self.pods_of(bridge).await? {
                let place = [plan.live.namespace(), tree::name(&pod)];
                let mut reach = route::reach(self.cluster, place, port as u16).await;
                // The second container has no probe, which a firewall might fail too, so it may be starting.
                for _ in 0..10 {
                    if matches!(reach, Reach::Refused(_)) {
                        tokio::time::sleep(Duration::from_millis(500)).await;
                        reach = route::reach(self.cluster, place, port as u16).await;
                    }
                }
                match reach {
                    Reach::Reached => {}
                    Reach::Unknown(why) => return Err(format!("cannot check port {port}: {why}")),
                    Reach::Blocked(why) | Reach::Refused(why) => {
                        return Err(format!(
                            "the apiserver does not reach port {port} of the webhook's pods ({why}); admit it in the firewall or network policy, or choose another port with `listen` in --config"
                        ));
                    }
                }
            }
        }
        (self.say)(&format!("Pointing {} at the bridge", title(service)));
        let mut change = Change::new(service.clone(), service.clone());
        bridge::enter(&mut change.after, bridge::service_port(bridge).unwrap_or_default());
        *service = change.after.clone();
        change.make(self.cluster).await?;
        self.until_routed(plan, true).await
    }

    /// Also one that an earlier run has left.
    async fn remove_bridge(&self, plan: &InstallPlan) -> Result<(), String> {
        let standing = plan.live.objects.iter().filter(|it| plan::is_bridge(it));
        let mut objects = Vec::from_iter(plan.bridge.iter().map(Change::object).chain(standing));
        objects.sort_by_key(|it| (!tree::is_workload(it), title(it)));
        objects.dedup_by(|a, b| tree::is_same(a, b));
        for object in objects {
            Change::new(object.clone(), Value::Null).make(self.cluster).await?;
            if tree::is_workload(object) {
                self.until_gone(object).await?;
            }
        }
        Ok(())
    }

    /// Otherwise `kubectl rollout undo` would bring back a sidecar that has no configuration.
    async fn remove_revisions(&self, plan: &InstallPlan) -> Result<(), String> {
        for resource in ["replicasets", "controllerrevisions"] {
            let path = collection("apps/v1", plan.live.namespace(), resource);
            for revision in self.cluster.list::<Value>(&path).await? {
                let is_idle = revision["spec"]["replicas"].as_u64().unwrap_or(0) == 0;
                if is_idle && plan::workloads(&plan.live).any(|it| plan::is_leftover(&revision, it))
                {
                    self.cluster
                        .write(
                            Method::DELETE,
                            &format!("{path}/{}", tree::name(&revision)),
                            &Value::Null,
                        )
                        .await?;
                }
            }
        }
        Ok(())
    }
}

fn phase(plan: &InstallPlan, change: &Change) -> Phase {
    let (object, is_going) = (change.object(), change.after.is_null());
    let is_for_pods = || {
        [".deployment.", ".statefulset.", ".daemonset."]
            .iter()
            .any(|it| tree::name(object).contains(it))
    };
    match text(&object["kind"]) {
        kind if POLICY_KINDS.contains(&kind) && (is_going || is_for_pods()) => Phase::PodPolicies,
        kind if POLICY_KINDS.contains(&kind) => Phase::Neighbours,
        _ if tree::is_workload(object) && !tree::is_added(object) => Phase::Pods,
        _ if plan.live.is_its_service(object) => Phase::Service,
        kind if kind == "Service" || tree::is_workload(object) => Phase::Neighbours,
        _ if is_going || plan.config_map().is_none() => Phase::Leftovers,
        _ => Phase::Support,
    }
}
