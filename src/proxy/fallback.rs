//! Turns what became of a call into its response, and leaves the record.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, StatusCode, Version};
use http_body_util::Full;

use super::intake::Taken;
use super::verify::Judged;
use super::{Call, Next, Response, record};
use crate::admission::{Answer, Review, status_body};
use crate::policy::{Cause, Decision, Selected};
use crate::telemetry::metrics::METRICS;
use crate::upstream::{Failure, Reply, headers};

type Outcome = Result<Judged, Failure>;

pub(super) async fn fallback(
    (call, refusal): Taken,
    mut next: impl Next<Arc<Call>, Judged, Failure>,
) -> Result<Response, Infallible> {
    let mut waiting = Waiting(Some(&call));
    let outcome = match refusal {
        Some(refusal) => Err(refusal),
        None => {
            AssertUnwindSafe(next.call(call.clone())).catch_unwind().await.unwrap_or_else(|_| {
                Err(Failure::new(Cause::Unavailable, "a fault in the proxy; please report it")
                    .in_doubt("the proxy failed"))
            })
        }
    };
    waiting.0 = None;
    let Some(review) = &call.review else {
        METRICS.forwarded.inc();
        return Ok(undecided(outcome));
    };
    shadow(&call, Some(&outcome));
    let decision = match (call.selected, &outcome) {
        (Some(selected), _) => decide(&call, selected, &outcome),
        (None, Err(failure)) => Some(Decision::unmatched(failure.cause)),
        (None, Ok(_)) => None,
    };
    Ok(match decision {
        Some(decision) => decided(&call, review, decision, outcome),
        None => {
            record::own_answer(
                &call,
                outcome.as_ref().ok().and_then(|judged| judged.answer.as_ref()),
            );
            undecided(outcome)
        }
    })
}

/// What a rule makes of an outcome. `None` leaves the webhook's answer as it is.
fn decide(call: &Call, selected: Selected, outcome: &Outcome) -> Option<Decision> {
    let selected = if outcome.is_ok() { selected.for_answer() } else { selected };
    let rule = &call.snapshot.config.rules[selected.index];
    match outcome.as_ref().map(|judged| judged.answer.as_ref()) {
        Err(failure) => {
            let denied =
                call.denial_seen.load(Relaxed).then_some("the webhook's answer may be a denial");
            Some(call.case(selected, failure.doubt.or(denied))?.on_failure(failure.cause))
        }
        Ok(Some(Answer::Verdict(verdict)))
            if rule.reads_verdicts() || verdict.is_internal_error() =>
        {
            call.case(selected, None)?.on_verdict(verdict)
        }
        Ok(Some(Answer::Opaque)) => call.case(selected, None)?.on_opaque(),
        Ok(_) => None,
    }
}

/// Records what each shadow rule would have done. Without an outcome, the caller has left.
fn shadow(call: &Call, outcome: Option<&Outcome>) {
    for selected in &call.shadows {
        let rule = &call.snapshot.config.rules[selected.index];
        let expired =
            rule.deadline(call.patience).filter(|(after, _)| call.arrived.elapsed() >= *after);
        let decision = match expired {
            Some((_, cause)) => call.case(*selected, None).map(|case| case.on_failure(cause)),
            None => outcome.and_then(|outcome| decide(call, *selected, outcome)),
        };
        if let Some(decision) = decision {
            record::shadow(call, rule, &decision);
        }
    }
}

fn decided(call: &Call, review: &Review, decision: Decision, outcome: Outcome) -> Response {
    record::fallback(call, &decision, outcome.as_ref().err());
    match (&decision.verdict, outcome) {
        (Some(verdict), _) => json(StatusCode::OK, verdict.encode(review)),
        // To pass this answer on would let its patch through.
        (None, Ok(_)) if decision.cause == "patch" => {
            status(StatusCode::BAD_GATEWAY, decision.reason.unwrap_or_default())
        }
        (None, Err(Failure { reply: None, status: code, cause, detail, .. })) => {
            let reason = decision.reason.map(|reason| format!("; {reason}")).unwrap_or_default();
            status(code, &format!("no verdict from the webhook ({cause}): {detail}{reason}"))
        }
        (None, outcome) => undecided(outcome),
    }
}

/// What the caller would have got without a proxy, as near as can be.
fn undecided(outcome: Outcome) -> Response {
    let forward = |Reply { mut head, body }: Reply| {
        headers::keep_end_to_end(&mut head.headers);
        head.version = Version::HTTP_11;
        Response::from_parts(head, Full::new(body))
    };
    match outcome {
        Ok(judged) => forward(judged.reply),
        Err(Failure { reply: Some(reply), .. }) => forward(*reply),
        Err(failure) => status(
            failure.status,
            &format!("no answer from the webhook ({}): {}", failure.cause, failure.detail),
        ),
    }
}

fn status(code: StatusCode, message: &str) -> Response {
    json(code, status_body(code, &format!("failopen: {message}")))
}

fn json(status: StatusCode, body: Bytes) -> Response {
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// Notices a caller that leaves first. Under `failurePolicy: Ignore` its object may have got in.
struct Waiting<'a>(Option<&'a Call>);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if let Some(call) = self.0.filter(|call| call.review.is_some()) {
            shadow(call, None);
            record::abandoned(call);
        }
    }
}
