//! One review's way among the replicas: where it goes next, and when it stops waiting.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tower::retry::budget::Budget;

use super::attempt::Visit;
use super::call::{Asked, Called, Outgoing, Transport};
use super::clock::{TICK, Time};
use super::failure::{Failure, Stage};
use super::health::State;
use super::path::{Path, PathState};
use super::rank::Rank;
use super::replicas::{Assessment, List, Replica, Replicas};
use super::terms::Terms;
use crate::admission::Doubt;
use crate::policy::Cause;
use crate::telemetry::metrics::METRICS;
use crate::words::words;

/// How many replicas may see one review. It may be the review that kills them.
const MAX_DELIVERIES: usize = 3;
/// A timer can fire before the socket is read, above all after a stall. This is time for one read.
const LAST_READ: Duration = Duration::from_millis(5);
/// A stopped call should end at its next poll. If it does not, it is abandoned after this long.
const GRACE: Duration = Duration::from_millis(50);

words!(
    /// Why another replica was asked.
    Why { Unreachable = "unreachable", Failed = "failed", Slow = "slow" }
);

pub(super) struct Race<'a, T: Transport> {
    replicas: &'a Replicas<T>,
    path: &'a Path,
    terms: &'a Terms<'a>,
    /// Whether a `Retry-After` will be honoured.
    may_retry: bool,
    start: Time,
    turn: usize,
    attempts: Vec<Attempt<T>>,
    best: Option<(Rank, Called)>,
    /// The path's count of signs of life when the review began, and when its last attempt had failed.
    heard: (u64, Option<u64>),
    /// It is one of the few that are sent in an outage, to look for the recovery.
    is_scout: bool,
    has_ended: bool,
}

struct Attempt<T> {
    replica: Arc<Replica<T>>,
    start: Time,
    /// The replica was there when it began.
    is_delivered: bool,
    /// The replica was failing when it began.
    is_scouting: bool,
    is_running: bool,
}

enum Step<T> {
    Send(Arc<Replica<T>>),
    Wait(Duration),
    End(End),
}

#[derive(Clone, Copy, PartialEq)]
enum End {
    /// With the best result that there is.
    Done,
    Outage(Cause),
    Deadline(Cause),
    Shutdown,
}

/// How good a choice a replica is, best first.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Choice {
    Local,
    Well,
    Spare,
    /// Worth a try, since a refusal costs little and shows a return at once.
    NotThere,
    Failing,
}

impl<'a, T: Transport> Race<'a, T> {
    pub(super) fn new(
        replicas: &'a Replicas<T>,
        path: &'a Path,
        outgoing: &Outgoing,
        terms: &'a Terms,
        may_retry: bool,
    ) -> Self {
        let (start, list, state) =
            (replicas.clock.now(), replicas.list.load(), &mut *path.state.lock());
        // With no rule and no other replica, nothing depends on the webhook's health.
        if !terms.rules.is_empty() || list.replicas.len() > 1 {
            state.choose_probe(outgoing, terms);
        } else {
            state.probe = None;
        }
        let retry_every = terms.breaker().retry_every;
        state.health.arrive(terms.probe_timeout(), retry_every, start);
        if list.hedge_after.is_some() {
            replicas.hedges.deposit();
        }
        let mut is_scout = false;
        if let Assessment::Outage(cause) = list.assessment(&state.health, terms.timeout(), start) {
            let gap =
                retry_every + if cause == Cause::Timeout { terms.timeout() } else { Time::ZERO };
            let outage = state.outage(start);
            is_scout = start >= outage.tried_at + gap;
            outage.tried_at = if is_scout { start } else { outage.tried_at };
        }
        let (turn, heard) = (replicas.turn.fetch_add(1, Relaxed), (state.health.heard, None));
        let (attempts, best, has_ended) = (Vec::new(), None, false);
        Self {
            replicas,
            path,
            terms,
            may_retry,
            start,
            turn,
            attempts,
            best,
            heard,
            is_scout,
            has_ended,
        }
    }

    /// The first verdict ends the race. Whatever the other attempts have read by then is ranked too.
    pub(super) async fn run(mut self, outgoing: Outgoing<'_>) -> Asked {
        let (path, terms, shutdown, stop) =
            (self.path, self.terms, outgoing.stop, CancellationToken::new());
        let (outgoing, mut running) =
            (Outgoing { stop: &stop, ..outgoing }, FuturesUnordered::new());
        let mut has_read = false;
        let end = loop {
            let changed = path.changed.notified();
            let wait = match self.step() {
                Step::Send(replica) => {
                    let (index, visit) = (
                        self.attempts.len() - 1,
                        Visit::begin(self.replicas, path, &replica, terms),
                    );
                    running
                        .push(async move { (index, visit.send(&replica, outgoing, terms).await) });
                    continue;
                }
                Step::End(End::Deadline(_)) if !std::mem::replace(&mut has_read, true) => LAST_READ,
                Step::End(end) => break end,
                Step::Wait(wait) => wait.max(Duration::from_millis(1)),
            };
            tokio::select! {
                biased;
                Some((index, called)) = running.next() => self.note(index, called),
                () = shutdown.cancelled() => break End::Shutdown,
                () = changed, if !has_read => {}
                () = sleep(wait) => {}
            }
        };
        if !running.is_empty() {
            // Judged before the stop, which ends any wait for a connection.
            let is_cut_off = self.replicas.list.load().is_cut_off();
            stop.cancel();
            while let Ok(Some((index, called))) = timeout(GRACE, running.next()).await {
                self.note(
                    index,
                    called.map_err(
                        |it| if is_cut_off { it.with(Doubt::Unreached.into()) } else { it },
                    ),
                );
            }
            if !running.is_empty() {
                self.note(0, Err(Failure::ProxyFault.in_doubt(Doubt::ProxyFault)));
            }
        }
        self.conclude(end)
    }

    fn note(&mut self, attempt: usize, called: Called) {
        self.attempts[attempt].is_running = false;
        let rank = Rank::of(&called, self.terms.internal_error_is_failure());
        // Within a rank, a failure that is surely the webhook's says more than one that may be ours.
        let weight = |(rank, called): &(Rank, Called)| {
            (*rank, !called.as_ref().is_err_and(|it| it.failure.may_be_ours()))
        };
        let ended = (rank, called);
        self.best =
            Some(self.best.take().filter(|best| weight(best) > weight(&ended)).unwrap_or(ended));
    }

    fn step(&mut self) -> Step<T> {
        let (terms, rank) = (self.terms, self.best.as_ref().map(|(rank, _)| *rank));
        if rank.is_some_and(Rank::is_final) {
            return Step::End(End::Done);
        }
        let (now, list, state) =
            (self.replicas.clock.now(), self.replicas.list.load(), &mut *self.path.state.lock());
        let (waited, timeout) = (now.saturating_sub(self.start), terms.timeout());
        let assessment = list.assessment(&state.health, timeout, now);
        let outage = terms.outage_in(assessment);
        let after = terms.breaker().after;
        // A probe that has never done better may always fail so. Quick failures cost little to repeat.
        let is_sure = |cause| {
            matches!(cause, Cause::Timeout | Cause::Unavailable) || state.health.trial().is_some()
        };
        let is_at_once = outage.is_some_and(is_sure)
            && !self.is_scout
            && state.outage(now).failed_reviews >= after;

        let mut wait = timeout / 2;
        if rank.is_none_or(Rank::is_no_verdict)
            && let Some(replica) = self.next_replica(&list, state, is_at_once, now, &mut wait)
        {
            let is_delivered = replica.transport.standing().is_present();
            self.attempts.push(Attempt {
                replica: replica.clone(),
                start: now,
                is_delivered,
                is_scouting: self.is_failing(state, &replica),
                is_running: true,
            });
            return Step::Send(replica);
        }
        let running = || self.attempts.iter().filter(|attempt| attempt.is_running);
        if let Some(cause) = outage {
            let is_hopeless = |it: &Attempt<T>| is_at_once && self.is_failing(state, &it.replica);
            if waited >= timeout || running().all(is_hopeless) {
                return Step::End(End::Outage(cause));
            }
        } else if running().next().is_none() {
            // It has failed. Whether that was its own doing shows at the next verdict, or the probes.
            let Some((_, called)) = self.best.as_ref().filter(|(rank, _)| rank.is_no_verdict())
            else {
                return Step::End(End::Done);
            };
            let will_retry = self.may_retry && terms.retry_wait(called).is_some();
            let cause =
                called.as_ref().map_or_else(|it| it.failure.cause(), |_| Cause::InternalError);
            let matters = terms.confirms() && terms.acts_on(cause) && state.probe.is_some();
            if will_retry
                || !matters
                || assessment != Assessment::Answering
                || state.health.heard > *self.heard.1.get_or_insert(state.health.heard)
            {
                return Step::End(End::Done);
            }
            list.present().for_each(|replica| state.health.suspect(replica.id, now));
        }
        if let Some((cutoff, cause)) = terms.cutoff() {
            let left = cutoff.saturating_duration_since(Instant::now());
            if !terms.confirms() && waited >= timeout {
                return Step::End(End::Deadline(Cause::Timeout));
            } else if left.is_zero() {
                // `timeout` blames the webhook, which is wrong if an upload or a stall took the time.
                return Step::End(End::Deadline(if waited > timeout / 2 {
                    cause
                } else {
                    Cause::CallerDeadline
                }));
            }
            wait = wait.min(left).min(timeout.checked_sub(waited).unwrap_or(wait));
        }
        Step::Wait(wait)
    }

    /// The replica to ask now, if any. If one may be due later, `wait` is shortened to that.
    fn next_replica(
        &self,
        list: &List<T>,
        state: &PathState,
        is_at_once: bool,
        now: Time,
        wait: &mut Duration,
    ) -> Option<Arc<Replica<T>>> {
        let choice = |replica: &Replica<T>| match replica.id {
            _ if !replica.transport.standing().is_present() => Choice::NotThere,
            _ if self.is_failing(state, replica) => Choice::Failing,
            id if list.local == Some(id) => Choice::Local,
            id if list.spares.contains(&id) => Choice::Spare,
            id if list.replicas.iter().any(|it| it.id == id) => Choice::Well,
            _ => Choice::NotThere,
        };
        let is_answering =
            |replica: &Replica<T>| state.health.state(replica.id) == State::Answering;
        // A replica that has come back may never answer what it was sent while it hung.
        let attempts = || {
            let is_lost =
                |it: &Attempt<T>| it.is_scouting && it.is_running && is_answering(&it.replica);
            self.attempts.iter().filter(move |it| !is_lost(it))
        };
        let is_untried = |it: &&Arc<Replica<T>>| attempts().all(|at| at.replica.id != it.id);
        let (tail, head) = list.replicas.split_at(self.turn % list.replicas.len().max(1));
        let untried = head.iter().chain(tail).filter(is_untried);
        let Some(last) = self.attempts.last() else {
            let worth =
                |it: &&Arc<Replica<T>>| !is_at_once || it.transport.standing().is_cheap_to_try();
            return untried.filter(worth).min_by_key(|it| choice(it)).cloned();
        };
        let delivered = || self.attempts.iter().filter(|attempt| attempt.is_delivered);
        let (deliveries, is_waiting) = (delivered().count(), delivered().any(|it| it.is_running));
        let mut hopes = attempts()
            .filter(|it| it.is_running && choice(&it.replica) <= Choice::Spare)
            .peekable();
        let has_hope = hopes.peek().is_some();
        let is_worth_asking = |replica: &&Arc<Replica<T>>| match choice(replica) {
            Choice::Spare if list.replicas.iter().any(|it| choice(it) < Choice::Spare) => false,
            // A review that is waiting moves only to a replica that is known to be better.
            Choice::Local | Choice::Well | Choice::Spare => {
                deliveries < MAX_DELIVERIES && (!is_waiting || is_answering(replica))
            }
            Choice::NotThere => {
                !has_hope && (!is_at_once || replica.transport.standing().is_cheap_to_try())
            }
            Choice::Failing => deliveries == 0 && !is_at_once && !has_hope,
        };
        let next = untried.filter(is_worth_asking).min_by_key(|it| choice(it))?;
        let why = if has_hope {
            // Half of the review's time is gone and a probe is late, so it cannot wait for the outcome.
            let is_late = |it: &Attempt<T>| match state.health.state(it.replica.id) {
                State::Probing { since, .. } => now >= since + self.terms.probe_timeout() / 8,
                _ => false,
            };
            let is_pressed = now >= self.start + self.terms.time() / 2 && hopes.all(is_late);
            let hedge_in = list.hedge_after.map(|after| (last.start + after).saturating_sub(now));
            if !(is_pressed || (hedge_in == Some(Time::ZERO) && self.replicas.hedges.withdraw())) {
                *wait = hedge_in.map_or(*wait, |left| left.max(TICK).min(*wait));
                return None;
            }
            Why::Slow
        } else if !last.replica.transport.standing().is_present() {
            Why::Unreachable
        } else if last.is_running {
            Why::Slow
        } else {
            Why::Failed
        };
        METRICS.extra_attempts.with_label_values(&[why.as_str()]).inc();
        Some(next.clone())
    }

    fn is_failing(&self, state: &PathState, replica: &Replica<T>) -> bool {
        let State::Failing { cause, .. } = state.health.state(replica.id) else { return false };
        cause != Cause::InternalError || self.terms.internal_error_is_failure()
    }

    fn conclude(mut self, end: End) -> Asked {
        self.has_ended = true;
        let called = match self.best.take() {
            Some((rank, called)) if rank.is_final() => return Asked { called, is_outage: false },
            Some((_, called)) => called,
            None => Err(Failure::Stopped(Stage::Queue).unsent()),
        };
        let (now, list, state) =
            (self.replicas.clock.now(), self.replicas.list.load(), &mut *self.path.state.lock());
        let (terms, waited) = (self.terms, now.saturating_sub(self.start));
        let assessment = list.assessment(&state.health, terms.timeout(), now);
        let called = called.map_err(|failed| {
            let failed = match (&failed.failure, end) {
                (Failure::Stopped(_), End::Shutdown) => failed.because(Failure::Shutdown),
                _ if list.replicas.is_empty() && self.attempts.is_empty() => {
                    failed.because(Failure::NoReadyPod)
                }
                (Failure::Stopped(_), End::Outage(cause))
                    if waited < terms.timeout() || cause != Cause::Timeout =>
                {
                    failed.because(Failure::Outage(cause))
                }
                (&Failure::Stopped(stage), End::Outage(cause) | End::Deadline(cause)) => {
                    let after =
                        if matches!(end, End::Outage(_)) { terms.timeout() } else { terms.time() };
                    failed.because(Failure::Deadline { after, cause, stage })
                }
                _ => failed,
            };
            let is_unreached =
                list.is_cut_off() || (terms.confirms() && assessment == Assessment::Unreached);
            if is_unreached { failed.with(Doubt::Unreached.into()) } else { failed }
        });
        let cause =
            if let End::Outage(cause) = end { Some(cause) } else { terms.outage_in(assessment) };
        if let Some((cause, rule)) = cause.zip(terms.rule) {
            let outage = state.outage(now);
            outage.failed_reviews += 1;
            if outage.failed_reviews >= rule.breaker.after {
                outage.open(&rule.name, &self.path.name, cause);
            }
        }
        let failure =
            called.as_ref().map_or_else(|failed| &failed.failure, |_| &Failure::InternalError);
        if failure.is_trouble() && list.present().next().is_some() && !terms.is_recheck {
            let why = (!matches!(failure, Failure::Outage(_))).then(|| failure.to_string());
            state.note_trouble(
                why,
                assessment == Assessment::Answering && state.health.heard > self.heard.0,
            );
        }
        Asked { called, is_outage: cause.is_some() }
    }
}

impl<T: Transport> Drop for Race<'_, T> {
    /// The caller has left. If it had waited long enough, `status` is to show that.
    fn drop(&mut self) {
        if !self.has_ended && !self.terms.is_recheck && Instant::now() >= self.terms.last_moment() {
            let state = &mut *self.path.state.lock();
            let why = Some("no answer before the caller left".into());
            state.note_trouble(why, state.health.heard > self.heard.0);
        }
    }
}
