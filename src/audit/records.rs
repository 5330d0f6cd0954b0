//! Events as log records.

use serde_json::json;

use super::context::Context;
use super::event::Event;
use super::identity::Record;
use super::outcome::{Conclusion, Rechecked};
use crate::config::value::Span;
use crate::policy::{Cause, Decision, Trigger, deadline};
use crate::telemetry::log::{self, Level};

pub(super) fn write(event: &Event) {
    match event {
        Event::Forwarded => {}
        Event::Review(context, ending) => write_review(context, ending),
        Event::Recheck { rule, record, result: Rechecked::Dropped, note, .. } => {
            log::warn(
                "recheck_dropped",
                record.between(json!({"rule": rule}), json!({"reason": note})),
            );
        }
        Event::Recheck { rule, record, result, note, .. } => {
            let first = json!({"rule": rule, "verdict": result.as_str()});
            log::warn("recheck", record.between(first, json!({"message": note})));
        }
        Event::Overridden { rule, set } => {
            let mut fields = json!({"rule": rule});
            json_patch::merge(&mut fields, &json!(set));
            log::warn("override_set", fields);
        }
        Event::OverrideEnded { rule, why } => {
            log::warn("override_ended", json!({"rule": rule, "reason": why}))
        }
    }
}

fn write_review(context: &Context, ending: &Conclusion) {
    let (rule, elapsed) = (context.rule.map(|rule| &rule.name), context.elapsed.as_millis() as u64);
    let fields = |first, last| Record::of(context).between(first, last);
    let decided = |decision: &Decision, detail: Option<&String>, recheck: bool| {
        fields(
            json!({"rule": rule, "action": decision.action.as_str(), "cause": decision.trigger.as_str()}),
            json!({
                "allowed": decision.verdict.as_ref().map(|verdict| verdict.allowed),
                "recheck": recheck.then_some(true),
                "override": decision.is_overridden.then_some(true),
                "elapsedMs": elapsed,
                "detail": detail,
                "reason": decision.reason.map(|reason| reason.to_string()),
                "hint": hint(context, decision.trigger == Trigger::Failure(Cause::CallerDeadline)),
            }),
        )
    };
    match ending {
        Conclusion::Own(own) if log::is_debug() => {
            let first = json!({"rule": rule, "outcome": own.as_str()});
            log::emit(Level::Debug, "review", fields(first, json!({"elapsedMs": elapsed})));
        }
        Conclusion::Own(_) => {}
        Conclusion::Fallback { decision, detail, recheck } => {
            log::warn("fallback", decided(decision, detail.as_ref(), *recheck));
        }
        Conclusion::Shadow(decision) => log::warn("shadow", decided(decision, None, false)),
        Conclusion::Abandoned => {
            let hint = hint(context, context.elapsed >= deadline::usable(context.caller_timeout));
            log::warn(
                "abandoned",
                fields(json!({"rule": rule}), json!({"elapsedMs": elapsed, "hint": hint})),
            );
        }
    }
}

/// How to fix a `timeout` that is simply too long for the caller's.
fn hint(context: &Context, ran_out: bool) -> Option<String> {
    let usable = deadline::usable(context.caller_timeout);
    let timeout = context.rule?.timeout().filter(|timeout| ran_out && *timeout > usable)?;
    Some(format!(
        "the caller's timeout of {} leaves {}, less than the rule's timeout of {}; if every call says so, \
         lower the rule's timeout to that or raise the webhook's timeoutSeconds to {}",
        Span(context.caller_timeout),
        Span(usable),
        Span(timeout),
        deadline::seconds_needed(timeout),
    ))
}
