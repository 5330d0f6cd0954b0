//! The watches that a configuration asks for.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::mpsc::SyncSender;

use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration, WebhookClientConfig,
};
use k8s_openapi::api::core::v1::{Namespace, Secret};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::Api;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher;

use super::mirror::{Mirror, Plan};
use crate::config::address::WebhookRef;
use crate::config::{Config, SecretRef};
use crate::net::tls::{Caller, Trust};
use crate::policy::Labels;

pub(crate) struct Watches {
    pub(crate) own_namespace: String,
    runtime: tokio::runtime::Handle,
    changed: SyncSender<()>,
    secret: Option<(SecretRef, Mirror<SecretPair>)>,
    bundles: Vec<(WebhookRef, Mirror<Vec<Caller>>)>,
    endpoints: Option<(ServiceRef, Mirror<Vec<Replica>>)>,
    namespaces: Option<((), Mirror<Labels>)>,
}

/// The two entries of a Secret that make a serving pair. Its others, such as a CA's key, are not kept.
#[derive(PartialEq)]
pub(crate) struct SecretPair {
    pub(crate) name: String,
    pub(crate) certificate: Vec<u8>,
    pub(crate) key: Vec<u8>,
}

/// A namespace and a name.
type ServiceRef = (String, String);

struct Replica {
    ip: IpAddr,
    is_this_pod: bool,
}

impl Watches {
    /// `changed` is told whenever a watched object may have changed.
    pub(crate) fn new(changed: SyncSender<()>) -> Self {
        let namespace =
            std::fs::read_to_string("/var/run/secrets/kubernetes.io/serviceaccount/namespace");
        Self {
            own_namespace: namespace.map_or_else(|_| "default".into(), |name| name.trim().into()),
            runtime: tokio::runtime::Handle::current(),
            changed,
            secret: None,
            bundles: Vec::new(),
            endpoints: None,
            namespaces: None,
        }
    }

    /// Starts and stops watches to fit `config`. One that is still wanted keeps running.
    pub(crate) fn follow(&mut self, config: &Config) {
        let secret = config.tls.secret.clone();
        self.secret =
            secret.map(|wanted| reuse(&self.secret, wanted, |secret| self.watch_secret(secret)));
        let bundles = config.tls.trusted_by.iter().cloned();
        self.bundles = bundles
            .map(|wanted| reuse(&self.bundles, wanted, |named| self.watch_bundles(named)))
            .collect();
        let service = config.upstream.replicas.as_ref().and_then(|replicas| {
            Some((
                replicas.namespace.as_ref().unwrap_or(&self.own_namespace).clone(),
                replicas.service.clone()?,
            ))
        });
        self.endpoints = service
            .map(|wanted| reuse(&self.endpoints, wanted, |service| self.watch_endpoints(service)));
        self.namespaces = config
            .needs_namespaces()
            .then(|| reuse(&self.namespaces, (), |()| self.watch_namespaces()));
    }

    /// A watch outlasts every error of the API's, so only a fault of ours ends one.
    pub(crate) fn are_running(&self) -> bool {
        self.secret.iter().all(|(_, mirror)| mirror.is_running())
            && self.bundles.iter().all(|(_, mirror)| mirror.is_running())
            && self.endpoints.iter().all(|(_, mirror)| mirror.is_running())
            && self.namespaces.iter().all(|(_, mirror)| mirror.is_running())
    }

    pub(crate) fn secret(&self) -> Option<Arc<SecretPair>> {
        let (secret, mirror) = self.secret.as_ref()?;
        mirror.get(&secret.name)
    }

    /// The webhooks of each configuration in `tls.trustedBy`. `None` until all have been listed,
    /// and while none of them exists.
    pub(crate) fn callers(&self) -> Option<Vec<Arc<Vec<Caller>>>> {
        let all: Vec<_> =
            self.bundles.iter().map(|(_, mirror)| mirror.all()).collect::<Option<_>>()?;
        Some(all.concat()).filter(|found| !found.is_empty())
    }

    /// The ready replicas, less the one that a sidecar already has as its first choice.
    pub(crate) fn replicas(&self, config: &Config) -> Option<Vec<SocketAddr>> {
        let (url, port) = (&config.upstream.url, config.upstream.replicas.as_ref()?.port());
        let slices = self.endpoints.as_ref()?.1.all()?;
        let is_first =
            |replica: &Replica| replica.is_this_pod && url.is_loopback() && url.port == port;
        let others =
            slices.iter().flat_map(|slice| slice.iter()).filter(|replica| !is_first(replica));
        let mut addresses: Vec<SocketAddr> =
            others.map(|replica| (replica.ip, port).into()).collect();
        addresses.sort_unstable();
        addresses.dedup();
        // A dual-stack Service lists each pod twice.
        let family = addresses.first().map(SocketAddr::is_ipv4);
        addresses.retain(|address| Some(address.is_ipv4()) == family);
        Some(addresses)
    }

    pub(crate) fn namespaces(&self) -> Option<Mirror<Labels>> {
        self.namespaces.as_ref().map(|(_, mirror)| mirror.clone())
    }

    fn plan(&self, label: String, selection: watcher::Config) -> Plan {
        Plan { label, selection, runtime: self.runtime.clone(), changed: self.changed.clone() }
    }

    fn watch_secret(&self, secret: &SecretRef) -> Mirror<SecretPair> {
        let SecretRef { name, namespace, cert_key, key_key } = secret.clone();
        let namespace = namespace.unwrap_or_else(|| self.own_namespace.clone());
        let plan = self.plan(format!("secret/{name}"), by_name(&name));
        let name = format!("{namespace}/{name} ({cert_key}, {key_key})");
        Mirror::watch(
            plan,
            move |client| Api::namespaced(client, &namespace),
            move |secret: Secret| {
                let entry = |key| {
                    secret.data.as_ref().and_then(|data| data.get(key)).map(|bytes| bytes.0.clone())
                };
                SecretPair {
                    name: name.clone(),
                    certificate: entry(&cert_key).unwrap_or_default(),
                    key: entry(&key_key).unwrap_or_default(),
                }
            },
        )
    }

    fn watch_bundles(&self, named: &WebhookRef) -> Mirror<Vec<Caller>> {
        let plan = self.plan(named.to_string(), by_name(&named.name));
        if named.mutating {
            Mirror::watch(plan, Api::all, |found: MutatingWebhookConfiguration| {
                found
                    .webhooks
                    .iter()
                    .flatten()
                    .map(|webhook| caller(&webhook.client_config))
                    .collect()
            })
        } else {
            Mirror::watch(plan, Api::all, |found: ValidatingWebhookConfiguration| {
                found
                    .webhooks
                    .iter()
                    .flatten()
                    .map(|webhook| caller(&webhook.client_config))
                    .collect()
            })
        }
    }

    fn watch_endpoints(&self, (namespace, service): &ServiceRef) -> Mirror<Vec<Replica>> {
        let selection =
            watcher::Config::default().labels(&format!("kubernetes.io/service-name={service}"));
        let (plan, namespace) =
            (self.plan(format!("endpointslices/{service}"), selection), namespace.clone());
        Mirror::watch(
            plan,
            move |client| Api::namespaced(client, &namespace),
            |slice: EndpointSlice| {
                // Only an address of our own can be bound. Nothing is sent.
                ready_addresses(&slice)
                    .map(|ip| Replica { ip, is_this_pod: UdpSocket::bind((ip, 0)).is_ok() })
                    .collect()
            },
        )
    }

    fn watch_namespaces(&self) -> Mirror<Labels> {
        let plan = self.plan("namespaces".into(), watcher::Config::default());
        Mirror::watch(plan, Api::all, |namespace: PartialObjectMeta<Namespace>| {
            namespace.metadata.labels.unwrap_or_default()
        })
    }
}

fn reuse<'a, K: PartialEq + 'a, T: 'a>(
    running: impl IntoIterator<Item = &'a (K, Mirror<T>)>,
    wanted: K,
    start: impl FnOnce(&K) -> Mirror<T>,
) -> (K, Mirror<T>) {
    let mirror = running
        .into_iter()
        .find(|(key, _)| *key == wanted)
        .map_or_else(|| start(&wanted), |(_, mirror)| mirror.clone());
    (wanted, mirror)
}

/// A list or watch with this selector needs RBAC for that one name only.
fn by_name(name: &str) -> watcher::Config {
    watcher::Config::default().fields(&format!("metadata.name={name}"))
}

pub(crate) fn caller(client: &WebhookClientConfig) -> Caller {
    let by_service = client
        .service
        .as_ref()
        .map(|service| format!("{}.{}.svc", service.name, service.namespace));
    let by_url = || {
        Some(
            client
                .url
                .as_ref()?
                .parse::<http::Uri>()
                .ok()?
                .host()?
                .trim_matches(['[', ']'])
                .to_owned(),
        )
    };
    Caller {
        name: by_service.or_else(by_url).and_then(|name| name.try_into().ok()),
        trust: client.ca_bundle.as_ref().and_then(|bundle| Trust::from_pem(&bundle.0).ok()),
    }
}

pub(crate) fn ready_addresses(slice: &EndpointSlice) -> impl Iterator<Item = IpAddr> {
    let ready = slice.endpoints.iter().filter(|endpoint| {
        endpoint
            .conditions
            .as_ref()
            .is_none_or(|is| is.ready != Some(false) && is.terminating != Some(true))
    });
    ready.filter_map(|endpoint| endpoint.addresses.first()?.parse().ok())
}
