//! Whether one replica is worth asking.

use std::time::Duration;

use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use crate::telemetry::log;

const STRIKES_TO_EJECT: u32 = 3;
/// An ejected replica gets one live review this often.
const PROBE_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Health {
    address: String,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    last_failed: bool,
    strikes: u32,
    /// Set while ejected.
    next_probe: Option<Instant>,
}

impl Health {
    pub(super) fn new(address: &str) -> Self {
        Self { address: address.into(), state: Mutex::default() }
    }

    pub(super) fn is_ejected(&self) -> bool {
        self.state.lock().next_probe.is_some()
    }

    /// Whether its latest attempt ended without a verdict.
    pub(super) fn last_failed(&self) -> bool {
        self.state.lock().last_failed
    }

    /// Whether the replica is ejected and a probe is due. Only one caller per interval gets true.
    pub(super) fn take_probe(&self) -> bool {
        let (now, mut state) = (Instant::now(), self.state.lock());
        let due = state.next_probe.as_mut().filter(|due| **due <= now);
        due.map(|due| *due = now + PROBE_EVERY).is_some()
    }

    pub(super) fn note_verdict(&self) {
        if std::mem::take(&mut *self.state.lock()).next_probe.is_some() {
            log::info("replica_restored", json!({"address": self.address}));
        }
    }

    pub(super) fn note_failure(&self) {
        self.state.lock().last_failed = true;
    }

    /// Counts a failure towards ejection. Only for failures specific to this replica: it is
    /// unreachable, or another replica gave a verdict on the same review.
    pub(super) fn strike(&self) {
        let mut state = self.state.lock();
        state.strikes = state.strikes.saturating_add(1);
        if state.strikes == STRIKES_TO_EJECT {
            state.next_probe = Some(Instant::now() + PROBE_EVERY);
            log::warn("replica_ejected", json!({"address": self.address}));
        }
    }
}
