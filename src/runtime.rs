//! The state that a running proxy's tasks share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use crate::cluster::Mirror;
use crate::config::Config;
use crate::net::buffer::Buffers;
use crate::net::drain::Drain;
use crate::policy::{Breakers, Labels, Rule, RuleState};
use crate::proxy::Gate;
use crate::proxy::recheck::Rechecks;
use crate::telemetry::log;
use crate::telemetry::metrics::{METRICS, ReviewCounters};
use crate::upstream::Upstream;

/// What outlives reloads. There is one, and it lasts as long as the process.
pub(crate) struct Runtime {
    pub(crate) snapshot: ArcSwap<Snapshot>,
    pub(crate) breakers: Mutex<Breakers>,
    pub(crate) buffers: Buffers,
    pub(crate) gate: Gate,
    pub(crate) rechecks: Rechecks,
    pub(crate) drain: Drain,
    /// A loopback webhook has accepted a connection, or the webhook is elsewhere.
    pub(crate) webhook_seen: AtomicBool,
    started: Instant,
}

/// All that a reload replaces. A request sees one snapshot throughout.
pub(crate) struct Snapshot {
    pub(crate) config: Config,
    /// One for each of the configuration's rules.
    pub(crate) lanes: Vec<Lane>,
    pub(crate) unmatched: Lane,
    /// `None` until the certificate files are usable.
    pub(crate) server_tls: Option<Arc<rustls::ServerConfig>>,
    pub(crate) upstream: Arc<Upstream>,
    pub(crate) namespaces: Option<Mirror<Labels>>,
    /// What is missing before the proxy can serve.
    pub(crate) unready: Option<String>,
}

/// What runs for one rule.
pub(crate) struct Lane {
    /// Stays the same across reloads for as long as the rule keeps its name.
    pub(crate) id: u64,
    pub(crate) state: RuleState,
    pub(crate) reviews: ReviewCounters,
}

impl Runtime {
    pub(crate) fn leak(snapshot: Snapshot) -> &'static Self {
        Box::leak(Box::new(Self {
            snapshot: ArcSwap::from_pointee(snapshot),
            breakers: Mutex::default(),
            buffers: Buffers::default(),
            gate: Gate::default(),
            rechecks: Rechecks::default(),
            drain: Drain::default(),
            webhook_seen: AtomicBool::new(false),
            started: Instant::now(),
        }))
    }

    pub(crate) fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    /// Puts `next` in force. Only unchanged rules keep their breakers.
    pub(crate) fn replace(&self, next: Snapshot) {
        let next = Arc::new(next);
        let previous = self.snapshot.swap(next.clone());
        let unchanged =
            |name: &str| previous.rule(name).map(|(r, _)| r) == next.rule(name).map(|(r, _)| r);
        self.breakers.lock().retain_rules(unchanged);
        for rule in previous.config.rules.iter().filter(|rule| !unchanged(&rule.name)) {
            let _ = METRICS.breaker_open.remove_label_values(&[&rule.name]);
        }
    }

    /// The webhook gave a verdict on `path`.
    pub(crate) fn note_verdict(&self, path: &str) {
        let closed = self.breakers.lock().heal(path);
        for rule in closed {
            log::info("breaker_closed", json!({"rule": rule, "path": path}));
        }
    }
}

impl Snapshot {
    /// A snapshot with no certificate yet, which takes over the state of `previous`'s rules.
    pub(crate) fn new(config: Config, upstream: Arc<Upstream>, previous: Option<&Self>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let lane = |rule: &Rule| {
            let (id, state) = match previous.and_then(|previous| previous.rule(&rule.name)) {
                Some((old, lane)) if old == rule => (lane.id, lane.state.clone()),
                // A shadow's budget was only ever spent on paper.
                Some((old, lane)) if old.shadow == rule.shadow => {
                    (lane.id, lane.state.after_edit())
                }
                _ => (NEXT_ID.fetch_add(1, Relaxed), RuleState::default()),
            };
            Lane { id, state, reviews: METRICS.declare(Some(rule)) }
        };
        Self {
            lanes: config.rules.iter().map(lane).collect(),
            unmatched: Lane { id: 0, state: RuleState::default(), reviews: METRICS.declare(None) },
            config,
            server_tls: None,
            upstream,
            namespaces: None,
            unready: None,
        }
    }

    fn rule(&self, name: &str) -> Option<(&Rule, &Lane)> {
        self.config.rules.iter().zip(&self.lanes).find(|(rule, _)| rule.name == name)
    }
}
