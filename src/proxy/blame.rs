//! Reports a call that failed in the queue as the webhook's `timeout`, rather than `overloaded`, if
//! the webhook gave no verdict at all meanwhile.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::deadline::Attempt;
use super::state::HangDetector;
use super::{Call, Next};
use crate::admission::Doubt;
use crate::net::drain::until;
use crate::policy::Cause;
use crate::upstream::{Answered, Called, Failed, Failure};

/// How long to wait for the result of a witness (see `state/hang_detector.rs`). One that arrived just
/// before a queued call may end just after it.
const WITNESS_GRACE: Duration = Duration::from_millis(100);

pub(super) async fn blame(
    hangs: &Arc<HangDetector>,
    attempt: Attempt,
    mut next: impl Next<Attempt, Answered, Failed>,
) -> Called {
    let call = attempt.call.clone();
    match next.call(attempt).await {
        Err(failed) if !webhook_responded(&failed) => {
            if matches!(failed.failure, Failure::QueueFull | Failure::QueueTooSlow) {
                return Err(Box::pin(reconsider(hangs, &call, failed)).await);
            } else if shows_an_outage(&call, &failed) {
                hangs.note_failure(
                    call.path(),
                    call.share(),
                    failed.failure.cause() == Cause::Timeout,
                );
            }
            Err(failed)
        }
        called => {
            hangs.note_verdict(call.path());
            called
        }
    }
}

/// An answer that may be a denial, or a 429.
fn webhook_responded(failed: &Failed) -> bool {
    failed.evidence.doubt().is_some_and(Doubt::is_about_the_answer)
        || (failed.reply.is_some() && failed.failure.cause() == Cause::Overloaded)
}

/// Whether this failure shows that the calls queued behind it would have failed too. Dry runs do
/// not count, because a tenant can send them at no cost.
fn shows_an_outage(call: &Call, failed: &Failed) -> bool {
    let cause = failed.failure.cause();
    matches!(cause, Cause::Timeout | Cause::Unavailable | Cause::BadResponse)
        && call.can_witness()
        && call.rule().is_some_and(|rule| rule.fallback.covers(cause))
        && failed.evidence.doubt().is_none()
        && call.review.as_ref().is_some_and(|review| !review.is_dry_run())
        && !call.snapshot.upstream.may_be_unreached(&failed.failure)
}

async fn reconsider(hangs: &HangDetector, call: &Call, failed: Failed) -> Failed {
    // A caller's short deadline is never the webhook's fault.
    let Some((allowed, Cause::Timeout)) = call.deadline() else { return failed };
    // A call that found the queue full never waited, so look back over the last `timeout`. The path
    // may have been idle for most of that time, so only a witness that timed out, not one that
    // failed quickly, shows that the webhook was silent throughout.
    let has_waited = matches!(failed.failure, Failure::QueueTooSlow);
    let from = Instant::now().checked_sub(allowed).map_or(call.arrived, |it| it.min(call.arrived));
    let witnessed = || hangs.is_witnessed(call.path(), call.share(), from, !has_waited);
    if has_waited {
        let _ = timeout(WITNESS_GRACE, until(|| witnessed() != Some(false))).await;
    }
    if witnessed() == Some(true) { failed.because(Failure::Silence(allowed)) } else { failed }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use futures_util::future::join_all;
    use tokio::time::sleep;
    use tokio_util::sync::CancellationToken;
    use tower::{ServiceBuilder, ServiceExt, service_fn};

    use super::*;
    use crate::admission::Verdict;
    use crate::config::value::Count;
    use crate::fixtures;
    use crate::proxy::deadline::{Stoppable, deadline};
    use crate::proxy::shed::{Queue, shed};
    use crate::proxy::{Snapshot, layer};
    use crate::upstream::Stage;

    /// What a webhook does, and after how many milliseconds.
    type Webhook = (u64, fn() -> Called);

    const HANG: Webhook = (60_000, allow);

    fn allow() -> Called {
        Ok(Answered::for_test(Verdict::allow()))
    }

    /// How many calls end in each way, when one arrives at each of these milliseconds. The rule's
    /// timeout is 2 s, and there are 16 slots and 200 connections.
    async fn endings(
        webhook: Webhook,
        caller: u64,
        arrivals: impl Iterator<Item = u64>,
    ) -> BTreeMap<&'static str, usize> {
        endings_by_call(move |_| webhook, caller, arrivals).await
    }

    /// The same, for a webhook that goes by the millisecond at which a call arrived at the proxy.
    async fn endings_by_call(
        webhook: impl Fn(u128) -> Webhook + Copy + Send + Sync + 'static,
        caller: u64,
        arrivals: impl Iterator<Item = u64>,
    ) -> BTreeMap<&'static str, usize> {
        let start = Instant::now();
        let mut snapshot = Snapshot::for_test("[{name: r, timeout: 2s, fallback: allow}]");
        (snapshot.config.upstream.max_in_flight, snapshot.config.limits.connections) =
            (Count(16), Count(200));
        let (snapshot, body, hangs) =
            (Arc::new(snapshot), fixtures::body("secret-create"), Arc::<HangDetector>::default());
        let queue = Queue {
            gate: Arc::default(),
            hangs: hangs.clone(),
            buffers: Arc::default(),
            descriptors: 1 << 20,
        };
        let (gate, queue) = (queue.gate.clone(), Arc::new(queue));
        let stack = ServiceBuilder::new()
            .layer(layer!(blame, hangs.clone()))
            .layer(layer!(deadline, CancellationToken::new()))
            .layer(layer!(shed, queue.clone()))
            .service(service_fn(move |Stoppable { call, stop }| async move {
                let webhook = webhook((call.arrived - start).as_millis());
                let waited =
                    stop.run_until_cancelled(sleep(Duration::from_millis(webhook.0))).await;
                waited.map_or(Err(Failure::Stopped(Stage::Answer).unsent()), |()| webhook.1())
            }));
        let calls = arrivals.map(|at| {
            let (stack, snapshot, body) = (stack.clone(), snapshot.clone(), body.clone());
            tokio::spawn(async move {
                sleep(Duration::from_millis(at)).await;
                let head = http::Request::post("/").body(()).unwrap().into_parts().0;
                let times = (Instant::now(), Duration::from_secs(caller));
                let call = Arc::new(Call::new(snapshot, times, head, body).with_rule(None));
                let called = stack.oneshot(Attempt { call, retried: None }).await;
                assert!(times.0.elapsed() <= Duration::from_secs(2) + WITNESS_GRACE);
                called.map_or_else(|failed| failed.failure.cause().as_str(), |_| "verdict")
            })
        });
        let mut counts = BTreeMap::new();
        for ending in join_all(calls).await {
            *counts.entry(ending.unwrap()).or_default() += 1;
        }
        assert_eq!(gate.load(), (0, 0));
        counts
    }

    fn steady(gap: u64) -> impl Iterator<Item = u64> {
        (0..20_000).step_by(gap as usize)
    }

    fn bursts(gap: u64) -> impl Iterator<Item = u64> {
        (0..12).flat_map(move |burst| [burst * gap; 20])
    }

    #[tokio::test(start_paused = true)]
    async fn in_a_hang_every_call_that_can_wait_is_a_timeout() {
        assert_eq!(endings(HANG, 10, steady(20)).await, [("timeout", 1000)].into());
        for gap in (300..3000).step_by(130) {
            assert_eq!(endings(HANG, 10, bursts(gap)).await, [("timeout", 240)].into(), "{gap}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn so_is_one_that_finds_the_queue_full_once_the_hang_is_known() {
        // 400 calls arrive before the first timeout, and 150 of those get a slot or a place in the
        // queue.
        let endings = endings(HANG, 10, steady(5)).await;
        assert!((249..=251).contains(&endings["overloaded"]) && endings.len() == 2, "{endings:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn slow_failures_are_an_outage_too_unless_they_may_be_denials() {
        let resets = endings((1000, || Err(Failure::NoReadyPod.unsent())), 10, steady(20)).await;
        assert_eq!(resets.into_keys().collect::<Vec<_>>(), ["timeout", "unavailable"]);
        let doubts =
            endings((1000, || Err(Failure::NoReadyPod.in_doubt(Doubt::Denial))), 10, steady(20))
                .await;
        assert_eq!(doubts.into_keys().collect::<Vec<_>>(), ["overloaded", "unavailable"]);
    }

    #[tokio::test(start_paused = true)]
    async fn no_flood_makes_a_webhook_that_answers_time_out() {
        for latency in [300, 1000, 1500, 1790] {
            for gap in (10..3000).step_by(70) {
                let endings = endings((latency, allow), 10, bursts(gap)).await;
                assert_eq!(endings.get("timeout"), None, "{latency} {gap}");
            }
            // Only the excess is lost: the 14 slots stay in use.
            let (endings, most) =
                (endings((latency, allow), 10, steady(10)).await, 14 * 20_000 / latency);
            assert!(
                endings.len() == 2 && endings["verdict"] as u64 > most * 3 / 4,
                "{latency} {endings:?}"
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn nor_does_one_that_slows_some_answers_past_the_timeout() {
        let starved = |at| -> Webhook { (if at % 70 == 10 { 2500 } else { 1500 }, allow) };
        let flooded = endings_by_call(starved, 10, steady(10)).await;
        assert_eq!(flooded.into_keys().collect::<Vec<_>>(), ["overloaded", "verdict"]);
        // The queue of a burst is gone by the time that its slow calls run out.
        let burst = endings_by_call(starved, 10, 0..20).await;
        assert_eq!(burst.into_keys().collect::<Vec<_>>(), ["overloaded", "verdict"]);
        // With no queue, the same slow answers are the webhook's own fault.
        let calm = endings_by_call(starved, 10, steady(200)).await;
        assert_eq!(calm, [("timeout", 14), ("verdict", 86)].into());
    }

    #[tokio::test(start_paused = true)]
    async fn the_last_verdicts_before_a_hang_do_not_hide_it() {
        let webhook = |at| if at < 5000 { (200, allow as _) } else { HANG };
        let endings = endings_by_call(webhook, 10, steady(20)).await;
        assert_eq!(endings, [("timeout", 750), ("verdict", 250)].into());
        // Unless they took over half of the timeout: the hang's first calls then look like a flood's.
        let webhook = |at| if at < 5000 { (1450, allow as _) } else { HANG };
        let endings = endings_by_call(webhook, 10, steady(125)).await;
        assert_eq!(endings, [("overloaded", 3), ("timeout", 117), ("verdict", 40)].into());
    }

    #[tokio::test(start_paused = true)]
    async fn neither_a_quick_error_on_an_idle_path_nor_a_dry_run_admits_the_overflow() {
        let timeout = || Failure::Stopped(Stage::Answer);
        let cases: [(_, fn() -> Failure, _); 3] = [
            ("pod-create", timeout, Cause::Timeout),
            ("pod-create", || Failure::NoReadyPod, Cause::Overloaded),
            ("configmap-create-dry-run", timeout, Cause::Overloaded),
        ];
        for (review, failure, expected) in cases {
            let hangs = Arc::<HangDetector>::default();
            let mut call =
                Arc::into_inner(Call::for_test_of(review, "timeout: 2s, fallback: allow")).unwrap();
            drop(hangs.witness("/", call.share()));
            sleep(Duration::from_secs(5)).await;
            call.arrived = Instant::now();
            let call = Arc::new(call);
            let fail = async |failure: fn() -> Failure| {
                let next = service_fn(move |_| async move { Err(failure().unsent()) });
                blame(&hangs, Attempt { call: call.clone(), retried: None }, next)
                    .await
                    .unwrap_err()
                    .failure
                    .cause()
            };
            fail(failure).await;
            assert_eq!(fail(|| Failure::QueueFull).await, expected, "{review}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_short_deadline_is_not_the_webhooks_fault_in_a_hang_either() {
        assert_eq!(endings(HANG, 1, steady(20)).await.get("timeout"), None);
    }
}
