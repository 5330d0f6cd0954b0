//! The webhook's pods, as a Service's EndpointSlices list them.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use tokio::time::Instant;

/// The hostname that distinguishes a standby from the webhook pods in the same Service. An
/// EndpointSlice has no pod labels, but it has the `hostname` of each pod whose `subdomain` is the
/// Service's name.
pub(crate) const STANDBY_HOSTNAME: &str = "failopen-standby";

pub(crate) const UNWATCHED: &str = "without upstream.replicas.service its pods are not known";

/// A pod's move from one slice to another takes two writes, and far less time than this.
const LONGEST_MOVE: Duration = Duration::from_secs(3);

#[derive(Debug, PartialEq)]
pub(crate) struct Pods {
    /// All but this one.
    pub(crate) listed: Vec<Listed>,
    /// Whether any of the webhook's is ready, or why that is not known.
    pub(crate) any_ready: Result<bool, String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Listed {
    /// Where to call it.
    pub(crate) address: SocketAddr,
    /// Those that the Service leads to in this pod.
    pub(crate) ports: Vec<u16>,
    /// `None` for an endpoint that is no pod on a node.
    pub(crate) place: Option<PodOnNode>,
    pub(crate) is_ready: bool,
    /// It is on its way out, but may still be the only one that listens.
    pub(crate) is_terminating: bool,
    /// It holds only a proxy.
    pub(crate) is_proxy: bool,
}

#[derive(Clone, Debug, Eq, Hash, PartialEq, serde::Deserialize, serde::Serialize)]
pub(crate) struct PodOnNode {
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) node: String,
}

pub(super) struct Slice {
    /// The name of each Service port, and the pod port that it targets.
    ports: Vec<(String, u16)>,
    pods: Vec<SlicePod>,
}

/// The pods that were ready when last seen, each in a slice of its own.
///
/// When a Service's ports change, the controller moves its pods between slices, one write at a time
/// (`finalize` in k8s.io/endpointslice/reconciler.go). For a moment a healthy pod can be in none. A
/// pod that really leaves is first listed as unready or terminating, unless it is deleted by force
/// or the Service stops selecting it.
#[derive(Default)]
pub(super) struct LastSeen(BTreeMap<IpAddr, (Instant, Arc<Slice>)>);

#[derive(Clone)]
struct SlicePod {
    ip: IpAddr,
    place: Option<PodOnNode>,
    is_ready: bool,
    is_terminating: bool,
    is_standby: bool,
    is_this_pod: bool,
}

pub(super) enum TargetPort {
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
            let place = || {
                let (pod, node) = (endpoint.target_ref.clone()?, endpoint.node_name.clone()?);
                Some(PodOnNode { namespace: pod.namespace?, name: pod.name?, node })
            };
            Some(SlicePod {
                ip,
                place: place(),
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

impl LastSeen {
    /// Adds to `slices` the pods that may be moving between them.
    pub(super) fn complete(&mut self, slices: &mut Vec<Arc<Slice>>, now: Instant) {
        let mut moving = std::mem::take(&mut self.0);
        moving.retain(|_, (seen, _)| now - *seen < LONGEST_MOVE);
        for slice in slices.iter() {
            for pod in &slice.pods {
                moving.remove(&pod.ip);
                if pod.is_ready {
                    let alone = Slice { ports: slice.ports.clone(), pods: vec![pod.clone()] };
                    self.0.insert(pod.ip, (now, Arc::new(alone)));
                }
            }
        }
        slices.extend(moving.values().map(|(_, slice)| slice.clone()));
        self.0.extend(moving);
    }
}

/// The pods, each with the port that `target` stands for. This pod is left out if it is a standby, or
/// if the port is `own_port`, on which it is itself or calls its webhook.
pub(super) fn listed(
    slices: &[Arc<Slice>],
    target: &TargetPort,
    own_port: Option<u16>,
) -> Vec<Listed> {
    let mut listed = Vec::new();
    for slice in slices {
        let port = match target {
            TargetPort::Number(port) => Some(*port),
            TargetPort::Named(wanted) => slice
                .ports
                .iter()
                .find(|(name, _)| Some(name) == wanted.as_ref())
                .map(|port| port.1),
        };
        let Some(port) = port else { continue };
        let is_self =
            |pod: &SlicePod| pod.is_this_pod && (pod.is_standby || own_port == Some(port));
        listed.extend(slice.pods.iter().filter(|pod| !is_self(pod)).map(|pod| Listed {
            address: SocketAddr::new(pod.ip, port),
            ports: slice.ports.iter().map(|(_, port)| *port).collect(),
            place: pod.place.clone(),
            is_ready: pod.is_ready,
            is_terminating: pod.is_terminating,
            is_proxy: pod.is_standby,
        }));
    }
    // A pod can be in two slices for a moment.
    listed.sort_by_key(|pod| (pod.address, !pod.is_ready));
    listed.dedup_by_key(|pod| pod.address);
    // A dual-stack Service lists each pod twice.
    let family = listed.first().map(|pod| pod.address.is_ipv4());
    listed.retain(|pod| Some(pod.address.is_ipv4()) == family);
    listed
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
        Ok(pods().any(SlicePod::serves))
    }
}

impl SlicePod {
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
    fn a_pod_between_two_slices_is_not_an_outage_and_one_that_leaves_is() {
        let pod =
            |is_ready| json!([{"addresses": ["192.0.2.1"], "conditions": {"ready": is_ready}}]);
        let (mut last_seen, start) = (LastSeen::default(), Instant::now());
        for (second, endpoints, expected) in [
            (0, pod(true), true),
            (1, json!([]), true),
            (2, json!([]), true),
            (3, json!([]), false),
            (4, pod(true), true),
            (5, pod(false), false),
            (6, json!([]), false),
        ] {
            let mut slices = vec![slice(endpoints)];
            last_seen.complete(&mut slices, start + Duration::from_secs(second));
            assert_eq!(any_ready(&slices, false), Ok(expected), "at {second} s");
            let listed = listed(&slices, &TargetPort::Named(Some("https".into())), None);
            assert_eq!(listed.iter().any(|pod| pod.is_ready), expected, "at {second} s");
        }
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
        let addresses = |target: &TargetPort, wanted: fn(&Listed) -> bool| {
            let listed = listed(&all, target, None).into_iter().filter(wanted);
            format!("{:?}", Vec::from_iter(listed.map(|pod| pod.address)))
        };
        for (target, expected) in [
            (TargetPort::Number(9443), "[192.0.2.4:9443]"),
            (TargetPort::Named(Some("https".into())), "[192.0.2.4:8443]"),
            (TargetPort::Named(None), "[]"),
        ] {
            assert_eq!(addresses(&target, |pod| pod.is_ready && !pod.is_proxy), expected);
        }
        assert_eq!(addresses(&TargetPort::Number(1), |pod| pod.is_terminating), "[192.0.2.3:1]");
        assert_eq!(addresses(&TargetPort::Number(1), |pod| pod.is_proxy), "[192.0.2.1:1]");
        assert_eq!([any_ready(&all, true), any_ready(&all[..2], true)], [Ok(true), Ok(false)]);
        assert_eq!(any_ready(&all[..1], false), Ok(false));
        assert!(any_ready(&all[..1], true).is_err() && any_ready(&[], false).is_err());
    }
}
