//! One request on its way through the stack. No layer changes it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::Snapshot;
use crate::admission::Review;
use crate::policy::{Cause, Labels, Reason, Rule, Selection, Subject, deadline};

pub(super) struct Call {
    pub(super) snapshot: Arc<Snapshot>,
    pub(super) arrived: Instant,
    /// Time spent on the parsing thread to find the rule. It does not count against `timeout`.
    pub(super) parsing: Duration,
    /// The caller's `?timeout=`.
    pub(super) caller_timeout: Duration,
    pub(super) head: http::request::Parts,
    pub(super) body: Bytes,
    /// `None` for anything but an admission review.
    pub(super) review: Option<Review>,
    pub(super) selection: Selection,
    namespace_labels: Option<Arc<Labels>>,
}

impl Call {
    /// Reads the envelope, if this is a review.
    pub(super) fn new(
        snapshot: Arc<Snapshot>,
        (arrived, caller_timeout): (Instant, Duration),
        head: http::request::Parts,
        body: Bytes,
    ) -> Self {
        let review = (head.method == http::Method::POST).then(|| Review::read(&body)).flatten();
        let namespaces = snapshot.namespaces.as_ref().zip(review.as_ref());
        let namespace_labels =
            namespaces.and_then(|(known, review)| known.get(&review.request.namespace));
        let selection = Selection::default();
        Self {
            snapshot,
            arrived,
            parsing: Duration::ZERO,
            caller_timeout,
            head,
            body,
            review,
            selection,
            namespace_labels,
        }
    }

    /// Finds the call's rule. `not_parsed`, if set, is why the objects must not be parsed.
    pub(super) fn with_rule(mut self, not_parsed: Option<Reason>) -> Self {
        if let Some(subject) = self.subject(not_parsed) {
            self.selection = Selection::of(&self.snapshot.config.rules, &subject);
        }
        self
    }

    /// The ID of its rule's share in the `Gate`.
    pub(super) fn share(&self) -> u64 {
        self.snapshot.state(self.selection.first.map(|selected| selected.rule)).share
    }

    /// Whether this call's failure would be evidence of an outage. It is not with a huge review or
    /// a short deadline, which can make a healthy webhook fail.
    pub(super) fn can_witness(&self) -> bool {
        matches!(self.deadline(), Some((_, Cause::Timeout)))
            && self.snapshot.config.limits.oversized(&self.body).is_none()
    }

    pub(super) fn path(&self) -> &str {
        self.head.uri.path()
    }

    pub(super) fn rule(&self) -> Option<&Rule> {
        self.selection.first.map(|selected| &self.snapshot.config.rules[selected.rule])
    }

    /// The time from arrival to the rule's fallback, and the cause to report if it expires.
    pub(super) fn deadline(&self) -> Option<(Duration, Cause)> {
        self.rule()?.deadline(self.caller_timeout)
    }

    /// After this, no answer is sure to reach the caller in time.
    pub(super) fn last_moment(&self) -> Instant {
        self.arrived + deadline::usable(self.caller_timeout)
    }

    pub(super) fn internal_error_is_failure(&self) -> bool {
        self.rule().is_some_and(|rule| rule.fallback.covers(Cause::InternalError))
    }

    pub(super) fn subject(&self, not_parsed: Option<Reason>) -> Option<Subject<'_>> {
        Some(Subject {
            review: self.review.as_ref()?,
            path: self.path(),
            namespace_labels: self.namespace_labels.as_deref(),
            not_parsed: self.snapshot.config.limits.oversized(&self.body).or(not_parsed),
        })
    }
}

#[cfg(test)]
impl Call {
    /// A real Pod review that has just arrived at a proxy with the rule `r` and these keys.
    pub(super) fn for_test(keys: &str) -> Arc<Self> {
        Self::for_test_of("pod-create", keys)
    }

    pub(super) fn for_test_of(review: &str, keys: &str) -> Arc<Self> {
        let snapshot = Arc::new(Snapshot::for_test(&format!("[{{name: r, {keys}}}]")));
        let head = http::Request::post("/").body(()).unwrap().into_parts().0;
        let times = (Instant::now(), deadline::DEFAULT);
        Arc::new(Self::new(snapshot, times, head, crate::fixtures::body(review)).with_rule(None))
    }
}
