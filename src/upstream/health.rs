//! The health of each replica on one path, and the only opinion of it in the program. Pure: it takes
//! classified results and the time.
//!
//! A review can vouch for a replica, and only the proxy's own probe can count against it. A review's
//! author chooses its content, size, rate and deadline, so its failure only asks for a probe.

use std::time::Duration;

use super::clock::Time;
use super::rank::Sign;
use crate::policy::Cause;

/// The least time between two probes of a replica that is in question.
const GAP: Duration = Duration::from_millis(50);
/// Probes must do nothing but fail for this long, or half of `timeout`. A webhook that fails one
/// call in three also fails one probe in three.
const FAILING_FOR: Duration = Duration::from_millis(500);
/// The most that a probe is given for being slow in its trial, or for the load on its replica.
const LONGEST_EXCUSE: Duration = Duration::from_secs(6);
/// After this long without a review, a path is no longer probed, and what was known is out of date.
const OUT_OF_DATE: Duration = Duration::from_secs(10);
/// A trial that took longer is repeated, in case it met a busy moment.
const QUICK_TRIAL: Duration = Duration::from_millis(25);

#[derive(Default)]
pub(super) struct PathHealth {
    replicas: Vec<Health>,
    /// How the probe does while the path is healthy. It counts only by doing worse.
    trial: Option<Trial>,
    next_trial: Time,
    trials: u32,
    /// The shortest `timeout` and `retryEvery` of the reviews since the path was last at rest.
    timeout: Duration,
    retry_every: Duration,
    pub(super) used_at: Time,
    /// How many signs of life there have been, from any replica.
    pub(super) heard: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Trial {
    pub(super) sign: Sign,
    pub(super) took: Duration,
}

#[derive(Default)]
struct Health {
    replica: u64,
    state: State,
    /// Reviews at the replica, or in its queue.
    waiting: usize,
    /// Since when it has had something to answer, and has not.
    quiet_since: Time,
    heard_at: Time,
    /// A review has failed since then.
    has_failed: bool,
    /// When a review last got a verdict.
    verdict_at: Option<Time>,
    /// The latest tick at which it was `Failing`.
    failing_at: Time,
    probes_out: usize,
    probed_at: Option<Time>,
    wants_trial: bool,
    /// A probe's failure, which is its trial if a review gets a verdict before any outage.
    unvouched: Option<Trial>,
    /// No probe looks for room before this.
    full_until: Time,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum State {
    #[default]
    Answering,
    /// `probed` is when the first probe went out, and `failure` how the latest one failed.
    Probing {
        since: Time,
        probed: Option<Time>,
        failure: Option<Sign>,
    },
    Failing {
        since: Time,
        cause: Cause,
    },
}

/// What is known of a replica from elsewhere.
#[derive(Clone, Copy)]
pub(super) struct Conditions {
    /// Its silence is its own, and not that of packets which may never have reached it.
    pub(super) is_connected: bool,
    /// How long the probe could take if it is healthy, given the calls that it has.
    pub(super) worst_latency: Duration,
    /// What the probe's trial took on this path, or else on a slow one of the others.
    pub(super) unloaded: Duration,
    /// Reviews wait for its limit.
    pub(super) wants_room: bool,
}

/// A probe to send.
#[derive(Clone, Copy)]
pub(super) struct Order {
    /// Pooled connections may all have died silently.
    pub(super) needs_new_connection: bool,
    pub(super) timeout: Duration,
}

impl PathHealth {
    pub(super) fn state(&self, replica: u64) -> State {
        self.find(replica).map_or(State::Answering, |health| health.state)
    }

    /// How the replica is failing, for a rule under which it may be silent for `timeout`.
    pub(super) fn fault(&self, replica: u64, timeout: Duration, now: Time) -> Option<Cause> {
        let Health { state: State::Failing { cause, .. }, quiet_since, .. } =
            *self.find(replica)?
        else {
            return None;
        };
        (cause != Cause::Timeout || now >= quiet_since + timeout).then_some(cause)
    }

    pub(super) fn is_answering(&self) -> bool {
        self.replicas.iter().all(|health| health.state == State::Answering)
    }

    pub(super) fn trial(&self) -> Option<Trial> {
        self.trial
    }

    /// How long the probe takes on a replica with nothing else to do, if that is known.
    pub(super) fn unloaded(&self) -> Option<Duration> {
        self.trial.filter(|trial| trial.sign != Sign::Silence).map(|trial| trial.took)
    }

    /// A review has come, whether or not it will be sent.
    pub(super) fn arrive(&mut self, timeout: Duration, retry_every: Duration, now: Time) {
        if self.replicas.iter().all(|it| it.waiting == 0 && it.state == State::Answering) {
            (self.timeout, self.retry_every) = (timeout, retry_every);
        }
        (self.timeout, self.retry_every) =
            (self.timeout.min(timeout), self.retry_every.min(retry_every));
        self.used_at = now;
    }

    /// A review starts to wait for `replica`.
    pub(super) fn begin(&mut self, replica: u64, now: Time) {
        let health = self.of(replica);
        if health.waiting == 0 && health.state == State::Answering {
            health.quiet_since = now;
        }
        health.waiting += 1;
    }

    /// Has the probe tried on `replica`, if that is due, and says whether it is.
    pub(super) fn try_probe(&mut self, replica: u64, now: Time) -> bool {
        let is_settled =
            self.trial.is_some_and(|it| it.sign == Sign::Verdict && it.took <= QUICK_TRIAL);
        if is_settled || now < self.next_trial || self.state(replica) != State::Answering {
            return false;
        }
        // Ever more rarely, since a probe that hangs may cost the webhook a worker.
        self.next_trial = now + Duration::from_secs(1 << self.trials.min(12));
        (self.trials, self.of(replica).wants_trial) = (self.trials + 1, true);
        true
    }

    /// The probe is another one now.
    pub(super) fn forget_trial(&mut self) {
        (self.trial, self.trials, self.next_trial) = (None, 0, Time::ZERO);
        self.replicas.iter_mut().for_each(|health| health.unvouched = None);
    }

    /// The probe is another one now, which may do better. Until it has, the old one's trial stands.
    pub(super) fn repeat_trial(&mut self, replica: u64) {
        self.of(replica).wants_trial = true;
    }

    /// A review has ended at `replica`, or has left it.
    pub(super) fn end(&mut self, replica: u64, sign: Sign, now: Time) {
        self.used_at = now;
        let health = self.of(replica);
        health.has_failed |= matches!(sign, Sign::Failure { .. });
        match sign {
            Sign::Verdict => {
                health.verdict_at = Some(now);
                let vouched = health.unvouched.take();
                self.trial =
                    self.trial.filter(|it| it.sign == Sign::Verdict).or(vouched).or(self.trial);
                self.hear(replica, now);
            }
            Sign::Life => self.hear(replica, now),
            Sign::Failure { .. } | Sign::Silence => self.suspect(replica, now),
            Sign::Nothing => {}
        }
        self.of(replica).waiting -= 1;
    }

    /// Puts `replica` in question.
    pub(super) fn suspect(&mut self, replica: u64, now: Time) {
        let health = self.of(replica);
        if health.state == State::Answering {
            health.state = State::Probing { since: now, probed: None, failure: None };
            health.quiet_since = if health.waiting == 0 { now } else { health.quiet_since };
        }
    }

    /// Once a review has waited for half of the timeout at a silent replica, each one that has been
    /// as silent is in question. Otherwise each would take a `timeout` in turn to be found hung.
    pub(super) fn suspect_if_silent(&mut self, replica: u64, now: Time) {
        let waited_for = self.replicas.iter().filter(|health| health.waiting > 0);
        let Some(quiet_since) = waited_for.map(|health| health.quiet_since).min() else { return };
        let (half, health) = (self.timeout / 2, self.of(replica));
        let quiet_since = quiet_since.max(health.heard_at);
        if !matches!(health.state, State::Failing { .. }) && now >= quiet_since + half {
            self.suspect(replica, now);
            self.of(replica).quiet_since = quiet_since;
        }
    }

    /// Forgets the opinion of each replica that is not `present`. Presence speaks for those.
    pub(super) fn keep(&mut self, present: impl Fn(u64) -> bool, now: Time) {
        let is_stale = now > self.used_at + OUT_OF_DATE;
        self.replicas.retain_mut(|health| {
            if !present(health.replica) || (is_stale && health.waiting == 0) {
                (health.state, health.quiet_since) = (State::Answering, now);
                (health.unvouched, health.wants_trial, health.has_failed) = (None, false, false);
            }
            present(health.replica) || health.waiting + health.probes_out > 0
        });
    }

    /// Lets time pass for `replica`, and says if it is to be probed now.
    pub(super) fn tick(&mut self, replica: u64, is: Conditions, now: Time) -> Option<Order> {
        let Self { trial, timeout, retry_every, .. } = *self;
        let health = self.replicas.iter_mut().find(|health| health.replica == replica)?;
        let allowed = is.worst_latency.min(LONGEST_EXCUSE).max(timeout * 2 / 5);
        let hangs_anyway = trial.is_some_and(|it| it.sign == Sign::Silence);
        if let State::Probing { probed: Some(probed), failure, .. } = health.state {
            let is_overdue = now >= (probed + allowed).max(health.quiet_since + timeout);
            let cause = match failure {
                // If no review has failed, those that wait may still be answered.
                Some(Sign::Failure { cause, asks_to_wait }) => {
                    let is_sure = health.has_failed
                        && !asks_to_wait
                        && now >= probed + FAILING_FOR.min(timeout / 2);
                    (is_sure || is_overdue).then_some(cause)
                }
                _ => (is_overdue && is.is_connected && !hangs_anyway).then_some(Cause::Timeout),
            };
            health.state = cause.map_or(health.state, |cause| State::Failing { since: now, cause });
        }
        let has_waited = |gap| health.probed_at.is_none_or(|at| now >= at + gap);
        let is_idle = health.probes_out == 0;
        let is_due = match health.state {
            State::Answering => {
                let looks_for_room =
                    is.wants_room && health.waiting > 0 && now >= health.full_until;
                health.wants_trial || (looks_for_room && is_idle && !hangs_anyway)
            }
            _ if hangs_anyway && !is_idle => false,
            // A verdict on a review that is under way would settle it for nothing.
            State::Probing { probed: None, .. } if health.waiting > 0 => {
                now >= health.quiet_since + FAILING_FOR.min(timeout) / 2 && has_waited(GAP)
            }
            State::Probing { probed: None, .. } => {
                has_waited((is.unloaded * 3).clamp(GAP, FAILING_FOR))
            }
            State::Probing { .. } => is_idle && has_waited(GAP),
            State::Failing { since, .. } => {
                (health.failing_at, health.unvouched) = (now, None);
                // Sooner while the outage is young, so that a short one is not much prolonged.
                let early = GAP.max(now.saturating_sub(since) / 4);
                // Probes must not be what keeps a slow webhook from catching up.
                let costly = (is.unloaded * 16).min(LONGEST_EXCUSE / 2);
                has_waited(if is_idle { early.min(retry_every) } else { retry_every.max(costly) })
            }
        };
        if !is_due {
            return None;
        }
        if let State::Probing { probed, .. } = &mut health.state {
            probed.get_or_insert(now);
        }
        (health.probes_out, health.probed_at, health.wants_trial) =
            (health.probes_out + 1, Some(now), false);
        let needs_new_connection = health.state != State::Answering;
        Some(Order { needs_new_connection, timeout: timeout + allowed.max(timeout) })
    }

    /// A probe has ended. If it was answered, says whether it was as prompt as in its trial.
    pub(super) fn probed(
        &mut self,
        replica: u64,
        sent: Time,
        result: Trial,
        now: Time,
    ) -> Option<bool> {
        let trial = self.trial;
        let health = self.of(replica);
        health.probes_out = health.probes_out.saturating_sub(1);
        let follows_verdict = health.verdict_at.is_some_and(|at| sent < at + FAILING_FOR);
        let is_as_in_trial = trial.is_some_and(|it| it.sign == result.sign);
        match (result.sign, &mut health.state) {
            (Sign::Verdict | Sign::Life, _) => {}
            (Sign::Failure { .. }, _) if is_as_in_trial => {}
            (Sign::Nothing, State::Probing { probed, .. }) => {
                *probed = None;
                return None;
            }
            (Sign::Nothing, _) => return None,
            // It has never done better, and a review has just shown that the webhook is well.
            (Sign::Failure { .. }, _) if trial.is_none() && follows_verdict => {
                self.trial = Some(result);
                return None;
            }
            (sign, state) => {
                match (state, sign) {
                    _ if health.heard_at > sent => {}
                    (State::Probing { failure, .. }, _) => *failure = Some(sign),
                    (State::Failing { cause, .. }, Sign::Failure { cause: latest, .. }) => {
                        *cause = latest
                    }
                    _ => {}
                }
                health.unvouched = (sent >= health.failing_at).then_some(result);
                health.full_until = now + Duration::from_secs(1);
                return None;
            }
        }
        let usual = trial.map_or(Duration::ZERO, |it| it.took);
        let is_prompt = result.took <= usual * 3 / 2 + QUICK_TRIAL;
        // Each probe of a saturated replica takes a review's place.
        health.full_until =
            if is_prompt { now } else { now + (result.took * 3).min(LONGEST_EXCUSE) };
        let is_better = match trial {
            None | Some(Trial { sign: Sign::Silence, .. }) => true,
            Some(trial) if is_as_in_trial => result.took < trial.took,
            Some(_) => result.sign == Sign::Verdict,
        };
        if is_better {
            self.trial = Some(result);
        }
        self.hear(replica, now);
        Some(is_prompt)
    }

    pub(super) fn hear(&mut self, replica: u64, now: Time) {
        self.heard += 1;
        let health = self.of(replica);
        (health.state, health.heard_at, health.quiet_since) = (State::Answering, now, now);
        health.has_failed = false;
    }

    fn find(&self, replica: u64) -> Option<&Health> {
        self.replicas.iter().find(|health| health.replica == replica)
    }

    fn of(&mut self, replica: u64) -> &mut Health {
        let index =
            self.replicas.iter().position(|it| it.replica == replica).unwrap_or_else(|| {
                self.replicas.push(Health { replica, ..Health::default() });
                self.replicas.len() - 1
            });
        &mut self.replicas[index]
    }
}
