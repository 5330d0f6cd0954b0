//! Makes the list of replicas from the configuration and the Service's pods.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::sync::Notify;

use super::dial::{Dialer, Security};
use super::endpoint::Endpoint;
use super::presence::{Presence, Readiness};
use super::replicas::{List, Replica};
use crate::cluster::pods::{Listed, Pods, UNWATCHED};
use crate::config;
use crate::net::tls;

/// Each is checked once a second, and probed in an outage.
const MAX_REPLICAS: usize = 32;

pub(super) struct Roster {
    config: config::Upstream,
    for_url: Security,
    for_others: Security,
    pub(super) pods: Option<Pods>,
    /// Ports on which another pod has been reached, each with the ports that the Service had for that
    /// pod. A new pod with the same ones listens there too.
    reached_ports: HashSet<(u16, Vec<u16>)>,
    /// For a pod that is only watched, whose certificate does not matter.
    unverified: Security,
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
        let unverified = Security::Tls(tls::client_config(None, None), config.url.host.0.clone());
        Self { config, for_url, for_others, pods: None, reached_ports: HashSet::new(), unverified }
    }

    pub(super) fn configure(&mut self, config: &config::Upstream, tls: Tls, namespace: &str) {
        let (url, replicas) = (&config.url, config.replicas.as_ref());
        // A sidecar's webhook has a certificate for its Service and not for 127.0.0.1.
        let service_name = match replicas {
            Some(config::Replicas { service: Some(service), namespace: other, .. })
                if url.is_loopback() =>
            {
                let namespace = other.as_deref().unwrap_or(namespace);
                ServerName::try_from(format!("{service}.{namespace}.svc")).ok()
            }
            _ => None,
        };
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
            true if keeps_name => secured(tls.for_url, None),
            true => secured(tls.for_url, service_name.clone()),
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
            None => Some(UNWATCHED),
        }
    }

    /// To be called before the pods change.
    pub(super) fn note_reached(&mut self, list: &List<Endpoint>) {
        for pod in self.pods.iter().flat_map(|pods| &pods.listed).filter(|pod| !pod.is_proxy) {
            let is_it = |it: &&Arc<Replica<Endpoint>>| it.address == pod.address.to_string();
            if list.replicas.iter().find(is_it).is_some_and(|it| it.transport.presence.is_reached())
            {
                self.reached_ports.insert((pod.address.port(), pod.ports.clone()));
            }
        }
    }

    /// Addresses that are in `before` keep their connections, their presence and their health.
    pub(super) fn list(&self, before: &List<Endpoint>, changed: &Arc<Notify>) -> List<Endpoint> {
        let (config, mut list) = (&self.config, List::of(Vec::new()));
        let make = |list: &List<Endpoint>, host: &str, port, is_local: bool, is_reached: bool| {
            // 1 s where another replica can be tried. Otherwise 30 s, the longest that a caller waits.
            let has_others = config.knows_replicas() || host != config.url.host.0.to_str();
            let mut dialer = Dialer::new(
                host,
                port,
                Duration::from_secs(if has_others && !is_local { 1 } else { 30 }),
            );
            if is_local {
                dialer.also = config.pod_ip;
            }
            let is_same = |it: &&Arc<Replica<Endpoint>>| {
                it.transport.dialer.is_like(&dialer) && it.transport.presence.is_local() == is_local
            };
            list.all().chain(before.all()).find(is_same).cloned().unwrap_or_else(|| {
                let endpoint =
                    Endpoint::new(dialer, Presence::new(is_local, is_reached, changed.clone()));
                Replica::new(endpoint.dialer.authority(), endpoint)
            })
        };
        let add = |list: &mut List<Endpoint>,
                   replica: Arc<Replica<Endpoint>>,
                   security,
                   is_listed| {
            if list.replicas.iter().all(|it| it.id != replica.id) {
                let presence = &replica.transport.presence;
                let readiness = if presence.is_local() { config.readiness.as_ref() } else { None };
                presence
                    .configure(is_listed, readiness.map(|it| Readiness::new(it, config).into()));
                replica.transport.secure_with(security);
                list.replicas.push(replica);
            }
        };

        let url = (!config.is_standby).then(|| {
            make(&list, &config.url.host.0.to_str(), config.url.port, config.is_local(), false)
        });
        let mut any_ready = self.pods.as_ref().and_then(|pods| pods.any_ready.clone().ok());
        if let Some(url) = &url {
            add(
                &mut list,
                url.clone(),
                &self.for_url,
                !config.is_local() && any_ready == Some(true),
            );
        }
        let fixed = config.replicas.iter().flat_map(|replicas| replicas.addresses.iter());
        for address in fixed.take(MAX_REPLICAS) {
            let replica = make(&list, &address.ip().to_string(), address.port(), false, false);
            add(&mut list, replica, &self.for_others, false);
        }
        let mut pods = Vec::from_iter(self.pods.iter().flat_map(|pods| &pods.listed));
        pods.sort_by_key(|pod| (pod.is_proxy, !pod.is_ready));
        let (mut serving, mut lost) = (0, 0);
        for Listed { address, ports, place, is_ready, is_terminating, is_proxy } in pods {
            let is_replica =
                !is_proxy && (*is_ready || *is_terminating) && list.replicas.len() <= MAX_REPLICAS;
            let is_watched =
                config.marks_lost() && !is_terminating && list.watched.len() < 2 * MAX_REPLICAS;
            let is_reached =
                *is_ready && self.reached_ports.contains(&(address.port(), ports.clone()));
            let replica = make(&list, &address.ip().to_string(), address.port(), false, is_reached);
            let is_lost = is_watched && replica.transport.presence.is_lost();
            if is_watched && let Some(place) = place.clone() {
                list.watched.push((replica.clone(), place));
            }
            if is_replica && !is_lost {
                list.spares.extend(is_terminating.then_some(replica.id));
                serving += usize::from(*is_ready);
                add(&mut list, replica, &self.for_others, *is_ready);
            } else {
                lost += usize::from(is_replica);
                replica.transport.presence.configure(*is_ready, None);
                replica.transport.secure_with(if *is_proxy {
                    &self.unverified
                } else {
                    &self.for_others
                });
            }
        }
        if lost > 0 && serving == 0 {
            any_ready = Some(false);
        }
        match url.map(|url| url.id) {
            id if config.is_local() => list.local = id,
            id if serving > 0 || any_ready == Some(false) => list.spares.extend(id),
            _ => {}
        }
        List {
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
        let mut next_pod = |(address, listed_port): (&str, u16)| {
            let (is_ready, is_terminating, is_proxy) = (true, false, false);
            let (address, ports) = (address.parse().unwrap(), vec![listed_port]);
            roster.note_reached(&list);
            let listed =
                vec![Listed { address, ports, place: None, is_ready, is_terminating, is_proxy }];
            roster.pods = Some(Pods { listed, any_ready: Ok(true) });
            list = roster.list(&list, &Arc::default());
            let presence = &list.replicas.last().unwrap().transport.presence;
            (presence.standing(), presence.note(Ok(()))).0
        };
        let pods = [
            ("10.0.0.1:9443", 1),
            ("10.0.0.2:9443", 1),
            ("10.0.0.3:9444", 1),
            ("10.0.0.4:9443", 2),
        ];
        assert_eq!(
            pods.map(&mut next_pod),
            [Standing::Unreached, Standing::Present, Standing::Unreached, Standing::Unreached]
        );
    }
}
