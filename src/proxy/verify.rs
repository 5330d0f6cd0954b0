//! Counts an answer that the apiserver would refuse as a failure.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use http::StatusCode;

use super::{Call, Next};
use crate::admission::Answer;
use crate::policy::Cause;
use crate::upstream::{Failure, Reply};

pub(super) struct Judged {
    pub(super) reply: Reply,
    /// `None` if the request was no admission review. Never a failure.
    pub(super) answer: Option<Answer>,
}

pub(super) async fn verify(
    call: Arc<Call>,
    mut next: impl Next<Arc<Call>, Reply, Failure>,
) -> Result<Judged, Failure> {
    let reply = next.call(call.clone()).await?;
    let answer = call.review.as_ref().map(|review| reply.judge(review));
    let Some(Answer::Failure { why, may_deny }) = answer else {
        return Ok(Judged { reply, answer });
    };
    call.denial_seen.fetch_or(may_deny, Relaxed);
    let status = reply.head.status;
    let cause = if status == StatusCode::TOO_MANY_REQUESTS {
        Cause::Overloaded
    } else {
        Cause::BadResponse
    };
    let detail = format!("the webhook's answer (HTTP {}) is unusable: {why}", status.as_u16());
    Err(Failure { reply: Some(Box::new(reply)), ..Failure::new(cause, detail) })
}
