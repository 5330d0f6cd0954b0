//! Follows a sidecar's webhook, and holds reviews back from one that has restarted until it is ready.

use std::sync::Arc;
use std::time::Duration;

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

/// Between checks of a webhook that is not up. No webhook restarts within it, so a result this
/// recent is current. It is also the longest that a review waits for a newer one.
const MOMENT: Duration = Duration::from_millis(100);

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
    /// A probe that has never passed may be mistyped, so until it has, it holds nothing back.
    has_passed: bool,
    probed: Option<(Instant, Result<(), probe::Error>)>,
    /// The webhook may have restarted since the probe last passed.
    is_held: bool,
}

impl Local {
    pub(in crate::upstream) fn new(config: &config::Upstream, presence: Arc<Presence>) -> Self {
        Self {
            presence,
            probe: config.readiness.as_ref().map(|probe| Probe::new(probe, &config.url.host)),
            facts: Mutex::default(),
            check_now: Notify::new(),
            checked: Notify::new(),
        }
    }

    pub(in crate::upstream) async fn follow(&self, webhook: &Endpoint) {
        loop {
            let (is_first, mut handshake) = (!self.presence.is_proven(), None);
            if !self.facts.lock().is_listening {
                handshake = webhook.dial().await.ok().map(|tcp| webhook.greet(tcp));
                self.update(|facts| facts.is_listening = handshake.is_some());
            }
            let greet = async {
                if let Some(handshake) = handshake
                    && let Err(failure) = handshake.await
                    && is_first
                {
                    log::warn("webhook_unusable", json!({"error": failure.to_string()}));
                }
            };
            tokio::join!(greet, self.run_probe());
            let wait = match (self.presence.state(), &self.probe) {
                (State::Up, Some(probe)) => probe.config.period(),
                (State::Up, None) => Duration::MAX,
                _ => 3 * MOMENT,
            };
            let _ = timeout(wait, self.check_now.notified()).await;
        }
    }

    /// Whether a new connection may be made. A restart that no call has noticed still leaves no
    /// connection open, so without one the probe is run first.
    pub(in crate::upstream) async fn admit(&self, is_connected: bool) -> Result<(), Failure> {
        let is_stale = match &*self.facts.lock() {
            Facts { has_passed: false, .. } => return Ok(()),
            Facts { is_held: false, .. } if is_connected => return Ok(()),
            facts => facts.probed.as_ref().is_none_or(|(at, _)| at.elapsed() > MOMENT),
        };
        if is_stale {
            let checked = self.checked.notified();
            self.check_now.notify_one();
            let _ = timeout(MOMENT, checked).await;
        }
        let mut facts = self.facts.lock();
        // A probe that is merely slow is no sign of a restart.
        facts.is_held |=
            matches!(facts.probed, Some((_, Err(probe::Error::Status(_) | probe::Error::Call(_)))));
        if facts.is_held { Err(Failure::WebhookUnready) } else { Ok(()) }
    }

    pub(in crate::upstream) fn note_refusal(&self) {
        if self.facts.lock().is_listening {
            self.update(|facts| (facts.is_listening, facts.is_held) = (false, facts.has_passed));
            self.check_now.notify_one();
        }
    }

    async fn run_probe(&self) {
        let Some(probe) = &self.probe else { return };
        let result = probe.run().await;
        self.update(|facts| {
            facts.has_passed |= result.is_ok();
            facts.is_held &= !(result.is_ok() && facts.is_listening);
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
