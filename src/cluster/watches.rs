//! The watches that a configuration asks for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;

use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration, WebhookClientConfig,
};
use k8s_openapi::api::core::v1::{Namespace, Secret, Service};
use kube::Api;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher;
use tokio::time::Instant;

use super::mirror::{Mirror, Subscription};
use super::pods::{self, LastSeen, Listed, Pods, Slice, TargetPort};
use crate::config::address::WebhookRef;
use crate::config::{Config, SecretRef};
use crate::net::tls::{CallerTrust, Trust, usual_keys};
use crate::policy::Labels;

pub(crate) struct Watches {
    pub(crate) own_namespace: String,
    runtime: tokio::runtime::Handle,
    changed: SyncSender<()>,
    secret: Option<(SecretRef, Mirror<SecretPair>)>,
    bundles: Vec<(WebhookRef, Mirror<Vec<CallerTrust>>)>,
    /// Watches on all webhook configurations: mutating (`true`) and validating (`false`), for
    /// the caBundles that verify other replicas.
    all_bundles: Vec<(bool, Mirror<Vec<CallerTrust>>)>,
    endpoints: Option<(ServiceRef, Mirror<Slice>)>,
    last_seen: LastSeen,
    /// Those of the proxy's own Service, if that is another.
    peers: Option<(ServiceRef, Mirror<Slice>)>,
    /// The name of each of the webhook's Service's ports.
    port_names: Option<(ServiceRef, Mirror<BTreeMap<i32, String>>)>,
    namespaces: Option<((), Mirror<Labels>)>,
}

/// The serving certificate and private key from a Secret. Its other entries, such as a CA's key,
/// are not kept.
#[derive(PartialEq)]
pub(crate) struct SecretPair {
    pub(crate) name: String,
    pub(crate) certificate: Vec<u8>,
    pub(crate) key: Vec<u8>,
}

/// A namespace and a name.
type ServiceRef = (String, String);

impl SecretPair {
    /// If `cert_key` or `key_key` is `None`, the Secret's key is found by its usual name.
    pub(crate) fn of(
        name: &str,
        secret: Secret,
        cert_key: Option<&str>,
        key_key: Option<&str>,
    ) -> Self {
        let data = secret.data.unwrap_or_default();
        let usual = usual_keys(|key| data.get(key).is_some_and(|it| !it.0.is_empty()))
            .unwrap_or(("tls.crt", "tls.key"));
        let keys = [cert_key.unwrap_or(usual.0), key_key.unwrap_or(usual.1)];
        let [certificate, key] =
            keys.map(|key| data.get(key).map(|it| it.0.clone()).unwrap_or_default());
        Self { name: format!("{name} ({})", keys.join(", ")), certificate, key }
    }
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
            all_bundles: Vec::new(),
            endpoints: None,
            last_seen: LastSeen::default(),
            peers: None,
            port_names: None,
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
            .map(|wanted| {
                reuse(&self.bundles, wanted, |named| {
                    watch_bundles(
                        named.mutating,
                        self.subscription(named.to_string(), by_name(&named.name)),
                    )
                })
            })
            .collect();
        let kinds: &[_] = if config.upstream.trusts_bundles() {
            &[(true, "mutating"), (false, "validating")]
        } else {
            &[]
        };
        self.all_bundles = kinds
            .iter()
            .map(|&(mutating, kind)| {
                let subscription =
                    self.subscription(format!("{kind}webhookconfigurations"), Default::default());
                reuse(&self.all_bundles, mutating, |_| watch_bundles(mutating, subscription))
            })
            .collect();
        let service = config.upstream.replicas.as_ref().and_then(|replicas| {
            Some((
                replicas.namespace.as_ref().unwrap_or(&self.own_namespace).clone(),
                replicas.service.clone()?,
            ))
        });
        let by_name = config.upstream.replicas.iter().any(|of| of.service_port.is_some());
        self.port_names = match service.clone() {
            Some(wanted) if by_name => {
                Some(reuse(&self.port_names, wanted, |service| self.watch_ports(service)))
            }
            _ => None,
        };
        if self.endpoints.as_ref().map(|(watched, _)| watched) != service.as_ref() {
            self.last_seen = LastSeen::default();
        }
        self.endpoints = service
            .map(|wanted| reuse(&self.endpoints, wanted, |service| self.watch_endpoints(service)));
        self.peers = config.upstream.peers.clone().map(|service| {
            reuse(&self.peers, (self.own_namespace.clone(), service), |it| self.watch_endpoints(it))
        });
        self.namespaces = config
            .needs_namespaces()
            .then(|| reuse(&self.namespaces, (), |()| self.watch_namespaces()));
    }

    /// Whether every watch task is alive. Watches retry all API errors, so only a bug ends one.
    pub(crate) fn are_running(&self) -> bool {
        self.secret.iter().all(|(_, mirror)| mirror.is_running())
            && self.bundles.iter().all(|(_, mirror)| mirror.is_running())
            && self.all_bundles.iter().all(|(_, mirror)| mirror.is_running())
            && self.port_names.iter().all(|(_, mirror)| mirror.is_running())
            && self.endpoints.iter().chain(&self.peers).all(|(_, mirror)| mirror.is_running())
            && self.namespaces.iter().all(|(_, mirror)| mirror.is_running())
    }

    pub(crate) fn secret(&self) -> Option<Arc<SecretPair>> {
        let (secret, mirror) = self.secret.as_ref()?;
        mirror.get(&secret.name)
    }

    /// The webhooks of each configuration in `tls.trustedBy`. `None` until all have been listed,
    /// and while none of them exists.
    pub(crate) fn callers(&self) -> Option<Vec<Arc<Vec<CallerTrust>>>> {
        let all: Vec<_> =
            self.bundles.iter().map(|(_, mirror)| mirror.all()).collect::<Option<_>>()?;
        Some(all.concat()).filter(|found| !found.is_empty())
    }

    /// The caBundles with which the apiserver verifies `upstream.replicas.service`.
    pub(crate) fn service_bundles(&self) -> Vec<Trust> {
        let Some(((namespace, service), _)) = &self.endpoints else { return Vec::new() };
        let name = format!("{service}.{namespace}.svc").try_into().ok();
        let all: Vec<_> = self.all_bundles.iter().filter_map(|(_, mirror)| mirror.all()).collect();
        let callers = all.iter().flatten().flat_map(|callers| callers.iter());
        callers
            .filter(|caller| caller.name == name)
            .filter_map(|caller| caller.trust.clone())
            .collect()
    }

    /// Whether a webhook configuration calls `upstream.replicas.service`. `None` if that is not known.
    pub(crate) fn is_registered(&self) -> Option<bool> {
        let ((namespace, service), _) = self.endpoints.as_ref()?;
        let name = format!("{service}.{namespace}.svc").try_into().ok();
        let all: Vec<_> =
            self.all_bundles.iter().map(|(_, mirror)| mirror.all()).collect::<Option<_>>()?;
        let mut callers = all.iter().flatten().flat_map(|callers| callers.iter());
        (!all.is_empty()).then(|| callers.any(|caller| caller.name == name))
    }

    /// The pods of `upstream.replicas.service`, and the proxy's own peers.
    pub(crate) fn pods(&mut self, config: &Config) -> Option<Pods> {
        let webhooks = self.webhook_pods(config);
        let Some((_, peers)) = &self.peers else { return webhooks };
        let (slices, port) = (peers.all().unwrap_or_default(), config.listen.port);
        let peers = pods::listed(&slices, &TargetPort::Number(port), Some(port)).into_iter();
        let mut pods =
            webhooks.unwrap_or(Pods { listed: Vec::new(), any_ready: Err(pods::UNWATCHED.into()) });
        pods.listed.extend(peers.map(|peer| Listed { is_proxy: true, ..peer }));
        Some(pods)
    }

    fn webhook_pods(&mut self, config: &Config) -> Option<Pods> {
        let (upstream, replicas) = (&config.upstream, config.upstream.replicas.as_ref()?);
        let ((namespace, service), mirror) = self.endpoints.as_ref()?;
        let target = match replicas.service_port.zip(self.port_names.as_ref()) {
            Some((port, (_, names))) => TargetPort::Named(
                names.get(service).and_then(|names| names.get(&port.0.into()).cloned()),
            ),
            None => TargetPort::Number(replicas.port()),
        };
        let mut slices = mirror.all().unwrap_or_default();
        self.last_seen.complete(&mut slices, Instant::now());
        let found = pods::any_ready(&slices, upstream.is_standby).map_err(String::from);
        // A ready pod on a stale list is still worth trying. But "no pod is ready" counts only if
        // the list is known to be current.
        let any_ready = match found == Ok(true) || upstream.is_local() {
            true => found,
            false => mirror
                .confirm()
                .map_err(|why| format!("its pods cannot be listed: {why}"))
                .and(found),
        };
        let own_port = upstream.is_local().then_some(upstream.url.port);
        Some(Pods {
            listed: pods::listed(&slices, &target, own_port),
            any_ready: any_ready.map_err(|why| format!("Service {namespace}/{service}: {why}")),
        })
    }

    pub(crate) fn namespaces(&self) -> Option<Mirror<Labels>> {
        self.namespaces.as_ref().map(|(_, mirror)| mirror.clone())
    }

    fn subscription(&self, label: String, selection: watcher::Config) -> Subscription {
        Subscription {
            label,
            selection,
            runtime: self.runtime.clone(),
            changed: self.changed.clone(),
        }
    }

    fn watch_secret(&self, secret: &SecretRef) -> Mirror<SecretPair> {
        let SecretRef { name, namespace, .. } = secret.clone();
        let namespace = namespace.unwrap_or_else(|| self.own_namespace.clone());
        let subscription = self.subscription(format!("secret/{name}"), by_name(&name));
        let (secret, name) = (secret.clone(), format!("{namespace}/{name}"));
        Mirror::watch(
            subscription,
            move |client| Api::namespaced(client, &namespace),
            move |found: Secret| {
                SecretPair::of(&name, found, secret.cert_key.as_deref(), secret.key_key.as_deref())
            },
        )
    }

    fn watch_endpoints(&self, (namespace, service): &ServiceRef) -> Mirror<Slice> {
        let selection =
            watcher::Config::default().labels(&format!("kubernetes.io/service-name={service}"));
        let (subscription, namespace) =
            (self.subscription(format!("endpointslices/{service}"), selection), namespace.clone());
        Mirror::watch(subscription, move |client| Api::namespaced(client, &namespace), Slice::of)
    }

    fn watch_ports(&self, (namespace, name): &ServiceRef) -> Mirror<BTreeMap<i32, String>> {
        let (subscription, namespace) =
            (self.subscription(format!("service/{name}"), by_name(name)), namespace.clone());
        Mirror::watch(
            subscription,
            move |client| Api::namespaced(client, &namespace),
            |service: Service| {
                let ports = service.spec.and_then(|spec| spec.ports).into_iter().flatten();
                ports.map(|port| (port.port, port.name.unwrap_or_default())).collect()
            },
        )
    }

    fn watch_namespaces(&self) -> Mirror<Labels> {
        let subscription = self.subscription("namespaces".into(), watcher::Config::default());
        Mirror::watch(subscription, Api::all, |namespace: PartialObjectMeta<Namespace>| {
            namespace.metadata.labels.unwrap_or_default()
        })
    }
}

fn watch_bundles(mutating: bool, subscription: Subscription) -> Mirror<Vec<CallerTrust>> {
    if mutating {
        Mirror::watch(subscription, Api::all, |found: MutatingWebhookConfiguration| {
            found.webhooks.iter().flatten().map(|webhook| caller(&webhook.client_config)).collect()
        })
    } else {
        Mirror::watch(subscription, Api::all, |found: ValidatingWebhookConfiguration| {
            found.webhooks.iter().flatten().map(|webhook| caller(&webhook.client_config)).collect()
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

pub(crate) fn caller(client: &WebhookClientConfig) -> CallerTrust {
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
    CallerTrust {
        name: by_service.or_else(by_url).and_then(|name| name.try_into().ok()),
        trust: client.ca_bundle.as_ref().and_then(|bundle| Trust::from_pem(&bundle.0).ok()),
    }
}
