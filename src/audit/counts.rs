//! Events as metrics.

use prometheus::{Histogram, IntCounter, IntCounterVec};

use super::{Context, Ending, Event, Own, Rechecked};
use crate::policy::{Action, Cause, Decision, Reason, Rule, Taken};
use crate::telemetry::metrics::METRICS;

/// The series that each of one rule's reviews touches, looked up once at load.
#[derive(Clone)]
pub(crate) struct Series {
    allowed: IntCounter,
    denied: IntCounter,
    passed: IntCounter,
    fallback: IntCounter,
    abandoned: IntCounter,
    duration: Histogram,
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
            for result in Rechecked::ALL.iter().filter(|_| fallback.rechecks()) {
                zero(&METRICS.rechecks, &[result.as_str()]);
            }
        }
        let [allowed, denied, passed, fallback, abandoned] =
            ["allowed", "denied", "passed", "fallback", "abandoned"]
                .map(|outcome| zero(&METRICS.reviews, &[outcome]));
        let duration = METRICS.review_duration.with_label_values(&[name]);
        Self { allowed, denied, passed, fallback, abandoned, duration }
    }
}

pub(super) fn add(event: &Event) {
    match event {
        Event::Forwarded => METRICS.forwarded.inc(),
        Event::Review(context, ending) => add_review(context, ending),
        Event::Recheck { rule, result, .. } => {
            METRICS.rechecks.with_label_values(&[rule, result.as_str()]).inc();
        }
        Event::Overridden { rule, set } => {
            METRICS.overrides.with_label_values(&[rule, set.terms.action.as_str()]).inc()
        }
        // Its gauge is read from the state at each scrape.
        Event::OverrideEnded { .. } => {}
    }
}

fn add_review(Context { rule, series, elapsed, .. }: &Context, ending: &Ending) {
    let rule = rule.map_or("", |rule| &rule.name);
    let labels = |decision: &Decision| [rule, decision.action.as_str(), decision.trigger.as_str()];
    if !matches!(ending, Ending::Shadow(_)) {
        series.duration.observe(elapsed.as_secs_f64());
    }
    match ending {
        Ending::Own(Own::Allowed) => series.allowed.inc(),
        Ending::Own(Own::Denied) => series.denied.inc(),
        Ending::Own(Own::Passed) => series.passed.inc(),
        Ending::Abandoned => series.abandoned.inc(),
        Ending::Shadow(decision) => {
            METRICS.shadow_fallbacks.with_label_values(&labels(decision)).inc()
        }
        Ending::Fallback { decision, .. } => {
            series.fallback.inc();
            METRICS.fallbacks.with_label_values(&labels(decision)).inc();
            if decision.reason.is_some_and(Reason::is_budget) {
                METRICS.budget_refusals.with_label_values(&[rule]).inc();
            }
        }
    }
}
