//! Events as metrics.

use super::context::Context;
use super::event::Event;
use super::outcome::{Conclusion, Own};
use crate::policy::{Decision, Reason};
use crate::telemetry::metrics::METRICS;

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

fn add_review(Context { rule, series, elapsed, .. }: &Context, ending: &Conclusion) {
    let rule = rule.map_or("", |rule| &rule.name);
    let labels = |decision: &Decision| [rule, decision.action.as_str(), decision.trigger.as_str()];
    if !matches!(ending, Conclusion::Shadow(_)) {
        series.duration.observe(elapsed.as_secs_f64());
    }
    match ending {
        Conclusion::Own(Own::Allowed) => series.allowed.inc(),
        Conclusion::Own(Own::Denied) => series.denied.inc(),
        Conclusion::Own(Own::Passed) => series.passed.inc(),
        Conclusion::Abandoned => series.abandoned.inc(),
        Conclusion::Shadow(decision) => {
            METRICS.shadow_fallbacks.with_label_values(&labels(decision)).inc()
        }
        Conclusion::Fallback { decision, .. } => {
            series.fallback.inc();
            METRICS.fallbacks.with_label_values(&labels(decision)).inc();
            if decision.reason.is_some_and(Reason::is_budget) {
                METRICS.budget_refusals.with_label_values(&[rule]).inc();
            }
        }
    }
}
