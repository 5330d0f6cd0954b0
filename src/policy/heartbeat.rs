//! Whether rules would keep a cluster's heartbeats going through a hang.

use std::time::Duration;

use super::decide::{StateView, decide};
use super::decision::Taken;
use super::outcome::{Cause, Outcome};
use super::rule::Rule;
use super::selection::Selection;
use super::selector::Labels;
use super::subject::Subject;
use crate::admission::Review;

/// A write whose loss takes a node or a controller down within a minute.
pub(crate) struct Heartbeat {
    pub(crate) what: &'static str,
    user: &'static str,
    /// `GROUP/RESOURCE[/SUBRESOURCE]`.
    resource: &'static str,
    namespace: &'static str,
    /// How long its sender waits, by default (`client-go/tools/leaderelection/resourcelock`, `kubelet/app`).
    seconds: u64,
}

const NODE: &str = "system:node:sample";
const LEASES: &str = "coordination.k8s.io/leases";

pub(crate) const HEARTBEATS: [Heartbeat; 3] = [
    Heartbeat {
        what: "the nodes' leases",
        user: NODE,
        resource: LEASES,
        namespace: "kube-node-lease",
        seconds: 10,
    },
    Heartbeat::LEADER,
    Heartbeat {
        what: "node status",
        user: NODE,
        resource: "/nodes/status",
        namespace: "",
        seconds: 10,
    },
];

impl Heartbeat {
    pub(crate) const LEADER: Self = Self {
        what: "the leaders' leases",
        user: "system:kube-controller-manager",
        resource: LEASES,
        namespace: "kube-system",
        seconds: 5,
    };

    pub(crate) fn review(&self) -> Review {
        Review::of_write(self.user, "UPDATE", self.resource, self.namespace)
    }

    /// The labels that this heartbeat's namespace has in every cluster.
    pub(crate) fn namespace_labels(&self) -> Labels {
        [("kubernetes.io/metadata.name".into(), self.namespace.into())].into()
    }

    /// The action taken on this heartbeat if the webhook hangs on `path`, and the index of the
    /// matching rule.
    pub(crate) fn under(&self, rules: &[Rule], path: &str) -> (Taken, Option<usize>) {
        let (review, labels) = (self.review(), self.namespace_labels());
        let subject =
            Subject { review: &review, path, namespace_labels: Some(&labels), not_parsed: None };
        let selected = Selection::of(rules, &subject).first;
        let rule = selected.map(|it| it.among(rules));
        let deadline = rule.and_then(|it| it.rule.deadline(Duration::from_secs(self.seconds)));
        let outcome = Outcome::NoVerdict(deadline.map_or(Cause::Timeout, |(_, cause)| cause));
        let decision = decide(rule, &subject, outcome, StateView::FRESH).decision;
        (decision.map_or(Taken::Defer, |it| it.action), selected.map(|it| it.rule))
    }
}
