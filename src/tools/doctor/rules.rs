//! Checks that a proxy's rules suit the webhook behind it.

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhook as Webhook;

use super::examination::Examination;
use crate::config::{Config, lint};
use crate::policy::{HEARTBEATS, Heartbeat, Labels, Taken};
use crate::tools::fit;
use crate::tools::webhook::{has_conditions, is_called_for, path};

impl Examination {
    pub(super) fn check_rules(&mut self, webhook: &Webhook, is_mutating: bool, config: &Config) {
        let timeout_seconds = webhook.timeout_seconds.map(|it| it.unsigned_abs().into());
        let entry = fit::Entry { path: Some(path(webhook)), timeout_seconds, is_mutating };
        for mismatch in fit::mismatches(config, &entry) {
            self.add_finding(mismatch.check, mismatch.problem, mismatch.fix);
        }
        if config.rules.is_empty() {
            self.warn(
                "no-rules",
                "the proxy has no rules, so in an outage failurePolicy decides",
                "write some with `failopen suggest`, and pass them to install or inject with --config",
            );
        }
        self.check_heartbeats(webhook, Some(config));
        let mut conditions = webhook.match_conditions.iter().flatten().map(|it| &it.expression);
        let names_leases =
            conditions.any(|it| it.contains("coordination.k8s.io") || it.contains("leases"));
        if sees(webhook, &Heartbeat::LEADER) && !names_leases {
            self.warn(
                "leader-leases",
                "the webhook's rules and selectors take in the leaders' leases; no rule can answer a call to a pod on a lost node, so such a loss can make the controller manager restart",
                "leave them out with the matchCondition `request.resource.group != 'coordination.k8s.io'`",
            );
        }
        for (_, problem) in lint::wide_matchers(&config.rules) {
            self.warn("wide-matcher", &problem, lint::NARROW);
        }
    }

    /// Warns if a hung webhook would block node heartbeats or leader election. `config` is `None`
    /// for a webhook without a proxy.
    pub(super) fn check_heartbeats(&mut self, webhook: &Webhook, config: Option<&Config>) {
        let ignores = webhook.failure_policy.as_deref() == Some("Ignore");
        let refused = HEARTBEATS.iter().filter(|heartbeat| {
            let action = heartbeat.under(config.map_or(&[], |it| &it.rules), path(webhook)).0;
            sees(webhook, heartbeat)
                && (action == Taken::Deny || (action == Taken::Defer && !ignores))
        });
        let refused: Vec<&str> = refused.map(|heartbeat| heartbeat.what).collect();
        if !refused.is_empty() {
            let unless = if has_conditions(webhook) {
                ", unless its matchConditions leave them out"
            } else {
                ""
            };
            let problem = format!(
                "a hang would refuse {}, which takes the cluster down{unless}",
                refused.join(" and ")
            );
            let first = if config.is_none() { "run `failopen install`, or " } else { "" };
            self.warn("heartbeats", &problem, &format!("{first}{}", lint::KEEP_HEARTBEATS));
        }
    }
}

fn sees(webhook: &Webhook, heartbeat: &Heartbeat) -> bool {
    let (review, labels) = (heartbeat.review(), heartbeat.namespace_labels());
    is_called_for(webhook, &review.request, &labels, &Labels::new())
}
