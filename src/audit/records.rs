//! Events as log records.

use serde::Serialize;
use serde_json::{Value, json};

use super::{Context, Ending, Event, Rechecked};
use crate::admission::Metadata;
use crate::config::value::Span;
use crate::net::peer::{Origin, Peer};
use crate::policy::{Cause, Decision, Trigger, deadline};
use crate::telemetry::log::{self, Level};
use crate::text;

/// What identifies a review in every record about it.
#[derive(Clone, Serialize)]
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
    peer: Peer,
    #[serde(skip_serializing_if = "Option::is_none")]
    trace_id: Option<String>,
}

impl Record {
    pub(crate) fn of(&Context { review, head, peer, .. }: &Context) -> Self {
        let request = &review.request;
        let metadata = review.objects().and_then(|objects| objects.metadata().next());
        // Names are not validated until after admission, so they can be of any length.
        let short = |text: &str| text::clip(text, 512).into_owned();
        Self {
            uid: short(&request.uid),
            path: short(head.uri.path()),
            operation: short(&request.operation),
            api_group: short(&request.resource.group),
            resource: short(&request.resource.resource),
            sub_resource: short(&request.sub_resource),
            namespace: short(&request.namespace),
            name: short(&review.name().unwrap_or_default()),
            generate_name: short(&metadata.map(Metadata::generate_name).unwrap_or_default()),
            user: short(&request.user_info.username),
            dry_run: review.is_dry_run(),
            peer,
            trace_id: trace_id(&head.headers),
        }
    }

    pub(super) fn origin(&self) -> Origin {
        self.peer.on(self.path.as_str())
    }

    /// The fields of a log record: `first`, then this, then those of `last` that are set.
    fn between(&self, first: Value, last: Value) -> Value {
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

fn write_review(context: &Context, ending: &Ending) {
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
        Ending::Own(own) if log::is_debug() => {
            let first = json!({"rule": rule, "outcome": own.as_str()});
            log::emit(Level::Debug, "review", fields(first, json!({"elapsedMs": elapsed})));
        }
        Ending::Own(_) => {}
        Ending::Fallback { decision, detail, recheck } => {
            log::warn("fallback", decided(decision, detail.as_ref(), *recheck));
        }
        Ending::Shadow(decision) => log::warn("shadow", decided(decision, None, false)),
        Ending::Abandoned => {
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
