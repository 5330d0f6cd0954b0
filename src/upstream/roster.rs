//! Makes the list of replicas from the configuration and the Service's pods.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::sync::Notify;

use super::dial::Dialer;
use super::endpoint::{Endpoint, Security};
use super::presence::{Presence, Readiness};
use super::replicas::{List, Replica};
use crate::cluster::pods::Pods;
use crate::config;

/// Each is checked once a second, and probed in an outage.
const MAX_REPLICAS: usize = 32;

pub(super) struct Roster {
    config: config::Upstream,
    for_url: Security,
    for_others: Security,
    pub(super) pods: Option<Pods>,
    /// Ports on which another pod has been reached. They are not mistyped for a new pod either.
    reached_ports: HashSet<u16>,
}

/// Each is `None` while a file that it needs is unusable.
#[derive(Clone, Default)]
pub(crate) struct Tls {
    pub(crate) for_url: Option<Arc<ClientConfig>>,
    pub(crate) for_others: Option<Arc<ClientConfig>>,
    /// The name that the proxy serves. A webhook on loopback may need it as SNI.
    pub(crate) own_name: Option<ServerName<'static>>,
}

impl Roster {
    pub(super) fn new(config: config::Upstream) -> Self {
        let (for_url, for_others) = (Security::NotLoaded, Security::NotLoaded);
        Self { config, for_url, for_others, pods: None, reached_ports: HashSet::new() }
    }

    pub(super) fn configure(&mut self, config: &config::Upstream, tls: Tls, namespace: &str) {
        let (url, replicas) = (&config.url, config.replicas.as_ref());
        // A sidecar's webhook has a certificate for its Service and not for 127.0.0.1.
        let service_name = replicas.filter(|_| url.is_loopback()).and_then(|replicas| {
            let namespace = replicas.namespace.as_deref().unwrap_or(namespace);
            ServerName::try_from(format!("{}.{namespace}.svc", replicas.service.as_ref()?)).ok()
        });
        let secured = |tls: Option<_>, default: Option<ServerName<'static>>| {
            let name = config.server_name.clone().map(|name| name.0).or(default);
            tls.map_or(Security::NotLoaded, |tls| {
                Security::Tls(tls, name.unwrap_or(url.host.0.clone()))
            })
        };
        // A file that verifies its webhook under the URL's name does so wherever it is injected.
        let keeps_name = config.ca_file.is_some() && replicas.is_some_and(|it| it.is_implied);
        self.for_url = match url.tls {
            true if config.ca_file.is_none() && url.is_loopback() => {
                secured(tls.for_url, service_name.clone().or(tls.own_name))
            }
            true => secured(tls.for_url, service_name.clone().filter(|_| !keeps_name)),
            false => Security::Plain,
        };
        self.for_others = secured(tls.for_others, service_name);
        if self.config.replicas.as_ref().map(|it| (&it.service, it.port))
            != replicas.map(|it| (&it.service, it.port))
        {
            self.pods = None;
        }
        self.config = config.clone();
    }

    /// Why the webhook's pods are not known, if they are not.
    pub(super) fn unlisted(&self) -> Option<&str> {
        match &self.pods {
            Some(pods) => pods.any_ready.as_ref().err().map(String::as_str),
            None => Some("without upstream.replicas.service its pods are not known"),
        }
    }

    /// Addresses that are in `before` keep their connections, their presence and their health.
    pub(super) fn list(
        &mut self,
        before: &List<Endpoint>,
        changed: &Arc<Notify>,
    ) -> List<Endpoint> {
        let others = before.replicas.iter().map(|it| &it.transport);
        let reached = others.filter(|it| !it.presence.is_local() && it.presence.is_reached());
        self.reached_ports.extend(reached.map(|it| it.dialer.port));
        let (config, pods) = (&self.config, self.pods.as_ref());
        let any_ready = pods.and_then(|pods| pods.any_ready.clone().ok());
        let mut list = List::of(Vec::new());
        let mut add = |host: &str, port, is_url: bool, is_listed: bool| {
            let is_local = is_url && config.is_local();
            // 1 s where another replica can be tried. Otherwise 30 s, the longest that a caller waits.
            let seconds = if config.knows_replicas() && !is_local { 1 } else { 30 };
            let mut dialer = Dialer::new(host, port, Duration::from_secs(seconds));
            dialer.also = config.pod_ip.filter(|_| is_local);
            let is_same = |it: &&Arc<Replica<Endpoint>>| {
                it.transport.dialer.is_like(&dialer) && it.transport.presence.is_local() == is_local
            };
            if let Some(twin) = list.replicas.iter().find(is_same) {
                return twin.id;
            }
            let replica = before.replicas.iter().find(is_same).cloned().unwrap_or_else(|| {
                let is_reached = is_listed && !is_url && self.reached_ports.contains(&port);
                let presence = Presence::new(is_local, is_reached, changed.clone());
                let endpoint = Endpoint::new(dialer, presence);
                Replica::new(endpoint.dialer.authority(), endpoint)
            });
            replica.transport.secure_with(if is_url { &self.for_url } else { &self.for_others });
            let readiness = config.readiness.as_ref().filter(|_| is_local);
            replica
                .transport
                .presence
                .configure(is_listed, readiness.map(|it| Readiness::new(it, config).into()));
            list.replicas.push(replica.clone());
            replica.id
        };
        let (mut local, mut spares) = (None, Vec::new());
        if config.is_local() {
            local = Some(add(&config.url.host.0.to_str(), config.url.port, true, false));
        } else if !config.is_standby {
            let id =
                add(&config.url.host.0.to_str(), config.url.port, true, any_ready == Some(true));
            spares.extend(
                pods.is_some_and(|it| !it.addresses.is_empty() || any_ready == Some(false))
                    .then_some(id),
            );
        }
        let fixed = config.replicas.iter().flat_map(|replicas| replicas.addresses.iter());
        for address in fixed.take(MAX_REPLICAS) {
            add(&address.ip().to_string(), address.port(), false, false);
        }
        for address in pods.iter().flat_map(|pods| &pods.addresses).take(MAX_REPLICAS) {
            add(&address.ip().to_string(), address.port(), false, true);
        }
        for address in pods.iter().flat_map(|pods| &pods.terminating).take(MAX_REPLICAS) {
            spares.push(add(&address.ip().to_string(), address.port(), false, false));
        }
        List {
            local,
            spares,
            is_empty: !config.is_local() && any_ready == Some(false),
            is_unknown: config.is_standby && any_ready.is_none(),
            hedge_after: config.replicas.as_ref().and_then(|it| it.hedge_after).map(|span| span.0),
            ..list
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::presence::Standing;
    use super::*;

    #[tokio::test]
    async fn a_new_pod_counts_at_once_on_a_port_where_another_has_been_reached() {
        let config = serde_json::json!({"url": "https://webhook.policy.svc"});
        let mut roster = Roster::new(serde_json::from_value(config).unwrap());
        let mut list = List::of(Vec::new());
        let mut next_pod = |address: &str| {
            let addresses = vec![address.parse().unwrap()];
            roster.pods = Some(Pods { addresses, terminating: Vec::new(), any_ready: Ok(true) });
            list = roster.list(&list, &Arc::default());
            let presence = &list.replicas.last().unwrap().transport.presence;
            (presence.standing(), presence.note(Ok(()))).0
        };
        assert_eq!(
            ["10.0.0.1:9443", "10.0.0.2:9443", "10.0.0.3:9444"].map(&mut next_pod),
            [Standing::Unreached, Standing::Present, Standing::Unreached]
        );
    }
}
