//! Reads a webhook's Service, and the endpoints, pods and proxies behind it.

use k8s_openapi::api::admissionregistration::v1::ServiceReference;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};

use super::certificates::Certificates;
use super::member::{Member, Proxy};
use super::outage::{self, Failures};
use super::rollout::Rollout;
use super::spread;
use super::standby::{Neighbours, UnreadyProxy};
use crate::cluster::{Inventory, Reached, pods};
use crate::config::Config;
use crate::policy::Labels;
use crate::tools::inject;
use crate::tools::pod::{Container, Pod, PodSpec, find_proxy, flag};
use crate::tools::route::Route;

pub(super) struct Backend {
    pub(super) route: Route,
    pub(super) rollout: Rollout,
    /// The node or zone that has every ready pod.
    pub(super) only_place: Result<Option<String>, String>,
    /// The proxies that are running and not ready.
    pub(super) unready_proxies: Vec<UnreadyProxy>,
    /// `None` without a standby.
    pub(super) neighbours: Option<Result<Neighbours, String>>,
    pub(super) namespace_labels: Labels,
    pub(super) members: Vec<Member>,
    pub(super) certificates: Result<Certificates, String>,
    pub(super) failures: Failures,
    /// The result of a GET through the Service. `None` unless a proxy and an endpoint are ready.
    pub(super) probe: Option<Reached>,
}

impl Backend {
    pub(super) async fn read(
        cluster: &Inventory,
        called: &ServiceReference,
    ) -> Result<Self, String> {
        let namespace = &called.namespace;
        let base = format!("/api/v1/namespaces/{namespace}");
        let route = Route::read(cluster, called).await?;
        let mut pods = Vec::from_iter(&route.pods);
        let endpoints = route.slices.iter().flat_map(|it| &it.endpoints);
        let ready = Vec::from_iter(endpoints.filter(|it| pods::is_ready(it)));
        let rollout = Rollout::of(&route.pods, &ready);
        // Pods with the same labels belong to one revision, so only one of them is checked.
        let revision = |pod: &Pod| pod.metadata.labels.clone();
        let (mut unready_proxies, mut ready_proxies) = (Vec::new(), Vec::new());
        for pod in pods.iter().filter(|pod| !pod.status.is_on_a_lost_node()) {
            if let Some((proxy, _)) = find_proxy(&pod.spec) {
                unready_proxies.extend(UnreadyProxy::read(cluster, &base, pod, &proxy.name).await);
                if pod.status.container(&proxy.name).is_some_and(|status| status.ready) {
                    ready_proxies
                        .extend(pod.metadata.name.clone().map(|pod| (pod, proxy.name.clone())));
                }
            }
        }
        pods.sort_by_key(|pod| revision(pod));
        pods.dedup_by_key(|pod| revision(pod));
        let mut members = Vec::new();
        for pod in pods {
            let spec = pod.spec.clone();
            let proxy = match find_proxy(&spec) {
                Some((container, path)) => {
                    let read = read_config(cluster, &base, &spec, container, path).await;
                    let is_edited = matches!(read, Ok((_, true)));
                    Some(Proxy {
                        container: container.clone(),
                        config: read.map(|it| it.0),
                        is_edited,
                    })
                }
                None => None,
            };
            members.push(Member { labels: revision(pod).unwrap_or_default(), spec, proxy });
        }
        let neighbours = match members.iter().any(Member::is_standby) {
            true => Some(Neighbours::read(cluster, namespace).await),
            false => None,
        };
        Ok(Self {
            rollout,
            only_place: spread::only_place(cluster, &ready).await,
            unready_proxies,
            neighbours,
            namespace_labels: cluster
                .get::<Namespace>(&base)
                .await?
                .and_then(|found| found.metadata.labels)
                .unwrap_or_default(),
            certificates: Certificates::read(cluster, namespace, &members).await,
            failures: outage::recent_failures(cluster, &base, &ready_proxies).await,
            probe: match ready_proxies.is_empty() || ready.is_empty() {
                true => None,
                false => Some(outage::ask(cluster, called).await),
            },
            members,
            route,
        })
    }
}

/// Returns the proxy's configuration, and whether its ConfigMap was edited after the injection.
async fn read_config(
    cluster: &Inventory,
    base: &str,
    spec: &PodSpec,
    container: &Container,
    path: &str,
) -> Result<(Result<Config, String>, bool), String> {
    let source = container.volume_mounts.iter().flatten().find_map(|mount| {
        let file = match &mount.sub_path {
            Some(sub_path) if mount.mount_path == path => sub_path.as_str(),
            _ => path.strip_prefix(mount.mount_path.trim_end_matches('/'))?.strip_prefix('/')?,
        };
        let map = spec
            .volumes
            .iter()
            .flatten()
            .find(|volume| volume.name == mount.name)?
            .config_map
            .as_ref()?;
        Some((
            &map.name,
            map.items
                .iter()
                .flatten()
                .find(|item| item.path == file)
                .map_or(file, |item| &item.key),
        ))
    });
    let (name, key) = source.ok_or(format!("{path} does not come from a ConfigMap"))?;
    let map: Option<ConfigMap> = cluster.get(&format!("{base}/configmaps/{name}")).await?;
    let is_edited = inject::is_edited(&serde_json::json!(map));
    let text = map
        .and_then(|map| map.data?.remove(key))
        .ok_or(format!("ConfigMap {name} has no key {key}"));
    let parse = |text: String| {
        Config::parse(&format!("ConfigMap {name}, {key}"), text.as_bytes())
            .map_err(|problem| problem.summary().to_owned())
    };
    let config = text.and_then(parse).and_then(|(config, _)| match flag(container, "--standby") {
        Some(service) => Ok(config.for_standby(service)?),
        None => Ok(config),
    });
    Ok((config, is_edited))
}
