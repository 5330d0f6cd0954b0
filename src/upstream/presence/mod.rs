//! Whether the webhook is there. That decides whether the proxy is ready, whether callers should
//! stay with it, and whether a failure counts as an outage.

mod local;
mod probe;
mod remote;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::json;
use tokio::sync::watch;

pub(super) use self::local::Local;
pub(super) use self::remote::Remote;
use crate::telemetry::log::{self, Level};
use crate::words::words;

words!(State {
    /// A sidecar's webhook has not been up yet.
    Starting = "starting",
    Up = "up",
    /// A sidecar's webhook fails its readiness probe.
    Unready = "unready",
    /// A sidecar's webhook refuses connections.
    Gone = "gone",
    /// Kubernetes lists no ready pod of a webhook in other pods.
    Absent = "absent",
    /// The webhook may be healthy, and this proxy cannot reach it or agree with it on TLS.
    Unreached = "unreached",
});

pub(crate) struct Presence {
    /// With the reason for it.
    state: watch::Sender<(State, String)>,
    /// The webhook has been reached at least once.
    proven: AtomicBool,
}

impl Presence {
    pub(super) fn new(state: State, proven: bool) -> Self {
        let reason = "the webhook has not accepted a connection yet";
        Self { state: watch::Sender::new((state, reason.into())), proven: proven.into() }
    }

    pub(crate) fn state(&self) -> State {
        self.state.borrow().0
    }

    pub(crate) fn reason(&self) -> String {
        self.state.borrow().1.clone()
    }

    pub(crate) fn is_proven(&self) -> bool {
        self.proven.load(Relaxed)
    }

    /// Why the proxy should not be in its Service. A sidecar whose webhook fails later stays ready:
    /// whether the pod leaves is up to the webhook's own probe.
    pub(crate) fn unready(&self) -> Option<String> {
        let (state, reason) = &*self.state.borrow();
        let is_waiting = *state == State::Starting && !self.is_proven();
        (is_waiting || *state == State::Unreached).then(|| reason.clone())
    }

    /// Whether callers' connections should be closed. The apiserver keeps using its connections
    /// even after their pod has left the Service. Without a proxy they would die with the webhook.
    pub(crate) fn sends_callers_away(&self) -> bool {
        matches!(self.state(), State::Unready | State::Gone | State::Unreached)
    }

    pub(crate) async fn until_sending_callers_away(&self) {
        let mut changes = self.state.subscribe();
        while !self.sends_callers_away() {
            let _ = changes.changed().await;
        }
    }

    fn prove(&self) {
        self.proven.store(true, Relaxed);
    }

    fn set(&self, state: State, reason: &str) {
        let is_news = |known: &mut (State, String)| {
            std::mem::replace(known, (state, reason.into())) != *known
        };
        if self.state.send_if_modified(is_news) {
            let is_usual = matches!(state, State::Starting | State::Up);
            let reason = Some(reason).filter(|reason| !reason.is_empty());
            let fields = json!({"state": state.as_str(), "reason": reason});
            log::emit(if is_usual { Level::Info } else { Level::Warn }, "webhook_state", fields);
        }
    }
}
