//! The webhook's pods, as a Service's EndpointSlices list them.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;

use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};

/// The hostname that distinguishes a standby from the webhook pods in the same Service. An
/// EndpointSlice has no pod labels, but it has the `hostname` of each pod whose `subdomain` is the
/// Service's name.
pub(crate) const STANDBY_HOSTNAME: &str = "failopen-standby";

#[derive(Debug, PartialEq)]
pub(crate) struct Pods {
    /// Where to call them.
    pub(crate) addresses: Vec<SocketAddr>,
    /// Those that are on their way out. One may still be the only one that listens.
    pub(crate) terminating: Vec<SocketAddr>,
    /// Whether any is ready, or why that is not known.
    pub(crate) any_ready: Result<bool, String>,
}

pub(super) struct Slice {
    /// The name of each Service port, and the pod port that it targets.
    ports: Vec<(String, u16)>,
    pods: Vec<Pod>,
}

struct Pod {
    ip: IpAddr,
    is_ready: bool,
    is_terminating: bool,
    is_standby: bool,
    is_this_pod: bool,
}

pub(super) enum Target {
    Number(u16),
    /// The Service's port of this name; `None` if the port is not known.
    Named(Option<String>),
}

impl Slice {
    pub(super) fn of(slice: EndpointSlice) -> Self {
        let ports = slice.ports.into_iter().flatten();
        let pod = |endpoint: &Endpoint| {
            let ip = endpoint.addresses.first()?.parse().ok()?;
            // Binding succeeds only for one of this pod's own addresses. Nothing is sent.
            let is_this_pod = UdpSocket::bind((ip, 0)).is_ok();
            Some(Pod {
                ip,
                is_ready: is_ready(endpoint),
                is_terminating: endpoint
                    .conditions
                    .as_ref()
                    .is_some_and(|is| is.terminating == Some(true)),
                is_standby: is_standby(endpoint),
                is_this_pod,
            })
        };
        Self {
            ports: ports
                .filter_map(|port| {
                    Some((port.name.unwrap_or_default(), port.port?.try_into().ok()?))
                })
                .collect(),
            pods: slice.endpoints.iter().filter_map(pod).collect(),
        }
    }
}

/// The addresses of the ready webhook pods, or of the `terminating` ones. This pod is left out if the port is `own_port`, which a
/// sidecar already calls on loopback.
pub(super) fn addresses(
    slices: &[Arc<Slice>],
    target: &Target,
    own_port: Option<u16>,
    terminating: bool,
) -> Vec<SocketAddr> {
    let mut addresses = Vec::new();
    for slice in slices {
        let port = match target {
            Target::Number(port) => Some(*port),
            Target::Named(wanted) => slice
                .ports
                .iter()
                .find(|(name, _)| Some(name) == wanted.as_ref())
                .map(|port| port.1),
        };
        let others = slice.pods.iter().filter(|pod| !(pod.is_this_pod && own_port == port));
        addresses.extend(
            others
                .filter(|pod| {
                    if terminating { pod.is_terminating && !pod.is_standby } else { pod.serves() }
                })
                .filter_map(|pod| Some(SocketAddr::new(pod.ip, port?))),
        );
    }
    addresses.sort_unstable();
    addresses.dedup();
    // A dual-stack Service lists each pod twice.
    let family = addresses.first().map(SocketAddr::is_ipv4);
    addresses.retain(|address| Some(address.is_ipv4()) == family);
    addresses
}

/// Whether any webhook pod is ready. A standby trusts the list only if the list shows this pod as a
/// standby. That proves that it watches the right Service, and that no ready standby is mistaken
/// for a webhook pod.
pub(super) fn any_ready(slices: &[Arc<Slice>], for_standby: bool) -> Result<bool, &'static str> {
    let pods = || slices.iter().flat_map(|slice| &slice.pods);
    if slices.is_empty() {
        Err("it has no EndpointSlices, so it may not exist")
    } else if for_standby && !pods().any(|pod| pod.is_this_pod && pod.is_standby) {
        Err(
            "it does not list this pod as a standby; the pod needs the labels that the Service selects, and the Service's name as its `subdomain`",
        )
    } else {
        Ok(pods().any(Pod::serves))
    }
}

impl Pod {
    fn serves(&self) -> bool {
        self.is_ready && !self.is_standby
    }
}

pub(crate) fn is_ready(endpoint: &Endpoint) -> bool {
    let conditions = endpoint.conditions.as_ref();
    conditions.is_none_or(|is| is.ready != Some(false) && is.terminating != Some(true))
}

pub(crate) fn is_standby(endpoint: &Endpoint) -> bool {
    endpoint.hostname.as_deref() == Some(STANDBY_HOSTNAME)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn slice(endpoints: Value) -> Arc<Slice> {
        let ports = json!([{"name": "metrics", "port": 8080}, {"name": "https", "port": 8443}]);
        let slice = json!({"addressType": "IPv4", "ports": ports, "endpoints": endpoints});
        Arc::new(Slice::of(serde_json::from_value(slice).unwrap()))
    }

    #[test]
    fn only_ready_webhook_pods_count() {
        let others = slice(json!([
            {"addresses": ["192.0.2.1"], "hostname": STANDBY_HOSTNAME},
            {"addresses": ["192.0.2.2"], "conditions": {"ready": false}},
            {"addresses": ["192.0.2.3"], "conditions": {"ready": true, "terminating": true}},
        ]));
        let this = slice(json!([{"addresses": ["127.0.0.1"], "hostname": STANDBY_HOSTNAME}]));
        let all = [others, this, slice(json!([{"addresses": ["192.0.2.4"]}]))];
        for (target, expected) in [
            (Target::Number(9443), "[192.0.2.4:9443]"),
            (Target::Named(Some("https".into())), "[192.0.2.4:8443]"),
            (Target::Named(None), "[]"),
        ] {
            assert_eq!(format!("{:?}", addresses(&all, &target, None, false)), expected);
        }
        assert_eq!(
            format!("{:?}", addresses(&all, &Target::Number(1), None, true)),
            "[192.0.2.3:1]"
        );
        assert_eq!([any_ready(&all, true), any_ready(&all[..2], true)], [Ok(true), Ok(false)]);
        assert_eq!(any_ready(&all[..1], false), Ok(false));
        assert!(any_ready(&all[..1], true).is_err() && any_ready(&[], false).is_err());
    }
}
