//! Events as Kubernetes Events, so that `kubectl describe` shows a tenant what skipped a check.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::event::Event;
use super::outcome::{Conclusion, Rechecked};
use crate::admission::Review;
use crate::admission::tree::{Allowance, Node};
use crate::cluster::{EventWriter, Unwritten, Written};
use crate::config::address::is_object_name;
use crate::net::drain::until;
use crate::net::peer::{Holdings, Origin};
use crate::policy::Taken;
use crate::telemetry::log;
use crate::telemetry::metrics::METRICS;
use crate::text;

pub(crate) static KUBE_EVENTS: LazyLock<KubeEvents> = LazyLock::new(KubeEvents::default);

/// Of each reason. Past this they go on their Namespace, and past a quarter more they are dropped.
const MAX_OBJECTS: usize = 1000;
/// Between two writes, and between two Events of one reason on one object.
const GAP: Duration = Duration::from_millis(200);
const GAP_ON_OBJECT: Duration = Duration::from_secs(60);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(15);
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);

/// The more important comes first.
const REASONS: [&str; 2] = ["DeniedOnRecheck", "AdmittedUnchecked"];

#[derive(Default)]
pub(crate) struct KubeEvents {
    state: Mutex<Outbox>,
    changed: Notify,
}

#[derive(Default)]
struct Outbox {
    is_on: bool,
    /// The outage holds up the writes, so a drain does not wait for them.
    is_blocked: bool,
    hurry: bool,
    /// One for each of [`REASONS`].
    waiting: [HashMap<InvolvedObject, Occurrences>; 2],
}

#[derive(Clone, Default, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct InvolvedObject {
    api_version: String,
    kind: String,
    namespace: String,
    name: String,
    /// `kubectl describe` shows only the Events that have it.
    uid: String,
}

/// All that has happened to one object since its last Event.
#[derive(Clone)]
struct Occurrences {
    /// In the Event's name, so that a second attempt cannot make a second Event.
    id: u64,
    origin: Origin,
    count: u32,
    message: String,
    first: Timestamp,
    last: Timestamp,
    due: Instant,
}

impl KubeEvents {
    pub(crate) fn switch(&self, is_on: bool) {
        let state = &mut *self.state.lock();
        state.is_on = is_on;
        if is_on {
            return;
        }
        for waiting in &mut state.waiting {
            waiting
                .drain()
                .filter(|(_, occurrences)| occurrences.count > 0)
                .for_each(|_| count("dropped"));
        }
    }

    pub(super) fn add(&self, event: &Event) {
        let (reason, review, origin, message) = match event {
            Event::Review(context, Conclusion::Fallback { decision, .. })
                if decision.admits()
                    && decision.action != Taken::Protect
                    && !context.review.is_dry_run() =>
            {
                let rule = context.rule.map_or("", |rule| &rule.name);
                let what = if decision.action == Taken::Waive {
                    "though the webhook denied it"
                } else {
                    "without the webhook's check"
                };
                (
                    1,
                    context.review,
                    context.peer.on(context.head.uri.path()),
                    format!(
                        "was admitted {what}, by failopen's rule \"{rule}\" ({})",
                        decision.trigger
                    ),
                )
            }
            Event::Recheck { review, record, result: Rechecked::Denied, note, .. } => {
                let note = text::clip(note.unwrap_or_default(), 500);
                (
                    0,
                    *review,
                    record.origin(),
                    format!("was admitted in an outage, and the webhook now denies it: {note}"),
                )
            }
            _ => return,
        };
        // The write of an Event may be admitted unchecked too, which must not make another.
        if !self.state.lock().is_on || review.request.resource.resource == "events" {
            return;
        }
        let Some((mut target, what)) = InvolvedObject::of(review) else { return count("dropped") };
        let waiting = &mut self.state.lock().waiting[reason];
        if waiting.len() >= MAX_OBJECTS
            && !waiting.contains_key(&target)
            && !displace(waiting, origin)
        {
            target = InvolvedObject::namespace(target.events_namespace());
            if waiting.len() >= MAX_OBJECTS * 5 / 4 && !waiting.contains_key(&target) {
                return count("dropped");
            }
        }
        let now = Timestamp::now();
        let new = || Occurrences {
            id: fastrand::u64(..),
            origin,
            count: 0,
            message: String::new(),
            first: now,
            last: now,
            due: Instant::now(),
        };
        let occurrences = waiting.entry(target).or_insert_with(new);
        occurrences.first = if occurrences.count == 0 { now } else { occurrences.first };
        (occurrences.count, occurrences.last) = (occurrences.count.saturating_add(1), now);
        occurrences.message = text::inert(&format!("{what} {message}")).into();
        self.changed.notify_one();
    }

    /// Writes them for as long as it is polled.
    pub(crate) async fn run(&self) {
        let (mut writer, mut failures) = (EventWriter::default(), 0u64);
        let mut pause = GAP;
        loop {
            let Some((reason, target, occurrences)) = self.next() else {
                self.state.lock().is_blocked = false;
                let _ = timeout(Duration::from_secs(1), self.changed.notified()).await;
                continue;
            };
            let written = writer
                .write(target.events_namespace(), &occurrences.event(REASONS[reason], &target))
                .await;
            let is_blocked = matches!(written, Err(Unwritten::ForNow(_)))
                && occurrences.first.duration_until(Timestamp::now()).unsigned_abs() < LONGEST_WAIT;
            // Such an Event spends the budget that is meant for tenants' writes.
            let is_costly = matches!(written, Ok(Written::ByFallback));
            count(if is_blocked {
                "retried"
            } else if written.is_ok() {
                "written"
            } else {
                "dropped"
            });
            if let Err(Unwritten::ForNow(error) | Unwritten::ForGood(error)) = written {
                failures += 1;
                if failures.is_power_of_two() {
                    log::warn(
                        "event_failed",
                        json!({"error": error, "failures": failures, "retry": is_blocked}),
                    );
                }
            }
            {
                let state = &mut *self.state.lock();
                state.is_blocked = is_blocked || is_costly;
                match state.waiting[reason].get_mut(&target) {
                    Some(kept) if is_blocked => kept.due = Instant::now(),
                    Some(kept) => {
                        let (count, due) = (
                            kept.count.saturating_sub(occurrences.count),
                            Instant::now() + GAP_ON_OBJECT,
                        );
                        (kept.id, kept.count, kept.due) = (fastrand::u64(..), count, due);
                    }
                    None => {}
                }
            }
            pause = match (is_costly, is_blocked) {
                (true, _) => LONGEST_BACK_OFF,
                (_, true) => LONGEST_BACK_OFF.min(pause * 4),
                _ => GAP,
            };
            sleep(pause).await;
        }
    }

    /// Returns once all are written, or they cannot be.
    pub(crate) async fn hurry(&self) {
        self.state.lock().hurry = true;
        self.changed.notify_one();
        until(|| {
            let state = self.state.lock();
            state.is_blocked
                || state.waiting.iter().flat_map(HashMap::values).all(|it| it.count == 0)
        })
        .await;
    }

    fn next(&self) -> Option<(usize, InvolvedObject, Occurrences)> {
        let (now, Outbox { waiting, hurry, .. }) = (Instant::now(), &mut *self.state.lock());
        waiting.iter_mut().enumerate().find_map(|(reason, waiting)| {
            waiting.retain(|_, occurrences| occurrences.count > 0 || occurrences.due > now);
            let due = waiting.iter().filter(|(_, it)| it.count > 0 && (*hurry || it.due <= now));
            due.min_by_key(|(_, it)| it.due)
                .map(|(target, occurrences)| (reason, target.clone(), occurrences.clone()))
        })
    }
}

/// Drops the newest of an origin that has far more than `newcomer`, if there is one.
fn displace(waiting: &mut HashMap<InvolvedObject, Occurrences>, newcomer: Origin) -> bool {
    let origin =
        Holdings::from_iter(waiting.values().map(|it| (it.origin, 1))).displaced_by(newcomer);
    let theirs = waiting.iter().filter(|(_, it)| Some(it.origin) == origin);
    let newest = theirs.max_by_key(|(_, it)| it.due).map(|(target, _)| target.clone());
    let dropped = newest.and_then(|target| waiting.remove(&target));
    if dropped.as_ref().is_some_and(|it| it.count > 0) {
        count("dropped");
    }
    dropped.is_some()
}

fn count(result: &str) {
    METRICS.events.with_label_values(&[result]).inc();
}

impl InvolvedObject {
    /// What to put the Event on, and the write in words. Before a mutating webhook a new object has
    /// no uid, and perhaps no name, so it is its owner.
    fn of(review: &Review) -> Option<(Self, String)> {
        let (request, objects) = (&review.request, review.objects()?);
        let text = &objects.new.as_ref().or(objects.old.as_ref())?.json;
        let object = Allowance::new(text.len()).node(text);
        let field = |node: &Node, path: &[&str]| {
            text::clip(&node.at(path).and_then(Node::as_str).unwrap_or_default(), 253).into_owned()
        };
        let namespace = if request.is_for_core("namespaces") { "" } else { &request.namespace };
        let target = |node: &Node, name, uid| Self {
            api_version: field(node, &["apiVersion"]),
            kind: field(node, &["kind"]),
            namespace: namespace.into(),
            name,
            uid,
        };
        let own = target(
            &object,
            text::clip(&review.name()?, 253).into(),
            field(&object, &["metadata", "uid"]),
        );
        let name = if own.name.is_empty() {
            field(&object, &["metadata", "generateName"]) + "*"
        } else {
            own.name.clone()
        };
        let resource = format!("{}/{}", request.resource.resource, request.sub_resource);
        let what = text::clip(
            &format!("{} of {} {name}", request.operation, resource.trim_end_matches('/')),
            400,
        )
        .into();

        let target = match object.at(&["metadata", "ownerReferences", "0"]) {
            Some(owner) if own.uid.is_empty() => {
                target(owner, field(owner, &["name"]), field(owner, &["uid"]))
            }
            _ => own,
        };
        // A subresource's object, such as a Scale, is not what `kubectl describe` is asked about.
        let is_stored = matches!(
            request.sub_resource.as_str(),
            "" | "status" | "ephemeralcontainers" | "resize"
        );
        let target = if is_stored && !target.name.is_empty() {
            target
        } else {
            Self::namespace(target.events_namespace())
        };
        is_object_name(target.events_namespace()).then_some((target, what))
    }

    fn namespace(name: &str) -> Self {
        Self {
            api_version: "v1".into(),
            kind: "Namespace".into(),
            namespace: name.into(),
            name: name.into(),
            uid: String::new(),
        }
    }

    /// Kubernetes keeps the Events of cluster-scoped objects in `default`.
    fn events_namespace(&self) -> &str {
        if self.namespace.is_empty() { "default" } else { &self.namespace }
    }
}

impl Occurrences {
    fn event(&self, reason: &str, target: &InvolvedObject) -> Value {
        json!({
            "metadata": {"name": format!("failopen.{:016x}", self.id)},
            "involvedObject": target,
            "type": "Warning",
            "reason": reason,
            "message": self.message,
            "count": self.count.min(i32::MAX as u32),
            "firstTimestamp": format!("{:.0}", self.first),
            "lastTimestamp": format!("{:.0}", self.last),
            "source": {"component": "failopen"},
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::{Context, Record};
    use crate::fixtures;
    use crate::net::peer::Peer;

    #[test]
    fn an_event_goes_on_the_object_or_else_its_owner_or_else_its_namespace() {
        let owner =
            json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "o"}]);
        for (name, metadata, expected) in [
            ("pod-create", json!({"uid": "u", "ownerReferences": owner}), "Pod checkout-0 u shop"),
            (
                "pod-create-generate-name",
                json!({"ownerReferences": owner}),
                "ReplicaSet web o shop",
            ),
            ("pod-create-generate-name", json!({}), "Namespace shop  shop"),
            ("deployment-scale-update", json!({"uid": "u"}), "Namespace shop  shop"),
            ("clusterrole-create", json!({"uid": "u"}), "ClusterRole shop-reader u default"),
        ] {
            let review = fixtures::edited(name, |request| request["object"]["metadata"] = metadata);
            let target = InvolvedObject::of(&review).unwrap().0;
            assert_eq!(
                [&target.kind, &target.name, &target.uid, target.events_namespace()].join(" "),
                expected
            );
        }
    }

    #[test]
    fn repeats_are_counted_the_queue_is_bounded_and_an_event_makes_none() {
        let events = KubeEvents::default();
        events.switch(true);
        let peer = std::cell::Cell::new(Peer::for_test(1));
        let deny = |resource, namespace: &str| {
            let review = &Review::of_write("u", "CREATE", resource, namespace);
            let record = &Context::for_test(review, peer.get(), Record::of);
            events.add(&Event::Recheck {
                rule: "r",
                record,
                review,
                result: Rechecked::Denied,
                note: None,
            });
        };
        deny("/events", "a");
        assert!(events.next().is_none());
        (0..50).for_each(|_| deny("/pods", "a"));
        assert_eq!(events.next().unwrap().2.count, 50);
        (0..3000).for_each(|n| deny("/pods", &format!("n{n}")));
        assert_eq!(events.state.lock().waiting[0].len(), 1250);
        peer.set(Peer::for_test(2));
        deny("/pods", "another");
        let waiting = &events.state.lock().waiting[0];
        assert!(waiting.len() == 1250 && waiting.keys().any(|it| it.namespace == "another"));
    }
}
