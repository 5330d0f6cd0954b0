//! The proxy's own dry run, and the task that sends it whenever a path's health asks for one.

use std::sync::Arc;

use arc_swap::ArcSwap;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use http::header::CONTENT_LENGTH;
use http::request::Parts;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::callers::Proof;
use super::clock::{TICK, Time, spans_stall};
use super::health::{Conditions, Order, State, Trial};
use super::path::{Path, PathState};
use super::presence::Standing;
use super::rank::Sign;
use super::replicas::{Finding, List, Replica, Replicas, Transport};
use super::{Called, Outgoing, Terms, headers};
use crate::admission::Review;
use crate::config::Limits;
use crate::net::buffer::Buffers;
use crate::net::peer::Peer;
use crate::telemetry::log;
use crate::telemetry::metrics::METRICS;

/// A blank review is far smaller, unless a stray client has made up a huge kind.
const LARGEST_BLANK: usize = 16 << 10;

/// How often a blank is replaced because the webhook gives it no verdict.
const MAX_REPLACEMENTS: u8 = 8;

const LONGEST_PROOF: Time = Time::from_secs(10);
/// By how much a caller's probe may be slower than twice the path's.
const MARGIN: Time = Time::from_millis(100);

pub(super) struct Probe {
    review: Review,
    /// Whose review it was modelled on.
    peer: Peer,
    /// How many blanks it has come after.
    replacements: u8,
    /// That of its peer's latest call that got a verdict, since the webhook may require the apiserver's token.
    head: ArcSwap<Parts>,
    /// The operator's object. Without one, it is a blank.
    object: Option<Arc<Value>>,
    buffers: Arc<Buffers>,
    limits: Limits,
}

impl Probe {
    /// Gives the path a probe, if it has none or the rules now ask for another. The first review
    /// chooses the kind of a blank.
    pub(super) fn choose(path: &mut PathState, outgoing: &Outgoing, terms: &Terms) {
        let wanted = terms.rule.and_then(|rule| rule.fallback.probe.as_ref());
        let is_current = |probe: &Arc<Self>| match &probe.object {
            Some(object) => terms.rules.iter().any(|it| it.fallback.probe.as_ref() == Some(object)),
            None => wanted.is_none(),
        };
        let peer = terms.claim.peer;
        if let Some(probe) = path.probe.as_ref().filter(|it| is_current(it)) {
            if probe.peer != peer
                && let Some(own) = path.callers.proven().find(|it| it.peer == peer)
            {
                path.probe = Some(own.clone());
            }
        } else if let Some(probe) = Self::new(outgoing, peer, wanted, 0) {
            path.probe = Some(probe.into());
            path.callers.forget_probes();
            path.health.forget_trial();
        }
    }

    /// `outgoing` has got a verdict from `replica`. The first call may have been a stray client's, so a blank that has
    /// had none takes this one's kind. One that has had one stays, or a tenant could pick a kind that fails.
    pub(super) fn follow(path: &mut PathState, replica: u64, peer: Peer, outgoing: &Outgoing) {
        let caller = path.callers.note(peer);
        let Some(probe) = &path.probe else { return };
        let (uri, head) = (&probe.head.load().uri, outgoing.head);
        let is_other = |review: &Review| review.request.resource != probe.review.request.resource;
        if path.health.trial().is_some_and(|it| it.sign == Sign::Verdict) {
            caller.probe = caller.probe.take().or_else(|| match probe.peer == peer {
                true => Some((probe.clone(), Proof::Given)),
                false => {
                    Some((Self::new(outgoing, peer, probe.object.as_ref(), 0)?.into(), Proof::Due))
                }
            });
            caller.probe.iter().for_each(|(own, _)| own.take_headers(head));
        } else if probe.object.is_none()
            && probe.replacements < MAX_REPLACEMENTS
            && (*uri != head.uri || outgoing.review.is_some_and(is_other))
            && let Some(next) = Self::new(outgoing, peer, None, probe.replacements + 1)
            && (*uri != next.head.load().uri || is_other(&next.review))
        {
            path.probe = Some(next.into());
            path.health.repeat_trial(replica);
        } else {
            probe.take_headers(head);
        }
    }

    /// A token may have changed.
    fn take_headers(&self, head: &Parts) {
        let own = self.head.load();
        let theirs = || head.headers.iter().filter(|(name, _)| *name != CONTENT_LENGTH);
        let is_same = own.headers.len() == theirs().count()
            && theirs().all(|(name, value)| own.headers.get(name) == Some(value));
        if !is_same {
            self.head.store(headers::for_replay(head).into());
        }
    }

    async fn send<T: Transport>(&self, replica: &Replica<T>, needs_new_connection: bool) -> Called {
        let outgoing = Outgoing {
            head: &self.head.load_full(),
            body: self.review.body(),
            review: Some(&self.review),
            buffers: &self.buffers,
            limits: self.limits,
            stop: &CancellationToken::new(),
        };
        replica.transport.send(outgoing, needs_new_connection).await
    }

    fn new(
        outgoing: &Outgoing,
        peer: Peer,
        object: Option<&Arc<Value>>,
        replacements: u8,
    ) -> Option<Self> {
        let model = outgoing.review.filter(|it| outgoing.limits.oversized(it.body()).is_none())?;
        let review = match object {
            Some(object) => model.dry_run_of(object)?,
            None => model.blank_like().filter(|blank| blank.body().len() <= LARGEST_BLANK)?,
        };
        let head = ArcSwap::from_pointee(headers::for_replay(outgoing.head));
        let (object, buffers, limits) =
            (object.cloned(), outgoing.buffers.clone(), outgoing.limits);
        Some(Self { review, peer, replacements, head, object, buffers, limits })
    }
}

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
        let mut sending = std::pin::pin!(probe.send(&replica, order.needs_new_connection));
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
    let (probe, proof) = state.callers.probes().find(|(_, proof)| *proof == Proof::Due)?;
    let replica = list.present().find(|it| state.health.state(it.id) == State::Answering)?.clone();
    let (path, probe, usual) = (path.clone(), probe.clone(), state.health.unloaded()?);
    *proof = Proof::Lacking;
    Some(async move {
        let called = timeout(LONGEST_PROOF, probe.send(&replica, false)).await;
        let Ok(called) = called else { return };
        let is_prompt = called.as_ref().is_ok_and(|it| it.took <= usual * 2 + MARGIN);
        if is_prompt && Sign::of(&called, true) == Sign::Verdict {
            let state = &mut *path.state.lock();
            let own = state.callers.probes().filter(|(it, _)| Arc::ptr_eq(it, &probe));
            own.for_each(|(_, proof)| *proof = Proof::Given);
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
    match list.finding(&state.health, Time::ZERO, now) {
        Finding::Outage(_) => drop(state.outage(now)),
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
