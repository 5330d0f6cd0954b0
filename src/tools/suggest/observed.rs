//! The traffic that a webhook's proxies have seen, added up.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::audit::profile::{Flow, Kind, Tally};

/// The observed traffic and current settings from which a suggestion is made.
pub(super) struct Observed {
    /// `NAMESPACE/NAME`.
    pub(super) service: String,
    pub(super) proxies: usize,
    /// The longest uptime of any proxy.
    pub(super) seconds: u64,
    /// The flows of all proxies, so one kind of review may appear more than once.
    pub(super) flows: Vec<Flow>,
    /// Reviews missing from `flows` because a proxy's traffic profile was full.
    pub(super) omitted: u64,
    /// The smallest `timeoutSeconds` for each path that the apiserver calls.
    pub(super) paths: BTreeMap<String, Duration>,
    /// Some webhook has `failurePolicy: Ignore`.
    pub(super) ignores: bool,
    /// The configuration in force.
    pub(super) text: String,
}

impl Observed {
    pub(super) fn sum(&self, wanted: impl Fn(&Kind<String>) -> bool) -> Tally {
        self.group(|kind| wanted(kind).then_some(())).pop().unwrap_or_default().1
    }

    /// Sums the flows by `key`, busiest first. Flows whose key is `None` are skipped.
    pub(super) fn group<'a, K: Ord>(
        &'a self,
        key: impl Fn(&'a Kind<String>) -> Option<K>,
    ) -> Vec<(K, Tally)> {
        let mut groups = BTreeMap::<K, Tally>::new();
        for (key, flow) in self.flows.iter().filter_map(|flow| Some((key(&flow.kind)?, flow))) {
            groups.entry(key).or_default().add(&flow.tally);
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|(_, tally)| std::cmp::Reverse(tally.reviews));
        groups
    }
}
