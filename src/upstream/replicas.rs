//! The webhook's replicas, and what their presence and health add up to. A sidecar, a standby and the
//! chart's proxy differ only in this list.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tower::retry::budget::TpsBudget;

use super::call::Transport;
use super::clock::{Clock, Time};
use super::health::PathHealth;
use super::path::Paths;
use super::presence::Standing;
use super::queue::Queue;
use crate::cluster::pods::PodOnNode;
use crate::net::peer::Peer;
use crate::policy::Cause;

/// All of it outlives a reload.
pub(crate) struct Replicas<T> {
    pub(super) list: ArcSwap<List<T>>,
    pub(super) paths: Paths,
    pub(super) clock: Clock,
    pub(super) wants_probe: Notify,
    pub(super) turn: AtomicUsize,
    /// Caps hedges at a tenth of the calls plus ten a second, so that an overloaded webhook is not
    /// asked everything three times.
    pub(super) hedges: TpsBudget,
    /// How many calls each peer has under each rule, in any replica's queue.
    pub(super) queued: Mutex<HashMap<(u64, Peer), usize>>,
}

pub(super) struct List<T> {
    pub(super) replicas: Vec<Arc<Replica<T>>>,
    /// The pods whose nodes are watched. Some are no replicas: a proxy, or a pod that is unready or lost.
    pub(super) watched: Vec<(Arc<Replica<T>>, PodOnNode)>,
    /// The ID of the one in this pod, which is preferred.
    pub(super) local: Option<u64>,
    /// The IDs of those that are asked only if no other is well: a pod that is terminating, and the
    /// address of a Service whose pods are known.
    pub(super) spares: Vec<u64>,
    /// Kubernetes lists no ready pod, or only ones whose nodes are lost.
    pub(super) is_empty: bool,
    /// A standby cannot tell which pods there are.
    pub(super) is_unknown: bool,
    pub(super) hedge_after: Option<Duration>,
}

pub(super) struct Replica<T> {
    pub(super) id: u64,
    pub(super) address: String,
    pub(super) transport: T,
    pub(super) queue: Queue,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Assessment {
    /// Some replica is not failing.
    Answering,
    Outage(Cause),
    /// None is answering this proxy, but one may be answering others.
    Unreached,
}

impl<T: Transport> Replicas<T> {
    pub(super) fn new() -> Self {
        Self {
            list: ArcSwap::from_pointee(List::of(Vec::new())),
            paths: Paths::default(),
            clock: Clock::new(),
            wants_probe: Notify::new(),
            turn: AtomicUsize::new(0),
            hedges: TpsBudget::new(Duration::from_secs(10), 10, 0.1),
            queued: Mutex::default(),
        }
    }
}

impl<T> Replica<T> {
    pub(super) fn new(address: String, transport: T) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            address,
            transport,
            queue: Queue::default(),
        })
    }
}

impl<T: Transport> List<T> {
    pub(super) fn of(replicas: Vec<Arc<Replica<T>>>) -> Self {
        let (is_empty, is_unknown) = (false, false);
        Self {
            replicas,
            watched: Vec::new(),
            local: None,
            spares: Vec::new(),
            is_empty,
            is_unknown,
            hedge_after: None,
        }
    }

    /// With those that are only watched. Some come twice.
    pub(super) fn all(&self) -> impl Iterator<Item = &Arc<Replica<T>>> {
        self.replicas.iter().chain(self.watched.iter().map(|(replica, _)| replica))
    }

    pub(super) fn present(&self) -> impl Iterator<Item = &Arc<Replica<T>>> {
        self.replicas.iter().filter(|replica| replica.transport.standing().is_present())
    }

    /// Whether nothing that this proxy sees can be blamed on the webhook.
    pub(super) fn is_cut_off(&self) -> bool {
        let has_say = |it: &Arc<Replica<T>>| {
            matches!(it.transport.standing(), Standing::Present | Standing::Absent)
        };
        self.is_unknown || !(self.is_empty || self.replicas.iter().any(has_say))
    }

    /// An outage is a path on which every replica is failing, for a rule with this `timeout`.
    pub(super) fn assessment(
        &self,
        health: &PathHealth,
        timeout: Duration,
        now: Time,
    ) -> Assessment {
        let (mut cause, mut is_unreached) = (None, self.is_cut_off());
        for replica in &self.replicas {
            match replica.transport.standing() {
                Standing::Present | Standing::Dialing => {
                    match health.fault(replica.id, timeout, now) {
                        // The last in the order of causes, which fewer rules cover.
                        Some(fault) => cause = cause.max(Some(fault)),
                        None => return Assessment::Answering,
                    }
                }
                Standing::Unreached => is_unreached |= !self.spares.contains(&replica.id),
                Standing::Absent | Standing::Unseen => {}
            }
        }
        if is_unreached {
            Assessment::Unreached
        } else {
            Assessment::Outage(cause.unwrap_or(Cause::Unavailable))
        }
    }
}
