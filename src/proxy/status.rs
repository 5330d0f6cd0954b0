//! The proxy's state, for a scrape and for `status`.

use super::Proxy;
use crate::audit::wire::{Failing, RuleStatus};
use crate::policy::Rule;
use crate::telemetry::metrics::METRICS;
use crate::upstream::State;

impl Proxy {
    pub(crate) fn rules(&self) -> Vec<RuleStatus> {
        let pending = self.rechecks.pending();
        let status = |rule: &Rule| RuleStatus {
            name: rule.name.clone(),
            action: if rule.shadow { "shadow" } else { rule.fallback.action().as_str() }.into(),
            breaker_open: rule.breaker.map(|_| self.breakers.is_open(&rule.name)),
            budget: (!rule.shadow).then(|| self.budgets.left(rule)).flatten(),
            rechecks_pending: pending.get(&rule.name).copied().unwrap_or(0),
            overridden: self.overrides.of(&rule.name),
        };
        self.snapshot().config.rules.iter().map(status).collect()
    }

    pub(crate) fn failing(&self) -> Vec<Failing> {
        self.failures.all()
    }

    /// Called before a scrape, so that requests need not keep the gauges.
    pub(crate) fn update_gauges(&self) {
        let (in_flight, queued) = self.gate.load();
        for (gauge, value) in [
            (&METRICS.upstream_in_flight, in_flight),
            (&METRICS.upstream_queued, queued),
            (&METRICS.buffered_bytes, self.buffers.used()),
            (&METRICS.rechecks_pending, self.rechecks.pending().values().sum()),
        ] {
            gauge.set(value as i64);
        }
        let current = self.snapshot().upstream.presence.state();
        for state in State::ALL {
            METRICS
                .webhook_state
                .with_label_values(&[state.as_str()])
                .set((*state == current).into());
        }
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
                METRICS.override_active.with_label_values(&[&name, set.action.as_str()]).set(1);
            }
        }
    }
}
