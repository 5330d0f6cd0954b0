//! One rule's metrics.

use prometheus::{Histogram, IntCounter, IntCounterVec};

use super::outcome::Rechecked;
use crate::policy::{Action, Cause, Rule, Taken};
use crate::telemetry::metrics::METRICS;

/// The series that each of one rule's reviews touches, looked up once at load.
#[derive(Clone)]
pub(crate) struct Series {
    pub(super) allowed: IntCounter,
    pub(super) denied: IntCounter,
    pub(super) passed: IntCounter,
    pub(super) fallback: IntCounter,
    pub(super) abandoned: IntCounter,
    pub(super) duration: Histogram,
}

impl Series {
    /// Also creates the other series that alerts watch: `increase` misses the first event of an
    /// absent one. Reviews that meet no rule count under the empty name.
    pub(crate) fn declare(rule: Option<&Rule>) -> Self {
        let name = rule.map_or("", |rule| &rule.name);
        let zero = |family: &IntCounterVec, labels: &[&str]| {
            family.with_label_values(&[&[name], labels].concat())
        };
        if let Some(Rule { fallback, .. }) = rule.filter(|rule| !rule.shadow) {
            for cause in Cause::ALL.iter().filter(|cause| fallback.covers(**cause)) {
                if fallback.action() != Action::Defer {
                    zero(&METRICS.fallbacks, &[fallback.action().as_str(), cause.as_str()]);
                }
                if fallback.remember().is_some() {
                    zero(&METRICS.fallbacks, &[Taken::Remembered.as_str(), cause.as_str()]);
                }
            }
            if fallback.budget().is_some() {
                zero(&METRICS.budget_refusals, &[]);
            }
            if fallback.rechecks() {
                for result in Rechecked::ALL {
                    zero(&METRICS.rechecks, &[result.as_str()]);
                }
            }
        }
        let [allowed, denied, passed, fallback, abandoned] =
            ["allowed", "denied", "passed", "fallback", "abandoned"]
                .map(|outcome| zero(&METRICS.reviews, &[outcome]));
        let duration = METRICS.review_duration.with_label_values(&[name]);
        Self { allowed, denied, passed, fallback, abandoned, duration }
    }
}
