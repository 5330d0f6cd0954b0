//! Spares callers the wait for a webhook that keeps failing.

use std::sync::Arc;

use serde_json::json;

use super::verify::Judged;
use super::{Call, Next};
use crate::admission::Answer;
use crate::policy::{Cause, Passage};
use crate::telemetry::log;
use crate::upstream::Failure;

pub(super) async fn breaker(
    call: Arc<Call>,
    mut next: impl Next<Arc<Call>, Judged, Failure>,
) -> Result<Judged, Failure> {
    let (runtime, path) = (call.runtime, call.path());
    let guarded = call.rule().and_then(|rule| Some((rule.name.as_str(), rule.breaker?)));
    let passage = guarded.map_or(Passage::Closed, |(rule, breaker)| {
        runtime.breakers.lock().pass(path, rule, &breaker, runtime.uptime(), || counts(&call))
    });
    if let Passage::Open(cause) = passage {
        return Err(Failure::new(cause, "the rule's breaker is open"));
    }
    let outcome = next.call(call.clone()).await;
    match (&outcome, guarded) {
        (Ok(Judged { answer: Some(Answer::Verdict(_)), .. }), _) => runtime.note_verdict(path),
        // A trial that fails after a later one has succeeded says nothing of the present.
        (Err(failure), Some((rule, breaker)))
            if passage == Passage::Closed && failure.doubt.is_none() && counts(&call) =>
        {
            let opened =
                runtime.breakers.lock().fail(path, rule, &breaker, failure.cause, runtime.uptime());
            if opened {
                log::warn(
                    "breaker_opened",
                    json!({"rule": rule, "path": path, "cause": failure.cause.as_str()}),
                );
            }
        }
        _ => {}
    }
    outcome
}

/// Dry runs, huge reviews and short deadlines cost a tenant nothing, so they must neither open
/// the way for others nor use up the trials that would close it.
fn counts(call: &Call) -> bool {
    let deadline = call.rule().and_then(|rule| rule.deadline(call.patience));
    deadline.is_none_or(|(_, cause)| cause == Cause::Timeout)
        && !call.is_oversized()
        && call.review.as_ref().is_some_and(|review| !review.is_dry_run())
}
