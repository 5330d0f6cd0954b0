//! Honours the webhook's `Retry-After` on the apiserver's behalf.
//!
//! If the header were passed on, the apiserver would retry until its own time ran out, and no rule
//! would ever apply. Each retry claims the full timeout again, and may reach another proxy, so the
//! real time left is known only during the first call.

use std::sync::Arc;

use http::header::RETRY_AFTER;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::deadline::Attempt;
use super::{Call, Next};
use crate::admission::{Answer, retry_after};
use crate::upstream::{Answered, Called, Failed, Failure};

/// As many as the apiserver makes (`client-go/rest/request.go`).
const MAX_ATTEMPTS: u32 = 11;

pub(super) async fn retry(
    shutdown: &CancellationToken,
    call: Arc<Call>,
    mut next: impl Next<Attempt, Answered, Failed>,
) -> Called {
    let mut called = next.call(Attempt { call: call.clone(), retried: None }).await;
    let mut attempts = 1;
    loop {
        let Err(mut failed) = called else { return called };
        let Some(mut reply) = failed.reply.take() else { return Err(failed) };
        let wait = retry_after(reply.status(), reply.headers());
        let in_time = wait.filter(|wait| Instant::now() + *wait < call.last_moment());
        match call.deadline() {
            // With no rule to apply in time, the retry is left to the apiserver.
            None if in_time.is_some() => {
                return Ok(Answered { reply: *reply, answer: Some(Answer::Again) });
            }
            Some(_) if wait.is_some() => drop(reply.headers_mut().remove(RETRY_AFTER)),
            _ => {}
        }
        failed.reply = Some(reply);
        let Some(wait) = in_time.filter(|_| attempts < MAX_ATTEMPTS) else { return Err(failed) };
        if shutdown.run_until_cancelled(sleep(wait)).await.is_none() {
            return Err(failed.because(Failure::Shutdown));
        }
        attempts += 1;
        let again = next.call(Attempt { call: call.clone(), retried: Some(Instant::now()) });
        called = match Box::pin(again).await {
            Err(later) => Err(later.with(failed.evidence)),
            Ok(Answered { answer: Some(Answer::Verdict(verdict)), .. })
                if verdict.is_internal_error()
                    && call.internal_error_is_failure()
                    && failed.evidence.doubt().is_some() =>
            {
                return Err(failed);
            }
            answered => answered,
        };
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use tower::service_fn;

    use super::*;
    use crate::admission::{Defect, Doubt, Verdict};
    use crate::policy::Cause;

    /// What it does at each attempt, counted from 0.
    type Webhook = fn(usize) -> Called;

    fn busy(seconds: &str) -> Failed {
        let reply = http::Response::builder().status(503).header(RETRY_AFTER, seconds);
        let reply = reply.body(Default::default()).unwrap();
        let failure = Failure::BadAnswer { status: reply.status(), defect: Defect::Status };
        Failed { reply: Some(Box::new(reply)), ..failure.unsent() }
    }

    /// What came of it, after how many attempts and seconds. The caller waits for 10.
    async fn retried(keys: &str, webhook: Webhook) -> (Called, usize, u64) {
        let (call, attempts) = (Call::for_test(keys), Arc::new(AtomicUsize::new(0)));
        let counter = attempts.clone();
        let next = service_fn(move |_| std::future::ready(webhook(counter.fetch_add(1, Relaxed))));
        let called = retry(&CancellationToken::new(), call.clone(), next).await;
        (called, attempts.load(Relaxed), call.arrived.elapsed().as_secs())
    }

    const ALLOW: &str = "timeout: 1s, fallback: allow";

    #[tokio::test(start_paused = true)]
    async fn a_retry_that_cannot_succeed_in_time_is_a_failure() {
        let cases: [(Webhook, _); 3] = [
            (|_| Err(busy("9")), (1, 0)),
            (|_| Err(busy("4")), (3, 8)),
            (|_| Err(busy("-1")), (11, 0)),
        ];
        for (webhook, expected) in cases {
            let (called, attempts, seconds) = retried(ALLOW, webhook).await;
            let failed = called.unwrap_err();
            assert_eq!(
                (failed.failure.cause(), (attempts, seconds)),
                (Cause::BadResponse, expected)
            );
            assert!(!failed.reply.unwrap().headers().contains_key(RETRY_AFTER));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_later_verdict_counts_and_an_earlier_doubt_stays() {
        let denies =
            |n| if n < 2 { Err(busy("2")) } else { Ok(Answered::for_test(Verdict::default())) };
        assert!(matches!(retried(ALLOW, denies).await, (Ok(_), 3, 4)));

        let doubt =
            |n| Err(if n == 0 { busy("1").with(Doubt::Denial.into()) } else { busy("soon") });
        assert_eq!(
            retried(ALLOW, doubt).await.0.unwrap_err().evidence.doubt(),
            Some(Doubt::Denial)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn without_a_deadline_the_apiserver_gets_the_header() {
        let (called, attempts, _) = retried("fallback: defer", |_| Err(busy("1"))).await;
        assert!(attempts == 1 && called.unwrap().reply.headers().contains_key(RETRY_AFTER));
        let (called, ..) = retried("fallback: defer", |_| Err(busy("60"))).await;
        assert!(called.unwrap_err().reply.unwrap().headers().contains_key(RETRY_AFTER));
    }
}
