//! Whether a replica is there, is held since a restart, or has never been reached. That belongs to
//! its address: it outlives a reload, and is checked at each send.
//!
//! To a caller, wrong DNS, a NetworkPolicy, a wrong CA or a mistyped port look like an outage. So a
//! replica can be absent only if the proxy has reached it before and its packets still arrive.

mod checks;
mod lost;
mod readiness;
pub(super) mod summary;
mod witness;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

pub(super) use self::readiness::Readiness;
use self::witness::Node;
use super::failure::Failure;
use crate::policy::Cause;
use crate::telemetry::log;

/// A held webhook's readiness result is reused for this long, and a new one waited for no longer.
const FRESH_FOR: Duration = Duration::from_millis(100);
/// Kubernetes takes a crashed pod off its list in about 2 s. One that stays on it and still refuses
/// us after this long may be behind a firewall that rejects packets, or may not be the leader.
const LONGEST_REFUSAL: Duration = Duration::from_secs(10);
/// Within a cluster a connection takes far less, unless its packets are dropped.
const LONGEST_DIAL: Duration = Duration::from_millis(200);

/// A proxy that cannot read a silent pod's Lease stays in its Service for no longer than this.
const LONGEST_WAIT_FOR_LEASE: Duration = Duration::from_secs(15);

pub(super) struct Presence {
    /// It is in this pod, so no network lies between.
    is_local: bool,
    facts: Mutex<Facts>,
    check_now: Notify,
    checked: Notify,
    /// Told of each change.
    changed: Arc<Notify>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Standing {
    Present,
    /// Present until now, but a connection to it is overdue.
    Dialing,
    /// It has gone, or is held since a restart.
    Absent,
    /// It has never served this proxy, and has no say in whether there is an outage.
    Unseen,
    /// It may be healthy, and this proxy cannot reach it or agree with it on TLS.
    Unreached,
}

#[derive(Default)]
pub(super) struct Facts {
    contact: Contact,
    /// Why the latest contact failed.
    error: String,
    is_reached: bool,
    /// Kubernetes lists it as ready.
    is_listed: bool,
    dialing_since: Option<Instant>,
    /// Since when no connection to it has been accepted or refused.
    silent_since: Option<Instant>,
    /// What its node's Lease has shown since then.
    node: Node,
    readiness: Option<Arc<Readiness>>,
    /// When the latest readiness probe started, and its result.
    probed: Option<(Instant, Result<(), String>)>,
    /// Until it has passed once, the probe may be misconfigured, so it holds no review back.
    has_passed: bool,
    /// The latest sign of a restart, and whether that is certain. Reviews are then held back, since
    /// some webhooks answer before they have their policies.
    restart: Option<(Instant, bool)>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Contact {
    #[default]
    Unchecked,
    Good,
    /// It accepts connections, but has not completed the latest handshake.
    Open,
    Refused(Instant),
    Blocked,
}

impl Standing {
    pub(super) fn is_present(self) -> bool {
        matches!(self, Self::Present | Self::Dialing)
    }

    /// Whether a call would most likely be refused at once.
    pub(super) fn is_cheap_to_try(self) -> bool {
        self == Self::Absent
    }
}

impl Presence {
    pub(super) fn new(is_local: bool, is_reached: bool, changed: Arc<Notify>) -> Self {
        Self {
            is_local,
            facts: Mutex::new(Facts { is_reached, ..Facts::default() }),
            check_now: Notify::new(),
            checked: Notify::new(),
            changed,
        }
    }

    pub(super) fn is_local(&self) -> bool {
        self.is_local
    }

    pub(super) fn is_reached(&self) -> bool {
        self.facts.lock().is_reached
    }

    pub(super) fn is_lost(&self) -> bool {
        self.facts.lock().node == Node::Lost
    }

    /// It has fallen silent, and its node's Lease will soon show whether the node is lost.
    fn awaits_lease(&self) -> bool {
        let facts = self.facts.lock();
        facts.node != Node::Alive
            && facts.silent_since.is_some_and(|since| since.elapsed() < LONGEST_WAIT_FOR_LEASE)
    }

    pub(super) fn configure(&self, is_listed: bool, readiness: Option<Arc<Readiness>>) {
        let facts = &mut *self.facts.lock();
        if let (Contact::Refused(since), false) = (&mut facts.contact, facts.is_listed) {
            *since = Instant::now();
        }
        facts.is_listed = is_listed;
        if facts.readiness.as_ref().map(|it| &it.config) != readiness.as_ref().map(|it| &it.config)
        {
            if readiness.is_none() {
                (facts.probed, facts.has_passed, facts.restart) = (None, false, None);
            }
            facts.readiness = readiness;
            self.check_now.notify_one();
        }
    }

    /// Has the handshake checked again, even if it was good.
    pub(super) fn check_again(&self) {
        let contact = &mut self.facts.lock().contact;
        if *contact == Contact::Good {
            *contact = Contact::Open;
        }
        self.check_now.notify_one();
    }

    pub(super) fn may_hold(&self) -> bool {
        self.is_local && self.facts.lock().restart.is_some()
    }

    pub(super) fn standing(&self) -> Standing {
        let facts = self.facts.lock();
        match facts.contact {
            Contact::Blocked => Standing::Unreached,
            Contact::Unchecked if !self.is_local && !facts.is_reached => Standing::Unreached,
            _ if !facts.is_reached => Standing::Unseen,
            Contact::Refused(since) if facts.is_listed && since.elapsed() > LONGEST_REFUSAL => {
                Standing::Unseen
            }
            Contact::Refused(_) => Standing::Absent,
            _ if facts.is_held() => Standing::Absent,
            _ if facts.dialing_since.is_some_and(|since| since.elapsed() > LONGEST_DIAL) => {
                Standing::Dialing
            }
            _ => Standing::Present,
        }
    }

    /// Whether a call may be sent. If that is in question, the readiness probe is run first.
    pub(super) async fn admit(&self) -> Result<(), Failure> {
        let Some((at, is_certain)) = self.facts.lock().restart else { return Ok(()) };
        let since = if is_certain { Instant::now() - FRESH_FOR } else { at };
        let probed = async {
            let is_due = || {
                let facts = self.facts.lock();
                facts.restart.is_some() && facts.probed.as_ref().is_none_or(|(at, _)| *at < since)
            };
            while let (checked, true) = (self.checked.notified(), is_due()) {
                self.check_now.notify_one();
                checked.await;
            }
        };
        // The probe has a timeout of its own, and a slow one must not let a review through.
        let _ = timeout(if is_certain { FRESH_FOR } else { Duration::MAX }, probed).await;
        if self.facts.lock().is_held() { Err(Failure::WebhookUnready) } else { Ok(()) }
    }

    /// A closed connection is the only sign of a restart between two calls.
    pub(super) fn note_disconnected(&self) {
        let mut facts = self.facts.lock();
        facts.restart = facts.has_passed.then(|| (Instant::now(), facts.is_held()));
        drop(facts);
        self.check_again();
    }

    pub(super) fn note_dialing(&self) {
        if !self.is_local {
            self.facts.lock().dialing_since.get_or_insert_with(Instant::now);
        }
    }

    pub(super) fn note_accepted(&self) {
        let facts = &mut *self.facts.lock();
        (facts.dialing_since, facts.silent_since, facts.node) = (None, None, Node::Unknown);
        if matches!(facts.contact, Contact::Refused(_)) {
            (facts.contact, facts.error) = (Contact::Open, String::new());
            self.changed.notify_one();
        }
    }

    /// How a new connection did: up to its first answer, or in a check up to its handshake.
    pub(super) fn note(&self, result: Result<(), &Failure>) {
        let facts = &mut *self.facts.lock();
        let contact = match (result, facts.contact) {
            (Ok(()), _) => Contact::Good,
            (Err(failure), _) if failure.cause() == Cause::Overloaded => return,
            (Err(failure), Contact::Refused(since)) if failure.is_refusal() => {
                Contact::Refused(since)
            }
            (Err(failure), _) if failure.is_refusal() => Contact::Refused(Instant::now()),
            (Err(failure), _) if failure.is_mismatch() => Contact::Blocked,
            (Err(_), _) if self.is_local => Contact::Open,
            // Even with an expired certificate, it may be serving the apiserver through its sidecar.
            (Err(failure), _)
                if failure.may_be_ours() || (facts.is_listed && failure.is_bad_certificate()) =>
            {
                Contact::Blocked
            }
            (Err(_), _) => Contact::Open,
        };
        let error = match result {
            Err(failure) if self.is_local && !failure.is_refusal() => {
                format!("{failure}; {}", failure.remedy())
            }
            result => result.err().map(Failure::to_string).unwrap_or_default(),
        };
        if matches!(contact, Contact::Refused(_)) {
            facts.restart = facts.has_passed.then(|| (Instant::now(), true));
        } else if let (Err(failure), true) =
            (result, self.is_local && !facts.is_reached && facts.error != error)
        {
            log::warn("webhook_unusable", json!({"error": failure.to_string()}));
        }
        if facts.contact == Contact::Good && contact != Contact::Good {
            self.check_now.notify_one();
        }
        if matches!(contact, Contact::Refused(_)) {
            (facts.silent_since, facts.node) = (None, Node::Unknown);
        } else if matches!(result, Err(Failure::Connect { .. })) {
            facts.silent_since.get_or_insert(facts.dialing_since.unwrap_or_else(Instant::now));
        }
        facts.is_reached |= contact == Contact::Good;
        (facts.contact, facts.error, facts.dialing_since) = (contact, error, None);
        self.changed.notify_one();
    }
}

impl Facts {
    fn is_held(&self) -> bool {
        self.restart.is_some_and(|(_, is_certain)| is_certain)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Error, ErrorKind};

    use rustls::CertificateError;

    use super::Standing::*;
    use super::*;
    use crate::upstream::Stage;

    #[tokio::test(start_paused = true)]
    async fn only_a_replica_that_has_been_reached_can_fail_and_a_refusal_counts_for_a_time() {
        let connect =
            |kind: ErrorKind| Failure::Connect { address: "a".into(), error: kind.into() };
        let certificate =
            |error| Failure::Handshake(Error::other(rustls::Error::InvalidCertificate(error)));
        for (failure, expected) in [
            (connect(ErrorKind::ConnectionRefused), [Unseen, Absent, Unseen]),
            (connect(ErrorKind::ConnectionReset), [Unseen, Absent, Unseen]),
            (Failure::Stopped(Stage::Handshake), [Unseen, Present, Present]),
            (connect(ErrorKind::TimedOut), [Unreached; 3]),
            (certificate(CertificateError::UnknownIssuer), [Unreached; 3]),
            (certificate(CertificateError::Expired), [Unreached; 3]),
        ] {
            let presence = Presence::new(false, false, Arc::default());
            presence.configure(true, None);
            let after = |result| (presence.note(result), presence.standing()).1;
            let (before, _, since) = (after(Err(&failure)), after(Ok(())), after(Err(&failure)));
            tokio::time::advance(2 * LONGEST_REFUSAL).await;
            assert_eq!([before, since, after(Err(&failure))], expected, "{failure}");
        }
    }
}
