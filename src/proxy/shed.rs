//! Holds calls to `upstream.maxInFlight`, and refuses those that cannot wait.

use std::sync::Arc;

use tokio::time::{Instant, timeout_at};

use super::Next;
use super::deadline::Stoppable;
use super::state::{Capacity, Entry, Gate};
use crate::upstream::{Failed, Failure};

pub(super) async fn shed<T>(
    gate: &Arc<Gate>,
    attempt: Stoppable,
    mut next: impl Next<Stoppable, T, Failed>,
) -> Result<T, Failed> {
    let Stoppable { call, stop } = &attempt;
    let config = &call.snapshot.config;
    let shared = config.rules.iter().any(|rule| !rule.shadow);
    let share = call.snapshot.state(call.selection.first.map(|selected| selected.rule)).share;
    let (_permit, held_up) =
        match gate.enter(share, Capacity::new(config.upstream.max_in_flight.0, shared)) {
            Entry::Now(permit) => (permit, false),
            Entry::Never => return Err(Failure::QueueFull.unsent()),
            Entry::Later(turn) => {
                let queued = Instant::now();
                let turn =
                    stop.run_until_cancelled(timeout_at(call.arrived + call.caller_timeout, turn));
                let Some(Ok(Ok(permit))) = turn.await else {
                    return Err(Failure::QueueTooSlow.unsent());
                };
                let allowed = call.deadline().map_or(call.caller_timeout, |(after, _)| after);
                (permit, queued.elapsed() > allowed / 10)
            }
        };
    next.call(attempt).await.map_err(|failed| match failed.failure {
        // Otherwise a flood could leave a healthy webhook too little time, and call that `timeout`.
        Failure::Stopped(_) if held_up => failed.because(Failure::QueueTooSlow),
        _ => failed,
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::sleep;
    use tokio_util::sync::CancellationToken;
    use tower::service_fn;

    use super::*;
    use crate::policy::Cause;
    use crate::proxy::Call;
    use crate::upstream::Stage;

    /// Of a call with 1 s to go that never gets an answer, if every slot is taken for this long.
    async fn cause_after_waiting(millis: u64) -> Cause {
        let (gate, stop) = (Arc::<Gate>::default(), CancellationToken::new());
        let taken: Vec<_> = (0..256).map(|_| gate.enter(0, Capacity::new(256, false))).collect();
        let hang = service_fn(async |attempt: Stoppable| {
            attempt.stop.cancelled().await;
            Err::<(), _>(Failure::Stopped(Stage::Answer).unsent())
        });
        let attempt = Stoppable { call: Call::for_test("timeout: 1s"), stop: stop.clone() };
        let (called, ..) = tokio::join!(
            shed(&gate, attempt, hang),
            async { (sleep(Duration::from_millis(millis)).await, drop(taken)) },
            async { (sleep(Duration::from_secs(1)).await, stop.cancel()) },
        );
        assert_eq!(gate.load(), (0, 0));
        called.unwrap_err().failure.cause()
    }

    #[tokio::test(start_paused = true)]
    async fn time_lost_in_the_queue_is_not_blamed_on_the_webhook() {
        assert_eq!(cause_after_waiting(50).await, Cause::Timeout);
        assert_eq!(cause_after_waiting(500).await, Cause::Overloaded);
        assert_eq!(cause_after_waiting(2000).await, Cause::Overloaded);
    }
}
