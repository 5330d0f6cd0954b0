//! The way from the apiserver to a webhook, and whether a call along it would succeed now.

use std::time::Duration;

use futures_util::future::join_all;
use k8s_openapi::api::admissionregistration::v1::{ServiceReference, ValidatingWebhook};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio_rustls::TlsConnector;

use super::inject::{self, bridge};
use super::pod::{self, Pod, find_proxy, flag};
use crate::cluster::{Inventory, Reached, caller, pods};
use crate::net::tls::{self, Chain};

/// For each of the two calls to an endpoint.
const SECONDS: u64 = 4;
const MAX_ENDPOINTS: usize = 20;
/// How the apiserver starts the message of any failure beyond itself.
const BEYOND: &str = "error trying to reach service: ";

#[derive(Clone, PartialEq, Serialize)]
pub(crate) struct Finding {
    pub(crate) check: &'static str,
    pub(crate) problem: String,
    pub(crate) fix: String,
}

/// One port of a Service.
pub(super) struct Route {
    /// `NAMESPACE/NAME`.
    pub(super) name: String,
    port: i32,
    pub(super) service: Option<Service>,
    pub(super) slices: Vec<EndpointSlice>,
    pub(super) pods: Vec<Pod>,
    /// Those that are ready.
    pub(super) endpoints: Vec<RoutedPod>,
    /// The name of the ConfigMap that an injection has added, if there is one.
    config_map: Result<Option<String>, String>,
}

pub(super) struct RoutedPod {
    /// Empty if it is no pod.
    pub(super) pod: String,
    pub(super) port: u16,
    pub(super) is_standby: bool,
    served: Result<Chain, String>,
    reach: Reach,
}

pub(super) enum Reach {
    Reached,
    Blocked(String),
    /// Nothing listens, or a firewall says so.
    Refused(String),
    Unknown(String),
}

#[derive(Default)]
pub(super) struct Judgement {
    pub(super) findings: Vec<Finding>,
    /// What could not be checked, and why.
    pub(super) unchecked: Vec<String>,
}

impl Route {
    pub(super) async fn read(
        cluster: &Inventory,
        called: &ServiceReference,
    ) -> Result<Self, String> {
        let (ServiceReference { namespace, name, .. }, port) = (called, called.port.unwrap_or(443));
        let (service, slices) = service_and_slices(cluster, namespace, name).await?;
        let host = format!("{name}.{namespace}.svc");
        let look = async |(pod, port, is_standby): (String, u16, bool)| {
            let (served, reach) = match pod.as_str() {
                "" => (Err("it is no pod".into()), Reach::Unknown("it is no pod".into())),
                pod => tokio::join!(
                    served(cluster, [namespace, pod], port, &host),
                    reach(cluster, [namespace, pod], port)
                ),
            };
            RoutedPod { pod, port, is_standby, served, reach }
        };
        let ready = ready_endpoints(service.as_ref(), &slices, port);
        let name = format!("{namespace}/{name}");
        Ok(Self {
            endpoints: join_all(ready.into_iter().take(MAX_ENDPOINTS).map(look)).await,
            pods: pod::behind(cluster, service.as_ref()).await?,
            config_map: injected_config_map(cluster, &name).await,
            name,
            port,
            service,
            slices,
        })
    }

    /// The `targetPort`, unless the Service leads to no pods.
    pub(super) fn target(&self) -> Option<IntOrString> {
        let spec = self.service.as_ref()?.spec.as_ref().filter(|it| it.external_name.is_none())?;
        let port = spec.ports.iter().flatten().find(|it| it.port == self.port)?;
        Some(port.target_port.clone().unwrap_or(IntOrString::Int(self.port)))
    }

    pub(super) fn judge(&self, webhook: &ValidatingWebhook) -> Judgement {
        let (mut it, Self { name, port, .. }) = (Judgement::default(), self);
        match self.service.as_ref().and_then(|service| service.spec.as_ref()) {
            None => it.find(
                "service",
                format!("Service {name} does not exist"),
                "install the webhook, or delete this configuration if it is left over",
            ),
            Some(spec) if spec.external_name.is_some() => {
                it.unchecked.push(format!(
                    "Service {name} is an ExternalName, so its pods and certificate are not known"
                ));
            }
            Some(_) if self.target().is_none() => {
                it.find(
                    "service",
                    format!("Service {name} has no port {port}"),
                    "make clientConfig.service.port one of the Service's ports",
                );
            }
            Some(_) => {
                self.judge_pods(&mut it);
                self.endpoints.iter().for_each(|endpoint| endpoint.judge(webhook, &mut it));
            }
        }
        it
    }

    fn judge_pods(&self, it: &mut Judgement) {
        let name = &self.name;
        if bridge::is_entered(&json!(self.service)) {
            it.find("unfinished", format!("Service {name} leads to the bridge of an install or uninstall that has not finished"), "run that command again");
        } else if self.endpoints.iter().all(|endpoint| endpoint.is_standby) {
            let but = if self.endpoints.is_empty() {
                ""
            } else {
                " but standbys, so only the rules answer"
            };
            it.find(
                "endpoints",
                format!("Service {name} has no ready endpoints{but}"),
                "check its selector, and why its pods are absent or unready (kubectl describe pod)",
            );
        }
        let proxies = || self.pods.iter().map(|pod| find_proxy(&pod.spec));
        let has_sidecar = proxies().flatten().any(|(proxy, _)| flag(proxy, "--standby").is_none());
        match &self.config_map {
            _ if has_sidecar || proxies().all(|proxy| proxy.is_some()) => {}
            Ok(None) => {}
            Ok(Some(config_map)) => it.find(
                "proxy-lost",
                format!("the webhook behind Service {name} had the proxy, as ConfigMap {config_map} shows, and its pods have none now"),
                "run `failopen install` again, or the upgrade with its post-renderer or component. If the proxy is meant to be gone, run `failopen uninstall`",
            ),
            Err(why) => it.unchecked.push(format!("whether it has had the proxy: {why}")),
        }
    }
}

impl RoutedPod {
    fn judge(&self, webhook: &ValidatingWebhook, it: &mut Judgement) {
        let (Self { pod, port, .. }, caller) = (self, caller(&webhook.client_config));
        match &self.reach {
            Reach::Reached => {}
            Reach::Blocked(why) | Reach::Refused(why) => it.find(
                "port",
                format!("the apiserver does not reach port {port} of pod {pod}: {why}"),
                "admit the control plane to that port in firewalls and network policies, unless the pod is hung or its node has just been lost",
            ),
            Reach::Unknown(why) => it.unchecked.push(format!("whether the apiserver reaches pod {pod}: {why}")),
        }
        let chain = match &self.served {
            Ok(chain) => chain,
            Err(why) => {
                return it.unchecked.push(format!("the certificate that pod {pod} serves: {why}"));
            }
        };
        let fault = match (&caller.name, &caller.trust) {
            (Some(name), _) if !chain.names(name) => format!("is not for {}", name.to_str()),
            _ if chain.expires < jiff::Timestamp::now() => format!("expired at {}", chain.expires),
            (_, Some(trust)) if trust.accepts(chain) => return,
            _ => format!("is not trusted by the caBundle of {}", webhook.name),
        };
        it.find(
            "served-certificate",
            format!("calls to pod {pod} fail, since the certificate that it serves {fault}"),
            "put the right CA in the caBundle and the right certificate in the Secret. A pod that mounts the Secret gets it up to 90 s late",
        );
    }
}

impl Judgement {
    fn find(&mut self, check: &'static str, problem: String, fix: &str) {
        self.findings.push(Finding { check, problem, fix: fix.into() });
    }
}

pub(super) async fn service_and_slices(
    cluster: &Inventory,
    namespace: &str,
    name: &str,
) -> Result<(Option<Service>, Vec<EndpointSlice>), String> {
    let slices = format!(
        "/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices?labelSelector=kubernetes.io/service-name={name}"
    );
    let service = cluster.get(&format!("/api/v1/namespaces/{namespace}/services/{name}")).await?;
    Ok((service, cluster.list(&slices).await?))
}

/// Each pod that calls to this `port` of the Service go to: its name and port, and whether it is a standby.
pub(super) fn ready_endpoints(
    service: Option<&Service>,
    slices: &[EndpointSlice],
    port: i32,
) -> Vec<(String, u16, bool)> {
    let ports = service.and_then(|it| it.spec.as_ref()?.ports.as_ref());
    let Some(wanted) = ports.into_iter().flatten().find(|it| it.port == port) else {
        return Vec::new();
    };
    let mut ready = Vec::new();
    for slice in slices {
        let mut ports = slice.ports.iter().flatten();
        let found = ports
            .find(|it| it.name.as_deref().unwrap_or("") == wanted.name.as_deref().unwrap_or(""));
        let Some(port) = found.and_then(|it| u16::try_from(it.port?).ok()) else { continue };
        for endpoint in slice.endpoints.iter().filter(|it| pods::is_ready(it)) {
            let pod = endpoint.target_ref.as_ref().and_then(|it| it.name.clone());
            ready.push((pod.unwrap_or_default(), port, pods::is_standby(endpoint)));
        }
    }
    // A dual-stack Service lists each pod twice.
    ready.sort();
    ready.dedup();
    ready
}

/// Has the apiserver connect to a pod, by the way that its calls to webhooks take. The request is plain
/// HTTP, which a TLS port refuses at once, however its webhook is doing.
pub(super) async fn reach(cluster: &Inventory, [namespace, pod]: [&str; 2], port: u16) -> Reach {
    let path = format!("/api/v1/namespaces/{namespace}/pods/http:{pod}:{port}/proxy/");
    let message = match cluster.reach(&path, SECONDS).await {
        Reached::Answer => return Reach::Reached,
        Reached::Silence(seconds) => return Reach::Blocked(format!("no answer in {seconds} s")),
        Reached::Status(message) => message,
    };
    match message.strip_prefix(BEYOND) {
        Some(why) if why.contains("connection refused") => Reach::Refused(why.into()),
        Some(why) if ["dial", "agent"].iter().any(|word| why.contains(word)) => {
            Reach::Blocked(why.into())
        }
        Some(_) => Reach::Reached,
        None => Reach::Unknown(message),
    }
}

async fn served(
    cluster: &Inventory,
    pod: [&str; 2],
    port: u16,
    host: &str,
) -> Result<Chain, String> {
    let handshake = async {
        let host = host.to_owned().try_into().map_err(|_| format!("{host} is no DNS name"))?;
        let connector = TlsConnector::from(tls::client_config(None, None));
        let stream = connector.connect(host, cluster.forward(pod, port).await?).await;
        let mut stream = stream.map_err(|error| error.to_string())?;
        let chain = Chain::of(stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec());
        let _ = stream.shutdown().await;
        chain.map_err(|error| error.to_string())
    };
    let done = tokio::time::timeout(Duration::from_secs(SECONDS), handshake).await;
    done.unwrap_or(Err(format!("no handshake in {SECONDS} s")))
}

/// The ConfigMap outlasts an upgrade that drops the proxy.
pub(super) async fn injected_config_map(
    cluster: &Inventory,
    service: &str,
) -> Result<Option<String>, String> {
    #[derive(Deserialize, Serialize)]
    struct Object {
        metadata: Value,
    }
    let namespace = service.split('/').next().unwrap_or_default();
    let all: Vec<Object> =
        cluster.list(&format!("/api/v1/namespaces/{namespace}/configmaps")).await?;
    let found = all.iter().find(|it| inject::is_marked(&json!(it), service));
    Ok(found.and_then(|it| it.metadata["name"].as_str().map(Into::into)))
}
