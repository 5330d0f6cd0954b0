//! One call to one replica: its wait in the queue, and what its result says about the replica.

use std::time::Duration;

use tokio::time::{Instant, timeout, timeout_at};

use super::call::{Called, Outgoing, Transport};
use super::clock::Time;
use super::failure::{Failure, Stage};
use super::health::State;
use super::limit::CallEnd;
use super::path::Path;
use super::queue::QueueGuard;
use super::rank::Sign;
use super::replicas::{Replica, Replicas};
use super::terms::Terms;
use crate::net::buffer::Charge;
use crate::net::peer::Peer;
use crate::telemetry::metrics::METRICS;

/// About what a waiting call's connection and state take.
const WAITING_BYTES: usize = 32 << 10;
/// A rule may queue this many calls whatever the others hold.
const ALWAYS_QUEUED: usize = 32;
/// A rule may hold up to this multiple of the connections that are still free.
const MAX_HELD_PER_FREE: usize = 3;
/// The probe's first trial goes ahead of a path's reviews by up to this, or a quarter of `timeout`.
/// It then shows the webhook's unloaded latency, and the verdict that follows vouches for its result.
const HEAD_START: Duration = Duration::from_millis(250);

/// Counts a review as waiting for a replica. If it is dropped unanswered, that is silence.
pub(super) struct Visit<'a, T: Transport> {
    replicas: &'a Replicas<T>,
    path: &'a Path,
    replica: u64,
    /// For how long it is to wait for the probe's first trial.
    held_for: Option<Duration>,
    sign: Sign,
}

/// Counts a call as queued, until it is dropped.
struct Queued<'a, T> {
    replicas: &'a Replicas<T>,
    share: (u64, Peer),
    _charge: Option<Charge>,
}

impl<'a, T: Transport> Visit<'a, T> {
    pub(super) fn begin(
        replicas: &'a Replicas<T>,
        path: &'a Path,
        replica: &Replica<T>,
        terms: &Terms,
    ) -> Self {
        let (now, state) = (replicas.clock.now(), &mut *path.state.lock());
        state.health.begin(replica.id, now);
        let is_first = state.health.heard == 0 && state.health.trial().is_none();
        if state.probe.is_some()
            && state.health.try_probe(replica.id, now)
            && replica.transport.standing().is_present()
        {
            if is_first {
                state.held_until = Some(now + HEAD_START.min(terms.timeout() / 4));
            }
            replicas.wants_probe.notify_one();
        }
        let held_for = state.held_until.and_then(|until| until.checked_sub(now));
        Self { replicas, path, replica: replica.id, held_for, sign: Sign::Silence }
    }

    pub(super) async fn send(
        mut self,
        replica: &Replica<T>,
        outgoing: Outgoing<'_>,
        terms: &Terms<'_>,
    ) -> Called {
        if let Some(left) = self.held_for {
            let tried = async {
                let is_held = || self.path.state.lock().held_until.is_some();
                while let (changed, true) = (self.path.changed.notified(), is_held()) {
                    changed.await;
                }
            };
            Box::pin(outgoing.stop.run_until_cancelled(timeout(left, tried))).await;
        }
        // Paths that have had no verdict share one queue, since a stray client can make up any number.
        let is_served = self.path.state.lock().is_served;
        let path = if is_served { std::ptr::from_ref(self.path).addr() } else { 0 };
        let mut place = match self.replicas.slot(replica, path, outgoing, terms).await {
            Ok(place) => place,
            Err(failure) => {
                self.sign = Sign::Nothing;
                return Err(failure.unsent());
            }
        };
        let called = send(replica, &mut place, outgoing).await;
        let called = called.map_err(|failed| self.replicas.paths.judge(self.path, failed));
        self.sign = Sign::of(&called, terms.internal_error_is_failure());
        if let CallEnd::Verdict { unloaded, .. } = &mut place.ending {
            let state = &mut *self.path.state.lock();
            *unloaded = state.health.unloaded().unwrap_or_default();
            if self.sign == Sign::Verdict {
                state.follow_verdict(self.replica, terms.claim.peer, &outgoing);
            }
        }
        called
    }
}

impl<T: Transport> Drop for Visit<'_, T> {
    fn drop(&mut self) {
        let (now, mut state) = (self.replicas.clock.now(), self.path.state.lock());
        let (before, trial) = (state.health.state(self.replica), state.health.trial());
        state.health.end(self.replica, self.sign, now);
        if self.sign == Sign::Verdict {
            state.note_verdict();
        }
        let (after, is_new_trial) =
            (state.health.state(self.replica), state.health.trial() != trial);
        drop(state);
        if is_new_trial {
            super::prober::warn_of_trial(&self.path.name);
        }
        match after {
            _ if after == before => {}
            State::Answering => self.path.changed.notify_waiters(),
            _ => self.replicas.wants_probe.notify_one(),
        }
    }
}

/// Makes the call for which `place` holds a slot.
pub(super) async fn send<T: Transport>(
    replica: &Replica<T>,
    place: &mut QueueGuard<'_>,
    outgoing: Outgoing<'_>,
) -> Called {
    place.ending = CallEnd::Abandoned;
    let sent = Instant::now();
    let called = replica.transport.send(outgoing, false).await;
    place.ending = match &called {
        Ok(answered) => CallEnd::Verdict { took: answered.took, unloaded: Time::ZERO },
        Err(failed) if matches!(failed.failure, Failure::Stopped(_)) => CallEnd::Abandoned,
        Err(_) => CallEnd::Failed,
    };
    if called.as_ref().err().is_none_or(|failed| failed.reply.is_some()) {
        METRICS.upstream_duration.observe(sent.elapsed().as_secs_f64());
    }
    called
}

impl<T: Transport> Replicas<T> {
    /// Waits for a slot at `replica`, for as long as the caller waits.
    pub(super) async fn slot<'a>(
        &'a self,
        replica: &'a Replica<T>,
        path: usize,
        outgoing: Outgoing<'_>,
        terms: &Terms<'_>,
    ) -> Result<QueueGuard<'a>, Failure> {
        let leaves = terms.arrived + terms.caller_timeout;
        let by = terms.cutoff().map_or(leaves, |(at, _)| at);
        let mut place = replica.queue.enter(terms.claim, path, by, &self.clock);
        if place.has_slot() {
            return Ok(place);
        }
        let _queued = self.join_queue(outgoing, terms).ok_or(Failure::QueueFull)?;
        match Box::pin(
            outgoing
                .stop
                .run_until_cancelled(timeout_at(leaves + Duration::from_millis(100), place.turn())),
        )
        .await
        {
            Some(Ok(())) => Ok(place),
            Some(Err(_)) => Err(Failure::QueueTooSlow),
            None => Err(Failure::Stopped(Stage::Queue)),
        }
    }

    /// `None` if the call's rule would leave the others too few connections, or too little memory.
    fn join_queue(&self, outgoing: Outgoing, Terms { claim, .. }: &Terms) -> Option<Queued<'_, T>> {
        let queued = &mut *self.queued.lock();
        let free = claim.connections.saturating_sub(claim.ceiling + queued.values().sum::<usize>());
        let share = (claim.share, claim.peer);
        let (held, mut charge) = (queued.get(&share).copied().unwrap_or(0), None);
        if held >= ALWAYS_QUEUED {
            if claim.has_rules && held + claim.ceiling > free * MAX_HELD_PER_FREE {
                return None;
            }
            charge =
                Some(outgoing.buffers.charge(claim.peer, outgoing.limits, WAITING_BYTES).ok()?);
        }
        queued.insert(share, held + 1);
        Some(Queued { replicas: self, share, _charge: charge })
    }
}

impl<T> Drop for Queued<'_, T> {
    fn drop(&mut self) {
        self.replicas.queued.lock().retain(|share, held| {
            *held -= usize::from(*share == self.share);
            *held > 0
        });
    }
}
