//! The checks on what covers an outage: whether there is a standby, whether each proxy reaches the
//! webhook, and what else selects a standby's pods.

use k8s_openapi::api::core::v1::Service;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::Value;

use super::examination::Examination;
use super::member::Member;
use crate::cluster::Inventory;
use crate::config;
use crate::tools::inject::STANDBY_LABEL;
use crate::tools::pod::{Pod, containers};

/// A proxy that runs but is not ready.
pub(super) struct UnreadyProxy {
    pod: String,
    /// Its latest `webhook_state` record; null if it has none.
    record: Result<Value, String>,
}

/// The objects in a standby's namespace that may select it by mistake.
pub(super) struct Neighbours {
    services: Vec<Service>,
    budgets: Vec<Value>,
}

impl UnreadyProxy {
    /// `None` unless the proxy has started and is not ready. Its state is read from its log, which
    /// comes through the kubelet, so no NetworkPolicy can block it.
    pub(super) async fn read(
        cluster: &Inventory,
        base: &str,
        pod: &Pod,
        container: &str,
    ) -> Option<Self> {
        pod.status.container(container).filter(|it| it.started == Some(true) && !it.ready)?;
        let pod = pod.metadata.name.clone()?;
        let path = format!("{base}/pods/{pod}/log?container={container}&tailLines=2000");
        let record = cluster.text(&path).await.map(|log| {
            let log = log.unwrap_or_default();
            let mut records =
                log.lines().rev().filter_map(|line| serde_json::from_str::<Value>(line).ok());
            records.find(|record| record["event"] == "webhook_state").unwrap_or_default()
        });
        Some(Self { pod, record })
    }
}

impl Neighbours {
    pub(super) async fn read(cluster: &Inventory, namespace: &str) -> Result<Self, String> {
        let budgets = format!("/apis/policy/v1/namespaces/{namespace}/poddisruptionbudgets");
        Ok(Self {
            services: cluster.list(&format!("/api/v1/namespaces/{namespace}/services")).await?,
            budgets: cluster.list(&budgets).await?,
        })
    }
}

impl Examination {
    pub(super) fn check_outage_coverage(
        &mut self,
        members: &[Member],
        unready: &[UnreadyProxy],
        neighbours: Option<&Result<Neighbours, String>>,
    ) {
        for UnreadyProxy { pod, record } in unready {
            let reason = |record: &Value| record["reason"].as_str().unwrap_or_default().to_owned();
            match record {
                Ok(record) if record["state"] == "unreached" => self.add_finding(
                    "unreached",
                    format!("the proxy in pod {pod} does not reach the webhook: {}", reason(record)),
                    "allow its traffic to the webhook's pods and the API in NetworkPolicies and firewalls, and check its RBAC, URL and CA; until then it admits nothing",
                ),
                Ok(record) if record["state"] == "starting" => self.add_finding(
                    "unreached",
                    format!("the proxy in pod {pod} is waiting for the webhook: {}", reason(record)),
                    "if the webhook's container is ready, make upstream.readiness match its probe, which must answer inside the pod",
                ),
                Ok(_) => self.unchecked.push(format!("why the proxy in pod {pod} is not ready; see its log")),
                Err(why) => self.unchecked.push(format!("why the proxy in pod {pod} is not ready: {why}")),
            }
        }
        match neighbours {
            None if members.iter().any(needs_standby) => self.warn(
                "no-standby",
                "some rules allow, but the webhook has a readiness probe, so in an outage its pods leave the Service and no proxy is left to apply the rules",
                "add proxy-only pods, by giving install or inject `--standby=2`",
            ),
            None => {}
            Some(Err(why)) => self.unchecked.push(format!("what else selects the standby: {why}")),
            Some(Ok(neighbours)) => {
                for standby in members.iter().filter(|member| member.is_standby()) {
                    self.check_neighbours(standby, neighbours);
                }
            }
        }
    }

    fn check_neighbours(&mut self, standby: &Member, neighbours: &Neighbours) {
        let listens_on = |number| {
            containers(&standby.spec)
                .flat_map(|it| it.ports.iter().flatten())
                .any(|it| it.container_port == number)
        };
        for service in &neighbours.services {
            let (Some(name), Some(spec)) = (&service.metadata.name, &service.spec) else {
                continue;
            };
            let mut selector = spec.selector.iter().flatten().peekable();
            if selector.peek().is_none()
                || !selector.all(|(key, value)| standby.labels.get(key) == Some(value))
            {
                continue;
            }
            for port in spec.ports.iter().flatten() {
                if let Some(IntOrString::Int(number)) = port.target_port
                    && !listens_on(number)
                {
                    self.add_finding(
                        "standby-selected",
                        format!("Service {name} sends port {number} to the standby's pods, where nothing listens"),
                        "name that port in the webhook's pods, and make the name its targetPort",
                    );
                }
            }
        }
        let selects = |budget: &&Value| {
            config::selector(&budget["spec"]["selector"])
                .is_some_and(|it| it.matches(Some(&standby.labels)))
        };
        let budgets = neighbours.budgets.iter().filter(selects);
        let names: Vec<_> = budgets.filter_map(|it| it["metadata"]["name"].as_str()).collect();
        if names.len() > 1 {
            self.add_finding(
                "standby-selected",
                format!("the standby's pods are in several PodDisruptionBudgets ({}), so they cannot be evicted", names.join(", ")),
                format!("add {{key: {STANDBY_LABEL}, operator: DoesNotExist}} to the matchExpressions of the webhook's PodDisruptionBudget"),
            );
        }
    }
}

/// Whether this pod has rules that allow, but would leave the Service when its webhook turns
/// unready.
fn needs_standby(member: &Member) -> bool {
    let Some(proxy) = &member.proxy else { return false };
    matches!(&proxy.config, Ok(Ok(config)) if config.upstream.is_local() && config.can_allow())
        && containers(&member.spec)
            .any(|it| it.name != proxy.container.name && it.readiness_probe.is_some())
}
