//! The log records and counts that a review leaves. None holds any part of an object.

use serde::Serialize;
use serde_json::{Value, json};

use super::Call;
use crate::admission::Answer;
use crate::config::value::Span;
use crate::policy::{Cause, Decision, Rule, Taken, deadline};
use crate::proxy::recheck::Pending;
use crate::telemetry::log::{self, Level};
use crate::telemetry::metrics::METRICS;
use crate::text;
use crate::upstream::Failure;

/// What identifies a review in every record about it.
#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Record {
    uid: String,
    path: String,
    operation: String,
    api_group: String,
    resource: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    sub_resource: String,
    namespace: String,
    name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    generate_name: String,
    user: String,
    dry_run: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    trace_id: Option<String>,
}

impl Record {
    fn of(call: &Call) -> Self {
        let Some(review) = &call.review else { return Self::default() };
        let request = &review.request;
        let metadata = review.objects().and_then(|objects| objects.metadata().next());
        // Names are not validated until after admission, so they can be of any length.
        let short = |text: &str| text::clip(text, 512).into_owned();
        Self {
            uid: short(&request.uid),
            path: short(call.path()),
            operation: short(&request.operation),
            api_group: short(&request.resource.group),
            resource: short(&request.resource.resource),
            sub_resource: short(&request.sub_resource),
            namespace: short(&request.namespace),
            name: short(review.name().unwrap_or_default()),
            generate_name: short(metadata.map_or("", |metadata| &metadata.generate_name)),
            user: short(&request.user_info.username),
            dry_run: review.is_dry_run(),
            trace_id: trace_id(&call.head.headers),
        }
    }

    /// The fields of a log record: `first`, then this, then those of `last` that are set.
    pub(crate) fn between(&self, first: Value, last: Value) -> Value {
        let members =
            |value| if let Value::Object(members) = value { members } else { Default::default() };
        let last = members(last).into_iter().filter(|(_, value)| !value.is_null());
        members(first).into_iter().chain(members(json!(self))).chain(last).collect()
    }
}

/// The trace id of a W3C `traceparent` header.
fn trace_id(headers: &http::HeaderMap) -> Option<String> {
    let id = headers.get("traceparent")?.to_str().ok()?.split('-').nth(1)?;
    (id.len() == 32 && id.bytes().all(|b| b.is_ascii_hexdigit())).then(|| id.into())
}

pub(super) fn own_answer(call: &Call, answer: Option<&Answer>) {
    let reviews = &call.lane().reviews;
    let (outcome, counter) = match answer {
        Some(Answer::Verdict(verdict)) if verdict.allowed => ("allowed", &reviews.allowed),
        Some(Answer::Verdict(_)) => ("denied", &reviews.denied),
        _ => ("passed", &reviews.passed),
    };
    counter.inc();
    if log::is_debug() {
        let first = json!({"rule": call.rule().map(|rule| &rule.name), "outcome": outcome});
        log::emit(
            Level::Debug,
            "review",
            Record::of(call).between(first, json!({"elapsedMs": elapsed_ms(call)})),
        );
    }
}

pub(super) fn fallback(call: &Call, decision: &Decision, failure: Option<&Failure>) {
    let rule = call.rule();
    let name = rule.map_or("", |rule| &rule.name);
    call.lane().reviews.fallback.inc();
    METRICS.fallbacks.with_label_values(&[name, decision.action.as_str(), decision.cause]).inc();
    if decision.budget_spent {
        METRICS.budget_refusals.with_label_values(&[name]).inc();
    }
    let record = Record::of(call);
    let unchecked =
        decision.admits() && matches!(decision.action, Taken::Allow | Taken::Remembered);
    let to_recheck = rule.filter(|rule| unchecked && rule.fallback.rechecks() && !record.dry_run);
    let last = json!({
        "allowed": decision.verdict.as_ref().map(|verdict| verdict.allowed),
        "recheck": to_recheck.map(|_| true),
        "elapsedMs": elapsed_ms(call),
        "detail": failure.map(|failure| &failure.detail),
        "reason": decision.reason,
        "hint": rule.and_then(|rule| hint(call, rule, decision)),
    });
    log::warn("fallback", record.between(headline(rule, decision), last));
    if let (Some(rule), Some(review), Some(verdict)) = (to_recheck, &call.review, &decision.verdict)
    {
        let pending = Pending::new(record, rule, &call.head, call.patience, verdict);
        call.runtime.rechecks.add(
            pending,
            review,
            &call.runtime.buffers,
            call.snapshot.config.limits,
        );
    }
}

pub(super) fn shadow(call: &Call, rule: &Rule, decision: &Decision) {
    METRICS
        .shadow_fallbacks
        .with_label_values(&[&rule.name, decision.action.as_str(), decision.cause])
        .inc();
    let last = json!({
        "allowed": decision.verdict.as_ref().map(|verdict| verdict.allowed),
        "elapsedMs": elapsed_ms(call),
        "reason": decision.reason,
        "hint": hint(call, rule, decision),
    });
    log::warn("shadow", Record::of(call).between(headline(Some(rule), decision), last));
}

pub(super) fn abandoned(call: &Call) {
    call.lane().reviews.abandoned.inc();
    let first = json!({"rule": call.rule().map(|rule| &rule.name)});
    log::warn("abandoned", Record::of(call).between(first, json!({"elapsedMs": elapsed_ms(call)})));
}

fn headline(rule: Option<&Rule>, decision: &Decision) -> Value {
    json!({"rule": rule.map(|rule| &rule.name), "action": decision.action.as_str(), "cause": decision.cause})
}

/// How to fix a `timeout` that is simply too long for the caller's.
fn hint(call: &Call, rule: &Rule, decision: &Decision) -> Option<String> {
    let usable = deadline::usable(call.patience);
    let timeout = rule
        .timeout()
        .filter(|timeout| *timeout > usable && decision.cause == Cause::CallerDeadline.as_str())?;
    Some(format!(
        "the caller's timeout of {} leaves {}, less than the rule's timeout of {}; if every call says so, \
         lower the rule's timeout to that or raise the webhook's timeoutSeconds to {}",
        Span(call.patience),
        Span(usable),
        Span(timeout),
        deadline::seconds_needed(timeout),
    ))
}

fn elapsed_ms(call: &Call) -> u64 {
    call.arrived.elapsed().as_millis() as u64
}
