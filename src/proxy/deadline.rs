//! Gives up on the webhook in time for the fallback to count.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::{Call, Next};
use crate::admission::Doubt;
use crate::policy::Cause;
use crate::upstream::{Failed, Failure};

/// A stopped call should end at its next poll. If it does not, it is abandoned after this long.
const GRACE: Duration = Duration::from_millis(50);

pub(super) struct Attempt {
    pub(super) call: Arc<Call>,
    /// When this attempt began, unless it is the first.
    pub(super) retried: Option<Instant>,
}

/// A call that is cancelled through `stop` rather than dropped, so that it can still report the
/// bytes it has read.
pub(super) struct Stoppable {
    pub(super) call: Arc<Call>,
    pub(super) stop: CancellationToken,
}

pub(super) async fn deadline<T>(
    shutdown: &CancellationToken,
    Attempt { call, retried }: Attempt,
    mut next: impl Next<Stoppable, T, Failed>,
) -> Result<T, Failed> {
    let start = retried.unwrap_or(call.arrived + call.parsing);
    let (upload, left) = (start.elapsed(), call.last_moment().saturating_duration_since(start));
    let due =
        call.deadline().map(|due| if due.0 <= left { due } else { (left, Cause::CallerDeadline) });
    let expiry = async {
        let Some((after, cause)) = due else { return std::future::pending().await };
        sleep_until(start + after).await;
        (after, cause)
    };
    let stop = CancellationToken::new();
    let mut inner = pin!(next.call(Stoppable { call, stop: stop.clone() }));
    let expired = tokio::select! {
        biased;
        called = &mut inner => return called,
        expired = expiry => Some(expired),
        () = shutdown.cancelled() => None,
    };
    stop.cancel();
    let stopped = timeout(GRACE, inner).await;
    let stopped = stopped.unwrap_or_else(|_| Err(Failure::ProxyFault.in_doubt(Doubt::ProxyFault)));
    stopped.map_err(|failed| match (&failed.failure, expired) {
        (Failure::Stopped(_) | Failure::QueueTooSlow, None) => failed.because(Failure::Shutdown),
        // `timeout` blames the webhook, which is wrong if the upload took most of the time.
        (Failure::Stopped(_), Some((after, _))) if upload > after / 2 => {
            failed.because(Failure::SlowUpload)
        }
        (&Failure::Stopped(stage), Some((after, cause))) => {
            failed.because(Failure::Deadline { after, cause, stage })
        }
        _ => failed,
    })
}

#[cfg(test)]
mod tests {
    use tokio::time::{advance, sleep};
    use tower::service_fn;

    use super::*;
    use crate::upstream::Stage;

    fn allowing(timeout: &str) -> Arc<Call> {
        Call::for_test(&format!("timeout: {timeout}, fallback: allow"))
    }

    /// The cause and the milliseconds after arrival, for a webhook that takes a minute.
    async fn expiry(
        call: Arc<Call>,
        retried: Option<Instant>,
        shutdown: bool,
    ) -> (Option<Cause>, u128) {
        let slow = service_fn(async |Stoppable { stop, .. }| {
            let answer = stop.run_until_cancelled(sleep(Duration::from_secs(60))).await;
            answer.ok_or(Failure::Stopped(Stage::Answer).in_doubt(Doubt::Denial))
        });
        let (token, arrived) = (CancellationToken::new(), call.arrived);
        if shutdown {
            token.cancel();
        }
        let failed = deadline(&token, Attempt { call, retried }, slow).await.err();
        assert!(failed.iter().all(|failed| failed.evidence.doubt() == Some(Doubt::Denial)));
        (failed.map(|failed| failed.failure.cause()), arrived.elapsed().as_millis())
    }

    #[tokio::test(start_paused = true)]
    async fn the_cause_says_whose_time_ran_out_and_what_was_read_survives() {
        assert_eq!(expiry(allowing("2s"), None, false).await, (Some(Cause::Timeout), 2000));
        assert_eq!(expiry(allowing("20s"), None, false).await, (Some(Cause::CallerDeadline), 9000));
        assert_eq!(expiry(allowing("2s"), None, true).await, (Some(Cause::Shutdown), 0));
        assert_eq!(expiry(Call::for_test("fallback: defer"), None, false).await, (None, 60_000));

        let slow_to_arrive = allowing("2s");
        advance(Duration::from_millis(1900)).await;
        assert_eq!(expiry(slow_to_arrive, None, false).await, (Some(Cause::CallerDeadline), 2000));
    }

    #[tokio::test(start_paused = true)]
    async fn a_wait_for_the_parsing_thread_is_not_taken_from_the_webhooks_time() {
        let mut call = Arc::into_inner(allowing("2s")).unwrap();
        call.parsing = Duration::from_millis(900);
        advance(call.parsing).await;
        assert_eq!(expiry(call.into(), None, false).await, (Some(Cause::Timeout), 2900));
    }

    #[tokio::test(start_paused = true)]
    async fn a_retry_gets_the_rules_timeout_again_but_not_past_the_callers() {
        for (after, expected) in [(3, (Cause::Timeout, 5000)), (8, (Cause::CallerDeadline, 9000))] {
            let call = allowing("2s");
            advance(Duration::from_secs(after)).await;
            let (cause, millis) = expiry(call, Some(Instant::now()), false).await;
            assert_eq!((cause.unwrap(), millis), expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_that_does_not_stop_is_still_answered_in_time_and_in_doubt() {
        let (call, endless) =
            (allowing("2s"), service_fn(|_| std::future::pending::<Result<(), _>>()));
        let attempt = Attempt { call: call.clone(), retried: None };
        let failed = deadline(&CancellationToken::new(), attempt, endless).await.unwrap_err();
        assert!(failed.evidence.doubt().is_some() && call.arrived.elapsed().as_millis() == 2050);
    }
}
