//! Limits concurrent calls to `upstream.maxInFlight`. The rest are queued, or refused if they
//! cannot wait.

use std::sync::Arc;

use tokio::time::{Instant, timeout_at};

use super::Next;
use super::deadline::Stoppable;
use super::state::{Capacity, Claim, Gate, HangDetector, WAITING_BYTES};
use crate::net::buffer::Buffers;
use crate::upstream::{Failed, Failure};

pub(super) struct Queue {
    pub(super) gate: Arc<Gate>,
    pub(super) hangs: Arc<HangDetector>,
    pub(super) buffers: Arc<Buffers>,
    /// The process's file descriptor limit.
    pub(super) descriptors: usize,
}

pub(super) async fn shed<T>(
    queue: &Queue,
    attempt: Stoppable,
    mut next: impl Next<Stoppable, T, Failed>,
) -> Result<T, Failed> {
    let (call, stop) = (attempt.call.clone(), &attempt.stop);
    let (config, share) = (&call.snapshot.config, call.share());
    let capacity = Capacity {
        slots: config.upstream.max_in_flight.0,
        connections: config.connection_limit(queue.descriptors),
        free_bytes: config.limits.buffer_bytes.0.saturating_sub(queue.buffers.used()),
        is_shared: config.rules.iter().any(|rule| !rule.shadow),
    };
    let witness = || call.can_witness().then(|| queue.hangs.witness(call.path(), share)).flatten();
    let mut as_witness = witness();
    // A rule's only witness (see `state/hang_detector.rs`) skips the queue. So a queued call has a
    // witness ahead of it, whose result shows whether the webhook was hung or only busy.
    let is_urgent = as_witness.as_ref().is_some_and(|witness| witness.is_alone());
    let place = queue.gate.enter(Claim { share, bytes: call.body.len(), is_urgent }, capacity);
    let mut place = place.ok_or_else(|| Failure::QueueFull.unsent())?;

    let allowed = || call.deadline().map_or(call.caller_timeout, |(after, _)| after);
    let (mut held_up, mut charge) = (false, None);
    if let Some(turn) = place.turn.take() {
        drop(as_witness);
        let waiting = queue.buffers.charge(config.limits, WAITING_BYTES);
        charge = Some(waiting.map_err(|_| Failure::QueueFull.unsent())?);
        let queued = Instant::now();
        let turn = stop.run_until_cancelled(timeout_at(call.arrived + call.caller_timeout, turn));
        let Some(Ok(Ok(()))) = Box::pin(turn).await else {
            return Err(Failure::QueueTooSlow.unsent());
        };
        held_up = queued.elapsed() > allowed() / 10;
        as_witness = if held_up { None } else { witness() };
    }
    let called = next.call(attempt).await;
    place.ran_out = matches!(called, Err(Failed { failure: Failure::Stopped(_), .. }));
    drop((as_witness, charge));
    // A flood must not provoke a `timeout` from a healthy webhook. It can leave a call too little
    // time after the queue, or slow the webhook down. Only recent verdicts show the second: those
    // from the start of the call may have been the last before a hang.
    let is_flooded =
        || place.is_in_a_flood() && queue.hangs.has_verdict_within(call.path(), allowed() / 2);
    let blames_queue = place.ran_out && (held_up || is_flooded());
    called
        .map_err(|failed| if blames_queue { failed.because(Failure::QueueTooSlow) } else { failed })
}
