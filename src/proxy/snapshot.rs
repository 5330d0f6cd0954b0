//! All that a reload replaces. A request sees one snapshot throughout.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::state::Memory;
use crate::audit::Series;
use crate::cluster::Mirror;
use crate::config::Config;
use crate::net::peer::Peer;
use crate::policy::{Labels, Matcher, Rule};
use crate::upstream::{Claim, Upstream};
use crate::wire::Certificate;

#[derive(Clone)]
pub(crate) struct Snapshot {
    pub(crate) config: Config,
    pub(crate) source: Arc<ConfigFile>,
    /// If this has overrides: the same without them, for the reviews that they are not for.
    pub(super) without_overrides: Option<Arc<Self>>,
    /// One for each of the configuration's rules.
    states: Vec<RuleState>,
    unmatched: RuleState,
    /// Each rule's index, by its name.
    indexes: HashMap<String, usize>,
    /// Some rule may have to look past a review's envelope to match it.
    pub(super) matches_on_objects: bool,
    /// Some rule is no shadow.
    has_rules: bool,
    /// The memory limit of each rule that has `remember`.
    pub(super) remembered_bytes: usize,
    /// `None` until the certificate files are usable.
    pub(crate) server_tls: Option<Arc<rustls::ServerConfig>>,
    pub(crate) certificate: Option<Certificate>,
    pub(crate) upstream: Arc<Upstream>,
    pub(crate) namespaces: Option<Mirror<Labels>>,
    /// What is missing before the proxy can serve.
    pub(crate) unready: Option<String>,
}

/// The file that a configuration was read from.
#[derive(Default)]
pub(crate) struct ConfigFile {
    pub(crate) text: String,
    pub(crate) sha256: String,
}

#[derive(Clone)]
pub(super) struct RuleState {
    /// The ID of the rule's share of a replica's queue. Stable across reloads unless the rule is renamed.
    pub(super) share: u64,
    /// Emptied when the rule is edited.
    pub(super) memory: Arc<Memory>,
    pub(super) series: Series,
}

impl Snapshot {
    /// The share of requests that are no reviews.
    pub(super) const FORWARDED: u64 = u64::MAX;

    /// A snapshot with no certificate yet, which takes over the state of `previous`'s rules.
    pub(crate) fn new(config: Config, upstream: Arc<Upstream>, previous: Option<&Self>) -> Self {
        static NEXT_SHARE: AtomicU64 = AtomicU64::new(1);
        let state = |rule: &Rule| {
            let old = previous.and_then(|it| Some((it, *it.indexes.get(&rule.name)?)));
            let (share, memory) = match old.map(|(it, at)| (&it.config.rules[at], &it.states[at])) {
                Some((old, state)) if old == rule => (state.share, state.memory.clone()),
                Some((_, state)) => (state.share, Arc::default()),
                None => (NEXT_SHARE.fetch_add(1, Relaxed), Arc::default()),
            };
            RuleState { share, memory, series: Series::declare(Some(rule)) }
        };
        let rules = || config.rules.iter();
        Self {
            indexes: rules().map(|rule| rule.name.clone()).zip(0..).collect(),
            matches_on_objects: rules().any(|rule| rule.matchers().any(Matcher::reads_objects)),
            has_rules: rules().any(|rule| !rule.shadow),
            remembered_bytes: Memory::share(
                rules().filter_map(|it| it.fallback.remember()).count(),
            ),
            states: config.rules.iter().map(state).collect(),
            unmatched: RuleState {
                share: 0,
                memory: Arc::default(),
                series: Series::declare(None),
            },
            config,
            without_overrides: None,
            source: Arc::default(),
            certificate: None,
            server_tls: None,
            upstream,
            namespaces: None,
            unready: None,
        }
    }

    pub(super) fn rule(&self, name: &str) -> Option<&Rule> {
        self.indexes.get(name).map(|index| &self.config.rules[*index])
    }

    /// For a call of the proxy's own. `descriptors` is the process's limit on open files.
    pub(super) fn claim(&self, descriptors: usize) -> Claim {
        Claim {
            share: self.unmatched.share,
            peer: Peer::PROXY,
            ceiling: self.config.upstream.max_in_flight.0,
            has_rules: self.has_rules,
            is_limited: true,
            connections: self.config.connection_limit(descriptors),
        }
    }

    /// The state of the rule at `index`, or with `None` that of reviews that match no rule.
    pub(super) fn state(&self, index: Option<usize>) -> &RuleState {
        index.map_or(&self.unmatched, |index| &self.states[index])
    }
}

#[cfg(test)]
impl Snapshot {
    pub(super) fn for_test(rules: &str) -> Self {
        let config = crate::fixtures::config(rules);
        let upstream = Arc::new(Upstream::new(&config.upstream));
        Self::new(config, upstream, None)
    }
}
