//! One request on its way through the stack.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use crate::admission::Review;
use crate::policy::{self, Case, Labels, Rule, Selected, Subject};
use crate::runtime::{Lane, Runtime, Snapshot};
use crate::upstream::Outgoing;

pub(super) struct Call {
    pub(super) runtime: &'static Runtime,
    pub(super) snapshot: Arc<Snapshot>,
    pub(super) arrived: Instant,
    /// The caller's `?timeout=`.
    pub(super) patience: Duration,
    pub(super) head: http::request::Parts,
    pub(super) body: Bytes,
    /// `None` for anything but an admission review.
    pub(super) review: Option<Review>,
    pub(super) selected: Option<Selected>,
    pub(super) shadows: Vec<Selected>,
    namespace_labels: Option<Arc<Labels>>,
    /// An answer said `allowed: false` without being a verdict.
    pub(super) denial_seen: AtomicBool,
    /// Our own queue has taken a real share of this call's time.
    pub(super) held_up: AtomicBool,
}

impl Call {
    /// Reads the review, if this is one, and finds its rule.
    pub(super) fn new(
        runtime: &'static Runtime,
        snapshot: Arc<Snapshot>,
        (arrived, patience): (Instant, Duration),
        head: http::request::Parts,
        body: Bytes,
    ) -> Self {
        let review = (head.method == http::Method::POST).then(|| Review::read(&body)).flatten();
        let namespaces = snapshot.namespaces.as_ref().zip(review.as_ref());
        let namespace_labels =
            namespaces.and_then(|(known, review)| known.get(&review.request.namespace));
        let mut call = Self {
            runtime,
            snapshot,
            arrived,
            patience,
            head,
            body,
            review,
            selected: None,
            shadows: Vec::new(),
            namespace_labels,
            denial_seen: AtomicBool::new(false),
            held_up: AtomicBool::new(false),
        };
        if let Some(subject) = call.subject() {
            (call.selected, call.shadows) = policy::select(&call.snapshot.config.rules, &subject);
        }
        call
    }

    pub(super) fn path(&self) -> &str {
        self.head.uri.path()
    }

    pub(super) fn rule(&self) -> Option<&Rule> {
        self.selected.map(|selected| &self.snapshot.config.rules[selected.index])
    }

    pub(super) fn lane(&self) -> &Lane {
        self.selected
            .map_or(&self.snapshot.unmatched, |selected| &self.snapshot.lanes[selected.index])
    }

    pub(super) fn is_oversized(&self) -> bool {
        self.body.len() > self.snapshot.config.limits.fallback_bytes.0
    }

    /// This review before one of the rules that it met.
    pub(super) fn case(&self, selected: Selected, doubt: Option<&'static str>) -> Option<Case<'_>> {
        Some(Case {
            rule: &self.snapshot.config.rules[selected.index],
            state: &self.snapshot.lanes[selected.index].state,
            subject: self.subject()?,
            doubt: doubt.or(selected.doubt),
            uptime: self.runtime.uptime(),
            date: jiff::Timestamp::now(),
        })
    }

    pub(super) fn outgoing(&self) -> Outgoing<'_> {
        Outgoing {
            head: &self.head,
            body: &self.body,
            buffers: &self.runtime.buffers,
            limits: self.snapshot.config.limits,
            denial_seen: &self.denial_seen,
        }
    }

    fn subject(&self) -> Option<Subject<'_>> {
        Some(Subject {
            review: self.review.as_ref()?,
            path: self.path(),
            namespace_labels: self.namespace_labels.as_deref(),
            oversized: self.is_oversized(),
        })
    }
}

#[cfg(test)]
impl Call {
    /// A real Pod review that has just arrived at a proxy with these rules.
    pub(super) fn for_test(rules: &str) -> Arc<Self> {
        let config = crate::fixtures::config(rules);
        let upstream = Arc::new(crate::upstream::Upstream::new(&config.upstream, None, ""));
        let runtime = Runtime::leak(Snapshot::new(config, upstream, None));
        let head = http::Request::post("/").body(()).unwrap().into_parts().0;
        let times = (Instant::now(), policy::deadline::DEFAULT);
        Arc::new(Self::new(
            runtime,
            runtime.snapshot.load_full(),
            times,
            head,
            crate::fixtures::body("pod-create"),
        ))
    }
}
