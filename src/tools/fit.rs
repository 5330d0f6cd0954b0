//! Checks rules against the webhook configuration that calls the proxy: its timeout, and whether it
//! accepts patches.

use std::time::Duration;

use crate::config::Config;
use crate::config::value::Span;
use crate::policy::{Earlier, Matcher, deadline};

/// One entry in a webhook configuration's `webhooks`.
pub(super) struct Entry<'a> {
    pub(super) path: Option<&'a str>,
    pub(super) timeout_seconds: Option<u64>,
    pub(super) is_mutating: bool,
}

pub(super) struct Mismatch {
    pub(super) check: &'static str,
    pub(super) problem: String,
    pub(super) fix: String,
}

pub(super) const MUTATE_ON_VALIDATING: &str = "mutate-on-validating";

pub(super) fn mismatches(config: &Config, entry: &Entry) -> Vec<Mismatch> {
    let path =
        entry.path.map(|it| it.trim_end_matches('/')).filter(|it| !it.is_empty()).unwrap_or("/");
    let seconds = entry.timeout_seconds.unwrap_or(10);
    let (usable, mut found) = (deadline::usable(Duration::from_secs(seconds)), Vec::new());
    let mut earlier = Earlier::default();
    for rule in config.rules.iter().filter(|rule| !rule.shadow && rule.matcher.takes_path(path)) {
        let (name, here) = (&rule.name, Matcher { paths: Vec::new(), ..rule.matcher.clone() });
        // On this path, an earlier rule may take all that this one would.
        if earlier.covering(&here).is_some() {
            continue;
        } else if rule.except.is_empty() {
            earlier.add(&here, ());
        }
        if let Some(timeout) = rule.timeout().filter(|it| *it > usable && rule.fallback.can_allow())
        {
            found.push(Mismatch {
                check: "rule-timeout",
                problem: format!(
                    "rule {name} waits {}, but timeoutSeconds: {seconds} leaves {}, so a hang is `callerDeadline` and not `timeout`",
                    Span(timeout),
                    Span(usable)
                ),
                fix: format!(
                    "lower the rule's timeout to {}, or raise timeoutSeconds to {}",
                    Span(usable),
                    deadline::seconds_needed(timeout)
                ),
            });
        }
        if rule.fallback.mutate().is_some() && !entry.is_mutating {
            found.push(Mismatch {
                check: MUTATE_ON_VALIDATING,
                problem: format!("rule {name} adds a patch on {path}, which fails the call of a validating webhook"),
                fix: "narrow its match.paths to the mutating webhook's path".into(),
            });
        }
    }
    found
}
