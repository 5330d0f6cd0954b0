//! The HTTP response for a decision, or for the lack of one.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, StatusCode, Version};
use http_body_util::Full;

use crate::admission::{Review, status_body};
use crate::net::handler::Response;
use crate::policy::{Decision, Trigger};
use crate::upstream::{Called, Failed, Failure, Reply, headers};

pub(super) fn decided(review: &Review, decision: &Decision, called: Called) -> Response {
    let reason = decision.reason.map(|reason| reason.to_string());
    match (&decision.verdict, called) {
        (Some(verdict), _) => json(StatusCode::OK, verdict.encode(review)),
        // Forwarding the webhook's answer would let its patch change protected fields.
        (None, _) if decision.trigger == Trigger::Patch => {
            status(StatusCode::BAD_GATEWAY, &reason.unwrap_or_default())
        }
        (None, Err(Failed { reply: None, failure, .. })) => {
            let reason = reason.map(|reason| format!("; {reason}")).unwrap_or_default();
            let cause = failure.cause();
            status(
                failure.status(),
                &format!("no verdict from the webhook ({cause}): {failure}{reason}"),
            )
        }
        (None, called) => undecided(called),
    }
}

/// What the caller would have got without a proxy, as near as can be.
pub(super) fn undecided(called: Called) -> Response {
    let forward = |mut reply: Reply| {
        headers::keep_end_to_end(reply.headers_mut());
        *reply.version_mut() = Version::HTTP_11;
        reply.map(Full::new)
    };
    match called {
        Ok(answered) => forward(answered.reply),
        Err(Failed { reply: Some(reply), .. }) => forward(*reply),
        Err(Failed { failure, .. }) => {
            let cause = failure.cause();
            status(failure.status(), &format!("no answer from the webhook ({cause}): {failure}"))
        }
    }
}

pub(super) fn proxy_fault() -> Response {
    status(Failure::ProxyFault.status(), &Failure::ProxyFault.to_string())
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
