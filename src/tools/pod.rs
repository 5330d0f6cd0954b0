//! The parts of a Pod that the commands read. The whole type would add megabytes to every sidecar.

use k8s_openapi::api::core::v1::{
    ConfigMapVolumeSource, ContainerPort, Lifecycle, Probe, SecretVolumeSource, Service,
    VolumeMount,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;

use crate::cluster::{Inventory, marks};

#[derive(Deserialize)]
pub(crate) struct Pod {
    pub(crate) metadata: ObjectMeta,
    pub(crate) spec: PodSpec,
    #[serde(default)]
    pub(crate) status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodStatus {
    phase: String,
    conditions: Vec<serde_json::Value>,
    pub(crate) container_statuses: Vec<ContainerStatus>,
    pub(crate) init_container_statuses: Vec<ContainerStatus>,
}

impl PodStatus {
    pub(crate) fn container(&self, name: &str) -> Option<&ContainerStatus> {
        self.container_statuses
            .iter()
            .chain(&self.init_container_statuses)
            .find(|it| it.name == name)
    }

    /// As a proxy has found.
    pub(crate) fn is_on_a_lost_node(&self) -> bool {
        self.conditions.iter().any(|it| it["reason"] == marks::REASON)
    }

    /// Why the kubelet cannot run this container, such as `ImagePullBackOff`.
    pub(crate) fn stuck(&self, name: &str) -> Option<&str> {
        let reason = self.container(name)?.state["waiting"]["reason"].as_str();
        reason.filter(|it| !["ContainerCreating", "PodInitializing"].contains(it))
    }
}

#[derive(Deserialize)]
pub(crate) struct ContainerStatus {
    pub(crate) name: String,
    pub(crate) ready: bool,
    pub(crate) started: Option<bool>,
    #[serde(default)]
    state: serde_json::Value,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PodSpec {
    pub(crate) containers: Vec<Container>,
    pub(crate) init_containers: Option<Vec<Container>>,
    pub(crate) volumes: Option<Vec<Volume>>,
    pub(crate) termination_grace_period_seconds: Option<i64>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Container {
    pub(crate) name: String,
    pub(crate) image: Option<String>,
    pub(crate) command: Option<Vec<String>>,
    pub(crate) args: Option<Vec<String>>,
    pub(crate) ports: Option<Vec<ContainerPort>>,
    pub(crate) volume_mounts: Option<Vec<VolumeMount>>,
    pub(crate) lifecycle: Option<Lifecycle>,
    pub(crate) readiness_probe: Option<Probe>,
    pub(crate) restart_policy: Option<String>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Volume {
    pub(crate) name: String,
    pub(crate) secret: Option<SecretVolumeSource>,
    pub(crate) config_map: Option<ConfigMapVolumeSource>,
}

/// The pods that a Service selects, except those that are terminating or have ended, as after an eviction.
pub(crate) async fn behind(
    cluster: &Inventory,
    service: Option<&Service>,
) -> Result<Vec<Pod>, String> {
    let selector = service.and_then(|service| service.spec.as_ref()?.selector.as_ref());
    let selector: Vec<String> =
        selector.into_iter().flatten().map(|(key, value)| format!("{key}={value}")).collect();
    let namespace = service.and_then(|service| service.metadata.namespace.as_ref());
    let (Some(namespace), false) = (namespace, selector.is_empty()) else { return Ok(Vec::new()) };
    let path = format!("/api/v1/namespaces/{namespace}/pods?labelSelector={}", selector.join(","));
    let mut pods: Vec<Pod> = cluster.list(&path).await?;
    pods.retain(|pod| {
        pod.metadata.deletion_timestamp.is_none()
            && !matches!(&*pod.status.phase, "Failed" | "Succeeded")
    });
    Ok(pods)
}

pub(crate) fn containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.containers.iter().chain(spec.init_containers.iter().flatten())
}

/// The proxy's container, and the path of its configuration.
pub(crate) fn find_proxy(spec: &PodSpec) -> Option<(&Container, &str)> {
    containers(spec).find_map(|container| Some((container, flag(container, "--config")?)))
}

/// The value of a flag, in a container that runs `failopen serve`.
pub(crate) fn flag<'a>(container: &'a Container, name: &str) -> Option<&'a str> {
    let is_ours = container.name.contains("failopen")
        || container.image.as_ref().is_some_and(|image| image.contains("failopen"));
    let mut words = container
        .command
        .iter()
        .chain(&container.args)
        .flatten()
        .skip_while(|word| *word != "serve");
    if !is_ours {
        return None;
    }
    let rest = words.find_map(|word| word.strip_prefix(name))?;
    rest.strip_prefix('=').or_else(|| words.next().map(String::as_str))
}
