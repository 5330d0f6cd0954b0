//! The proxy's state, for a scrape and for `status`.

use super::Proxy;
use crate::policy::{Rule, deadline};
use crate::telemetry::metrics::METRICS;
use crate::upstream::{Load, Trouble, WebhookState};
use crate::wire::{Failing, RuleStatus};

impl Proxy {
    pub(crate) fn rules(&self) -> Vec<RuleStatus> {
        let (pending, open) = (self.rechecks.pending(), self.snapshot().upstream.open_breakers());
        let status = |rule: &Rule| RuleStatus {
            name: rule.name.clone(),
            action: if rule.shadow { "shadow" } else { rule.fallback.action().as_str() }.into(),
            breaker_open: (!rule.shadow && rule.deadline(deadline::DEFAULT).is_some())
                .then(|| open.contains(&rule.name)),
            budget: (!rule.shadow).then(|| self.budgets.left(rule)).flatten(),
            rechecks_pending: pending.get(&rule.name).copied().unwrap_or(0),
            locked: rule.locked,
            overridden: self.overrides.of(&rule.name),
        };
        self.snapshot().config.rules.iter().map(status).collect()
    }

    pub(crate) fn failing(&self) -> Vec<Failing> {
        let failing = |(path, Trouble { since, latest, reviews, why, is_partial: partial, .. })| {
            Failing { path, since, latest, reviews, why, partial }
        };
        self.snapshot().upstream.troubles().into_iter().map(failing).collect()
    }

    /// Called before a scrape, so that requests need not keep the gauges.
    pub(crate) fn update_gauges(&self) {
        let upstream = self.snapshot().upstream.clone();
        let (Load { in_flight, waiting }, (healthy, ejected)) =
            (upstream.load(), upstream.count_replicas());
        for (gauge, value) in [
            (&METRICS.upstream_in_flight, in_flight),
            (&METRICS.upstream_queued, waiting),
            (&METRICS.replicas.with_label_values(&["healthy"]), healthy),
            (&METRICS.replicas.with_label_values(&["ejected"]), ejected),
            (&METRICS.buffered_bytes, self.buffers.used()),
            (&METRICS.rechecks_pending, self.rechecks.pending().values().sum()),
        ] {
            gauge.set(value as i64);
        }
        let current = upstream.summary.state();
        for state in WebhookState::ALL {
            METRICS
                .webhook_state
                .with_label_values(&[state.as_str()])
                .set((*state == current).into());
        }
        METRICS.breaker_open.reset();
        METRICS.budget_left.reset();
        METRICS.override_active.reset();
        for RuleStatus { name, breaker_open, budget, overridden, .. } in self.rules() {
            if let Some(is_open) = breaker_open {
                METRICS.breaker_open.with_label_values(&[&name]).set(is_open.into());
            }
            if let Some(budget) = budget {
                METRICS.budget_left.with_label_values(&[&name]).set(budget.ratio);
            }
            if let Some(set) = overridden {
                METRICS
                    .override_active
                    .with_label_values(&[&name, set.terms.action.as_str()])
                    .set(1);
            }
        }
    }
}
