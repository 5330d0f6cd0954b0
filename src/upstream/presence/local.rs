//! Follows a sidecar's webhook, and holds reviews back from one that has restarted until it is ready.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::probe::{self, Probe};
use super::{Presence, State};
use crate::config;
use crate::telemetry::log;
use crate::upstream::Failure;
use crate::upstream::endpoint::Endpoint;

/// A probe result is reused for this long. A review also waits at most this long for a new one.
const PROBE_FRESHNESS: Duration = Duration::from_millis(100);
/// Between checks of a webhook that is not up.
const CHECK_EVERY: Duration = Duration::from_millis(300);

pub(in crate::upstream) struct Local {
    presence: Arc<Presence>,
    probe: Option<Probe>,
    facts: Mutex<Facts>,
    check_now: Notify,
    checked: Notify,
}

#[derive(Default)]
struct Facts {
    /// The webhook's port has accepted a connection since it last refused one.
    is_listening: bool,
    /// The probe has passed at least once. Until then it may be misconfigured, so its failures do
    /// not hold reviews back.
    has_passed: bool,
    probed: Option<(Instant, Result<(), probe::Error>)>,
    /// When the webhook closed the proxy's last connection. Cleared by the next check.
    disconnected: Option<Instant>,
    /// The webhook appears to have restarted since the probe last passed, so reviews are held back.
    is_held: bool,
    /// The latest handshake's error, if it means that no call from this proxy can work. Before the
    /// first successful handshake, any handshake error counts.
    mismatch: Option<String>,
}

impl Local {
    pub(in crate::upstream) fn new(config: &config::Upstream, presence: Arc<Presence>) -> Self {
        Self {
            presence,
            probe: config.readiness.as_ref().map(|probe| Probe::new(probe, config)),
            facts: Mutex::default(),
            check_now: Notify::new(),
            checked: Notify::new(),
        }
    }

    pub(in crate::upstream) async fn follow(&self, webhook: &Endpoint) {
        loop {
            let (is_first, mut handshake) = (!self.presence.is_proven(), None);
            let started = Instant::now();
            if !matches!(
                *self.facts.lock(),
                Facts { is_listening: true, disconnected: None, mismatch: None, .. }
            ) {
                match webhook.dial().await {
                    Ok(tcp) => {
                        handshake = Some(webhook.check_handshake(tcp));
                        // A new proxy is not ready until it has seen the handshake work.
                        if !is_first {
                            self.update(|facts| facts.is_listening = true);
                        }
                    }
                    Err(failure) if failure.is_refusal() => self.note_refusal(),
                    Err(_) => {}
                }
            }
            let check_handshake = async {
                let Some(handshake) = handshake else { return };
                let failure = handshake.await.err();
                let mismatch = failure.as_ref().filter(|it| is_first || it.is_mismatch());
                let mismatch = mismatch.map(|it| format!("{it}; {}", it.remedy()));
                self.update(|facts| {
                    if let Some(failure) = failure.filter(|_| is_first && !facts.is_listening) {
                        log::warn("webhook_unusable", json!({"error": failure.to_string()}));
                    }
                    facts.is_listening |= is_first;
                    facts.mismatch = mismatch;
                });
            };
            tokio::join!(check_handshake, self.run_probe(started));
            let wait = match (self.presence.state(), &self.probe) {
                (State::Up, Some(probe)) => probe.config.period(),
                (State::Up, None) => Duration::MAX,
                // Check less often, because the webhook logs each failed handshake.
                (State::Unreached, _) => 4 * CHECK_EVERY,
                _ => CHECK_EVERY,
            };
            let _ = timeout(wait, self.check_now.notified()).await;
        }
    }

    /// Whether a new connection may be made. If that is in question, the probe is run first.
    pub(in crate::upstream) async fn admit(&self) -> Result<(), Failure> {
        let is_due = match &*self.facts.lock() {
            Facts { has_passed: false, .. } => false,
            Facts { disconnected: Some(_), .. } => true,
            Facts { is_held, probed, .. } => {
                *is_held && probed.as_ref().is_none_or(|(at, _)| at.elapsed() > PROBE_FRESHNESS)
            }
        };
        if is_due {
            let checked = self.checked.notified();
            self.check_now.notify_one();
            let _ = timeout(PROBE_FRESHNESS, checked).await;
        }
        if self.facts.lock().is_held { Err(Failure::WebhookUnready) } else { Ok(()) }
    }

    /// Triggers a check. A closed connection is the only sign of a restart between two calls.
    pub(in crate::upstream) fn note_disconnected(&self) {
        self.facts.lock().disconnected = Some(Instant::now());
        self.check_now.notify_one();
    }

    pub(in crate::upstream) fn note_refusal(&self) {
        if self.facts.lock().is_listening {
            self.update(|facts| {
                (facts.is_listening, facts.is_held, facts.mismatch) =
                    (false, facts.has_passed, None)
            });
            self.check_now.notify_one();
        }
    }

    async fn run_probe(&self, started: Instant) {
        let result = OptionFuture::from(self.probe.as_ref().map(Probe::run)).await;
        self.update(|facts| {
            let was_disconnected = facts.disconnected.take_if(|at| *at <= started).is_some();
            let Some(result) = result else { return };
            facts.has_passed |= result.is_ok();
            facts.is_held = match result {
                Ok(()) => facts.is_held && !facts.is_listening,
                Err(_) => facts.is_held || (was_disconnected && facts.has_passed),
            };
            facts.probed = Some((Instant::now(), result));
        });
        self.checked.notify_waiters();
    }

    fn update(&self, change: impl FnOnce(&mut Facts)) {
        let mut facts = self.facts.lock();
        change(&mut facts);
        let has_been_up = self.presence.is_proven();
        let (state, reason) = match &facts.probed {
            _ if !facts.is_listening && has_been_up => (State::Gone, "its port is closed".into()),
            _ if !facts.is_listening => return,
            _ if facts.mismatch.is_some() => {
                (State::Unreached, facts.mismatch.clone().unwrap_or_default())
            }
            None if self.probe.is_some() => return,
            Some((_, Err(error))) => (
                if facts.has_passed && has_been_up { State::Unready } else { State::Starting },
                format!("upstream.readiness fails: {error}"),
            ),
            _ if facts.is_held => return,
            _ => (State::Up, String::new()),
        };
        if state == State::Up {
            self.presence.prove();
        }
        self.presence.set(state, &reason);
    }
}
