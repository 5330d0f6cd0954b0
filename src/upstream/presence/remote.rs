//! Tells a webhook in other pods that is down from one that this proxy cannot reach.
//!
//! To a caller, wrong DNS, a NetworkPolicy or a wrong CA look like an outage. So a failure counts as
//! one only if Kubernetes lists no ready pod, or if the proxy has completed a handshake with the
//! webhook before and its packets still arrive.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::{Presence, State};
use crate::upstream::Failure;
use crate::upstream::endpoint::Endpoint;

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// Kubernetes takes a crashed pod off its list in about 2 s. Pods that stay on it and still refuse us
/// after this long may be behind a firewall that rejects packets instead of dropping them.
const LONGEST_REFUSAL: Duration = Duration::from_secs(10);
const MAX_CHECKED: usize = 8;

pub(in crate::upstream) struct Remote {
    presence: Arc<Presence>,
    is_standby: bool,
    facts: Mutex<Facts>,
    check_now: Notify,
}

struct Facts {
    /// Whether Kubernetes lists a ready pod, or why that is not known.
    any_ready: Result<bool, String>,
    /// Why the latest check reached no pod.
    cut_off: Option<String>,
    /// Since when the ready pods have refused every connection.
    refused: Option<Instant>,
}

impl Remote {
    pub(in crate::upstream) fn new(is_standby: bool, presence: Arc<Presence>) -> Self {
        let any_ready = Err("without upstream.replicas.service its pods are not known".into());
        let remote = Self {
            presence,
            is_standby,
            facts: Mutex::new(Facts { any_ready, cut_off: None, refused: None }),
            check_now: Notify::new(),
        };
        if !is_standby && remote.presence.is_proven() {
            remote.update(|_| {});
        }
        remote
    }

    pub(in crate::upstream) fn set_pods(&self, any_ready: Result<bool, String>, moved: bool) {
        if moved || self.facts.lock().any_ready != any_ready {
            self.update(|facts| {
                facts.cut_off.take_if(|_| any_ready == Ok(false));
                facts.refused.take_if(|_| any_ready != Ok(true));
                facts.any_ready = any_ready;
            });
            self.check_now.notify_one();
        }
    }

    pub(in crate::upstream) async fn follow(&self, endpoints: impl Fn() -> Vec<Arc<Endpoint>>) {
        loop {
            let round = async {
                if self.presence.state() != State::Absent {
                    self.check(&endpoints()).await;
                }
                sleep(CHECK_EVERY).await;
            };
            tokio::select! {
                biased;
                () = self.check_now.notified() => {}
                () = round => {}
            }
        }
    }

    /// Whether `failure` may have nothing to do with the webhook's health.
    pub(in crate::upstream) fn doubts(&self, failure: &Failure) -> bool {
        match self.presence.state() {
            State::Absent => false,
            State::Up => self.may_be_ours(failure),
            _ => true,
        }
    }

    /// For a standby, no TLS error counts as an outage. Even with an expired certificate the
    /// webhook may still be serving the apiserver, through its sidecar.
    fn may_be_ours(&self, failure: &Failure) -> bool {
        failure.may_be_ours() || (self.is_standby && failure.tls_error().is_some())
    }

    async fn check(&self, endpoints: &[Arc<Endpoint>]) {
        let check_handshake =
            async |endpoint: &Endpoint| endpoint.check_handshake(endpoint.dial().await?).await;
        let mut checks = FuturesUnordered::new();
        for endpoint in endpoints.iter().take(MAX_CHECKED) {
            checks.push(check_handshake(endpoint));
        }
        let (mut failures, mut is_reached) = (Vec::new(), false);
        while let Some(checked) = checks.next().await {
            if checked.is_ok() {
                self.presence.prove();
            }
            match checked {
                Err(failure) if !self.shows_contact(&failure) => failures.push(failure.to_string()),
                checked => {
                    is_reached = true;
                    self.update(|facts| {
                        facts.cut_off = None;
                        facts.refused.take_if(|_| !checked.is_err_and(|it| it.is_refusal()));
                    });
                }
            }
        }
        if !is_reached && !failures.is_empty() {
            failures.sort();
            failures.dedup();
            self.update(|facts| facts.cut_off = Some(failures.join("; ")));
        }
    }

    /// Whether a failed check still shows that the network path to the webhook works.
    fn shows_contact(&self, failure: &Failure) -> bool {
        let mut facts = self.facts.lock();
        let is_rejected = failure.is_refusal()
            && facts.any_ready == Ok(true)
            && facts.refused.get_or_insert_with(Instant::now).elapsed() > LONGEST_REFUSAL;
        self.presence.is_proven() && !self.may_be_ours(failure) && !is_rejected
    }

    fn update(&self, change: impl FnOnce(&mut Facts)) {
        let mut facts = self.facts.lock();
        change(&mut facts);
        let untried = (!self.presence.is_proven()).then_some("no handshake has been made yet");
        let (state, reason) = match (&facts.any_ready, facts.cut_off.as_deref().or(untried)) {
            (Ok(false), _) => (State::Absent, Failure::NoReadyPod.to_string()),
            (Err(unknown), _) if self.is_standby => (State::Unreached, unknown.clone()),
            (_, None) => (State::Up, String::new()),
            (Ok(true), Some(why)) => (State::Unreached, format!("it has ready pods, but: {why}")),
            (Err(unknown), Some(why)) => (State::Unreached, format!("{why}; {unknown}")),
        };
        self.presence.set(state, &reason);
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;

    use rustls::CertificateError;

    use super::*;
    use crate::upstream::Stage;

    /// Which of these a rule may take for an outage: a refusal, a hang, an expired certificate,
    /// another CA's certificate, and dropped packets.
    fn outages(is_standby: bool, proven: bool, any_ready: Result<bool, String>) -> [bool; 5] {
        let connect =
            |kind: ErrorKind| Failure::Connect { address: "a".into(), error: kind.into() };
        let certificate = |error| {
            Failure::Handshake(std::io::Error::other(rustls::Error::InvalidCertificate(error)))
        };
        let remote = Remote::new(is_standby, Presence::new(State::Unreached, proven).into());
        remote.set_pods(any_ready, true);
        [
            connect(ErrorKind::ConnectionRefused),
            Failure::Stopped(Stage::Handshake),
            certificate(CertificateError::Expired),
            certificate(CertificateError::UnknownIssuer),
            connect(ErrorKind::TimedOut),
        ]
        .map(|failure| !remote.doubts(&failure))
    }

    #[tokio::test(start_paused = true)]
    async fn a_refusal_is_an_outage_only_until_kubernetes_should_have_noticed_it() {
        let refusal =
            Failure::Connect { address: "a".into(), error: ErrorKind::ConnectionRefused.into() };
        let remote = Remote::new(true, Presence::new(State::Unreached, true).into());
        for _ in 0..2 {
            remote.set_pods(Ok(true), false);
            assert!(remote.shows_contact(&refusal));
            sleep(LONGEST_REFUSAL + CHECK_EVERY).await;
            assert!(!remote.shows_contact(&refusal));
            remote.set_pods(Ok(false), false);
        }
    }

    #[test]
    fn an_outage_takes_no_ready_pod_or_a_webhook_that_has_been_reached() {
        let unknown = || Err("unknown".into());
        for is_standby in [false, true] {
            assert_eq!(outages(is_standby, false, Ok(false)), [true; 5]);
            assert_eq!(outages(is_standby, false, Ok(true)), [false; 5]);
            assert_eq!(outages(is_standby, false, unknown()), [false; 5]);
            assert_eq!(
                outages(is_standby, true, Ok(true)),
                [true, true, !is_standby, false, false]
            );
        }
        assert_eq!(outages(false, true, unknown()), [true, true, true, false, false]);
        assert_eq!(outages(true, true, unknown()), [false; 5]);
    }
}
