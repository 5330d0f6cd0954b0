//! Asks every proxy behind a Service, by running `failopen channel` in its container.

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::pod::{self, Container};
use super::webhook::{self, Configuration};
use crate::cluster::Inventory;
use crate::net::channel::LARGEST_ANSWER;
use crate::wire::Request;

const AT_ONCE: usize = 64;

pub(super) struct Fleet {
    /// `NAMESPACE/NAME`.
    pub(super) service: String,
    namespace: String,
    proxies: Vec<Member>,
}

struct Member {
    pod: String,
    container: Container,
    /// Why it cannot be asked.
    stuck: Option<String>,
}

impl Fleet {
    pub(super) async fn behind(cluster: &Inventory, service: &str) -> Result<Self, String> {
        let (namespace, name) = service.split_once('/').unwrap_or_default();
        let found: Option<Service> =
            cluster.get(&format!("/api/v1/namespaces/{namespace}/services/{name}")).await?;
        let found = found.ok_or(format!(
            "there is no Service {service}; `failopen doctor` lists the webhooks"
        ))?;
        let member = |pod: pod::Pod| {
            let container = pod::find_proxy(&pod.spec)?.0.clone();
            let stuck = match pod.status.stuck(&container.name) {
                Some(reason) => Some(format!("its proxy is not running: {reason}")),
                None => pod.status.is_on_a_lost_node().then(|| "its node is lost".into()),
            };
            Some(Member { pod: pod.metadata.name?, container, stuck })
        };
        let proxies =
            pod::behind(cluster, Some(&found)).await?.into_iter().filter_map(member).collect();
        Ok(Self { service: service.into(), namespace: namespace.into(), proxies })
    }

    /// Of the webhook configuration or the Service with this `name`. It has a proxy at least.
    pub(super) async fn of(
        cluster: &Inventory,
        configurations: &[Configuration],
        name: &str,
    ) -> Result<Self, String> {
        let fleet =
            Self::behind(cluster, &webhook::resolve(configurations, name, |_| true)?).await?;
        if fleet.is_empty() {
            return Err(Self::none_behind(&fleet.service));
        }
        Ok(fleet)
    }

    pub(super) fn none_behind(service: &str) -> String {
        format!("no pod behind Service {service} has the proxy; add it with `failopen install`")
    }

    pub(super) fn is_empty(&self) -> bool {
        self.proxies.is_empty()
    }

    /// Each pod's name, and its answer.
    pub(super) async fn ask<T: DeserializeOwned>(
        &self,
        cluster: &Inventory,
        request: &Request,
    ) -> Vec<(String, Result<T, String>)> {
        let request = json!(request).to_string();
        let ask = async |Member { pod, container, stuck }: &Member| {
            if let Some(reason) = stuck {
                return (pod.clone(), Err(reason.clone()));
            }
            let command = ["failopen", "channel", &admin_port(container).to_string(), &request];
            let printed = cluster
                .exec([&self.namespace, pod, &container.name], &command, LARGEST_ANSWER)
                .await;
            (pod.clone(), printed.and_then(|printed| read(&printed)))
        };
        stream::iter(&self.proxies).map(ask).buffered(AT_ONCE).collect().await
    }
}

fn admin_port(container: &Container) -> i32 {
    let probed = container.readiness_probe.as_ref().and_then(|probe| probe.http_get.as_ref());
    let named =
        |name: &String| container.ports.iter().flatten().find(|it| it.name.as_ref() == Some(name));
    let port = probed.and_then(|get| match &get.port {
        IntOrString::Int(number) => Some(*number),
        IntOrString::String(name) => named(name).map(|port| port.container_port),
    });
    port.unwrap_or(9544)
}

fn read<T: DeserializeOwned>(printed: &[u8]) -> Result<T, String> {
    let unreadable = |error| {
        format!("its answer cannot be read ({error}); use a command and an image of one version")
    };
    let answer: Value = serde_json::from_slice(printed).map_err(unreadable)?;
    answer["error"].as_str().map_or(Ok(()), Err)?;
    T::deserialize(answer).map_err(unreadable)
}
