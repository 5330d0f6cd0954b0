//! `fallback.confirm`: tells an outage from a failure that only one review causes.
//!
//! It is an outage only if, while the review is failing, the path gives no verdict to any other
//! review, nor to a replay. A replay is a dry run that the proxy sends itself, with content that no
//! tenant controls.

use std::hash::BuildHasher;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::FixedState;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::state::{Breakers, HealthByPath, Kind, PathHealth};
use super::{Call, Next};
use crate::admission::{Answer, Doubt, Review, Verdict};
use crate::net::buffer::Buffers;
use crate::policy::preset::SYSTEM_NAMESPACES;
use crate::policy::{Cause, Preset};
use crate::telemetry::metrics::METRICS;
use crate::upstream::{Answered, Called, Failed, Failure, Outgoing, headers};

/// The minimum gap between replays for one kind of write on one path. A quarter of the rule's
/// `timeout` is used if that is shorter.
const GAP: Duration = Duration::from_millis(100);
const LARGEST_SAMPLE: usize = 16 << 10;

pub(super) struct Confirmer {
    pub(super) paths: HealthByPath,
    pub(super) breakers: Arc<Breakers>,
    pub(super) buffers: Arc<Buffers>,
    pub(super) shutdown: CancellationToken,
}

pub(super) async fn confirm(
    confirmer: &Arc<Confirmer>,
    call: Arc<Call>,
    mut next: impl Next<Arc<Call>, Answered, Failed>,
) -> Called {
    if !call.snapshot.confirms {
        return next.call(call).await;
    }
    Box::pin(confirmer.watch(&call, next.call(call.clone()))).await
}

impl Confirmer {
    async fn watch(self: &Arc<Self>, call: &Call, called: impl Future<Output = Called>) -> Called {
        let mut called = pin!(called);
        let health = self.paths.of(call.path());
        let confirming = call.rule().filter(|rule| rule.fallback.confirms());
        let Some(allowed) = confirming.and_then(|rule| rule.timeout()) else {
            return noted(&health, call, called.await);
        };
        // A hang is certain only at the deadline, which is too late to start a replay. So the
        // replay starts halfway through the timeout, or earlier if the webhook has been slow.
        let start = call.arrived + call.parsing;
        let due = call.last_moment().min(start + allowed);
        let lead = (health.latency() * 3 / 2).clamp(allowed / 2, allowed);
        let mut since = (start + allowed - lead).max(Instant::now());
        let called = match timeout_at(since, &mut called).await {
            Ok(called) => called,
            Err(_) => {
                self.replay(&health, call, since, allowed);
                called.await
            }
        };
        if !may_be_admitted(call, &called) {
            return noted(&health, call, called);
        }
        since = since.min(Instant::now());
        self.replay(&health, call, since, allowed);
        let found = self
            .shutdown
            .run_until_cancelled(timeout_at(due, health.is_down(kind(call), since)))
            .await;
        // An unanswered replay counts as an outage only if it had enough time. A caller with a
        // short deadline can leave it almost none.
        let had_time = due.saturating_duration_since(since) >= allowed * 2 / 5;
        if found.is_some_and(|found| found.unwrap_or(had_time)) {
            return called;
        }
        Err(match called {
            Err(failed) => failed.with(Doubt::Unconfirmed.into()),
            Ok(Answered { reply, .. }) => Failed {
                reply: Some(reply.into()),
                ..Failure::InternalError.in_doubt(Doubt::Unconfirmed)
            },
        })
    }

    /// Ensures that a replay starts at `since` or soon after. The replay bypasses the queue, which
    /// a tenant can fill. It runs in its own task, because other calls wait for its result even if
    /// this caller disconnects.
    fn replay(
        self: &Arc<Self>,
        health: &PathHealth,
        call: &Call,
        since: Instant,
        allowed: Duration,
    ) {
        let Some((start, sample)) = health.schedule_replay(kind(call), since, GAP.min(allowed / 4))
        else {
            return;
        };
        let blank =
            || call.review.as_ref()?.blank_like().filter(|it| it.body().len() <= LARGEST_SAMPLE);
        // If no replay can be built, the outage cannot be confirmed, so record it as answered.
        let Some(sample) = sample.or_else(|| blank().map(Arc::new)) else {
            return health.note_replay(kind(call), since, true);
        };
        let (head, kind) = (headers::for_replay(&call.head), kind(call));
        let (confirmer, health, snapshot) = (self.clone(), health.clone(), call.snapshot.clone());
        tokio::spawn(async move {
            sleep_until(start).await;
            let outgoing = Outgoing {
                head: &head,
                body: sample.body(),
                review: Some(&sample),
                internal_error_is_failure: true,
                buffers: &confirmer.buffers,
                limits: snapshot.config.limits,
                stop: &CancellationToken::new(),
            };
            let called = timeout(allowed, snapshot.upstream.send(outgoing)).await;
            if called.as_ref().is_ok_and(|called| verdict(called).is_some()) {
                confirmer.breakers.close(head.uri.path());
            }
            let is_answered = called.is_ok_and(|called| !is_outage(&called));
            METRICS
                .replays
                .with_label_values(&[if is_answered { "answered" } else { "failed" }])
                .inc();
            health.note_replay(kind, start, is_answered);
        });
    }
}

fn kind(call: &Call) -> Kind {
    let parts = call.review.as_ref().map(|Review { request: it, .. }| {
        [
            &it.resource.group,
            &it.resource.version,
            &it.resource.resource,
            &it.sub_resource,
            &it.operation,
        ]
    });
    FixedState::default().hash_one(parts)
}

fn may_be_admitted(call: &Call, called: &Called) -> bool {
    match called {
        Ok(answered) => is_internal_error(answered) && call.internal_error_is_failure(),
        Err(failed) => {
            let cause = failed.failure.cause();
            // A breaker counts these even where its rule does not cover them.
            let matters = matches!(cause, Cause::Timeout | Cause::Unavailable)
                || call.rule().is_some_and(|rule| rule.fallback.covers(cause));
            matters && failed.evidence.doubt().is_none()
        }
    }
}

/// Whether a replay that ends like this shows an outage. A tenant can cause an overload.
fn is_outage(called: &Called) -> bool {
    called.as_ref().map_or_else(
        |failed| failed.evidence.doubt().is_none() && failed.failure.cause() != Cause::Overloaded,
        is_internal_error,
    )
}

fn is_internal_error(answered: &Answered) -> bool {
    matches!(&answered.answer, Some(Answer::Verdict(verdict)) if verdict.is_internal_error())
}

fn verdict(called: &Called) -> Option<&Verdict> {
    match &called.as_ref().ok()?.answer {
        Some(Answer::Verdict(verdict)) if !verdict.is_internal_error() => Some(verdict),
        _ => None,
    }
}

fn noted(health: &PathHealth, call: &Call, called: Called) -> Called {
    if verdict(&called).is_some() {
        health.note_verdict(call.arrived.elapsed(), || sample(call.review.as_ref()?));
    }
    called
}

/// The review as a dry run, if no tenant can have influenced it. A tenant's object could name an
/// image or a URL that works today and is made to hang later. Events are excluded because they
/// quote other objects.
fn sample(review: &Review) -> Option<Review> {
    let request = &review.request;
    let is_safe = SYSTEM_NAMESPACES.contains(&request.namespace.as_str())
        && Preset::ControlPlane.holds(request)
        && !matches!(
            request.resource.resource.as_str(),
            "events" | "configmaps" | "serviceaccounts"
        )
        && review.body().len() <= LARGEST_SAMPLE;
    Review::read(&is_safe.then(|| review.to_dry_run())??.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_control_planes_own_objects_are_kept_for_replays() {
        let controller = "system:serviceaccount:kube-system:replicaset-controller";
        for (user, resource, namespace, is_kept) in [
            ("system:kube-scheduler", "coordination.k8s.io/leases", "kube-system", true),
            (controller, "/pods", "kube-system", true),
            (controller, "/pods", "team", false),
            ("system:node:a", "/pods/status", "team", false),
            (controller, "/secrets", "kube-system", false),
            (controller, "/events", "kube-system", false),
            ("alice", "/pods", "kube-system", false),
        ] {
            let sample = sample(&Review::of_write(user, "UPDATE", resource, namespace));
            assert_eq!(
                sample.map(|it| it.is_dry_run()),
                is_kept.then_some(true),
                "{user} {resource}"
            );
        }
    }
}
