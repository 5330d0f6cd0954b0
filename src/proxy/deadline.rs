//! Gives up on the webhook in time for the fallback to count.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::sleep_until;

use super::{Call, Next};
use crate::config::value::Span;
use crate::policy::Cause;
use crate::upstream::Failure;

pub(super) async fn deadline<T>(
    call: Arc<Call>,
    mut next: impl Next<Arc<Call>, T, Failure>,
) -> Result<T, Failure> {
    let due = call.rule().and_then(|rule| rule.deadline(call.patience));
    let upload = call.arrived.elapsed();
    let expiry = async {
        let Some((after, cause)) = due else { return std::future::pending().await };
        sleep_until(call.arrived + after).await;
        // `timeout` blames the webhook, so the webhook must have had the time.
        if upload > after / 2 {
            Failure::new(
                Cause::CallerDeadline,
                "the caller took most of the time to send the review",
            )
        } else {
            Failure::new(cause, format!("no answer within {}", Span(after)))
        }
    };
    let failure = tokio::select! {
        biased;
        outcome = next.call(call.clone()) => return outcome,
        failure = expiry => failure,
        () = call.runtime.drain.cut.cancelled() => Failure::new(Cause::Timeout, "no answer before the proxy's shutdown"),
    };
    if call.held_up.load(Relaxed) {
        return Err(Failure::new(
            Cause::Overloaded,
            "its time went in the queue for upstream.maxInFlight",
        ));
    }
    Err(failure)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The cause and the milliseconds after arrival, for a webhook that takes a minute.
    async fn expiry(call: Arc<Call>) -> (Option<Cause>, u128) {
        let slow = tower::service_fn(async |_| {
            tokio::time::sleep(Duration::from_secs(60)).await;
            Ok(())
        });
        (
            deadline(call.clone(), slow).await.err().map(|failure| failure.cause),
            call.arrived.elapsed().as_millis(),
        )
    }

    #[tokio::test(start_paused = true)]
    async fn the_cause_says_whose_time_ran_out() {
        let rule = |timeout| {
            Call::for_test(&format!("[{{name: r, timeout: {timeout}, fallback: allow}}]"))
        };
        assert_eq!(expiry(rule("2s")).await, (Some(Cause::Timeout), 2000));
        assert_eq!(expiry(rule("20s")).await, (Some(Cause::CallerDeadline), 9000));
        assert_eq!(expiry(Call::for_test("[]")).await, (None, 60_000));

        let queued = rule("2s");
        queued.held_up.store(true, Relaxed);
        assert_eq!(expiry(queued).await, (Some(Cause::Overloaded), 2000));

        let slow_to_arrive = rule("2s");
        tokio::time::advance(Duration::from_millis(1900)).await;
        assert_eq!(expiry(slow_to_arrive).await, (Some(Cause::CallerDeadline), 2000));
    }
}
