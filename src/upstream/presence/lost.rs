//! Takes a pod out of its Service when its node is lost, and puts it back when the node returns.
//!
//! Kubernetes takes most of a minute to notice, and until then the apiserver calls the lost pod. It
//! takes two witnesses to act sooner: the pod answers no packet, and its node's Lease is overdue.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::witness::{Node, Witness};
use super::{Contact, Presence};
use crate::cluster::marks::{Marker, Unread};
use crate::cluster::pods::PodOnNode;
use crate::cluster::{ApiError, EventWriter, Unwritten};
use crate::telemetry::log;
use crate::telemetry::metrics::METRICS;

const EVERY: Duration = Duration::from_millis(500);
/// An API that takes longer over a read may be holding up the Lease's renewal too.
const PROMPT: Duration = Duration::from_secs(1);
/// For one attempt at the mark. It may pass through the webhook, and so be sent to a lost pod.
const LONGEST_ATTEMPT: Duration = Duration::from_secs(5);

impl Presence {
    /// For as long as it is polled. `relist` is called when the pod is lost, or is back.
    pub(in crate::upstream) async fn watch_node(&self, pod: PodOnNode, relist: &impl Fn()) {
        let Ok(marker) = Marker::connect().await else { return };
        tokio::join!(self.ask_the_lease(&marker, &pod, relist), self.keep_the_mark(&marker, &pod));
    }

    async fn ask_the_lease(&self, marker: &Marker, pod: &PodOnNode, relist: &impl Fn()) {
        let (mut spell, mut witness, mut was_lost) = (None, Witness::default(), false);
        loop {
            let (silent_since, known) = {
                let facts = self.facts.lock();
                (facts.silent_since, facts.node)
            };
            if std::mem::replace(&mut spell, silent_since) != silent_since {
                witness = Witness::default();
            }
            if known != Node::Alive
                && let Some(since) = silent_since
            {
                let node = match timeout(PROMPT, marker.lease(&pod.node)).await {
                    Ok(Err(Unread::ForGood(error))) => {
                        log::warn(
                            "mark_failed",
                            json!({"name": pod.name, "node": pod.node, "error": error}),
                        );
                        Node::Alive
                    }
                    read => witness.see(read.ok().and_then(Result::ok), since.elapsed()),
                };
                let mut facts = self.facts.lock();
                if facts.silent_since == silent_since {
                    facts.node = node;
                }
            }
            if std::mem::replace(&mut was_lost, self.is_lost()) != was_lost {
                relist();
            }
            sleep(EVERY).await;
        }
    }

    async fn keep_the_mark(&self, marker: &Marker, pod: &PodOnNode) {
        // Another proxy may have set it, or this one before a restart.
        let (mut may_be_marked, mut was_listed, mut failures) = (false, true, 0u64);
        let (mut attempts, mut events) = (FuturesUnordered::new(), FuturesUnordered::new());
        let mut pace = tokio::time::interval(EVERY);
        pace.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let ended = tokio::select! {
                _ = pace.tick() => None,
                Some(ended) = attempts.next() => Some(ended),
                Some(()) = events.next() => continue,
            };
            let (is_listed, is_lost, is_back) = {
                let facts = self.facts.lock();
                let answers = facts.silent_since.is_none() && facts.contact != Contact::Unchecked;
                (facts.is_listed, facts.node == Node::Lost, answers || facts.node == Node::Alive)
            };
            may_be_marked |= std::mem::replace(&mut was_listed, is_listed) && !is_listed;
            match ended {
                None if (is_lost && is_listed) || (is_back && may_be_marked) => {
                    attempts.push(async move {
                        (is_lost, timeout(LONGEST_ATTEMPT, marker.set(pod, is_lost)).await)
                    });
                }
                None => {}
                Some((is_set, Ok(Ok(uid)))) => {
                    may_be_marked = is_set;
                    attempts.clear();
                    let event = uid.map(|uid| record(pod, uid, is_set));
                    if events.len() < 4 {
                        events.extend(event);
                    }
                }
                Some((_, failed)) => {
                    failures += 1;
                    let error = failed
                        .ok()
                        .and_then(Result::err)
                        .unwrap_or(ApiError::Unanswered("no answer".into()));
                    // With no right to read the pod, no mark of ours can be on it.
                    may_be_marked &= is_lost || !error.lacks_right_to("get");
                    if failures.is_power_of_two() && (is_lost || may_be_marked) {
                        log::warn(
                            "mark_failed",
                            json!({"name": pod.name, "node": pod.node, "error": error.to_string()}),
                        );
                    }
                }
            }
        }
    }
}

/// Logs and counts it at once. The future writes its Event, which the outage may hold up.
fn record(pod: &PodOnNode, uid: String, is_set: bool) -> impl Future<Output = ()> + use<> {
    let PodOnNode { namespace, name, node } = pod.clone();
    let fields = json!({"namespace": namespace, "name": name, "node": node});
    let (kind, reason, message) = if is_set {
        log::warn("pod_marked", fields);
        (
            "Warning",
            "NodeLost",
            format!(
                "failopen has marked this pod unready: it does not answer, and the Lease of node {node} is overdue"
            ),
        )
    } else {
        log::info("pod_unmarked", fields);
        (
            "Normal",
            "NodeBack",
            format!("failopen has taken its mark back, since node {node} is in touch again"),
        )
    };
    METRICS.marks.with_label_values(&[if is_set { "set" } else { "removed" }]).inc();
    let now = format!("{:.0}", jiff::Timestamp::now());
    let event = json!({
        "metadata": {"name": format!("{name}.{:016x}", fastrand::u64(..))},
        "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid},
        "type": kind, "reason": reason, "message": message, "source": {"component": "failopen"},
        "firstTimestamp": now, "lastTimestamp": now, "count": 1,
    });
    async move {
        let mut writer = EventWriter::default();
        for attempt in 0..8 {
            let Err(Unwritten::ForNow(_)) = writer.write(&namespace, &event).await else { break };
            sleep(Duration::from_secs(1 << attempt)).await;
        }
    }
}
