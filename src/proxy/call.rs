//! One request on its way through the stack. No layer changes it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::snapshot::Snapshot;
use crate::admission::Review;
use crate::net::buffer::Buffers;
use crate::net::peer::Peer;
use crate::policy::{Labels, Reason, Rule, Selection, Subject, deadline};
use crate::upstream::{Asked, Claim, Outgoing, Terms};

pub(super) struct Call {
    pub(super) snapshot: Arc<Snapshot>,
    pub(super) peer: Peer,
    pub(super) arrived: Instant,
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
        peer: Peer,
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
            peer,
            arrived,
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
        if let (Some(plain), Some(rule), Some(review)) =
            (&self.snapshot.without_overrides, self.rule(), &self.review)
            && rule.is_outside_override(review)
        {
            self.snapshot = plain.clone();
        }
        self
    }

    /// `descriptors` is the process's limit on open files.
    pub(super) async fn send(
        &self,
        buffers: &Arc<Buffers>,
        shutdown: &CancellationToken,
        descriptors: usize,
    ) -> Asked {
        let Self { snapshot, head, body, review, selection, .. } = self;
        let config = &snapshot.config;
        let outgoing = Outgoing {
            head,
            body,
            review: review.as_ref(),
            buffers,
            limits: config.limits,
            stop: shutdown,
        };
        let rule = selection.first.map(|selected| selected.rule);
        let claim = Claim {
            share: if review.is_some() { snapshot.state(rule).share } else { Snapshot::FORWARDED },
            peer: self.peer,
            is_limited: review.is_some() && self.rule().is_none_or(Rule::confirms),
            ..snapshot.claim(descriptors)
        };
        let terms = Terms {
            rule: self.rule(),
            rules: &config.rules,
            shadow_timeout: selection
                .shadows
                .iter()
                .filter_map(|it| config.rules[it.rule].timeout())
                .min(),
            arrived: self.arrived,
            caller_timeout: self.caller_timeout,
            claim,
            is_recheck: false,
        };
        snapshot.upstream.send(outgoing, &terms).await
    }

    pub(super) fn path(&self) -> &str {
        self.head.uri.path()
    }

    pub(super) fn rule(&self) -> Option<&Rule> {
        self.selection.first.map(|selected| &self.snapshot.config.rules[selected.rule])
    }

    /// After this, no answer is sure to reach the caller in time.
    pub(super) fn last_moment(&self) -> Instant {
        self.arrived + deadline::usable(self.caller_timeout)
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
        let snapshot = Arc::new(Snapshot::for_test(&format!("[{{name: r, {keys}}}]")));
        let head = http::Request::post("/").body(()).unwrap().into_parts().0;
        let times = (Instant::now(), deadline::DEFAULT);
        Arc::new(
            Self::new(snapshot, Peer::PROXY, times, head, crate::fixtures::body("pod-create"))
                .with_rule(None),
        )
    }
}
