//! Spares callers the wait for a webhook that keeps failing.

use std::sync::Arc;

use super::state::{Breakers, Position};
use super::{Call, Next};
use crate::admission::{Answer, Doubt};
use crate::policy::Cause;
use crate::upstream::{Answered, Called, Failed, Failure};

pub(super) async fn breaker(
    breakers: &Breakers,
    call: Arc<Call>,
    mut next: impl Next<Arc<Call>, Answered, Failed>,
) -> Called {
    let path = call.path();
    let guarded = call.rule().and_then(|rule| Some((rule.name.as_str(), rule.breaker?)));
    let position = guarded.map_or(Position::Closed, |(rule, breaker)| {
        breakers.position(path, rule, breaker, || counts(&call))
    });
    if let Position::Open(cause) = position {
        return Err(Failure::BreakerOpen(cause).unsent());
    }
    let called = next.call(call.clone()).await;
    match (&called, guarded) {
        (Ok(Answered { answer: Some(Answer::Verdict(_)), .. }), _) => breakers.close(path),
        (Err(failed), _)
            if failed.evidence.doubt() == Some(Doubt::Unconfirmed) && counts(&call) =>
        {
            breakers.close(path)
        }
        // The probe's answer may be a denial. Close the breaker, or reviews that the webhook might
        // deny would get the fallback without being sent.
        (Err(failed), _)
            if position == Position::HalfOpen
                && failed.evidence.doubt().is_some_and(Doubt::is_about_the_answer) =>
        {
            breakers.close(path);
        }
        // Only calls made while closed count. A half-open probe can fail after a later one has
        // succeeded, and its failure is then out of date.
        (Err(failed), Some((rule, breaker)))
            if position == Position::Closed
                && failed.evidence.doubt().is_none()
                && !call.snapshot.upstream.may_be_unreached(&failed.failure)
                && counts(&call) =>
        {
            breakers.fail(path, rule, breaker, failed.failure.cause());
        }
        _ => {}
    }
    called
}

/// Dry runs, huge reviews and short deadlines cost a tenant nothing, so they must neither open
/// the breaker for others nor use up the half-open calls that would close it.
fn counts(call: &Call) -> bool {
    call.deadline().is_none_or(|(_, cause)| cause == Cause::Timeout)
        && call
            .subject(None)
            .is_some_and(|subject| subject.not_parsed.is_none() && !subject.review.is_dry_run())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tower::service_fn;

    use super::*;
    use crate::admission::Verdict;
    use crate::upstream::Stage;

    #[tokio::test(start_paused = true)]
    async fn only_real_failures_open_it_and_a_verdict_closes_it() {
        let breakers = Breakers::default();
        let reaches_the_webhook = async |review, called: fn() -> Called| {
            let call = Call::for_test_of(review, "timeout: 1s, breaker: {after: 1}");
            let called =
                breaker(&breakers, call, service_fn(move |_| async move { called() })).await;
            !matches!(called, Err(Failed { failure: Failure::BreakerOpen(_), .. }))
        };
        let hang = || Err(Failure::Stopped(Stage::Answer).unsent());
        let doubt = || Err(Failure::Stopped(Stage::Answer).in_doubt(Doubt::Denial));
        let allow = || Ok(Answered::for_test(Verdict::allow()));
        assert!(reaches_the_webhook("configmap-create-dry-run", hang).await);
        assert!(reaches_the_webhook("pod-create", doubt).await);
        assert!(reaches_the_webhook("pod-create", hang).await);
        assert!(!reaches_the_webhook("pod-create", allow).await);
        tokio::time::advance(Duration::from_secs(1)).await;
        assert!(reaches_the_webhook("pod-create", allow).await);
        assert!(reaches_the_webhook("pod-create", allow).await);

        assert!(reaches_the_webhook("pod-create", hang).await);
        tokio::time::advance(Duration::from_secs(1)).await;
        assert!(reaches_the_webhook("pod-create", doubt).await);
        assert!(reaches_the_webhook("pod-create", doubt).await, "a possible denial closes it too");
    }
}
