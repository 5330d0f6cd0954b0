//! Holds calls to `upstream.maxInFlight`, and refuses those that cannot wait.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::{Instant, timeout_at};

use super::gate::{Capacity, Entry};
use super::{Call, Next};
use crate::policy::Cause;
use crate::upstream::Failure;

pub(super) async fn shed<T>(
    call: Arc<Call>,
    mut next: impl Next<Arc<Call>, T, Failure>,
) -> Result<T, Failure> {
    let config = &call.snapshot.config;
    let shared = config.rules.iter().any(|rule| !rule.shadow);
    let capacity = Capacity::new(config.upstream.max_in_flight.0, shared);
    let overloaded =
        |why| Failure::new(Cause::Overloaded, format!("the queue for upstream.maxInFlight {why}"));
    let _permit = match call.runtime.gate.enter(call.lane().id, capacity) {
        Entry::Now(permit) => permit,
        Entry::Never => return Err(overloaded("is full")),
        Entry::Later(turn) => {
            let queued = Instant::now();
            call.held_up.store(true, Relaxed);
            let turn = timeout_at(call.arrived + call.patience, turn).await;
            let permit = turn
                .ok()
                .and_then(Result::ok)
                .ok_or_else(|| overloaded("outlasted the caller's timeout"))?;
            // Otherwise a flood could leave a healthy webhook too little time, and call that `timeout`.
            let allowed = call
                .rule()
                .and_then(|rule| rule.deadline(call.patience))
                .map_or(call.patience, |(after, _)| after);
            call.held_up.store(queued.elapsed() > allowed / 10, Relaxed);
            permit
        }
    };
    next.call(call).await
}
