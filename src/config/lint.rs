//! Warnings about rules that are valid but risky or unreachable.

use std::time::Duration;

use super::Config;
use crate::policy::{Action, Cause, Coverage, Rule, deadline};

/// Each warning's field and text.
pub(super) fn warnings(config: &Config) -> Vec<(String, String)> {
    let (mut found, mut earlier) = (Vec::new(), Coverage::default());
    for (index, rule) in config.rules.iter().enumerate() {
        let mut warn = |key: &str, text: &str| {
            found.push((format!("rules[{index}].{key}"), format!("rule `{}` {text}", rule.name)));
        };
        if let Some(earlier) = earlier.covering(&rule.matcher) {
            warn(
                "name",
                &format!("is unreachable: `{earlier}` matches all that it does; move it above"),
            );
        } else if rule.except.iter().any(|except| except.covers(&rule.matcher)) {
            warn("except", "is unreachable: it excepts all that it matches");
        }
        if !rule.shadow && rule.except.is_empty() {
            earlier.add(&rule.matcher, rule.name.as_str());
        }
        if !rule.shadow {
            risks(rule, &mut warn);
        }
    }
    if config.limits.buffer_bytes < config.limits.body_bytes {
        let text = "is less than `bodyBytes`, so the largest reviews never fit; raise it";
        found.push(("limits.bufferBytes".into(), text.into()));
    }
    found
}

fn risks(rule: &Rule, warn: &mut impl FnMut(&str, &str)) {
    let fallback = &rule.fallback;
    if fallback.action() == Action::Allow && fallback.budget().is_none() {
        let mut unbudgeted =
            |what: &str| warn("fallback", &format!("{what}; add a `budget` or narrow it"));
        if rule.matcher.is_universal() {
            unbudgeted("allows everything without a budget");
        } else if rule.matcher.rests_on_tenant_input() {
            unbudgeted("allows without a budget and rests only on what a tenant controls");
        }
        if rule.breaker.is_some() {
            unbudgeted("has a breaker and no budget, so a few slow reviews let any number in");
        }
    }
    if rule.breaker.is_some() && rule.timeout().is_none() && fallback.action() == Action::Deny {
        warn(
            "breaker",
            "has a breaker and no `timeout`, so a caller's short deadline can open it; add one",
        );
    }
    for (cause, risk) in [
        (Cause::CallerDeadline, "any user can provoke with `kubectl --request-timeout`"),
        (Cause::Overloaded, "any user can provoke with a flood"),
        (Cause::BadPatch, "a user can provoke with an object that the patch does not fit"),
        (Cause::InternalError, "some webhooks use for ordinary denials"),
    ] {
        if fallback.can_allow() && fallback.causes.contains(&cause) {
            warn("fallback.causes", &format!("allows on `{cause}`, which {risk}"));
        }
    }
    if let Some(timeout) = rule.timeout().filter(|_| fallback.can_allow())
        && timeout > deadline::usable(deadline::DEFAULT)
    {
        let needed = deadline::seconds_needed(timeout);
        let advice = if timeout > deadline::usable(Duration::from_secs(30)) {
            "has a timeout that no apiserver waits for, so a hang is never `timeout`; lower it"
                .into()
        } else {
            format!(
                "has a timeout that needs `timeoutSeconds: {needed}` or more on the webhook (the default is 10)"
            )
        };
        warn("timeout", &advice);
    }
    for (index, waiver) in rule.waive.iter().enumerate() {
        if waiver.message.is_open_ended() {
            warn(
                &format!("waive[{index}].message"),
                "has a waiver with `.*` or `.+`, which can swallow a second violation; match a narrower class, such as `[a-z0-9-]+`",
            );
        }
    }
}
