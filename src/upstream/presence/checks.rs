//! Dials a replica and runs its readiness probe, so that its presence stays current between calls.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::{Contact, Facts, Presence};
use crate::upstream::endpoint::Endpoint;

/// Between checks of a replica in another pod, and of a sidecar's own webhook that is not up.
const CHECK_REMOTE_EVERY: Duration = Duration::from_secs(1);

const CHECK_LOCAL_EVERY: Duration = Duration::from_millis(300);

impl Presence {
    /// Keeps it current for as long as it is polled.
    pub(in crate::upstream) async fn follow(&self, endpoint: &Endpoint) {
        loop {
            let is_settled = self.is_local && self.facts.lock().contact == Contact::Good;
            let dialed = if is_settled { None } else { endpoint.dial().await.ok() };
            let handshake = async {
                if let Some(tcp) = dialed {
                    self.note(endpoint.check_handshake(tcp).await.as_ref().copied());
                }
            };
            tokio::join!(handshake, self.run_readiness());
            let wait = match &*self.facts.lock() {
                _ if !self.is_local => CHECK_REMOTE_EVERY,
                // Less often, because the webhook logs each failed handshake.
                Facts { contact: Contact::Blocked | Contact::Open, .. } => 4 * CHECK_LOCAL_EVERY,
                Facts {
                    contact: Contact::Good,
                    restart: None,
                    readiness,
                    probed: None | Some((_, Ok(()))),
                    ..
                } => readiness.as_ref().map_or(Duration::MAX, |it| it.config.period()),
                _ => CHECK_LOCAL_EVERY,
            };
            let _ = timeout(wait, self.check_now.notified()).await;
        }
    }

    async fn run_readiness(&self) {
        let (started, readiness) = (Instant::now(), self.facts.lock().readiness.clone());
        if let Some(readiness) = readiness {
            let result = readiness.run().await.map_err(|error| error.to_string());
            let facts = &mut *self.facts.lock();
            let is_open = !matches!(facts.contact, Contact::Refused(_));
            facts.restart = match facts.restart {
                Some((at, _)) if at <= started && result.is_err() => Some((at, true)),
                Some((at, _)) if at <= started && is_open => None,
                restart => restart,
            };
            facts.has_passed |= result.is_ok();
            facts.probed = Some((started, result));
            self.changed.notify_one();
        }
        self.checked.notify_waiters();
    }
}
