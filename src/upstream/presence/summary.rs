//! What the replicas' presence means for the proxy itself: whether it is ready, and whether callers
//! should stay with it.

use serde_json::json;
use tokio::sync::watch;

use super::{Contact, Facts, LONGEST_REFUSAL, Standing};
use crate::telemetry::log::{self, Level};
use crate::upstream::endpoint::Endpoint;
use crate::upstream::failure::Failure;
use crate::upstream::replicas::{List, Replica};
use crate::words::words;

words!(#[derive(Default)] WebhookState {
    /// A sidecar's webhook has not been up yet.
    #[default]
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

#[derive(Default)]
pub(crate) struct Summary(watch::Sender<Found>);

#[derive(Clone, Default, PartialEq)]
struct Found {
    state: WebhookState,
    reason: String,
    /// The local replica, if it has been up. Whether its pod leaves the Service after that is for
    /// the webhook's own probe to say.
    was_up: Option<u64>,
    sends_callers_away: bool,
}

impl Summary {
    pub(crate) fn state(&self) -> WebhookState {
        self.0.borrow().state
    }

    pub(crate) fn reason(&self) -> String {
        self.0.borrow().reason.clone()
    }

    /// Why the proxy should not be in its Service.
    pub(crate) fn unready(&self) -> Option<String> {
        let Found { state, reason, was_up, .. } = &*self.0.borrow();
        let is_waiting = *state == WebhookState::Starting && was_up.is_none();
        (is_waiting || *state == WebhookState::Unreached).then(|| reason.clone())
    }

    /// Whether callers' connections should be closed. The apiserver keeps using its connections
    /// even after their pod has left the Service. Without a proxy they would die with the webhook.
    pub(crate) fn sends_callers_away(&self) -> bool {
        self.0.borrow().sends_callers_away
    }

    pub(crate) async fn until_sending_callers_away(&self) {
        let _ = self.0.subscribe().wait_for(|found| found.sends_callers_away).await;
    }

    /// `unlisted` is why the pods are not known, if they are not.
    pub(in crate::upstream) fn refresh(&self, list: &List<Endpoint>, unlisted: Option<&str>) {
        self.0.send_if_modified(|known| {
            let local = list.replicas.iter().find(|replica| list.local == Some(replica.id));
            let found = local
                .map_or_else(|| of_pods(list, unlisted, known), |it| of_sidecar(it, list, known));
            if (found.state, &found.reason) != (known.state, &known.reason) {
                let is_usual = matches!(found.state, WebhookState::Starting | WebhookState::Up);
                let reason = Some(&found.reason).filter(|reason| !reason.is_empty());
                let fields = json!({"state": found.state.as_str(), "reason": reason});
                log::emit(
                    if is_usual { Level::Info } else { Level::Warn },
                    "webhook_state",
                    fields,
                );
            }
            std::mem::replace(known, found) != *known
        });
    }
}

fn of_sidecar(local: &Replica<Endpoint>, list: &List<Endpoint>, known: &Found) -> Found {
    let has_peer = list.present().any(|replica| replica.id != local.id);
    let unreached = errors(list, |it| {
        it.id != local.id
            && it.transport.presence.standing() == Standing::Unreached
            && !list.spares.contains(&it.id)
    });
    let (was_up, facts) = (known.was_up == Some(local.id), local.transport.presence.facts.lock());
    // A webhook may listen only while it is the leader. Its pod must turn ready all the same, or the
    // old leader would never be told to go.
    let is_follower = |since: tokio::time::Instant| match &facts.probed {
        _ if was_up => true,
        Some((_, result)) => has_peer && result.is_ok(),
        None => has_peer && facts.readiness.is_none() && since.elapsed() > LONGEST_REFUSAL,
    };
    let (state, reason) = match &*facts {
        Facts { contact: Contact::Refused(_), is_reached: true, .. } => {
            (WebhookState::Gone, "its port is closed".into())
        }
        Facts { contact: Contact::Refused(since), .. } if is_follower(*since) => match has_peer {
            true => (
                WebhookState::Up,
                "this pod's webhook is not listening, so another replica answers".into(),
            ),
            false => (
                WebhookState::Starting,
                "this pod's webhook is not listening, and no other replica is".into(),
            ),
        },
        Facts { contact: Contact::Blocked, error, .. } => (WebhookState::Unreached, error.clone()),
        Facts { contact: Contact::Open, is_reached: false, error, .. } if !error.is_empty() => {
            (WebhookState::Unreached, error.clone())
        }
        Facts { is_reached: false, .. } => {
            let address = &local.address;
            (
                WebhookState::Starting,
                format!(
                    "the webhook has not accepted a connection at {address} yet; if it is running, check upstream.url"
                ),
            )
        }
        Facts { probed: Some((_, Err(error))), has_passed, .. } => (
            if *has_passed && was_up { WebhookState::Unready } else { WebhookState::Starting },
            format!("upstream.readiness fails: {error}"),
        ),
        Facts { readiness: Some(_), probed: None, .. } => {
            (WebhookState::Starting, "upstream.readiness has not passed yet".into())
        }
        _ if facts.is_held() => (known.state, known.reason.clone()),
        _ if unreached.is_empty() => (WebhookState::Up, String::new()),
        _ => (
            WebhookState::Up,
            format!(
                "this is no outage, since a replica that is out of reach may be healthy: {unreached}"
            ),
        ),
    };
    // Closing a connection can lose a call, so callers stay while another replica answers them.
    let is_passed_over = has_peer && (state == WebhookState::Gone || facts.is_held());
    let sends_callers_away = state == WebhookState::Unreached
        || (matches!(state, WebhookState::Gone | WebhookState::Unready) && !is_passed_over);
    Found {
        state,
        reason,
        was_up: (was_up || state == WebhookState::Up).then_some(local.id),
        sends_callers_away,
    }
}

fn of_pods(list: &List<Endpoint>, unlisted: Option<&str>, known: &Found) -> Found {
    let is_in_contact = |it: &std::sync::Arc<Replica<Endpoint>>| {
        !matches!(it.transport.presence.standing(), Standing::Unseen | Standing::Unreached)
    };
    let is_unchecked = |it: &std::sync::Arc<Replica<Endpoint>>| {
        it.transport.presence.facts.lock().contact == Contact::Unchecked
    };
    let is_awaited = |it: &std::sync::Arc<Replica<Endpoint>>| {
        it.transport.presence.awaits_lease()
            && list.replicas.iter().any(|replica| replica.id == it.id)
    };
    let (state, reason) = match unlisted {
        _ if list.is_empty => (WebhookState::Absent, Failure::NoReadyPod.to_string()),
        Some(why) if list.is_unknown => (WebhookState::Unreached, why.into()),
        _ if list.replicas.iter().any(is_in_contact) => (WebhookState::Up, String::new()),
        // A new pod's first handshake is a moment away, and leaving the Service would lose calls.
        _ if known.state != WebhookState::Starting && list.replicas.iter().any(is_unchecked) => {
            return known.clone();
        }
        // If the pods' nodes are lost, this proxy is about to be all that the Service has.
        _ if matches!(known.state, WebhookState::Up | WebhookState::Absent)
            && list.watched.iter().any(|(it, _)| is_awaited(it)) =>
        {
            return known.clone();
        }
        _ => {
            let why = Some(errors(list, |_| true)).filter(|why| !why.is_empty());
            let why = why.unwrap_or_else(|| "no handshake has been made yet".into());
            (
                WebhookState::Unreached,
                unlisted.map_or(format!("it has ready pods, but: {why}"), |unlisted| {
                    format!("{why}; {unlisted}")
                }),
            )
        }
    };
    Found { state, reason, was_up: None, sends_callers_away: state == WebhookState::Unreached }
}

/// Why the latest contact with each of some replicas failed.
fn errors(list: &List<Endpoint>, of: impl Fn(&Replica<Endpoint>) -> bool) -> String {
    let replicas = list.replicas.iter().filter(|replica| of(replica));
    let errors = replicas.map(|replica| replica.transport.presence.facts.lock().error.clone());
    let errors: std::collections::BTreeSet<_> = errors.filter(|error| !error.is_empty()).collect();
    Vec::from_iter(errors.into_iter().take(8)).join("; ")
}
