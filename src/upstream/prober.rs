//! The task that ticks each path's health, and sends the probes that it asks for.

use std::sync::Arc;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::call::Transport;
use super::callers::ProbeProof;
use super::clock::{TICK, Time, spans_stall};
use super::health::{Conditions, Order, State, Trial};
use super::path::Path;
use super::presence::Standing;
use super::probe::Probe;
use super::rank::Sign;
use super::replicas::{Assessment, List, Replica, Replicas};
use crate::telemetry::log;
use crate::telemetry::metrics::METRICS;

const LONGEST_PROOF: Time = Time::from_secs(10);

/// By how much a caller's probe may be slower than twice the path's.
const MARGIN: Time = Time::from_millis(100);

impl<T: Transport> Replicas<T> {
    /// Keeps the clock and every path's health going, for as long as it is polled.
    pub(super) async fn run_probes(&self) {
        let mut probes = FuturesUnordered::new();
        loop {
            let (now, list) = (self.clock.tick(), self.list.load_full());
            let paths = self.paths.all();
            // A path with no trial borrows a slow one. Of many, the slowest has met a busy moment.
            let mut trials =
                Vec::from_iter(paths.iter().filter_map(|path| path.state.lock().health.unloaded()));
            trials.sort_unstable();
            let slow = trials.get(trials.len() * 3 / 4).copied().unwrap_or_default();
            for path in paths {
                for (replica, probe, order) in tick(&path, &list, slow, now) {
                    probes.push(self.probe(path.clone(), replica, probe, order).left_future());
                }
                probes.extend(prove(&path, &list).map(FutureExt::right_future));
            }
            let sending = async {
                while probes.next().await.is_some() {}
                std::future::pending().await
            };
            tokio::select! {
                biased;
                () = sending => {}
                () = self.wants_probe.notified() => {}
                () = sleep(TICK) => {}
            }
        }
    }

    async fn probe(
        &self,
        path: Arc<Path>,
        replica: Arc<Replica<T>>,
        probe: Arc<Probe>,
        order: Order,
    ) {
        let sent = self.clock.now();
        let ticket = replica.queue.ticket(sent);
        let mut sending =
            std::pin::pin!(probe.send(&replica.transport, order.needs_new_connection));
        let mut called = None;
        while called.is_none() && self.clock.now() < sent + order.timeout {
            called = timeout(order.timeout / 4, &mut sending).await.ok();
        }
        let (now, called) =
            (self.clock.now(), called.map(|it| it.map_err(|it| self.paths.judge(&path, it))));
        // Whether a code 500 counts against the replica is for each rule to say.
        let sign = called.as_ref().map_or(Sign::Silence, |called| Sign::of(called, true));
        let took = called.and_then(Result::ok).map_or(now.saturating_sub(sent), |it| it.took);

        let mut state = path.state.lock();
        let is_current =
            state.probe.iter().chain(state.callers.proven()).any(|it| Arc::ptr_eq(it, &probe));
        let was_answering = state.health.state(replica.id) == State::Answering;
        // Such an answer shows life, but is no measure of the trial or of room.
        let is_untimed = sign == Sign::Verdict && spans_stall(took, sent, now);
        if is_untimed {
            state.health.hear(replica.id, now);
        }
        let result =
            Trial { sign: if is_current && !is_untimed { sign } else { Sign::Nothing }, took };
        let was_tried = state.health.trial().is_some();
        let is_prompt = state.health.probed(replica.id, sent, result, now);
        if is_prompt.is_none() && !was_tried && state.health.trial().is_some() {
            warn_of_trial(&path.name);
        }
        if sign == Sign::Verdict {
            state.note_verdict();
        }
        let has_news = state.held_until.take().is_some() || !was_answering;
        drop(state);
        let result = if is_prompt.is_some() || is_untimed { "answered" } else { "failed" };
        METRICS.probes.with_label_values(&[result]).inc();
        is_prompt.inspect(|is_prompt| replica.queue.probed(ticket, *is_prompt, now));
        if has_news {
            path.changed.notify_waiters();
        }
    }
}

/// Tries a new caller's probe, if there is one and the path is well.
fn prove<T: Transport>(
    path: &Arc<Path>,
    list: &List<T>,
) -> Option<impl Future<Output = ()> + use<T>> {
    let state = &mut *path.state.lock();
    let (probe, proof) = state.callers.probes().find(|(_, proof)| *proof == ProbeProof::Due)?;
    let replica = list.present().find(|it| state.health.state(it.id) == State::Answering)?.clone();
    let (path, probe, usual) = (path.clone(), probe.clone(), state.health.unloaded()?);
    *proof = ProbeProof::Lacking;
    Some(async move {
        let called = timeout(LONGEST_PROOF, probe.send(&replica.transport, false)).await;
        let Ok(called) = called else { return };
        let is_prompt = called.as_ref().is_ok_and(|it| it.took <= usual * 2 + MARGIN);
        if is_prompt && Sign::of(&called, true) == Sign::Verdict {
            let state = &mut *path.state.lock();
            let own = state.callers.probes().filter(|(it, _)| Arc::ptr_eq(it, &probe));
            own.for_each(|(_, proof)| *proof = ProbeProof::Given);
        }
    })
}

/// Lets time pass on one path, and returns the probes to send.
fn tick<T: Transport>(
    path: &Path,
    list: &List<T>,
    slow_trial: Time,
    now: Time,
) -> Vec<(Arc<Replica<T>>, Arc<Probe>, Order)> {
    let (state, mut orders) = (&mut *path.state.lock(), Vec::new());
    let was_answering = state.health.is_answering();
    state.health.keep(|id| list.present().any(|replica| replica.id == id), now);
    for replica in list.present() {
        let Some(probe) = state.probe.clone() else { break };
        state.health.suspect_if_silent(replica.id, now);
        let unloaded = state.health.unloaded().unwrap_or(slow_trial);
        let (worst_latency, wants_room) = replica.queue.pressure(unloaded, now);
        let is_connected = replica.transport.standing() == Standing::Present;
        let order = state.health.tick(
            replica.id,
            Conditions { is_connected, worst_latency, unloaded, wants_room },
            now,
        );
        orders.extend(order.map(|order| (replica.clone(), probe, order)));

        let is_failing = matches!(state.health.state(replica.id), State::Failing { .. });
        let fields = || json!({"address": replica.address, "path": path.name});
        if is_failing && list.replicas.len() > 1 && !state.ejected.contains(&replica.id) {
            state.ejected.push(replica.id);
            log::warn("replica_ejected", fields());
        } else if !is_failing && state.ejected.extract_if(.., |id| *id == replica.id).count() > 0 {
            log::info("replica_restored", fields());
        }
    }
    state.ejected.retain(|id| list.replicas.iter().any(|replica| replica.id == *id));
    match list.assessment(&state.health, Time::ZERO, now) {
        Assessment::Outage(_) => drop(state.outage(now)),
        _ => state.end_outage(&path.name),
    }
    if !(was_answering && state.health.is_answering()) {
        path.changed.notify_waiters();
    }
    orders
}

/// For a probe that has failed while the webhook was well. Any failure like that one is now ignored.
pub(super) fn warn_of_trial(path: &str) {
    let message = "the probe fails though the webhook is well, so an outage that looks the same would not be confirmed; set fallback.probe";
    log::warn("probe_unusable", json!({"path": path, "message": message}));
}
